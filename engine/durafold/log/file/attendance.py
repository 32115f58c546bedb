"""Which revisions have an engine open on a folder, and since when the others have none.

Such engines share an flock on a file in locks/, and write the time into it now and then, for after
their death. Nothing is synced: after a power cut, all of them have been away.
"""

import contextlib
import os
import re
from collections.abc import Collection

from durafold.log.file.disk import opened, write_all
from durafold.log.file.folder import Folder
from durafold.log.revisions import LONGEST_ABSENCE, Attendance, Presence

_NAME = re.compile(r"revision-(\d+)-(worker|sender)-(.+)")
_TIME_BYTES = 20
_TRIES = 1000
"""To take the shared lock. Only a look at the file is in the way, for a few system calls."""


def _path(folder: Folder, presence: Presence) -> str:
    role = "worker" if presence.handlers else "sender"
    return f"{folder.locks}/revision-{presence.revision}-{role}-{presence.machine}"


def attendance(folder: Folder, now: int) -> Attendance:
    """Two looks at once may each take the other for an engine, which only makes them wait."""
    disk, found = folder.disk, {}
    try:
        names = disk.list(folder.locks)
    except FileNotFoundError:
        return {}
    for name in filter(None, map(_NAME.fullmatch, sorted(names))):
        presence = Presence(name[3], int(name[1]), name[2] == "worker")
        with contextlib.suppress(FileNotFoundError), opened(disk, _path(folder, presence)) as fd:
            if not disk.try_lock(fd):
                found[presence] = 0.0
                continue
            disk.unlock(fd)
            seen = disk.read(fd, _TIME_BYTES, 0)
            # After the clock was set back, it has been away for at least that long.
            away = abs(now - int(seen)) / 1e6 if seen.isdigit() else LONGEST_ABSENCE
            found[presence] = max(away, 1e-6)
    return found


class Attending:
    """This engine's part."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._files: dict[Presence, tuple[int, int]] = {}
        """The descriptor and the inode."""

    @property
    def has_begun(self) -> bool:
        return bool(self._files)

    def note(self, here: Collection[Presence], now: int) -> None:
        disk = self._folder.disk
        if not self.has_begun:
            self._forget_the_long_gone(now)
        for presence in here:
            fd = self._hold(presence)
            with contextlib.suppress(OSError):  # On a full disk, the lock has to do.
                write_all(disk, fd, b"%0*d" % (_TIME_BYTES, now), 0)

    def _hold(self, presence: Presence) -> int:
        disk, path = self._folder.disk, _path(self._folder, presence)
        if held := self._files.get(presence):
            with contextlib.suppress(FileNotFoundError):
                if disk.stat(path).st_ino == held[1]:
                    return held[0]
            disk.close(self._files.pop(presence)[0])
        with contextlib.suppress(FileExistsError):
            disk.make_folder(self._folder.locks)
        fd = disk.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW)
        try:
            if not any(disk.try_lock(fd, shared=True) for _ in range(_TRIES)):
                raise BlockingIOError(0, "another process keeps looking at it", path)
            self._files[presence] = (fd, disk.stat(fd).st_ino)
        except BaseException:
            disk.close(fd)
            raise
        return fd

    def _forget_the_long_gone(self, now: int) -> None:
        for presence, away in attendance(self._folder, now).items():
            if away > LONGEST_ABSENCE:
                with contextlib.suppress(OSError):
                    self._folder.disk.remove(_path(self._folder, presence))

    def close(self) -> None:
        while self._files:
            fd = self._files.popitem()[1][0]
            self._folder.disk.unlock(fd)  # Closing is not enough while a child is being spawned.
            self._folder.disk.close(fd)
