"""How every history ends: faults stop, users stop, and the machines must come to rest."""

import random
from collections.abc import Callable
from functools import partial

from durafold.core.values import BUILT_IN
from durafold.testing import compositions, deploys, erasures, mishaps, phrases, rules
from durafold.testing.actor import POLL_SECONDS
from durafold.testing.model import Broken
from durafold.testing.simulation import Simulation

_LONGEST_LULL = 6
"""Pauses in which nothing happens. A claim changes hands in three polls."""

_STORAGE_RETRY_SECONDS = 2.5
"""An engine whose disk has refused a result tries again within this."""


async def settle(sim: Simulation, patience: int) -> None:
    sim.tell("faults stop")
    sim.drive.capacity = None
    for actor in sim.actors:
        actor.trap = None
    if sim.locked:
        mishaps.release_lock(sim)
        await sim.rest()
    if sim.upgraded and sim.deployed is sim.model:
        await _serve_after_a_rollback(sim, patience)
    if sim.model._has_upgrade:
        sim.deployed = sim.model._versions[1]
        deploys.stop(sim, sim.model)
        await sim.rest()
    await _have_a_worker(sim)
    if (why := await _run(sim, patience, partial(_unrest, sim))) is not None:
        _give_up(sim, why)
    await erasures.finish(sim, partial(_have_a_worker, sim))


async def _have_a_worker(sim: Simulation) -> None:
    if not any(actor.serves for actor in sim.engines()):
        mishaps.start_engine(sim, 0, 0, 0)
        await sim.rest()
    sim.clock.jump(POLL_SECONDS)  # Each engine learns what dead ones have left.
    await sim.rest()


async def _serve_after_a_rollback(sim: Simulation, patience: int) -> None:
    """Old code need not settle what new code began, but it must try all that it can."""

    def neglected() -> str | None:
        busy = {(run.attempt.machine, run.attempt.key) for run in sim.runs()}
        busy |= {name for name, _, owed in sim.witness.owing() if owed.failures}
        for name, effect in sim.readings.due(sim.model):
            if name not in busy and type(effect) in sim.model._handlers:
                return f"old code does not run {effect!r} of {phrases.instance(name)}"
        return None

    deploys.stop(sim, sim.model._versions[1])
    await sim.rest()
    await _have_a_worker(sim)
    deploys.wait_out(sim)
    await sim.rest()
    if (why := await _run(sim, patience, neglected)) is not None:
        raise Broken(f"a rollback does not serve all that it can: {why}")


def _unrest(sim: Simulation) -> str | None:
    for name in sim.readings.stranded() if sim.model._has_upgrade else ():
        return f"{phrases.instance(name)} is still stranded, with only new code open"
    model, witness = sim.model, sim.witness
    late = not model._has_upgrade and compositions.overdue(model, witness.owing(), witness.states)
    return late or model._unrest(sim.scene())


async def _run(sim: Simulation, patience: int, unrest_of: Callable[[], str | None]) -> str | None:
    """Plays fair steps until there is no unrest. If it goes on, returns why."""
    chance, lull = random.Random(0), 0
    for _ in range(patience):
        if (unrest := unrest_of()) is None:
            return None
        before = (sim.witness.seq, sim.world)
        if steps := _fair_steps(sim):
            chance.choice(steps)()
        elif lull == _LONGEST_LULL:
            return f"nothing more happens, and {unrest}"
        else:
            sim.clock.jump(POLL_SECONDS if lull < _LONGEST_LULL // 2 else _STORAGE_RETRY_SECONDS)
        await sim.rest()
        lull = lull + 1 if not steps and before == (sim.witness.seq, sim.world) else 0
    unrest = unrest_of()
    return unrest and f"{patience} steps after faults stopped, {unrest}"


def _give_up(sim: Simulation, why: str) -> None:
    """There is no verdict on a history with a timer that the clock can't reach."""
    if rules.awaits_the_far_future(sim):
        return
    model = sim.deployed
    for name in sorted({name[0] for name, _, _ in sim.witness.owing()}):
        effects = model._named[name].effects
        served = (*BUILT_IN, *model._handlers, *model._reactions)
        if missing := [it.__name__ for it in effects if it not in served]:
            why += (
                f". The world has no handler for {', '.join(missing)}, so no engine runs "
                f"the effects or the timers of {name}"
            )
    raise Broken(f"it does not settle: {why}")


def _fair_steps(sim: Simulation) -> list[Callable[[], None]]:
    answers: list[Callable[[], None]] = [
        partial(rules.act, sim, run, outcome, phrases.answered)
        for run, outcome in rules.options(sim)
        if not outcome.fault
    ]
    answers += [partial(rules.deliver_late, sim, n) for n in range(len(rules.delayed(sim)))]
    steps = 4 * answers  # Or a timeout would win as often as a reply.
    steps += [
        partial(rules.change, sim, title, outcome, sends)
        for title, outcome, sends in sim.model._changes(sim.scene())
        if not outcome.fault
    ]
    if any(owed.parked for _, _, owed in sim.witness.owing()):
        steps.append(partial(rules.retry, sim, 0))
    if sim.deployed._is_new:
        steps += [partial(deploys.settle, sim, n) for n in range(len(deploys.in_doubt(sim)))]
    if (seconds := rules.next_due(sim)) is not None:
        steps.append(partial(rules.wait, sim, seconds))
    elif steps and not answers:
        steps.append(partial(sim.clock.jump, POLL_SECONDS))  # An effect may await its claim.
    return steps
