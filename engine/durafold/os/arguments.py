"""Checks the paths and commands that callers pass, before anything is recorded or acquired."""

import os
from collections.abc import Mapping, Sequence

from durafold import UsageError
from durafold.toolkit import check_name

Path = str | os.PathLike[str]


def check_streams(streams: Sequence[object]) -> None:
    for name, stream in zip(("stdin", "stdout", "stderr"), streams, strict=True):
        try:
            if not (stream is None or type(stream) is int):
                stream.fileno()  # type: ignore[attr-defined]
        except (AttributeError, OSError, ValueError):
            raise UsageError(
                f"{name} must be an open file, a descriptor, subprocess.PIPE or "
                f"subprocess.DEVNULL, and this {type(stream).__name__} is not"
            ) from None


def encode_command(
    argv: Sequence[Path], env: Mapping[str, str]
) -> tuple[list[bytes], dict[bytes, bytes]]:
    # An iterator would be empty for whoever reads it next.
    listed = isinstance(argv, Sequence) and not isinstance(argv, (str, bytes))
    try:
        words = [os.fsencode(word) for word in argv] if listed else []
        variables = {os.fsencode(name): os.fsencode(value) for name, value in env.items()}
    except (TypeError, AttributeError, UnicodeError):
        raise UsageError("a command's words and its environment must be text") from None
    if not (words and words[0]):
        raise UsageError("a command must be a list of words, such as ['sleep', '60']")
    if any(b"\0" in text for text in (*words, *variables, *variables.values())):
        raise UsageError("a command and its environment can't hold a NUL character")
    if any(not name or b"=" in name for name in variables):
        raise UsageError("the name of an environment variable can't be empty or hold '='")
    return words, variables


def resolve(path: Path) -> str:
    """Absolute, and with no symlink in it but perhaps the last name, which is never followed."""
    above, name = os.path.split(path_text("a path", path).rstrip("/"))
    if name in ("", ".", ".."):
        raise UsageError(f"the path {os.fspath(path)!r} must end in a name")
    return check_name("a path", os.path.join(os.path.realpath(above), name))


def path_text(what: str, path: Path) -> str:
    text = check_name(what, os.fspath(path) if isinstance(path, os.PathLike) else path)
    if "\0" in text:
        raise UsageError(f"{what} can't hold a NUL character")
    return text
