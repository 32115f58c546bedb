"""One simulated process: the real engine on a simulated disk, with handlers that await orders."""

import dataclasses
import functools
import operator
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Protocol

import trio

from durafold.core.errors import LockTimeout, OutcomeUnknown, StorageError
from durafold.core.handlers import Handler
from durafold.core.values import Attempt, Effect
from durafold.runtime.front_ends.engine import Engine, open_with
from durafold.runtime.front_ends.wiring import Handlers, Options
from durafold.runtime.host import Host
from durafold.testing.audit import ROOT
from durafold.testing.disk import Crash, SimulatedDisk
from durafold.testing.drive import Drive, os_error
from durafold.testing.model import Broken, Model
from durafold.testing.world import Outcome, Result

POLL_SECONDS = 0.05
_TINY_CACHES = (2500, 1)
"""Room for an instance or two, or for none."""


class Surroundings(Protocol):
    drive: Drive
    asleep: float
    tight: bool

    def microseconds(self) -> int: ...
    def new_id(self) -> str: ...
    def tell(self, text: str) -> None: ...
    def report(self, problem: Exception) -> None: ...
    def glance(self, actor: "Actor") -> None: ...
    def writing(self, actor: "Actor", seq: int) -> None: ...
    def compacting(self, actor: "Actor", path: str) -> None: ...
    def begun(self, run: "Run") -> None: ...


class _Host(Host):
    threads = False
    segment_bytes = 1024
    save_every = 10
    poll_seconds = POLL_SECONDS

    def __init__(self, surroundings: Surroundings, disk: SimulatedDisk) -> None:
        self.disk = disk
        self._surroundings = surroundings

    def microseconds(self) -> int:
        return self._surroundings.microseconds()

    def sleep(self, seconds: float) -> None:
        """Nothing else can run meanwhile, so only the wall clock moves."""
        self._surroundings.asleep += seconds

    def caller(self) -> str:
        return ""

    def chance(self) -> float:
        return 0.0

    def new_id(self) -> str:
        return self._surroundings.new_id()


@dataclass(eq=False)
class Run:
    """An attempt that has started."""

    actor: "Actor"
    effect: Effect
    attempt: Attempt
    reply: Outcome | None = None
    """Set once it has acted on the world, while its reply is delayed."""
    _result: Result = None
    _answered: trio.Event = field(default_factory=trio.Event)

    def answer(self, result: Result) -> None:
        self._result = result
        self._answered.set()


@dataclass
class Trap:
    """What awaits the process after `calls` more I/O calls, or that many that change the disk."""

    calls: int
    only_changes: bool
    spring: Callable[[str], None]
    """Given the call, in words. It may raise Crash or OSError."""


_CHANGES = frozenset({"write", "sync", "sync_folder", "truncate", "rename", "remove"})


class Actor:
    def __init__(self, surroundings: Surroundings, number: int, serves: bool, model: Model) -> None:
        self.model = model
        """Of the version of the code that it runs."""
        self.name = f"engine {number}" + (f" ({model._title})" if model._has_upgrade else "")
        self.serves = serves
        self.disk = SimulatedDisk(surroundings.drive, self.name, number)
        self.disk.short_writes = number % 2 == 0
        self.disk.before = self._before
        self.engine: Engine | None = None
        self.runs: list[Run] = []
        self.trap: Trap | None = None
        self.unlucky = False
        """Whether its disk, or the lock, may have refused it anything."""
        self.gone = False
        self.closed = False
        """Whether it has ended in good order."""
        self._surroundings = surroundings
        self._nursery: trio.Nursery | None = None
        self._scope = trio.CancelScope()
        self._fold: object = None
        self._cache_bytes = _TINY_CACHES[number % 2]
        self._forgets = (number % 3 == 2) != surroundings.tight
        """Whether it keeps next to nothing in memory."""

    @property
    def alive(self) -> bool:
        return not (self.gone or self.disk.dead)

    async def live(self) -> None:
        model, host = self.model, _Host(self._surroundings, self.disk)
        stand_ins, reactions = map(self._stand_in, model._serving), model._reactions.values()
        handlers: Handlers = [*stand_ins, *dict.fromkeys(reactions)] if self.serves else []
        options = Options(ROOT, model.machines, handlers, host=host, run_effects=self.serves)
        if self._forgets:
            options.cache_bytes, host.short_log, host.queue_length = self._cache_bytes, 0, 1
        try:
            with self._scope:
                async with open_with(options) as self.engine, trio.open_nursery() as self._nursery:
                    self._fold = self.engine._view.fold
                    await self.engine.failed()
        except BaseException as error:
            self._explain(error)
        finally:
            self.gone, self.closed = True, not self.disk.dead
            self.disk.kill()

    def _explain(self, error: BaseException) -> None:
        if isinstance(error, BaseExceptionGroup):
            for inner in error.exceptions:
                self._explain(inner)
        elif not isinstance(error, (Exception, Crash, trio.Cancelled)):
            raise error
        elif isinstance(error, Exception) and not self.disk.dead:
            if self.excuses(error):
                self._surroundings.tell(f"{self.name} stops: {type(error).__name__}")
            else:
                broken = Broken(f"{self.name} failed with {type(error).__name__}: {error}")
                broken.__cause__ = error
                self._surroundings.report(broken)

    def excuses(self, error: Exception) -> bool:
        return self.unlucky and isinstance(error, (StorageError, OutcomeUnknown, LockTimeout))

    def has_started_over(self) -> bool:
        """Whether it has given up its fold since this was last asked, as when the table is lost."""
        assert self.engine is not None
        known, self._fold = self._fold, self.engine._view.fold
        return known is not self._fold or not self.engine._ledger.sound

    def call(self, work: Callable[[Engine], Awaitable[None]]) -> None:
        assert self._nursery is not None and self.engine is not None
        self._nursery.start_soon(work, self.engine)

    def close(self) -> None:
        self._scope.cancel()

    def kill(self) -> None:
        self.disk.kill()
        self.close()
        self.hurry()

    def hurry(self) -> None:
        """Its `close_timeout` is over."""
        if self.engine is not None:
            self.engine._runtime.closing.cancel()

    def crash_in(self, call: str) -> None:
        self._surroundings.tell(f"{self.name} is killed in {call}")
        raise Crash

    def fail_in(self, code: int, call: str) -> None:
        error, self.unlucky = os_error(code), True
        self._surroundings.tell(f"{self.name} gets {error.strerror!r} from {call}")
        raise error

    def _before(self, call: str, path: str) -> None:
        if call == "rename" and path.endswith("/base"):  # The last chance to see those events.
            self._surroundings.glance(self)
            self._surroundings.compacting(self, path)
        elif call == "rename" and path.endswith(".log") and self._is_scrubbing(path):
            self._surroundings.glance(self)
        if call == "write" and self.engine is not None and self.engine._ledger.current:
            self._surroundings.writing(self, self.engine._view.fold.seq + 1)
        if (trap := self.trap) is not None and (call in _CHANGES or not trap.only_changes):
            trap.calls -= 1
            if trap.calls < 0:
                self.trap = None
                trap.spring(f"{call} of {path.removeprefix(ROOT + '/')}")

    def _is_scrubbing(self, segment: str) -> bool:
        return any(path == segment for path, _ in self.disk.drive.files(f"{ROOT}/log"))

    def _stand_in(self, handler: Handler) -> Handler:
        async def serve(effect: Effect, attempt: Attempt) -> Result:
            if self.disk.dead:
                raise Crash
            run = Run(self, effect, attempt)
            self._surroundings.begun(run)
            self.runs.append(run)
            try:
                await run._answered.wait()
            finally:
                self.runs.remove(run)
            if isinstance(run._result, Exception):
                raise run._result
            return run._result

        serve.__annotations__["effect"] = functools.reduce(operator.or_, handler._effects)
        return dataclasses.replace(handler, function=serve)
