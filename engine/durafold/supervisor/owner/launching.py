"""How an owner is told, at its start, what it is for.

Its arguments hold what it needs to be brought back. Its standard input holds the first request,
which may have secrets, and its standard output takes the reason if it can't start.
"""

import contextlib
import glob
import hashlib
import json
import os

import msgspec

from durafold import LogMissing, UnreadableEvent, UnsupportedFormat
from durafold.os import files
from durafold.supervisor.config.plan import Settings
from durafold.supervisor.owner.model import KEY, Authority, Owner, owner
from durafold.supervisor.owner.runtimes import copies

LATER_LOG = (UnreadableEvent, UnsupportedFormat)
"""What reading the log raises once a later version has appended to it."""


class Orders(msgspec.Struct, frozen=True):
    settings: Settings
    open_files: int
    """The soft limit that children get: the user's, not the owner's raised one."""


class Superseded(Exception):
    """This process is to become the owner that the log names."""

    def __init__(self, argv: list[str]) -> None:
        self.argv = argv


def logged(data_dir: str) -> Owner:
    from durafold.reading import read  # Most runs of `up` need not import it.

    try:
        return read(data_dir, [owner], strict=True).state(owner, KEY)
    except LogMissing:
        return Owner()


def authority_of(settings: Settings, runtime: str = copies.current()) -> Authority:
    config = json.dumps(msgspec.to_builtins(settings), sort_keys=True).encode()
    return Authority(hashlib.sha256(config).hexdigest()[:24], runtime)


def owner_argv(orders: Orders, runtime: str = copies.current()) -> list[str]:
    """The data folder is to follow, for those who read `ps`."""
    return [
        *copies.argv("durafold.supervisor.owner", runtime),
        json.dumps(msgspec.to_builtins(orders)),
    ]


def record(orders: Orders) -> None:
    """Before the log names an authority, so that whoever finds it there can start its owner."""
    if copies.current():
        files.write_json(_record_of(authority_of(orders.settings)), owner_argv(orders))


def forget_earlier(authority: Authority) -> None:
    """Each config leaves a record. A later one than this may be a candidate's, and is kept."""
    with contextlib.suppress(OSError):
        recorded = os.stat(_record_of(authority)).st_mtime_ns
        for path in glob.glob(_record_of(Authority("*", authority.runtime))):
            if os.stat(path).st_mtime_ns < recorded:
                os.unlink(path)


def recorded_argv(data_dir: str, authority: Authority | None) -> list[str] | None:
    argv = authority and files.read_json(os.path.join(data_dir, _record_of(authority)))
    return argv if isinstance(argv, list) else None


def revival_argv(data_dir: str) -> list[str] | None:
    """Of the owner that the log names, or of the likeliest, which then asks the log itself."""
    try:
        return recorded_argv(data_dir, logged(data_dir).authority)
    except LATER_LOG:
        if (argv := later_argv(data_dir)) is None:
            raise
        return argv


def later_argv(data_dir: str, runtime: str = copies.current()) -> list[str] | None:
    """For when the log can't say: of the owner that was recorded last, unless it has `runtime`."""
    records = glob.glob(_record_of(Authority("*", "*")), root_dir=data_dir)
    with contextlib.suppress(OSError, ValueError):
        last = max(records, key=lambda it: os.stat(os.path.join(data_dir, it)).st_mtime_ns)
        argv = files.read_json(os.path.join(data_dir, last))
        if os.path.dirname(last) != copies.folder(runtime) and isinstance(argv, list):
            return argv
    return None


def _record_of(authority: Authority) -> str:
    return f"{copies.folder(authority.runtime)}/owner-{authority.config}.json"
