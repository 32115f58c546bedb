"""Machines and logs for the tests of why, graph and the timeline."""

import contextlib
import json
from pathlib import Path
from typing import Any, Literal

from click.testing import CliRunner

from durafold import Command, Effect, Event, Machine, Send, State, replace
from durafold.blocking import open_engine
from durafold_projections.cli.main import durafold
from tests.support import machines

SHOP = Path(__file__).parents[2] / "fixtures" / "logs" / "shop"
APP = ("--app", "tests.views.support:everything")


def invoke(*arguments, data=None):
    """The command, in this process. Its errors are raised."""
    words = [*map(str, arguments), *(("--data-dir", str(data)) if data else ())]
    return CliRunner().invoke(durafold, words, catch_exceptions=False, standalone_mode=False)


def explained(data, *arguments):
    [line] = invoke("why", *arguments, "--json", data=data).stdout.splitlines()
    return json.loads(line)


def texts(explanation):
    return [line["text"] for line in explanation["chain"]]


class Order(State):
    phase: Literal["new", "charging", "shipping", "done"] = "new"
    rounds: int = 0


class Place(Command):
    note: str = ""


class Advance(Command):
    pass


class Placed(Event):
    note: str


class Charged(Event):
    pass


class Shipped(Event):
    pass


class Charge(Effect):
    round: int


class Ship(Effect):
    pass


def decide_order(state, command: Place | Advance, ctx):
    if isinstance(command, Place):
        return [Placed(command.note)] if state.phase in ("new", "done") else []
    return {"charging": [Charged()], "shipping": [Shipped()]}.get(state.phase, [])


def evolve_order(state, event: Placed | Charged | Shipped):
    if isinstance(event, Placed):
        return Order("charging", state.rounds + 1)
    return replace(state, phase="shipping" if isinstance(event, Charged) else "done")


def pending_order(state) -> list[Charge | Ship]:
    return {"charging": [Charge(state.rounds)], "shipping": [Ship()]}.get(state.phase, [])


order = Machine("order", Order, decide_order, evolve_order, pending_order)


class Shelf(State):
    things: dict[str, Any] = {}  # noqa: RUF012
    tags: frozenset[int] = frozenset()


class Put(Command):
    things: dict[str, Any]
    tags: frozenset[int] = frozenset()


class WasPut(Event):
    things: dict[str, Any]
    tags: frozenset[int]


def decide_shelf(state, command: Put, ctx):
    return [WasPut(command.things, command.tags)]


def evolve_shelf(state, event: WasPut):
    return Shelf(event.things, event.tags)


shelf = Machine("shelf", Shelf, decide_shelf, evolve_shelf)


class Meter(State):
    phase: str = "counting"
    reading: int = 0


class Count(Command):
    start: int
    times: int


class Counted(Event):
    reading: int


def decide_meter(state, command: Count, ctx):
    return [Counted(command.start + n) for n in range(command.times)]


def evolve_meter(state, event: Counted):
    return replace(state, reading=event.reading)


meter = Machine("meter", Meter, decide_meter, evolve_meter)
everything = [order, shelf, meter, *machines.everything]


def evolve_brittle(state, event: machines.Written):
    assert event.line != "two"
    return machines.evolve_journal(state, event)


brittle = Machine("journal", machines.Journal, machines.decide_journal, evolve_brittle)


def ship(effect: Ship, attempt):
    return Advance()


@contextlib.contextmanager
def opened(data, *handlers):
    with open_engine(data, everything, handlers=handlers) as engine:
        yield engine


def fill(data, events, keys=50):
    """Orders that go round and round. `events` is a multiple of 1,000."""
    with opened(data) as engine:
        for start in range(0, events, 1000):
            engine.send_all(
                Send(order, f"o{n % keys}", Advance() if n // keys % 3 else Place(f"note {n + 1}"))
                for n in range(start, start + 1000)
            )
    return data
