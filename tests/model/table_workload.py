"""A machine that is indexed, ends and is erased, with several instances in one queue.

A ticket is filed by an effect, and closes when it is told to or at its deadline. Its `secret` is
a generated id, so the checker can tell if any byte of an erased ticket is left.
"""

from datetime import timedelta
from typing import Literal

from durafold import Command, Effect, Event, Machine, Send, State, Timer, replace
from durafold.testing import Model, Outcome, World

KEYS = ("a", "j", "s")
"""They share a shard, so their effects and timers wait in the same queues."""


class Ticket(State):
    phase: Literal["new", "filing", "open", "closed"] = "new"
    secret: str = ""
    deadline: float = 0.0
    notes: int = 0


class Open(Command):
    pass


class Note(Command):
    pass


class Close(Command):
    pass


class NoteFiled(Command):
    pass


class Opened(Event):
    secret: str
    deadline: float


class Noted(Event):
    pass


class Moved(Event):
    phase: Literal["open", "closed"]


class File(Effect):
    secret: str


def decide(state, command: Open | Note | Close | NoteFiled, ctx):
    match command, state.phase:
        case Open(), "new":
            return [Opened(ctx.new_id(), ctx.now + 40)]
        case Note(), _:
            return [Noted()]
        case NoteFiled(), "filing":
            return [Moved("open")]
        case Close(), "new" | "filing" | "open":
            return [Moved("closed")]
    return []


def evolve(state, event: Opened | Noted | Moved):
    match event:
        case Opened(secret, deadline):
            return Ticket("filing", secret, deadline, state.notes)
        case Noted():
            return replace(state, notes=state.notes + 1)
        case Moved(phase):
            return replace(state, phase=phase)


def evolve_counting_double(state, event: Opened | Noted | Moved):
    return replace(state, notes=state.notes + 2) if event == Noted() else evolve(state, event)


def pending(state) -> list[File | Timer]:
    if state.phase == "filing":
        return [File(state.secret)]
    return [Timer(state.deadline, Close())] if state.phase == "open" else []


def is_closed(state):
    return state.phase == "closed"


def version(evolve=evolve, index=("phase", "notes"), retain=timedelta(seconds=30), **options):
    options = {"command_window": 2, "remember_ids": timedelta(seconds=20)} | options
    return Machine(
        "ticket",
        Ticket,
        decide,
        evolve,
        pending,
        index=index,
        final=is_closed,
        retain=retain,
        **options,
    )


ticket = version()


def file(effect: File, attempt, scene):
    yield Outcome(NoteFiled())


def tickets(machine=ticket, **options):
    every = [Send(machine, key, Open()) for key in KEYS]
    commands = [Open(), Note(), Close(), every, every, NoteFiled()]
    options = {"keys": KEYS, "commands": commands, "force_erase": [machine]} | options
    return Model([machine], World(None, [file]), **options)


def redeployed(**options):
    """The new code folds other states, and indexes one more field."""
    return tickets(new=[version(evolve_counting_double, ("phase", "notes", "deadline"))], **options)
