"""The steps that a history is made of. Hypothesis and the seeded driver choose among the same.

Each takes small numbers and reads them modulo what is on offer, so any list of steps can be played.
"""

import errno
import random
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

from durafold.core.errors import AttemptFailed, Error, OutcomeUnknown
from durafold.core.values import Timer
from durafold.runtime.engine import Engine
from durafold.testing import phrases
from durafold.testing.actor import POLL_SECONDS, Actor, Run, Trap
from durafold.testing.model import Broken, Commit
from durafold.testing.simulation import Simulation
from durafold.testing.situations import REFUSALS
from durafold.testing.world import Outcome

T = TypeVar("T")

ANY = 64
"""A choice among things that are few."""

_TICK = 0.001


class Rule(NamedTuple):
    play: Callable[..., None]
    possible: Callable[[Simulation], object]
    weight: int
    choices: tuple[int, ...] = ()
    """Each argument is a whole number below its entry here."""


def _pick(options: Sequence[T], choice: int) -> T:
    return options[choice % len(options)]


# Commands.


def send(sim: Simulation, sends: Commit, engine: int, without_id: int) -> None:
    command_id = None if without_id else f"command-{len(sim.sent) + 1}"
    if command_id:
        sim.sent.append((sends, command_id))
    actor = _pick(sim.engines(), engine)
    sim.tell(phrases.sent(sends) + _through(sim, actor))
    _submit(sim, actor, sends, command_id)


def send_again(sim: Simulation, which: int, engine: int) -> None:
    sends, command_id = _pick(sim.sent[::-1], which)
    actor = _pick(sim.engines(), engine)
    sim.tell(f"{phrases.sent(sends)} again, with the same command_id{_through(sim, actor)}")
    _submit(sim, actor, sends, command_id)


def _through(sim: Simulation, actor: Actor) -> str:
    return f", through {actor.name}" if len(sim.actors) > 1 else ""


def _cause(sim: Simulation) -> str:
    return f"step {len(sim.steps)}"


def _submit(sim: Simulation, actor: Actor, sends: Commit, command_id: str | None) -> None:
    cause = _cause(sim)
    sim.commits_as(cause)

    async def work(engine: Engine) -> None:
        try:
            receipts = await engine.send_all(sends, command_id=command_id, cause=cause)
        except Error as error:
            if not isinstance(error, OutcomeUnknown):
                sim.witness.void.add(cause)
            if not (isinstance(error, REFUSALS) or actor.excuses(error) or actor.disk.dead):
                with sim.reporting():
                    raise Broken(str(error)) from error
        else:
            sim.acknowledged.append((sends, receipts))
            sim.accept(cause)

    actor.call(work)


def retry(sim: Simulation, engine: int) -> None:
    _operate(sim, engine, "is asked to retry", lambda it: it.retry())


def snapshot(sim: Simulation, engine: int) -> None:
    _operate(sim, engine, "takes a snapshot", lambda it: it._runtime.upkeep.snapshot())


def compact(sim: Simulation, engine: int, kilobytes: int) -> None:
    _operate(sim, engine, "compacts the log", lambda it: it.compact(kilobytes << 10))


def _operate(
    sim: Simulation, engine: int, does: str, operation: Callable[[Engine], Awaitable[object]]
) -> None:
    actor = _pick(sim.engines(), engine)

    async def work(engine: Engine) -> None:
        try:
            await operation(engine)
        except Error as error:
            if not actor.excuses(error):
                raise

    sim.tell(f"{actor.name} {does}")
    actor.call(work)


# Effects.


def unanswered(sim: Simulation) -> list[Run]:
    """An attempt acts on the world only while the log has its effect pending."""
    return [
        run
        for run in sim.runs()
        if run.reply is None
        and sim.witness.owed((run.attempt.machine, run.attempt.key), run.attempt.idempotency_key)
    ]


def delayed(sim: Simulation) -> list[Run]:
    return [run for run in sim.runs() if run.reply is not None]


def options(sim: Simulation) -> list[tuple[Run, Outcome]]:
    scene = sim.scene()
    return [
        (run, outcome)
        for run in unanswered(sim)
        for outcome in sim.model._outcomes(run.effect, run.attempt, scene)
    ]


def act(sim: Simulation, run: Run, outcome: Outcome, phrase: Callable[..., str]) -> None:
    sim.world = outcome._after(sim.world)
    sim.tell(phrase(run.effect, run.attempt, outcome))
    sim.judge()
    if phrase is phrases.held:
        run.reply = outcome
    else:
        run.answer(AttemptFailed(phrases.LOST) if phrase is phrases.lost else outcome.result)


def _run_effect(phrase: Callable[..., str], sim: Simulation, which: int) -> None:
    if found := options(sim):
        act(sim, *_pick(found, which), phrase)


def fail_effect(sim: Simulation, which: int) -> None:
    run = _pick(unanswered(sim), which)
    sim.tell(phrases.failed(run.effect, run.attempt))
    run.answer(AttemptFailed(phrases.UNREACHED))


def deliver_late(sim: Simulation, which: int) -> None:
    run = _pick(delayed(sim), which)
    assert run.reply is not None
    sim.tell(phrases.arrived(run.effect, run.attempt, run.reply))
    run.answer(run.reply.result)


# The world and the clock.


def change(sim: Simulation, title: str, outcome: Outcome, sends: Commit) -> None:
    """Its commands and its world are one atomic step, so no disk fault may come between them."""
    sound = [it for it in sim.engines() if it.trap is None and sim.drive.capacity is None]
    if sends and not sound:
        return

    def happen() -> None:
        sim.world = outcome._after(sim.world)
        sim.steps[-1] = sim.steps[-1]._replace(world=sim.world)

    sim.tell(phrases.changed(title, sends))
    if sends:
        sim.if_accepted[_cause(sim)] = happen
        _submit(sim, sound[0], sends, None)
    else:
        happen()


def change_world(sim: Simulation, which: int) -> None:
    if found := sim.model._changes(sim.scene()):
        change(sim, *_pick(found, which))


def next_due(sim: Simulation) -> float | None:
    """Seconds until the first timer or retry."""
    now = sim.microseconds() / 1e6
    times = [
        owed.retry_at or (effect.at if isinstance(effect, Timer) else 0.0)
        for _, effect, owed in sim.witness.owing()
    ]
    return min((time - now + _TICK for time in times if time > now), default=None)


def wait(sim: Simulation, seconds: float) -> None:
    sim.tell(phrases.waited(round(seconds, 3)))
    sim.clock.jump(seconds)


def advance_time(sim: Simulation, which: int) -> None:
    due = next_due(sim) or POLL_SECONDS
    wait(sim, _pick([due, POLL_SECONDS + _TICK, due, *sim.model.waits], which))


# Processes and the disk.


def start_engine(sim: Simulation, kind: int, trouble: int, calls: int) -> None:
    """A restart, or a second engine. One in four has no handlers, and one in four is killed."""
    serves = kind != 3 or not any(actor.serves for actor in sim.engines())
    actor = sim.start(serves)
    sim.tell(f"{actor.name} starts" + ("" if serves else ", without handlers"))
    if trouble == 3:
        actor.trap = Trap(calls, False, actor.crash_in)


def close_engine(sim: Simulation, engine: int) -> None:
    actor = _pick(sim.engines(), engine)
    sim.tell(f"{actor.name} closes")
    actor.close()


def kill_engine(sim: Simulation, engine: int) -> None:
    actor = _pick(sim.engines(), engine)
    sim.tell(f"{actor.name} is killed")
    actor.kill()


def cut_power(sim: Simulation, seed: int) -> None:
    sim.tell("the power fails")
    sim.drive.power_cut(random.Random(seed).randrange if seed else lambda count: 0)
    for actor in sim.actors:
        actor.kill()


def _set_trap(actor: Actor, calls: int, spring: Callable[[str], None]) -> None:
    """Most calls only read, so half of the traps count just those that change the disk."""
    only_changes = calls % 2 == 0
    actor.trap = Trap(calls // 2 % 8 if only_changes else calls // 2, only_changes, spring)


def crash_at_io(sim: Simulation, engine: int, calls: int, power: int) -> None:
    actor = _pick(sim.engines(), engine)

    def spring(call: str) -> None:
        if power % 2:
            sim.afterwards = partial(cut_power, sim, power // 2)
        actor.crash_in(call)

    _set_trap(actor, calls, spring)


def fail_at_io(sim: Simulation, engine: int, calls: int, full: int) -> None:
    actor = _pick(sim.engines(), engine)
    _set_trap(actor, calls, partial(actor.fail_in, errno.ENOSPC if full else errno.EIO))


def read_at_io(sim: Simulation, engine: int, calls: int) -> None:
    actor = _pick(sim.engines(), engine)

    def spring(call: str) -> None:
        sim.tell(f"a reader reads the log just before {actor.name}'s {call}")
        with sim.reporting():
            sim.read()

    _set_trap(actor, calls, spring)


def read(sim: Simulation) -> None:
    sim.tell("a reader reads the log")
    sim.read()


def fill_disk(sim: Simulation, room: int) -> None:
    sim.tell(f"the disk has only {room} bytes left")
    sim.drive.capacity = sim.drive.used() + room
    for actor in sim.actors:
        actor.unlucky = True


def free_disk(sim: Simulation) -> None:
    sim.tell("the disk has room again")
    sim.drive.capacity = None


def _always(sim: Simulation) -> bool:
    return True


def _any_failed(sim: Simulation) -> bool:
    return bool(sim.engines()) and any(owed.failures for _, _, owed in sim.witness.owing())


_up = Simulation.engines

RULES = {
    "send": Rule(send, _up, 12, (1 << 20, 2, 2)),
    "run_effect": Rule(partial(_run_effect, phrases.answered), unanswered, 14, (ANY,)),
    "advance_time": Rule(advance_time, _always, 8, (ANY,)),
    "fail_effect": Rule(fail_effect, unanswered, 3, (ANY,)),
    "lose_reply": Rule(partial(_run_effect, phrases.lost), unanswered, 5, (ANY,)),
    "delay_reply": Rule(partial(_run_effect, phrases.held), unanswered, 5, (ANY,)),
    "deliver_late": Rule(deliver_late, delayed, 6, (ANY,)),
    "change_world": Rule(change_world, lambda sim: sim.model.world.changes, 6, (ANY,)),
    "restart": Rule(start_engine, lambda sim: not sim.actors, 40, (4, 4, 100)),
    "start_second_engine": Rule(start_engine, lambda sim: len(sim.actors) == 1, 3, (4, 4, 100)),
    "kill_engine": Rule(kill_engine, _up, 1, (2,)),
    "close_engine": Rule(close_engine, _up, 1, (2,)),
    "crash_at_io": Rule(crash_at_io, _up, 4, (2, ANY, ANY)),
    "cut_power": Rule(cut_power, _always, 1, (ANY,)),
    "send_again": Rule(send_again, lambda sim: sim.sent and _up(sim), 2, (ANY, 2)),
    "retry": Rule(retry, _any_failed, 1, (2,)),
    "snapshot": Rule(snapshot, _up, 2, (2,)),
    "compact": Rule(compact, _up, 1, (2, 3)),
    "read": Rule(read, _always, 1),
    "read_at_io": Rule(read_at_io, _up, 2, (2, ANY)),
    "fail_at_io": Rule(fail_at_io, _up, 2, (2, ANY, 2)),
    "fill_disk": Rule(fill_disk, lambda sim: sim.drive.capacity is None, 1, (300,)),
    "free_disk": Rule(free_disk, lambda sim: sim.drive.capacity is not None, 8),
}
