"""What an engine takes from its surroundings: the seam at which a simulation replaces them."""

import os
import random
import sys
import time
from contextlib import AbstractContextManager, nullcontext
from threading import Thread
from typing import TYPE_CHECKING, ClassVar
from weakref import WeakSet

import trio

from durafold.log.file.disk import Disk
from durafold.log.file.store import SEGMENT_BYTES
from durafold.log.table.opening import SHORT_LOG

if TYPE_CHECKING:
    from durafold.log.file.folder import Folder
    from durafold.log.location import Address
    from durafold.runtime.front_ends.wiring import Runtime


class Host:
    is_virtual = False
    stand_in: ClassVar["Host | None"] = None
    """While there is one, it is the host of each engine that is opened without another."""
    left_behind: ClassVar["WeakSet[Thread]"] = WeakSet()
    """The threads that started while there was a stand-in, and ran on after it."""

    disk = Disk()
    threads = True
    """Without threads, slow work and plain handlers run on the event loop."""
    segment_bytes = SEGMENT_BYTES
    save_every = 10_000
    """The fewest events between two savings of the table. A tenth of it is worth one at close."""
    short_log = SHORT_LOG
    """With no more events than this, new code replays the log as it opens."""
    queue_length = 512
    """The most instances that wait in memory for their effects of one class, in one shard."""
    waits_in_memory = 10_000
    """Of the reads that waiting reactions have made, on a folder."""
    poll_seconds = 0.05
    """Between looks at what other processes have done, unless the log has gone quiet."""
    longest_pause = 30.0
    """Of a wait for a rate, in case the wall clock jumps forward."""

    _random = random.SystemRandom()

    def microseconds(self) -> int:
        return time.time_ns() // 1000

    def monotonic(self) -> float:
        """The clock of timers, backoffs, rates and handlers' timeouts. Waits for locks, for other
        processes and for closing go by trio's."""
        return trio.current_time()

    def move_on_at(
        self, deadline: float, *, is_routine: bool = False
    ) -> AbstractContextManager[object]:
        """By `monotonic`. A routine deadline is that of a look which may as well come later."""
        return trio.CancelScope(deadline=deadline)

    def admit(self, place: "Folder | Address") -> None:
        """Raises if an engine of this host can't have its log there."""

    def hosting(self, runtime: "Runtime") -> AbstractContextManager[object]:
        """Around the time for which an engine is open."""
        return nullcontext()

    def folder_for(self, declared: object) -> str | None:
        """Where a declared engine is to keep its log, in place of its own location."""
        return None

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def caller(self) -> str:
        """The cause of a command that was given none. A program's arguments may be secret."""
        program = os.path.basename(sys.argv[0]) if sys.argv else ""
        if program == "__main__.py":
            program = os.path.basename(os.path.dirname(sys.argv[0]))
        if program in ("", "-", "-c") or not program.isprintable():
            program = "python"
        return f"{program} by pid {os.getpid()}, uid {os.geteuid()}"

    def chance(self) -> float:
        return self._random.random()

    def random_bytes(self, size: int) -> bytes:
        return os.urandom(size)

    def new_id(self) -> str:
        """A version 4 UUID, in a fifth of the time that the uuid module takes."""
        h = self.random_bytes(16).hex()
        return f"{h[:8]}-{h[8:12]}-4{h[13:16]}-{'89ab'[int(h[16], 16) & 3]}{h[17:20]}-{h[20:]}"
