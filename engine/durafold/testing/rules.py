"""The steps that a history is made of.

Each takes small numbers and reads them modulo what is on offer, so any list of steps can be played.
"""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NamedTuple

from durafold.core.errors import AttemptFailed, Error, OutcomeUnknown, Stranded
from durafold.core.messages import Receipt
from durafold.core.values import Timer
from durafold.runtime.front_ends.engine import Engine
from durafold.testing import crash_loops, deploys, erasures, mishaps, phrases, queries
from durafold.testing.actor import POLL_SECONDS, Actor, Run
from durafold.testing.model import Broken, Commit, Model
from durafold.testing.requests import Asking
from durafold.testing.simulation import Simulation, pick
from durafold.testing.situations import refusals
from durafold.testing.world import Outcome

ANY = 64
"""A choice among things that are few."""

_UNLUCKY = ANY * 7 // 8
_TICK = 0.001

_NOT_FOR_OLD_CODE = ("newer_code", "machine_not_loaded")
"""Why a compaction may be refused."""

_WAKING_SECONDS = 0.3
"""An engine notices within this that the wall clock has jumped."""


class Rule(NamedTuple):
    play: Callable[..., None]
    possible: Callable[[Simulation], object]
    weight: int
    choices: tuple[int, ...] = ()
    """Each argument is a whole number below its entry here."""


# Commands.


def send(sim: Simulation, sends: Commit, engine: int, without_id: int) -> None:
    if not (takers := _takers(sim, sends)):
        return
    command_id = None if without_id else f"command-{len(sim.sent) + 1}"
    if command_id:
        sim.sent.append((sends, command_id))
    actor = pick(takers, engine)
    sim.tell(phrases.sent(sends) + sim.through(actor))
    _submit(sim, actor, sends, command_id)


def send_again(sim: Simulation, which: int, engine: int) -> None:
    sends, command_id = pick(sim.sent[::-1], which)
    if not (takers := _takers(sim, sends)):
        return
    actor = pick(takers, engine)
    sim.tell(f"{phrases.sent(sends)} again, with the same command_id{sim.through(actor)}")
    _submit(sim, actor, sends, command_id)


def _takers(sim: Simulation, sends: Commit) -> list[Actor]:
    return [it for it in sim.engines() if it.model._adapt(sends) is not None]


def _submit(sim: Simulation, actor: Actor, sends: Commit, command_id: str | None) -> None:
    cause, sends, since = sim.cause(), actor.model._adapt(sends) or (), sim.witness.seq
    is_repeat = command_id is not None and sim.witness.has_decided(command_id)
    sim.commits_as(cause)
    request = sends.request if isinstance(sends, Asking) else None
    if request is not None:
        sim.witness.requests[cause] = request

    def look_up(receipts: list[Receipt[Any]]) -> None:
        if command_id and receipts[0].duplicate:
            sim.witness.check_repeat(command_id, since, refused=False)
        for send, receipt in zip(sends, receipts, strict=True):
            sim.witness.check_receipt(send, receipt, since)

    async def call(engine: Engine) -> list[Receipt[Any]]:
        if request is None:
            return await engine.send_all(sends, command_id=command_id, cause=cause)
        asked = (request.machine, request.key, request.function)
        return [await engine.read_and_send(*asked, command_id=command_id, cause=cause)]

    async def work(engine: Engine) -> None:
        try:
            receipts = await call(engine)
        except Error as error:
            if not isinstance(error, OutcomeUnknown):
                sim.witness.void.add(cause)
            with sim.reporting():
                if actor.excuses(error) or actor.disk.dead:
                    return
                if not isinstance(error, refusals(sim.model)):
                    raise Broken(str(error)) from error
                if error.code == "erased" and command_id and is_repeat:
                    sim.answers.append(partial(sim.witness.check_repeat, command_id, since, True))
                if isinstance(error, Stranded) and len(sends) == 1 and request is None:
                    # Otherwise an earlier command may be why.
                    sim.glance(actor)
                    sim.readings.check_refusal(actor.model, error, since)
        else:
            sim.answers.append(partial(look_up, receipts))
            sim.accept(cause)

    actor.call(work)


def retry(sim: Simulation, engine: int) -> None:
    _operate(sim, engine, "is asked to retry", lambda it: it.retry())


def save(sim: Simulation, engine: int) -> None:
    _operate(sim, engine, "saves the table", lambda it: it._runtime.upkeep.save())


def compact(sim: Simulation, engine: int, kilobytes: int) -> None:
    _operate(sim, engine, "compacts the log", lambda it: it.compact(keep_bytes=kilobytes << 10))
    if sim.upgraded and pick(sim.engines(), engine).model._is_new and deploys.is_open(sim, False):
        sim.afterwards.append(partial(deploys.wait_out, sim))  # For old code to follow the base.


def _operate(
    sim: Simulation, engine: int, does: str, operation: Callable[[Engine], Awaitable[object]]
) -> None:
    actor = pick(sim.engines(), engine)

    async def work(engine: Engine) -> None:
        try:
            await operation(engine)
        except Error as error:
            is_old = sim.upgraded and not actor.model._is_new
            if not (actor.excuses(error) or (is_old and error.code in _NOT_FOR_OLD_CODE)):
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
    scenes = {it: sim.scene(it) for it in sim.model._versions}
    return [
        (run, outcome)
        for run in unanswered(sim)
        for outcome in run.actor.model._outcomes(run.effect, run.attempt, scenes[run.actor.model])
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
    found = options(sim)
    if sim.model._has_flows:  # A run has one life, and would seldom get far among so many faults.
        found = [it for it in found if it[1].fault == (which >= _UNLUCKY)] or found
    if found:
        act(sim, *pick(found, which), phrase)


def fail_effect(sim: Simulation, which: int) -> None:
    run = pick(unanswered(sim), which)
    sim.tell(phrases.failed(run.effect, run.attempt))
    run.answer(AttemptFailed(phrases.UNREACHED))


def deliver_late(sim: Simulation, which: int) -> None:
    run = pick(delayed(sim), which)
    assert run.reply is not None
    sim.tell(phrases.arrived(run.effect, run.attempt, run.reply))
    run.answer(run.reply.result)


def close_engine(sim: Simulation, engine: int) -> None:
    """Its delayed replies arrive in time, and so does one more. Its other attempts don't end."""
    actor = pick(sim.engines(), engine)

    def is_awaited(run: Run) -> bool:
        return run.actor is actor and not actor.model._handlers[type(run.effect)].interruptible

    prompt = [it for it in options(sim) if is_awaited(it[0])][:1]
    replies = [run for run in delayed(sim) if is_awaited(run)]

    def deliver() -> None:
        for run in replies:
            if run in delayed(sim):
                deliver_late(sim, delayed(sim).index(run))
        for run, _ in prompt:
            replies.append(run)
            if found := [it for it in options(sim) if it[0] is run]:
                act(sim, *found[0], phrases.answered)
            elif run in actor.runs:
                replies.pop()  # The world has changed, and has no answer for it any more.

    def finish() -> None:
        for run in replies if sound and not actor.unlucky else ():
            attempt = run.attempt
            owed = sim.witness.owed((attempt.machine, attempt.key), attempt.idempotency_key)
            if owed is not None and owed.failures < attempt.number:
                raise Broken(f"closing lost the result of {phrases.running(run.effect, attempt)}")
        actor.hurry()

    sound = actor.trap is None and not sim.upgraded  # Other code may have to close its effect.
    sim.tell(f"{actor.name} closes")
    actor.close()
    sim.afterwards += [finish, deliver]


# The world and the clock.


def change(sim: Simulation, title: str, outcome: Outcome, sends: Commit) -> None:
    """Its commands and its world are one atomic step, so no disk fault may come between them."""
    sound = [it for it in _takers(sim, sends) if it.trap is None and not sim.obstructed]
    if sends and not sound:
        return

    def happen() -> None:
        sim.world = outcome._after(sim.world)
        sim.steps[-1] = sim.steps[-1]._replace(world=sim.world)

    sim.tell(phrases.changed(title, sends))
    if sends:
        sim.if_accepted[sim.cause()] = happen
        _submit(sim, sound[0], sends, None)
    else:
        happen()


def change_world(sim: Simulation, which: int) -> None:
    if found := sim.model._changes(sim.scene()):
        change(sim, *pick(found, which))


def _all_due(sim: Simulation) -> list[float]:
    """Seconds until each timer and retry, and until the next suspect's turn."""
    now = sim.microseconds() / 1e6
    times = [
        owed.retry_at or (effect.at if isinstance(effect, Timer) else 0.0)
        for _, effect, owed in sim.witness.owing()
    ]
    return [it + _TICK for it in (*(time - now for time in times if time > now), *sim.turns())]


def next_due(sim: Simulation) -> float | None:
    return min((it for it in _all_due(sim) if sim.can_reach(it)), default=None)


def awaits_the_far_future(sim: Simulation) -> bool:
    return not all(sim.can_reach(it) for it in _all_due(sim))


def wait(sim: Simulation, seconds: float) -> None:
    sim.tell(phrases.waited(round(seconds, 3)))
    sim.clock.jump(seconds)


def advance_time(sim: Simulation, which: int) -> None:
    due = next_due(sim) or POLL_SECONDS
    waits = [it for it in (*sim.model._waits, *erasures.waits(sim)) if sim.can_reach(it)]
    seconds = pick([due, POLL_SECONDS + _TICK, due, *waits], which)
    if which >= ANY * 3 // 4 and seconds > _WAKING_SECONDS:
        sim.tell(f"{phrases.waited(round(seconds, 3))} while the host is suspended")
        sim.asleep += seconds - _WAKING_SECONDS
        sim.clock.jump(_WAKING_SECONDS)
    else:
        wait(sim, seconds)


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
    "change_world": Rule(change_world, lambda sim: sim.model.world._changes, 6, (ANY,)),
    "restart": Rule(mishaps.start_engine, lambda sim: not sim.actors, 40, (4, 6, 100)),
    "start_second_engine": Rule(
        mishaps.start_engine, lambda sim: len(sim.actors) == 1, 3, (4, 6, 100)
    ),
    "kill_engine": Rule(mishaps.kill_engine, _up, 1, (2,)),
    "close_engine": Rule(close_engine, _up, 1, (2,)),
    "crash_loop": Rule(crash_loops.crash_loop, crash_loops.possible, 4, (ANY,)),
    "crash_at_io": Rule(mishaps.crash_at_io, _up, 4, (2, ANY, ANY)),
    "cut_power": Rule(mishaps.cut_power, _always, 1, (ANY,)),
    "send_again": Rule(send_again, lambda sim: sim.sent and _up(sim), 2, (ANY, 2)),
    "retry": Rule(retry, _any_failed, 3, (2,)),
    "save": Rule(save, _up, 2, (2,)),
    "compact": Rule(compact, _up, 1, (2, 3)),
    "delete_table": Rule(mishaps.delete_table, mishaps.table_file, 1, (2,)),
    "damage_table": Rule(mishaps.damage_table, mishaps.table_file, 1, (4, 1 << 20)),
    "get": Rule(queries.get, queries.can_get, 2, (6, ANY)),
    "find": Rule(queries.find, queries.can_find, 4, (6, 1 << 20)),
    "erase": Rule(erasures.erase, erasures.can_erase, 6, (6, ANY, 2)),
    "read": Rule(mishaps.read, _always, 1),
    "read_at_io": Rule(mishaps.read_at_io, _up, 2, (2, ANY)),
    "fail_at_io": Rule(mishaps.fail_at_io, _up, 2, (2, ANY, 4)),
    "fill_disk": Rule(mishaps.fill_disk, lambda sim: sim.drive.capacity is None, 1, (300,)),
    "free_disk": Rule(mishaps.free_disk, lambda sim: sim.drive.capacity is not None, 8),
    "hold_lock": Rule(mishaps.hold_lock, lambda sim: _up(sim) and not sim.locked, 1),
    "release_lock": Rule(mishaps.release_lock, lambda sim: sim.locked, 6),
}

_UPGRADE_RULES = {
    "start_new": Rule(deploys.start_new, deploys.has_room, 7, (4, 12, 100)),
    "start_old": Rule(
        deploys.start_old, lambda sim: sim.upgraded and deploys.has_room(sim), 3, (4, 12, 100)
    ),
    "stop_old": Rule(
        deploys.stop_old, lambda sim: all(deploys.is_open(sim, it) for it in (True, False)), 2, (2,)
    ),
    "replace": Rule(deploys.replace, lambda sim: not deploys.is_open(sim, new=True), 2, (2,)),
    "roll_back": Rule(deploys.roll_back, partial(deploys.is_open, new=True), 3, (2, 2)),
    "wait_for_the_lead": Rule(deploys.wait_out, lambda sim: sim.upgraded, 1),
    "settle": Rule(deploys.settle, deploys.in_doubt, 8, (ANY,)),
}

_WITH_UPGRADES = {
    **RULES,
    "save": RULES["save"]._replace(weight=3, choices=(6,)),
    "compact": RULES["compact"]._replace(weight=5, choices=(6, 2)),
    "send": RULES["send"]._replace(weight=20, choices=(1 << 20, 6, 2)),
    **_UPGRADE_RULES,
}


def rules_for(model: Model) -> dict[str, Rule]:
    return _WITH_UPGRADES if model._has_upgrade else RULES


_CALM = {
    "send": 8,
    "run_effect": 24,
    "advance_time": 3,
    "fail_effect": 2,
    "lose_reply": 6,
    "delay_reply": 2,
    "deliver_late": 12,
    "change_world": 4,
    "restart": 40,
    "crash_at_io": 1,
    "retry": 6,
    "find": 1,
    "erase": 2,
}
"""With every rule in play, one step in twenty runs an effect, and a machine never gets far."""


def calm_weights(sim: Simulation) -> dict[str, int]:
    """A calm history has a sound disk, and few crashes."""
    rules = rules_for(sim.model)
    deploying = (*_UPGRADE_RULES, "send", "compact") if sim.model._has_upgrade else ()
    wanted = _CALM | {name: rules[name].weight for name in deploying}
    if not sim.runs() and next_due(sim) is not None:
        wanted["advance_time"] = wanted["run_effect"]  # Only time can move the machine on.
    if sim.model._has_flows and sim.runs():
        wanted["send"] //= 4  # A run would seldom come to its later steps uncancelled.
    return wanted
