"""Output that the disk refuses is dropped. This notes how much, without needing any space.

The note is the name of an empty file beside the stream's FIFO, `stdout.dropped.START-END`, which
is renamed as the range grows. So a new guardian goes on counting, and `status` can tell.
"""

import contextlib
import os
import re

from durafold.supervisor import layout
from durafold.supervisor.output import segments

_NOTE = re.compile(r"(\w+)\.dropped\.([0-9]+)-([0-9]+)")


def _notes(folder: str) -> dict[str, tuple[int, int]]:
    found = filter(None, map(_NOTE.fullmatch, segments.listing(folder)))
    return {it[1]: (int(it[2]), int(it[3])) for it in found}


def under_way(data_dir: str, generation_id: str) -> int:
    """How many bytes of a generation's output were dropped since the disk last took any."""
    with contextlib.suppress(OSError):
        notes = _notes(os.path.join(data_dir, layout.child_folder(generation_id)))
        return sum(end - start for start, end in notes.values())
    return 0


class Note:
    """The range of one stream that is being dropped. It is empty while the disk takes output."""

    def __init__(self, folder: str, stream: str) -> None:
        self._stem = f"{folder}/{stream}.dropped"
        self.start, self.end = _notes(folder).get(stream, (0, 0))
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
