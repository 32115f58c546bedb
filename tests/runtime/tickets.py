"""A machine with many instances, for the tests of the table."""

from durafold import Command, Event, Machine, Send, State, replace
from durafold.log.table.saving import save
from durafold.runtime.front_ends.wiring import SMALLEST_CACHE
from durafold.testing.disk import SimulatedDisk
from tests.support.hosts import VirtualHost

SMALL = {"cache_bytes": SMALLEST_CACHE}


class Ticket(State):
    phase: str = "new"
    email: str = ""
    rank: int = 0
    notes: int = 0


class Open(Command):
    email: str = ""
    rank: int = 0


class Note(Command):
    pass


class Close(Command):
    pass


class Opened(Event):
    email: str
    rank: int


class Noted(Event):
    pass


class Closed(Event):
    pass


def decide(state, command: Open | Note | Close, ctx):
    match command:
        case Open(email, rank):
            return [Opened(email, rank)]
        case Note():
            return [Noted()]
    return [Closed()] if state.phase == "open" else []


def evolve(state, event: Opened | Noted | Closed):
    match event:
        case Opened(email, rank):
            return Ticket("open", email, rank)
        case Noted():
            return replace(state, notes=state.notes + 1)
    return replace(state, phase="closed")


def evolve_loudly(state, event: Opened | Noted | Closed):
    state = evolve(state, event)
    return replace(state, email=state.email.upper())


def is_closed(state):
    return state.phase == "closed"


def tickets(evolve=evolve, index=("phase", "rank"), **options):
    return Machine("ticket", Ticket, decide, evolve, index=index, **options)


ticket = tickets()


def address(number):
    return f"user-{number}@example.test"


def openings(count, machine=ticket):
    return [Send(machine, f"t{n}", Open(address(n), n)) for n in range(count)]


def opened(count):
    return {f"t{n}": Ticket("open", address(n), n) for n in range(count)}


def saved(engine):
    """Brings the table up to date, and lets go of what does not fit."""
    ledger = engine._ledger
    engine._reads.call(lambda cache: save(cache, ledger.host.microseconds()))
    with ledger.mutex:
        ledger.view.fold.trim()


def held(engine, machine=ticket):
    return len(engine._view.fold.table(machine).instances)


def host_on(drive, **seams):
    host = VirtualHost(SimulatedDisk(drive))
    vars(host).update(seams)
    return host
