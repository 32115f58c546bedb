"""With `--json`, a failure's code reaches a script through standard output."""

import contextlib
import itertools
import sys
from collections.abc import Iterable, Iterator

from durafold import Error
from durafold_projections.cli.passwords import without_passwords


def wants_json(arguments: Iterable[str]) -> bool:
    return "--json" in itertools.takewhile(lambda it: it != "--", arguments)


def print_as_json(error: Error) -> None:
    from durafold_projections.history.events_text import to_json

    message = without_passwords(str(error), sys.argv)
    with contextlib.suppress(BrokenPipeError):  # The error itself must not be lost.
        print(to_json({"error": {"code": error.code, "message": message}}), flush=True)


@contextlib.contextmanager
def errors_as_json() -> Iterator[None]:
    """Prints an `Error` that ends the block, unless the verb has printed something of its own."""
    stream, write, silent = sys.stdout, sys.stdout.write, True

    def noting(text: str) -> int:
        nonlocal silent
        silent = silent and not text
        return write(text)

    vars(stream)["write"] = noting
    try:
        yield
    except Error as error:
        if silent:
            print_as_json(error)
        raise
    finally:
        del vars(stream)["write"]
