"""Brings about the events that no real run had, by sending commands to the real engine.

A survey of each machine finds the commands. They name ids and times, so `decide` is given those
that it had in the survey.
"""

import itertools
from unittest import mock

from durafold import Context
from durafold.supervisor.words import words_for
from durafold.testing import survey
from durafold.testing.canonical import simulated_id
from durafold_projections.history.stages import stage_of


class _Paths(survey._Survey):
    """Remembers the shortest way that it has seen to each type of event."""

    def __init__(self, machine):
        words = words_for(machine)
        super().__init__(machine, stage_of(machine, (), words.example_part), words.examples)
        self.to_event, self._to_state, self._last = {}, {}, ((), ())

    def _follow(self, place, command, events, ctx):
        step = (command, ctx.now, place.ids)
        self._last = ((*self._to_state.get(repr(place.state), ()), step), events)
        super()._follow(place, command, events, ctx)

    def _arrive(self, place):
        path, events = self._last
        self._to_state.setdefault(repr(place.state), path)
        for name in (it.__stored_name__ for it in events):
            self.to_event[name] = min(self.to_event.get(name, path), path, key=len)
        super()._arrive(place)


async def bring_about(engine, machine, missing):
    """Each way is gone by an instance of its own. Returns the names that are still missing."""
    paths, missing = _Paths(machine), set(missing)
    paths.run(lambda decisions: None)
    reachable = sorted(missing & paths.to_event.keys())
    for name in sorted(reachable, key=lambda it: -len(paths.to_event[it])):
        for command, now, ids in paths.to_event[name] if name in missing else ():
            with mock.patch.object(machine, "decide", _as_surveyed(machine.decide, now, ids)):
                receipt = await engine.send(machine, f"to-{name}", command, cause="recorder")
            missing -= {it.__stored_name__ for it in receipt.events}
    return missing


def _as_surveyed(decide, now, ids):
    def decide_so(state, command, ctx):
        fresh = map(simulated_id, itertools.count(ids + 1))
        return decide(state, command, Context(ctx.key, now, lambda: next(fresh)))

    return decide_so
