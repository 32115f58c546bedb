"""A machine whose every event, refusal and state names the last event that it had seen."""

from typing import Literal

from durafold import Command, Effect, Event, Machine, Refused, Send, State, Timer

_MOST_JOBS = 3
SMALL = frozenset({0, 1, 2, 3})
"""The balances that are searched for."""


class Account(State):
    last: str = ""
    balance: int = 0
    jobs: tuple[str, ...] = ()
    alarm: tuple[str, float] | None = None
    ballast: str = ""
    """A large state is stored in another way."""


class Move(Command):
    mark: str
    amount: int
    also: Literal["", "hire", "fire", "alarm", "grow", "shrink"] = ""


class Finish(Command):
    mark: str
    job: str


class Moved(Event):
    mark: str
    seen: str
    amount: int
    also: str
    at: float = 0.0


class Finished(Event):
    mark: str
    seen: str
    job: str


class Work(Effect):
    job: str


def decide(state, command: Move | Finish, ctx):
    if isinstance(command, Finish):
        return [Finished(command.mark, state.last, command.job)]
    if state.balance + command.amount < 0:
        raise Refused("overdrawn", f"{ctx.key} after {state.last!r}")
    if not command.amount:
        return []
    at = ctx.now + 0.1 if command.also == "alarm" else 0.0
    return [Moved(command.mark, state.last, command.amount, command.also, at)]


def evolve(state, event: Moved | Finished):
    balance, jobs, alarm, ballast = state.balance, state.jobs, state.alarm, state.ballast
    if isinstance(event, Finished):
        jobs = tuple(it for it in jobs if it != event.job)
        alarm = None if alarm and alarm[0] == event.job else alarm
    else:
        balance += event.amount
        if event.also == "hire" and len(jobs) < _MOST_JOBS:
            jobs += (event.mark,)
        elif event.also == "fire":
            jobs = jobs[1:]
        elif event.also == "alarm":
            alarm = alarm or (event.mark, event.at)
        elif event.also in ("grow", "shrink"):
            ballast = "x" * 20_000 * (event.also == "grow")
    return Account(event.mark, balance, jobs, alarm, ballast)


def pending(state) -> list[Work | Timer]:
    alarms = [state.alarm] if state.alarm else []
    return [*map(Work, state.jobs), *(Timer(at, Finish(f"rang {job}", job)) for job, at in alarms)]


class Code:
    """Two machines that are alike. Versions differ only in that the log tells them apart."""

    def __init__(self, version):
        self.machines = [
            Machine(name, Account, decide, evolve, pending, index=["balance"], version=version)
            for name in ("account", "savings")
        ]

    def of(self, key):
        return self.machines[key.endswith("2")]

    def sends(self, commands):
        return [Send(self.of(key), key, command) for key, command in commands]


CODES = [Code(version) for version in (1, 2, 3)]
account = CODES[0].machines[0]
