"""A process and its output are forgotten, and the key used again, in every order."""

import pytest

from durafold import Send
from durafold.supervisor.output import model as o
from durafold.supervisor.output.model import output
from durafold.supervisor.process import vocabulary as v
from durafold.supervisor.process.model import process
from durafold.testing import Counterexample, Model, Outcome, World, explore

KEY = "a"
DECLARE = Send(process, KEY, v.Declare("spec", v.Policy(restart="never", stop_timeout=None), "r"))
REMOVE = Send(process, KEY, v.Stop("removed"))
FORGET = Send(process, KEY, v.Forget()), Send(output, KEY, o.Forget())


def reporting(report, *to_output):
    return Outcome([Send(process, KEY, report), *(Send(output, KEY, it) for it in to_output)])


def spawn(effect: v.Spawn, attempt, scene):
    number = effect.generation.number
    started = v.NoteStarted(number, v.Child("r", 7, 1), 0.0, v.Watcher(1, 2))
    yield reporting(started, o.Open(number, 0.0))


def find(effect: v.FindChild, attempt, scene):
    yield reporting(v.NoteNotStarted(effect.generation.number, None))


def watch(effect: v.Watch, attempt, scene):
    yield reporting(v.NoteExited(effect.generation.number, 0, at=0.0))


def unanswered(kind):
    def handler(effect: kind, attempt, scene):
        yield from ()

    return handler


OTHERS = (
    *(v.AwaitDependencies, v.ChoosePort, v.TakeOver, v.Check, v.WatchMemory, v.PassSignal),
    *(v.AwaitDependents, v.RunHook, v.SendSignal, v.SignalTop, v.SignalOrphans, o.Ship),
    *(v.AwaitRequests, v.ClaimPort, v.WatchFiles),
)


def clear(effect: v.Clear, attempt, scene):
    number = effect.generation.number
    yield reporting(v.NoteCleared(number), o.Open(number, 0.0), o.Retire(number))


def tail(effect: o.Tail, attempt, scene):
    if effect.final:
        yield Outcome(o.CommitOffset(effect.source.session, effect.source.stream, 0, 0, True))


def what_runs_is_tailed(scene):
    run, sessions = scene.state(process, KEY).run, scene.state(output, KEY).sessions
    live = [it.generation for it in sessions if not it.retired]
    return run is None or run.child is None or live == [run.generation.number]


def build(forget):
    return Model(
        [process, output],
        World(None, [spawn, find, watch, clear, tail, *map(unanswered, OTHERS)]),
        commands=[[DECLARE], [REMOVE], list(forget)],
        invariants=[what_runs_is_tailed],
    )


def test_every_generation_is_tailed_whenever_its_key_is_forgotten():
    assert explore(build(FORGET), commands=4, faults=0).complete


def test_forgetting_a_process_without_its_output_is_caught(tmp_path):
    with pytest.raises(Counterexample, match="what_runs_is_tailed"):
        explore(build(FORGET[:1]), commands=4, faults=0, save_to=tmp_path)
