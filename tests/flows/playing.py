"""Plays a flow by hand, with no engine, so that a test chooses the order of what happens."""

import itertools

from durafold import Attempt, Command, Context, Retry, Timer
from durafold.flows import StepEffect, step
from durafold.flows.cache import RUNNERS


class Ping(Command):
    text: str = ""


class Pong(Command):
    pass


@step(retry=Retry(attempts=1))
def do(attempt: Attempt, what: str) -> str:
    if what.startswith("bad"):
        raise LookupError(what)
    return what.upper()


class Play:
    """At each move it also rebuilds the run from its history, which must fit."""

    def __init__(self, flow, *arguments, before=()):
        self.flow, self.state, self.now, self.events = flow, flow.state(), 1000.0, []
        self._ids = (f"id-{n}" for n in itertools.count())
        for command in (*before, flow.start(*arguments)):
            self.send(command)

    def send(self, command):
        for event in self.flow.decide(self.state, command, Context("k", self.now, self._new_id)):
            self.state = self.flow.evolve(self.state, event)
            self.events.append(event)
        self.replay()
        return self

    def replay(self):
        RUNNERS.clear()
        self.flow.pending(self.state)

    def pending_for(self, flow):
        return flow.pending(self.state)

    def _new_id(self):
        return next(self._ids)

    def _effects(self):
        steps = [it for it in self.flow.pending(self.state) if isinstance(it, StepEffect)]
        return [(do.arguments_of(it)[0][0], it) for it in steps]

    @property
    def doing(self):
        return [what for what, _ in self._effects()]

    def _effect(self, what):
        return next(it for its, it in self._effects() if its == what)

    def end(self, *whats):
        for what in whats:
            self.send(do.reply(self._effect(what), what.upper()))
        return self

    def give_up(self, what, uncertain=True):
        return self.send(do.on_give_up(self._effect(what), "no luck", uncertain))

    def fail_once(self, what):
        return self.send(do.on_failure(self._effect(what), "no luck"))

    @property
    def timers(self):
        return [it for it in self.flow.pending(self.state) if isinstance(it, Timer)]

    def wake(self):
        timer = min(self.timers, key=lambda it: it.at)
        self.now = timer.at
        return self.send(timer.command)
