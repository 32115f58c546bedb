"""The steps of a history in which code is deployed, rolled back, and its doubts are settled."""

from collections.abc import Callable
from functools import partial

from durafold.core.errors import Error
from durafold.runtime.commit.batch import Batch
from durafold.runtime.commit.request import Request
from durafold.runtime.front_ends.engine import Engine
from durafold.runtime.front_ends.wiring import ROLLBACK_AFTER
from durafold.testing import accounts, mishaps, phrases
from durafold.testing.actor import POLL_SECONDS
from durafold.testing.model import Model
from durafold.testing.simulation import Simulation, pick

MOST_ENGINES = 3

_LOOK_SECONDS = 0.3
"""An engine that waits for the lead notices within this that it has it."""


def has_room(sim: Simulation) -> bool:
    return len(sim.actors) < MOST_ENGINES


def is_open(sim: Simulation, new: bool) -> bool:
    return any(it.model._is_new == new for it in sim.actors)


def start_new(sim: Simulation, kind: int, trouble: int, calls: int) -> None:
    """A rollout begins or goes on, or a rollback is undone."""
    sim.deployed = sim.model._versions[1]
    mishaps.start_engine(sim, kind, trouble, calls)


def start_old(sim: Simulation, kind: int, trouble: int, calls: int) -> None:
    """As when it is restarted in the middle of a rollout."""
    mishaps.start_engine(sim, kind, trouble, calls, sim.model)


def stop(sim: Simulation, version: Model, gently: int = 0) -> None:
    for actor in sim.actors:
        if actor.model is version and actor.alive:
            sim.tell(f"{actor.name} {'closes' if gently else 'is killed'}")
            if gently:
                actor.close()
                actor.hurry()
            else:
                actor.kill()


def stop_old(sim: Simulation, gently: int) -> None:
    stop(sim, sim.model, gently)


def replace(sim: Simulation, gently: int) -> None:
    """A deploy without any overlap."""
    stop_old(sim, gently)
    sim.afterwards.append(partial(start_new, sim, 0, 0, 0))


def roll_back(sim: Simulation, gently: int, hasty: int) -> None:
    """If it is `hasty`, the history goes on before `rollback_after` is over."""

    def start() -> None:
        if not any(it.serves for it in sim.engines()):
            mishaps.start_engine(sim, 0, 0, 0)

    sim.deployed = sim.model
    stop(sim, sim.model._versions[1], gently)
    steps: list[Callable[[], None]] = [start, partial(wait_out, sim)]
    sim.afterwards += reversed(steps[:1] if hasty else steps)


def wait_out(sim: Simulation) -> None:
    """For as long as it takes old code to lead, if no new code is open."""
    sim.tell(phrases.waited(ROLLBACK_AFTER))
    sim.clock.jump(ROLLBACK_AFTER)
    sim.afterwards += [partial(sim.clock.jump, it) for it in (POLL_SECONDS, _LOOK_SECONDS)]


def in_doubt(sim: Simulation) -> list[tuple[str, str]]:
    stranded = sim.readings.stranded() if sim.engines() else {}
    return sorted(name for name, it in stranded.items() if accounts.awaits_an_operator(it))


def settle(sim: Simulation, which: int) -> None:
    name = pick(in_doubt(sim), which)
    able = [it for it in sim.engines() if name[0] in it.model._named]
    if not able:
        return
    actor = pick(able, which)

    def say(batch: Batch) -> bool:
        sim.glance(actor)
        if not batch.entries and accounts.awaits_an_operator(instance := batch.instance(name)):
            with sim.reporting():
                said = accounts.verdicts(sim.model, name, instance, sim.readings.accounts[name])
                batch.settle_doubts(name, list(said), "an operator")
        return True

    async def work(engine: Engine) -> None:
        try:
            await engine._runtime.pipeline.call(Request(say))
        except Error as error:
            if not actor.excuses(error):
                raise

    sim.tell(phrases.settled(name))
    actor.call(work)
