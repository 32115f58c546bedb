"""Keeps the room that `stop` and `down` need on a full disk."""

import contextlib
import ctypes
import errno
import os
from collections.abc import Iterator

import trio

from durafold import DiskFull, Engine
from durafold.log.file.disk import Disk
from durafold.log.file.folder import Folder
from durafold.runtime.host import Host
from durafold.supervisor import layout
from durafold.supervisor.guardian import reserve
from durafold.supervisor.owner.model import KEY, owner
from durafold.supervisor.process.model import process

_STOPS = ("stop", "down", "scale", "signal", "instance.park")
_STARTS = ("up", "scale", "adopt", "deploy", "rollback")
_MIB = 1 << 20
_BYTES_PER_PROCESS = 12 << 10
"""The events of a stop take 4 KiB, and 6 with hooks and descendants. The room is renewed only when
a quarter of it is gone."""
_FALLOC_FL_KEEP_SIZE = 1
_PAUSE = 1.0


class _Disk(Disk):
    def __init__(self) -> None:
        self.room = 0
        """What is to be kept past the end of the log's last file."""
        self._log = Folder(Disk(), ".")
        self._can_allocate = True

    def truncate(self, fd: int, size: int) -> None:
        """That gives up the room, as when a file is sealed and the next begun."""
        super().truncate(fd, size)
        if self.room:
            self.allocate_ahead(self.room)

    def is_short_of_room(self) -> bool:
        """What the reserve has just let go of does not count: it may be gone in a moment."""
        return reserve.is_spent() or (
            os.path.isdir(layout.RUN) and not reserve.has_room(layout.RUN)
        )

    def allocate_ahead(self, size: int) -> None:
        """The file's size and content stay as they are. Not every file system can do it."""
        with contextlib.suppress(OSError, ValueError):
            file = os.open(self._log.path(max(self._log.numbers())), os.O_WRONLY)
            try:
                found = os.fstat(file)
                lacking = found.st_size + size - found.st_blocks * 512
                worth_it = self._can_allocate and lacking > size // 4
                if worth_it and reserve.has_room(layout.RUN, lacking):
                    self._can_allocate = _fallocate(file, found.st_size, size) != errno.EOPNOTSUPP
            finally:
                os.close(file)


class ReservingHost(Host):
    """Its log stays in its last file while the disk is full, since that file has the room."""

    disk: _Disk = _Disk()


class Reserve:
    """The room is in two places: in the reserve, and past the end of the log's last file.

    What the reserve lets go of can be taken by any program, such as the one that filled the disk.
    What is allocated to the log can't, but it serves no other file, and no later one of the log.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._disk = ReservingHost.disk
        self._stops = 0

    @contextlib.contextmanager
    def serving(self, command: object) -> Iterator[None]:
        """Wraps the handling of a request, whose tag is `command`."""
        if command == "restart" and os.path.isdir(layout.RUN) and not reserve.has_room(layout.RUN):
            raise DiskFull(
                "the disk is full, so it could be stopped but not started again. Nothing was done: "
                "free some space and try again"
            )
        if is_stop := command in _STOPS:
            self._make_room()
        self._stops += is_stop
        try:
            yield
        finally:
            self._stops -= is_stop
        if command in _STARTS:  # Before the answer, since the disk may be full a moment later.
            self._disk.room = self._need()
            self._disk.allocate_ahead(self._disk.room)

    async def keep(self) -> None:
        try:
            while True:
                need = self._disk.room = self._need()
                if self._is_needed() and not reserve.has_room(layout.RUN, 4 * need):
                    self._make_room()
                else:
                    self._disk.allocate_ahead(need)
                    reserve.fill(4 * need)
                await trio.sleep(_PAUSE)
        finally:
            self._disk.room = 0
            if self._engine.state(owner, KEY).phase == "down":
                reserve.release()

    def _is_needed(self) -> bool:
        state = self._engine.state(owner, KEY)
        return self._stops > 0 or state.phase != "up" or not state.linked

    def _need(self) -> int:
        """For stopping every process, in whole MiB."""
        return _MIB * (1 + len(self._engine.states(process)) * _BYTES_PER_PROCESS // _MIB)

    def _make_room(self) -> None:
        reserve.make_room()
        self._disk.allocate_ahead(self._need() // 2)


def _fallocate(file: int, offset: int, size: int) -> int:
    """The error's number, or 0."""
    libc = ctypes.CDLL(None, use_errno=True)
    function = getattr(libc, "fallocate64", None) or libc.fallocate  # musl has only the second.
    failed = function(file, _FALLOC_FL_KEEP_SIZE, ctypes.c_int64(offset), ctypes.c_int64(size))
    return ctypes.get_errno() if failed else 0
