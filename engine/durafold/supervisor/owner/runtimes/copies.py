"""The copies of durafold that owner, guardian and proxy run from, each named by its digest.

Whoever needs a copy holds a shared lock on its folder, and a copy that nobody holds may be pruned.
The guardian imports this module, so it keeps to the standard library.
"""

import contextlib
import fcntl
import os
import re
import sys

from durafold.os import files

FOLDER = "runtimes"
STAMP = "boot-id"
"""In each copy: the boot in which it was made."""
VERSION = "version.json"
"""In each copy: the version of durafold, or null. A later one may have to know its quirks."""
ORIGIN = "origin.json"
"""In each copy: the `sys.path` of the last `up`."""

_OURS = re.compile(r"[0-9a-f]{24}(\.[0-9a-f]{12})?")  # The data folder may be the user's own.
_ROOT = os.path.abspath(os.path.join(__file__, "../../../../.."))
_CURRENT = os.path.basename(_ROOT) if _OURS.fullmatch(os.path.basename(_ROOT)) else ""


def current() -> str:
    """The digest of the copy that this process runs from; empty if it runs from no copy."""
    return _CURRENT


def folder(digest: str) -> str:
    return f"{FOLDER}/{digest}"


def interpreter() -> str:
    """The Python that a virtual environment was made from, which outlasts it."""
    return os.path.realpath(getattr(sys, "_base_executable", None) or sys.executable)


def argv(module: str, digest: str = _CURRENT) -> list[str]:
    """Like `python -m`. It is to be run in the data folder, wherever that is by then."""
    if not digest:
        return [sys.executable, "-P", "-m", module]
    return [*script("system/boot.py", digest), module]


def script(name: str, digest: str = _CURRENT) -> list[str]:
    """Runs a file of the package with nothing but the standard library on its path.

    The columns in tracebacks take over 1 MiB. The option is one word, since a guardian takes the
    first word without a dash for the script.
    """
    root = folder(digest) if digest else _ROOT
    return [interpreter(), "-I", "-S", "-Xno_debug_ranges", f"{root}/durafold/{name}"]


def hold(path: str) -> int | None:
    """Keeps a copy from being pruned until the descriptor is closed. None if it is not there."""
    try:
        held = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    except FileNotFoundError:
        return None
    fcntl.flock(held, fcntl.LOCK_SH)
    with contextlib.suppress(FileNotFoundError):
        if os.path.samestat(os.fstat(held), os.stat(path)):
            return held
    os.close(held)
    return None


def hold_current() -> None:
    """For the rest of this process's life."""
    if _CURRENT:
        hold(_ROOT)


def reach_origin() -> None:
    """Lets a user's code import what was installed beside durafold, for as long as it is there."""
    if _CURRENT:
        origin = files.read_json(f"{folder(_CURRENT)}/{ORIGIN}") or ()
        sys.path += [entry for entry in origin if entry not in sys.path]


def scratch_name(path: str) -> str:
    """For a copy that is being made or removed."""
    return f"{os.path.splitext(path)[0]}.{os.urandom(6).hex()}"


def others() -> list[str]:
    """The folders of all copies but the current one, unfinished ones included."""
    try:
        names = os.listdir(FOLDER)
    except OSError:
        return []
    return [folder(name) for name in names if name != _CURRENT and _OURS.fullmatch(name)]


def prune(path: str) -> None:
    """Removes a copy unless it is held. It loses its name first, so none is ever half there."""
    import shutil  # Only the owner pays for it.

    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        held = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        stack.callback(os.close, held)
        fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.path.samestat(os.fstat(held), os.stat(path)):
            os.rename(path, doomed := scratch_name(path))
            shutil.rmtree(doomed)
