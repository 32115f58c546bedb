"""Flows, and a log of them in every state, for the tests of the views."""

from datetime import timedelta
from pathlib import Path

from durafold import Attempt, AttemptFailed, Command, Retry
from durafold.blocking import open_engine
from durafold.flows import Cancel, Cancelled, Run, StepFailed, flow, step
from tests.support.programs import eventually

APP = ("--app", "tests.views.trips:everything")
NASTY = "\x1b[2J<img src=x onerror=alert(1)>\n\u202e"


class Approve(Command):
    by: str


@step
def charge(attempt: Attempt, cents: int) -> str:
    return f"payment-{cents}"


@step
def refund(attempt: Attempt, payment: str) -> None:
    pass


@step(retry=Retry(delay=3600, max_delay=3600))
def reserve(attempt: Attempt, city: str) -> str:
    if city == "Atlantis":
        raise StepFailed("no such city")
    if city == "Busy":
        raise AttemptFailed("the hotel does not answer")
    return f"a room in {city}"


@flow
async def stay(run: Run, city: str) -> str:
    return await reserve(city)


@flow(receives=[Approve])
async def trip(run: Run, cents: int, cities: tuple[str, ...] = ()) -> list[str]:
    if cents >= 100_000:
        run.set_stage("approval")
        await run.receive(Approve)
    if cents == 0 and not await run.receive(Approve, timeout=timedelta(0)):
        await run.sleep(timedelta(days=2))
    payment = await charge(cents)
    try:
        return await run.all([stay(city) for city in cities])
    except (StepFailed, Cancelled):
        await refund(payment)
        raise


everything = [trip, stay]


async def _changed(run: Run, cents: int, cities: tuple[str, ...] = ()) -> list[str]:
    await refund("in advance")
    return []


changed = [flow(_changed, name="trip", receives=[Approve]), stay]


def record(location):
    with open_engine(location, everything, handlers=[charge, refund, reserve]) as engine:

        def play(key, start, until=lambda state: state.done):
            engine.send(trip, key, start, cause=f"the customer of {key}")
            engine.wait(trip, key, until, timeout=60)

        play("done", trip.start(1200, ("Rome", "Oslo")))
        play("lost", trip.start(900, ("Atlantis",)))
        play("nasty", trip.start(1, (NASTY,)))
        play("large", trip.start(250_000), lambda state: state.waits)
        play("late", trip.start(0), lambda state: state.waits[0].kind == "sleep")
        play("dropped", trip.start(250_000), lambda state: state.waits)
        engine.send(trip, "dropped", Cancel(), cause="a change of mind")
        engine.send(trip, "early", Approve(NASTY))
        play("stuck", trip.start(700, ("Busy",)), lambda state: state.waits[0].told)
        eventually(lambda: any(it.failures for it in engine.pending_effects(stay)))
    return location


def line_of(code):
    """As a flow names the first line of this file that has it."""
    lines = Path(__file__).read_text().splitlines()
    return f"trips.py:{next(n for n, it in enumerate(lines, 1) if code in it)}"
