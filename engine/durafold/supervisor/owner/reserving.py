"""Keeps the room that `stop` and `down` need on a full disk."""

import contextlib
import os
from collections.abc import Iterator

import trio

from durafold import DiskFull, Engine
from durafold.supervisor import layout
from durafold.supervisor.guardian import reserve
from durafold.supervisor.owner.model import KEY, owner
from durafold.supervisor.process.model import process
from durafold.toolkit import Headroom

_STOPS = ("stop", "down", "scale", "signal", "instance.park")
_STARTS = ("up", "scale", "adopt", "deploy", "rollback")
_MIB = 1 << 20
_BYTES_PER_PROCESS = 12 << 10
"""The events of a stop take 4 KiB, and 6 with hooks and descendants. The room is renewed only when
a quarter of it is gone."""
_PAUSE = 1.0


class LogHeadroom(Headroom):
    def has_room(self, size: int) -> bool:
        return reserve.has_room(layout.RUN, size)

    def is_disk_full(self) -> bool:
        """What the reserve has just let go of does not count: it may be gone in a moment."""
        return reserve.is_spent() or _is_full()


class Reserve:
    """The room is in two places: in the reserve, and past the end of the log's last file.

    What the reserve lets go of can be taken by any program, such as the one that filled the disk.
    What is allocated to the log can't, but it serves no other file, and no later one of the log.
    """

    def __init__(self, engine: Engine, headroom: Headroom) -> None:
        self._engine = engine
        self._headroom = headroom
        self._counted = (-1, 0)
        """A `seq`, and the number of processes at it."""
        self._stops = 0

    @contextlib.contextmanager
    def serving(self, command: object) -> Iterator[None]:
        """Wraps the handling of a request, whose tag is `command`."""
        if command == "restart" and _is_full():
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
            self._headroom.size = self._need()
            self._headroom.allocate()

    async def keep(self) -> None:
        try:
            while True:
                need = self._headroom.size = self._need()
                if self._is_needed() and not reserve.has_room(layout.RUN, 4 * need):
                    self._make_room()
                else:
                    self._headroom.allocate()
                    reserve.fill(4 * need)
                await trio.sleep(_PAUSE)
        finally:
            self._headroom.size = 0
            if self._engine.state(owner, KEY).phase == "down":
                reserve.release()

    def _is_needed(self) -> bool:
        state = self._engine.state(owner, KEY)
        return self._stops > 0 or state.phase != "up" or not state.linked

    def _need(self) -> int:
        """For stopping every process, in whole MiB."""
        if (seq := self._engine.seq) != self._counted[0]:
            self._counted = seq, len(self._engine.states(process))
        return _MIB * (1 + self._counted[1] * _BYTES_PER_PROCESS // _MIB)

    def _make_room(self) -> None:
        reserve.make_room()
        self._headroom.allocate(self._need() // 2)


def _is_full() -> bool:
    return os.path.isdir(layout.RUN) and not reserve.has_room(layout.RUN)
