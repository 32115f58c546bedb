"""A machine with indexed fields, and other versions of it, for `--app`."""

import datetime
import enum

from durafold import Command, Event, Machine, State
from durafold.blocking import open_engine


class Rank(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Ticket(State):
    phase: str = "new"
    total: int = 0
    owner: str | None = None
    at: float = 0.0
    due: datetime.datetime | None = None
    rank: Rank = Rank.LOW
    paid: bool = False
    email: str = ""
    timeout: datetime.timedelta = datetime.timedelta(0)


class Put(Command):
    ticket: Ticket


class WasPut(Event):
    ticket: Ticket


def decide(state, command: Put, ctx):
    return [WasPut(command.ticket)]


def evolve(state, event: WasPut):
    return event.ticket


def _choke(state, event: WasPut):
    return {"open": event.ticket}[event.ticket.phase]


def _is_not_wrong(state):
    return state.phase != "wrong"


ticket = Machine("ticket", Ticket, decide, evolve, index=("phase", "total", "owner"))
timed = Machine("ticket", Ticket, decide, evolve, index=("at", "due", "rank", "paid"))
slow = Machine("ticket", Ticket, decide, evolve, index=("timeout",))
choking = Machine("ticket", Ticket, decide, _choke, index=("phase", "total"))
strict = Machine("ticket", Ticket, decide, evolve, invariants=[_is_not_wrong])
hasty = Machine("ticket", Ticket, decide, evolve, final=_is_not_wrong, retain=datetime.timedelta())
patient = Machine(
    "ticket", Ticket, decide, evolve, final=_is_not_wrong, retain=datetime.timedelta(days=1)
)
namesake = Machine("process", Ticket, decide, evolve)


def app(name="ticket"):
    return "--app", f"{__name__}:{name}"


def put(location, machine=ticket, **tickets):
    with open_engine(location, [machine]) as engine:
        for key, it in tickets.items():
            engine.send(machine, key, Put(it))
