"""A schedule, and a machine that notes all that it is sent."""

from datetime import datetime

from durafold import Command, Event, Machine, Refused, Send, State
from durafold.schedules import Schedule


class Journal(State):
    slots: tuple[float, ...] = ()
    is_shut: bool = False


class Note(Command):
    at: datetime


class Shut(Command):
    pass


class Noted(Event):
    slot: float


class WasShut(Event):
    pass


def decide(state, command: Note | Shut, ctx):
    if isinstance(command, Shut):
        return [WasShut()]
    if state.is_shut:
        raise Refused("shut", "a secret")
    return [Noted(command.at.timestamp())]


def evolve(state, event: Noted | WasShut):
    if isinstance(event, WasShut):
        return Journal(state.slots, True)
    return Journal((*state.slots, event.slot))


journal = Machine("journal", Journal, decide, evolve)
jobs = Schedule("jobs", lambda slot: Send(journal, slot.schedule, Note(slot.at)))
MACHINES = [jobs, journal]
