"""One history in the making: engines, a drive, a clock and a world, checked after every step."""

import contextlib
import logging
import math
import os
import random
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any, TypeVar

import trio
import trio.testing
from trio._core import _run as scheduler

from durafold.core.errors import Error, LimitExceeded, MachineFault, UnstorableEvent
from durafold.runtime.front_ends.wiring import ROLLBACK_AFTER
from durafold.testing import phrases
from durafold.testing.actor import Actor, Run
from durafold.testing.audit import Audit, commits, read_all, source_on
from durafold.testing.canonical import EPOCH, simulated_id
from durafold.testing.counterexample import Counterexample, Step
from durafold.testing.disk import SimulatedDisk
from durafold.testing.drive import Drive
from durafold.testing.model import Broken, Commit, Model
from durafold.testing.readings import UpgradeWitness
from durafold.testing.remains import Remains
from durafold.testing.witness import Witness
from durafold.testing.world import Scene

T = TypeVar("T")

MACHINE_FAULTS = (MachineFault, UnstorableEvent, LimitExceeded)

_UNNOTED_SECONDS = 4.0
"""An engine that is killed may have last noted its presence this long before."""

_RELOADING_SECONDS = 10.0
"""Within this an engine has the states of a base that other code made, long before it can lead."""

_MOST_STARTS, _RETRY_SECONDS = 3, 0.002

_LAST_SECOND = 100 * 365 * 86400
"""Far beyond this a float can't tell a poll's end from its start, and an engine would spin."""


def pick(options: Sequence[T], choice: int) -> T:
    return options[choice % len(options)]


class Simulation:
    def __init__(
        self, model: Model, clock: trio.testing.MockClock, nursery: trio.Nursery, tight: bool
    ) -> None:
        self.model = model
        self.tight = tight
        """Whether the first engine has little memory, and two in three do. Otherwise one does."""
        self.clock = clock
        self.asleep = 0.0
        """The seconds that the wall clock has run and the monotonic one has not."""
        self.drive = Drive()
        self.world = model.world.initial
        self.witness = UpgradeWitness(model) if model._has_upgrade else Witness(model)
        self.deployed = model
        """The version of the code that an engine is restarted with."""
        self.upgraded = False
        """Whether new code has been started."""
        self._new_until = -math.inf
        """Until when new code that has gone still leads, for certain."""
        self._boot = 0
        self._compactions: dict[int, tuple[Model, bool]] = {}
        """By the inode of each base, its maker and whether new code led."""
        self._bases: dict[int, tuple[int, int]] = {0: (0, 0)}
        """By the inode of each, that of the compaction which it stems from, and its `seq`."""
        self._based_at = 0.0
        self._base = (0, "")
        """The inode of the one in force, and its path."""
        self.actors: list[Actor] = []
        self.lock_holder: SimulatedDisk | None = None
        """A process that is suspended while it has the log's lock."""
        self.sent: list[tuple[Commit, str]] = []
        """With the command_id of each."""
        self.answers: list[Callable[[], None]] = []
        """Each looks up in the log what a caller has been told in this step."""
        self.afterwards: list[Callable[[], None]] = []
        """What to do once this step has come to rest."""
        self.if_accepted: dict[str, Callable[[], None]] = {}
        """By the cause of a send: how the world changes along with it."""
        self.steps: list[Step] = []
        self._audit = Audit(model, self.drive, self.witness)
        self.remains = Remains(self.drive, self.witness)
        self._nursery = nursery
        self._ids = self._actors = 0
        self._problem: Exception | None = None
        self._own_causes: set[str] = set()
        """Of the commits that the only process has made since it became the only one."""
        self._judged: tuple[int, Any, float] | None = None

    @property
    def obstructed(self) -> bool:
        return self.drive.capacity is not None or self.locked

    @property
    def locked(self) -> bool:
        return self.lock_holder is not None and not self.lock_holder.dead

    def microseconds(self) -> int:
        return EPOCH * 10**6 + round(self.elapsed * 1e6)

    @property
    def elapsed(self) -> float:
        return self.clock.current_time() + self.asleep

    def can_reach(self, seconds: float) -> bool:
        """Whether the clock can go on for so long."""
        return self.elapsed + seconds <= _LAST_SECOND

    def turns(self) -> list[float]:
        """Seconds until each engine that is trying suspects singly starts the next."""
        runtimes = [actor.engine._runtime for actor in self.engines() if actor.engine]
        ends = [it.deaths.deadline for it in runtimes if it.deaths.suspects or it.deaths.exclusive]
        return [max(it - self.clock.current_time(), 0.0) for it in ends if it < math.inf]

    def new_id(self) -> str:
        self._ids += 1
        return simulated_id(self._ids)

    @property
    def readings(self) -> UpgradeWitness:
        assert isinstance(self.witness, UpgradeWitness)
        return self.witness

    def scene(self, version: Model | None = None) -> Scene[Any]:
        version, now = version or self.deployed, self.microseconds() / 1e6
        if not version._has_upgrade:
            return version._scene(dict(self.witness.states), self.world, now)
        twin, current = version._versions[not version._is_new], self.readings.current
        ours, theirs = (dict(current[it].states) for it in (version, twin))
        return version._scene(ours, self.world, now, theirs)

    def new_leads(self) -> bool:
        """For certain. An engine notes its presence only now and then, and not durably."""
        if self._boot != self.drive.boot:
            self._boot, self._new_until = self.drive.boot, -math.inf
        for actor in self.engines():
            if actor.model._is_new and actor.engine and actor.engine._ledger.ranks.settled:
                return True
        return self.elapsed < self._new_until

    def _note_presence(self) -> None:
        """Once every engine has had its turn at this time."""
        new = [it for it in self.engines() if it.model._is_new and it.engine]
        if any(it.engine and it.engine._ledger.ranks.settled for it in new) and self.new_leads():
            sound = not any(it.unlucky or it.trap for it in new)
            self._new_until = self.elapsed + ROLLBACK_AFTER - _UNNOTED_SECONDS if sound else -1.0

    def writing(self, actor: Actor, seq: int) -> None:
        if self.model._has_upgrade:
            self.readings.writing(seq, actor.model, actor.model._is_new or self.new_leads())

    def compacting(self, actor: Actor, path: str) -> None:
        if self.model._has_upgrade:
            with self.reporting():
                self._base = (self._base[0], path)
                for name, file in self.drive.files(os.path.dirname(path)):
                    if name != path and file.inode not in self._compactions:
                        self._compactions[file.inode] = (actor.model, self.new_leads())

    def _follow_base(self) -> None:
        known, path = self._base
        try:
            inode = self.drive.find(path).inode if path else 0
        except FileNotFoundError:
            inode = 0
        if inode != known:
            self._base, base = (inode, path), source_on(self.drive).base()
            self._based_at = self.clock.current_time()
            seq, before = base.seq if base else 0, self._bases[known]
            is_scrubbed = seq == before[1]
            origin, _ = self._bases.setdefault(inode, before if is_scrubbed else (inode, seq))
            maker, new_leads = self._compactions.get(origin, (self.model, False))
            self.readings.compacted(origin, seq, maker, new_leads, self.upgraded)

    def cause(self) -> str:
        """For what the step that was last told commits."""
        return f"step {len(self.steps)}"

    def through(self, actor: Actor) -> str:
        return f", through {actor.name}" if len(self.actors) > 1 else ""

    def tell(self, text: str) -> None:
        self.steps.append(Step(text, [], self.world))

    def report(self, problem: Exception) -> None:
        """For code that runs inside an engine, where raising would only fail an attempt."""
        self._problem = self._problem or problem

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        try:
            yield
        except Exception as problem:
            self.report(problem)

    def counterexample(self, broken: Broken) -> Counterexample:
        found = Counterexample(self.model, str(broken), self.steps, self.scene())
        found.__cause__ = broken.__cause__
        return found

    def engines(self) -> list[Actor]:
        return [actor for actor in self.actors if actor.alive and actor.engine is not None]

    def runs(self) -> list[Run]:
        runs = [run for actor in self.engines() for run in actor.runs]
        return sorted(runs, key=lambda run: run.attempt.idempotency_key)

    def start(self, serves: bool, version: Model | None = None) -> Actor:
        version = version or self.deployed
        self.upgraded |= version._is_new
        self._actors += 1
        self._own_causes.clear()
        actor = Actor(self, self._actors, serves, version)
        actor.unlucky = self.obstructed
        self.actors.append(actor)
        self._nursery.start_soon(actor.live)
        return actor

    def glance(self, actor: Actor) -> None:
        with self.reporting():
            self._follow(actor)

    def begun(self, run: Run) -> None:
        with self.reporting():
            key, title = run.attempt.idempotency_key, phrases.running(run.effect, run.attempt)
            self._follow(run.actor, f"{title} has started, but ")
            for other in self.runs():
                if other.attempt.idempotency_key == key:
                    raise Broken(f"{title} runs twice at once")
            own = self.witness.causes.get(key) in self._own_causes
            self.witness.check_attempt(run.effect, run.attempt, own and not run.actor.unlucky)
            if self.model._has_upgrade and run.actor.engine is not None:
                seq, version = run.actor.engine._view.fold.seq, run.actor.model
                self.readings.check_start(version, run.effect, run.attempt, seq, self.new_leads())
            self.commits_as(f"effect:{key}")

    def commits_as(self, cause: str) -> None:
        if len(self.actors) == 1:
            self._own_causes.add(cause)

    def read(self) -> None:
        """As `durafold tail` would, on the drive itself."""
        try:
            start, entries = read_all(source_on(self.drive))
        except Error as error:
            raise Broken(f"a reader fails: {error}") from error
        self._advance(start + len(entries), "a reader")
        self._audit.compare(start, entries, "what a reader got")

    def _follow(self, actor: Actor, preface: str = "") -> None:
        if actor.engine is not None:
            self._advance(actor.engine._view.fold.seq, preface + actor.name)

    def _advance(self, seq: int, who: str) -> None:
        self._follow_base()
        for commit in commits(self._audit.durable_after(seq, who)):
            self.steps[-1].entries.extend(commit)
            self.accept(commit[0].cause)
            self.witness.see(commit)
            self.judge()

    def accept(self, cause: str) -> None:
        if (happen := self.if_accepted.pop(cause, None)) is not None:
            happen()

    def judge(self) -> None:
        moment = (self.witness.seq, self.world, self.elapsed)
        if moment != self._judged:
            self._judged = moment
            self.model._judge(self.scene())

    async def rest(self) -> None:
        """Let every engine do all that it can without time passing, then check everything."""
        await self._run_engines()
        while self.afterwards:
            self._check()
            self.afterwards.pop()()
            await self._run_engines()
        self._check()

    async def _run_engines(self) -> None:
        """A commit that meets a lost table is decided again after a pause. That is part of its
        step, or a change of the world would be parted from its commands."""
        await trio.testing.wait_all_tasks_blocked()
        for _ in range(_MOST_STARTS):
            if self.locked or not [it for it in self.engines() if it.has_started_over()]:
                return
            self.clock.jump(_RETRY_SECONDS)
            await trio.testing.wait_all_tasks_blocked()

    def _check(self) -> None:
        if self._problem is not None:
            raise self._problem
        for actor in self.actors:
            self._follow(actor)
        self._advance(self.witness.seq, "nobody")
        while self.answers:
            self.answers.pop()()
        for actor in self.engines():
            assert actor.engine is not None
            whose = f"the live state of {actor.name}"
            self.witness.check_fold(actor.engine._view.fold, whose, actor.model)
            is_due = self.clock.current_time() > self._based_at + _RELOADING_SECONDS
            if self._base[0] and is_due and not actor.unlucky:
                self.readings.check_base_is_followed(actor.engine._view.fold, whose, actor.model)
        self._audit.check_replay()
        self.remains.check()
        self._note_presence()
        self.judge()
        for actor in self.actors:
            if not actor.alive:
                self.witness.deaths += actor.unlucky or not actor.closed
                actor.kill()
        self.actors = [actor for actor in self.actors if actor.alive]

    def filter(self, record: logging.LogRecord) -> bool:
        """Silences the engine's log. It only logs a machine's fault in a result, and retries."""
        error = record.exc_info[1] if record.exc_info else None
        if isinstance(error, MACHINE_FAULTS):
            broken = Broken(str(error))
            broken.__cause__ = error
            self.report(broken)
        return False


def run_simulation(
    model: Model, drive: Callable[[Simulation], Awaitable[T]], tight: bool = False
) -> T:
    """Calls `drive` under trio, with a clock and a scheduler that do the same every time."""
    clock, logger = trio.testing.MockClock(), logging.getLogger("durafold")

    async def main() -> tuple[T] | Exception:
        async with trio.open_nursery() as nursery:
            simulation = Simulation(model, clock, nursery, tight)
            logger.addFilter(simulation)
            cleanup.callback(logger.removeFilter, simulation)
            try:
                first = simulation.start(serves=True)
                simulation.tell(f"{first.name} starts" + (", with little memory" if tight else ""))
                await simulation.rest()
                return (await drive(simulation),)
            except Broken as broken:
                return simulation.counterexample(broken)
            except Exception as error:
                return error  # Past the nursery, which would wrap it in a group.
            finally:
                for actor in simulation.actors:
                    actor.kill()
        raise AssertionError("nothing cancels that nursery")

    with _repeatable_scheduling(), _heard(logger), contextlib.ExitStack() as cleanup:
        result = trio.run(main, clock=clock)
    if isinstance(result, Exception):
        raise result
    return result[0]


@contextlib.contextmanager
def _heard(logger: logging.Logger) -> Iterator[None]:
    """A fault in a result is known only from a warning, which the program may have turned off."""
    level, disabled, everywhere = logger.level, logger.disabled, logger.manager.disable
    logging.disable(logging.NOTSET)
    logger.setLevel(logging.WARNING)
    logger.disabled = False
    try:
        yield
    finally:
        logging.disable(everywhere)
        logger.setLevel(level)
        logger.disabled = disabled


@contextlib.contextmanager
def _repeatable_scheduling() -> Iterator[None]:
    """Trio shuffles its tasks. These are the two names through which pytest-trio seeds that."""
    names = {"_ALLOW_DETERMINISTIC_SCHEDULING": True, "_r": random.Random(0)}
    before = {name: getattr(scheduler, name) for name in names}
    vars(scheduler).update(names)
    try:
        yield
    finally:
        vars(scheduler).update(before)
