"""A host whose clocks stand still until they are set, and what its engines are still busy with."""

import contextlib
import math
import os
import threading
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import trio
from trio.testing import wait_all_tasks_blocked

from durafold.core.annotations import title
from durafold.core.errors import Error, UsageError
from durafold.core.handlers import Handler
from durafold.log.file.disk import Disk
from durafold.log.file.folder import Folder
from durafold.log.location import Address
from durafold.runtime.effects.claims import Shard
from durafold.runtime.effects.jobs import Job
from durafold.runtime.front_ends.wiring import Runtime
from durafold.runtime.host import Host


class _UnsyncedDisk(Disk):
    """A test's log need not outlive a power cut."""

    def begin_sync(self, fd: int, offset: int, size: int) -> None:
        pass

    def sync(self, fd: int) -> None:
        pass

    def flush(self, fd: int) -> None:
        pass

    def sync_folder(self, path: str) -> None:
        pass


class _Alarm(NamedTuple):
    at: float
    is_routine: bool
    token: trio.lowlevel.TrioToken


class VirtualHost(Host):
    disk = _UnsyncedDisk()
    longest_pause = math.inf
    is_virtual = True

    def __init__(self, origin: int, folder: str) -> None:
        self.origin = origin
        """What the wall clock shows, in microseconds, when the monotonic one shows 0."""
        self.has_hosted = False
        self._seconds = 0.0
        self._folder = folder
        self._folders: dict[int, tuple[object, str]] = {}
        self._alarms: dict[trio.CancelScope, _Alarm] = {}
        self._runtimes: list[Runtime] = []
        self._lock = threading.Lock()

    def microseconds(self) -> int:
        return self.origin + round(self._seconds * 1e6)

    def monotonic(self) -> float:
        return self._seconds

    def chance(self) -> float:
        """No jitter."""
        return 0.0

    @contextlib.contextmanager
    def move_on_at(self, deadline: float, *, is_routine: bool = False) -> Iterator[None]:
        with trio.CancelScope() as scope:
            with self._lock:
                if deadline <= self._seconds:
                    scope.cancel()
                self._alarms[scope] = _Alarm(
                    deadline, is_routine, trio.lowlevel.current_trio_token()
                )
            try:
                yield
            finally:
                with self._lock:
                    self._alarms.pop(scope, None)

    def admit(self, place: Folder | Address) -> None:
        if not isinstance(place, Folder):
            raise UsageError(
                "a log in PostgreSQL goes by the server's clock, so it can't be on virtual time: "
                "open a folder in this test, or do without `virtual_time`"
            )
        self.has_hosted = True

    @contextlib.contextmanager
    def hosting(self, runtime: Runtime) -> Iterator[None]:
        self._runtimes.append(runtime)
        try:
            yield
        finally:
            self._runtimes.remove(runtime)

    def folder_for(self, declared: object) -> str:
        with self._lock:
            fresh = os.path.join(self._folder, str(len(self._folders)))
            return self._folders.setdefault(id(declared), (declared, fresh))[1]

    def has_lost_a_loop(self) -> bool:
        """Whether a declared engine was closed by the end of its event loop, and by no call."""
        openings = [getattr(it, "_opening", None) for it, _ in list(self._folders.values())]
        return any(getattr(it, "_is_loop_ending", False) for it in openings)

    def next_alarm(self) -> float:
        with self._lock:
            return min(
                (it.at for it in self._alarms.values() if not it.is_routine), default=math.inf
            )

    def move_to(self, seconds: float) -> None:
        with self._lock:
            self._seconds = max(self._seconds, seconds)
            for scope in [it for it, alarm in self._alarms.items() if alarm.at <= self._seconds]:
                with contextlib.suppress(trio.RunFinishedError):
                    self._alarms.pop(scope).token.run_sync_soon(scope.cancel)

    def unfinished(self, is_let_run: Callable[[Handler], bool]) -> str | None:
        """What has yet to happen at this instant, if anything. Not from an event loop."""
        runtimes = list(self._runtimes)
        before = [it.ledger.view.fold.seq for it in runtimes]
        for runtime in runtimes:
            try:
                found = trio.from_thread.run(
                    _unfinished, runtime, runtimes, is_let_run, trio_token=runtime.token
                )
            except (trio.RunFinishedError, trio.Cancelled):
                found = "an engine is closing"
            if found is not None:
                return found
        # A later engine may have given work to one that had been found at rest.
        if runtimes != self._runtimes or before != [it.ledger.view.fold.seq for it in runtimes]:
            return "events keep coming"
        return None


async def _unfinished(
    runtime: Runtime, every: Collection[Runtime], is_let_run: Callable[[Handler], bool]
) -> str | None:
    ledger, effects = runtime.ledger, runtime.effects
    try:
        ledger.freshen()
    except Error as error:
        return None if ledger.view.ended else str(error)
    await wait_all_tasks_blocked()
    for job in effects.running:
        if not _is_at_rest(job, runtime, is_let_run):
            what = f"handler {title(job.handler.function)}" if job.handler else "an effect"
            return f"{what} is still running for {job.name[0]} {job.name[1]!r}"
    for shard in effects.unclaimed:
        if not any(_holds(it, shard, runtime) for it in every):
            return f"effects of {shard[0]} wait for another process"
    if effects.lending.news or effects.backlog.has_work or runtime.eraser.is_looking:
        return "the engine is still at work"
    return None


def _holds(other: Runtime, shard: Shard, asker: Runtime) -> bool:
    is_peer = other is not asker and other.ledger.store.identity() == asker.ledger.store.identity()
    return is_peer and shard in other.ledger.claims.held


def _is_at_rest(job: Job, runtime: Runtime, is_let_run: Callable[[Handler], bool]) -> bool:
    """Whether a running attempt will do nothing more until time passes or a command comes."""
    handler, lane = job.handler, job.lane
    if handler is None or job.scope is None or job.id in runtime.attempts.recording:
        return False
    has_timed_out = job.started + (handler.timeout or math.inf) <= runtime.ledger.host.monotonic()
    if (has_timed_out or job.scope.cancel_called) and not runtime.attempts.is_threaded(handler):
        return False  # It is about to end.
    if is_let_run(handler):
        return True
    if lane.spare < lane.most_spare and any(it.phase == "queued" for it in lane.queue):
        return False  # If it waits, its place is about to go to one of those.
    awaited = [name for name, jobs in runtime.effects.lending.awaited.items() if job in jobs]
    watches = [runtime.ledger.view.watches_of(name) for name in awaited]
    return bool(watches) and all(some and all(it.is_idle for it in some) for some in watches)
