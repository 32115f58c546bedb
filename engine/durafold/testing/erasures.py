"""The step that erases an instance, and what erasure must have done by the end of a history."""

from collections.abc import Awaitable, Callable

from durafold.core.errors import Error, Refused
from durafold.runtime.commit.batch import Name
from durafold.runtime.front_ends.engine import Engine
from durafold.testing import phrases
from durafold.testing.model import Broken
from durafold.testing.simulation import Simulation, pick

_LOOK_SECONDS = 61.0
"""An engine looks within this for what is to be erased or scrubbed."""

_SCRUB_SECONDS = 3600.0
"""A scrub for `retain` waits for no longer."""

_ROUNDS = 4
"""To take the lead and sweep, to erase, to scrub, and one for an engine that a fault has ended."""


def _erasable(sim: Simulation) -> list[Name]:
    """Those that are erased come last: to ask again must finish a scrub that was cut."""
    names = [*sim.witness.names(), *(it.name for it in sim.witness.erasures[-1:])]
    return [it for it in names if it[0] in sim.model._erasable]


def can_erase(sim: Simulation) -> bool:
    return bool(sim.model._erasable and sim.engines() and _erasable(sim))


def erase(sim: Simulation, engine: int, which: int, forcing: int) -> None:
    actor, name, witness = pick(sim.engines(), engine), pick(_erasable(sim), which), sim.witness
    if (machine := actor.model._named.get(name[0])) is None:
        return
    force, title = bool(forcing) and name[0] in sim.model._forced, phrases.instance(name)
    sim.tell(f"erase {title}{', by force' if force else ''}{sim.through(actor)}")
    cause, since, was_there = sim.cause(), witness.seq, name in witness.names()
    was_owing = any(it == name for it, _, _ in witness.owing())
    witness.asked_to_erase[cause] = force

    def judge(existed: bool) -> None:
        its = [it for it in witness.erasures if it.name == name]
        if existed != any(it.cause == cause for it in its):
            raise Broken(f"erase of {title} returns {existed}, and the log says otherwise")
        if was_there and not witness.is_erased(name, since):
            raise Broken(f"erase does not find {title}")
        sim.remains.expect_none_of([it for it in its if it.seq <= since or it.cause == cause])

    def judge_refusal() -> None:
        later = (it for it in witness.entries[since:] if (it.machine, it.key) == name)
        if force or not (was_owing or any(it.opened for it in later)):
            raise Broken(f"erase of {title} is refused without cause")

    async def work(engine: Engine) -> None:
        try:
            existed = await engine.erase(machine, name[1], force=force, cause=cause)
        except Error as error:
            if isinstance(error, Refused) and error.code == "effects_pending":
                witness.void.add(cause)
                sim.answers.append(judge_refusal)
            elif not (actor.excuses(error) or (actor.unlucky and error.code == "log_busy")):
                raise
        else:
            sim.glance(actor)
            with sim.reporting():
                judge(existed)

    actor.call(work)


def waits(sim: Simulation) -> list[float]:
    """For each `retain`, a time that falls short of it and one that passes it."""
    spans = sorted({it._retains / 1e6 for it in sim.model._every_machine if it._retains})
    return [it for span in spans for it in (span * 0.9, span * 1.1)]


async def finish(sim: Simulation, keep_an_engine: Callable[[], Awaitable[None]]) -> None:
    """Time passes until `retain` has erased all that has ended, and every scrub is done."""
    witness, since, now = sim.witness, sim.witness.seq, sim.microseconds()
    expiries = {
        name: at
        for name, at in witness.expiries(sim.deployed).items()
        if sim.can_reach((at - now) / 1e6)
    }

    def unfinished() -> str | None:
        for name, at in witness.expiries(sim.deployed).items() if expiries else ():
            if expiries.get(name) == at:
                return f"{phrases.instance(name)} has ended, and retain does not erase it"
        due = [it for it in witness.erasures if it.seq <= since or it.name in expiries]
        left = sim.remains.of(due)
        return left and f"a scrub is never finished: {left}"

    seconds = (max([now, *expiries.values()]) - now) / 1e6 + _LOOK_SECONDS
    for _ in range(_ROUNDS):
        if unfinished() is None:
            return
        sim.tell(phrases.waited(round(seconds, 3)))
        sim.clock.jump(seconds)
        await sim.rest()
        await keep_an_engine()
        seconds = _SCRUB_SECONDS + _LOOK_SECONDS
    if (why := unfinished()) is not None:
        raise Broken(why)
