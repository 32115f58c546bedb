"""A machine that does some rounds of work. As a program, it is killed in the middle of one."""

import os
import signal
import sys
from typing import Literal

from durafold import Attempt, Command, Effect, Event, Machine, State, Timer, replace
from durafold.blocking import open_engine


class Job(State):
    rounds: int = 0
    note: str = ""
    alarm: float | None = None
    size: Literal["small", "large"] | None = None

    @property
    def is_busy(self) -> bool:
        return self.rounds > 0


class Begin(Command):
    rounds: int = 1
    note: str = ""
    alarm: float | None = None
    size: Literal["small", "large"] | None = None


class Finish(Command):
    pass


class Changed(Event):
    to: Job


class Work(Effect):
    round: int
    note: str


def decide(state, command: Begin | Finish, ctx):
    if isinstance(command, Begin):
        return [Changed(Job(command.rounds, command.note, command.alarm, command.size))]
    return [Changed(replace(state, rounds=state.rounds - 1))]


def evolve(state, event: Changed):
    return event.to


def pending(state) -> list[Work | Timer]:
    if state.alarm is not None:
        return [Timer(state.alarm, Begin(state.rounds))]
    return [Work(state.rounds, state.note)] if state.rounds else []


def new_machine():
    return Machine("job", Job, decide, evolve, pending, index=("size", "is_busy", "note"))


job = new_machine()


def work(effect: Work, attempt: Attempt):
    return Finish()


def is_done(state):
    return not state.rounds


def die_in_the_second_round(effect: Work, attempt: Attempt):
    if effect.round == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    return Finish()


if __name__ == "__main__":
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider

    trace.set_tracer_provider(TracerProvider())
    with open_engine(sys.argv[1], [job], handlers=[die_in_the_second_round]) as engine:
        with trace.get_tracer("app").start_as_current_span("request") as request:
            print(request.get_span_context().trace_id, flush=True)
            engine.send(job, "a", Begin(2))
        engine.failed()
