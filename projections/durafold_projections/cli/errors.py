"""How a failure is told: without passwords, and with `--json` also on standard output."""

import contextlib
import itertools
import re
import sys
from collections.abc import Iterable, Iterator

from durafold import Error
from durafold_projections.terminal import to_json

_PASSWORD = re.compile(r"://[^:@]*(:.+@)|(password=[^&]+)", re.DOTALL)


def wants_json(arguments: Iterable[str]) -> bool:
    return "--json" in itertools.takewhile(lambda it: it != "--", arguments)


def print_as_json(error: Error) -> None:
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


def without_passwords(message: str, arguments: Iterable[str]) -> str:
    """An error may quote an argument, such as a URL in the wrong place."""
    for argument in arguments:
        for in_userinfo, as_parameter in _PASSWORD.findall(argument):
            secret, mask = (in_userinfo, ":***@") if in_userinfo else (as_parameter, "password=***")
            for spelling in secret, repr(secret)[1:-1]:
                message = message.replace(spelling, mask)
    return message
