"""How captured output lies on disk. The guardian writes it, and anyone may read it.

    output/NAME/horizon                    how far retention has dropped each stream
    output/NAME/GENERATION/stdout.N        a segment: the stream's bytes from offset N on
    output/NAME/GENERATION/stdout.N.times  when they were captured
    output/NAME/GENERATION/stdout.N.dropped  from where up to N a full disk cost the bytes
    output/NAME/GENERATION/stdout.spool    the spool's index
    output/NAME/GENERATION/unattended      there if its last bytes may have been lost

Offsets never start again, so whatever is missing shows as a hole before the next segment.

Retention drops about a sixteenth of the limit at a time, and counts each file as 4 KiB more than
its size. A line's time is when the guardian captured its end, to within 5 ms, so what waited in a
pipe or in an adopted process's file has a later time than its writing.

An adopted process's files are copied from their first byte, and again from the start if they are
truncated. On a full disk that copying waits, and loses nothing. If stdout and stderr are one file,
all of it counts as stdout.
"""

import contextlib
import os
import re
import struct
from typing import NamedTuple

from durafold.os import files
from durafold.supervisor import layout

DEFAULT_LIMIT = 256 << 20
SMALLEST_LIMIT = 1 << 20
SETTINGS = f"{layout.SPECS}/output.settings"
"""The config's word on output. It may hold a token, so it lives with the launch specs."""

STAMP = struct.Struct("<Qd")
"""An offset in the stream, and the time at which the bytes from there on were captured."""
TIMES = ".times"
DROPPED = ".dropped"
HORIZON = "horizon"
UNATTENDED = "unattended"
_DROP_NOTE = re.compile(r"(\w+)\.dropped\.([0-9]+)-([0-9]+)")


class Place(NamedTuple):
    """A point in one stream of a process, across its generations."""

    generation: int
    offset: int


def listing(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []


def _numbers(names: list[str]) -> list[int]:
    return sorted(int(name) for name in names if name.isascii() and name.isdecimal())


def generations(process_folder: str) -> list[int]:
    return _numbers(listing(process_folder))


def starts(folder: str, stream: str) -> list[int]:
    """The offsets at which the stream's segments begin, in order."""
    prefix = f"{stream}."
    return _numbers([it.removeprefix(prefix) for it in listing(folder) if it.startswith(prefix)])


def path(folder: str, stream: str, start: int) -> str:
    return f"{folder}/{stream}.{start}"


def dropped_from(file: str) -> int | None:
    """Where the gap before that segment begins, if a full disk was its cause."""
    start = files.read_json(file + DROPPED)
    return start if isinstance(start, int) else None


def horizon(process_folder: str) -> dict[str, Place]:
    """For each stream that retention has cut, the place before which it has dropped everything."""
    try:
        stored = files.read_json(f"{process_folder}/{HORIZON}") or {}
        return {stream: Place(*map(int, stored[stream])) for stream in stored}
    except (TypeError, ValueError, NotADirectoryError):
        return {}


def configured_name(key: str) -> str:
    """The name in the config of a process such as `worker:v2#0`. A job has none."""
    return "" if "@" in key else re.split("[#:]", key)[0]


def _drop_notes(folder: str) -> dict[str, tuple[int, int]]:
    found = filter(None, map(_DROP_NOTE.fullmatch, listing(folder)))
    return {it[1]: (int(it[2]), int(it[3])) for it in found}


def dropping(data_dir: str, generation_id: str) -> int:
    """How many bytes of a generation's output were dropped since the disk last took any."""
    with contextlib.suppress(OSError):
        notes = _drop_notes(os.path.join(data_dir, layout.child_folder(generation_id)))
        return sum(end - start for start, end in notes.values())
    return 0


class DropNote:
    """The range of one stream that is being dropped. It is empty while the disk takes output.

    It needs no space: it is the name of an empty file beside the stream's FIFO,
    `stdout.dropped.START-END`, which is renamed as the range grows. So a new guardian goes on
    counting, and `status` can tell.
    """

    def __init__(self, folder: str, stream: str) -> None:
        self._stem = f"{folder}/{stream}.dropped"
        self.start, self.end = _drop_notes(folder).get(stream, (0, 0))
        self._path = f"{self._stem}.{self.start}-{self.end}"
        self.set(self.start, self.end)  # Now, while there is an inode to be had.

    @property
    def size(self) -> int:
        return self.end - self.start

    def set(self, start: int, end: int) -> None:
        self.start, self.end = start, end
        path = f"{self._stem}.{start}-{end}"
        with contextlib.suppress(OSError):  # Then it is still known while this process lives.
            try:
                os.rename(self._path, path)
            except FileNotFoundError:
                os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))
            self._path = path
