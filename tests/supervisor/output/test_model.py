"""The output machine's decisions, and every state of it with a sink that refuses and crashes."""

from typing import NamedTuple
from unittest.mock import ANY

import pytest

from durafold import AttemptFailed, Context, Machine, Send, replace
from durafold.supervisor.output import model
from durafold.supervisor.output.model import output
from durafold.testing import Counterexample, Model, Outcome, World, check, explore, given

HTTP = model.Route("http", "r1")


def opened(generation):
    return model.LogSessionOpened(generation, f"s{generation}", 5.0, "stdout", "stderr")


def drained(generation, offset=0):
    return [model.OffsetCommitted(generation, name, offset, offset, True) for name in model.STREAMS]


def test_a_generation_gets_one_log_session_with_its_start_time_and_keys():
    command = model.Open(1, 5.0, "out", "err")
    given(output).when(command).then(model.LogSessionOpened(1, ANY, 5.0, "out", "err"))
    given(output, opened(1)).when(command).then()
    past = [opened(1), model.LogSessionRetired(1), *drained(1), model.LogSessionForgotten(1)]
    given(output, *past).when(command).then().then_pending()


def test_a_late_offset_from_an_old_generation_never_touches_the_new_one():
    past = [opened(1), model.LogSessionRetired(1), opened(2)]
    late = model.CommitOffset("s1", "stdout", 9, 1)
    after = given(output, *past).when(late).then(model.OffsetCommitted(1, "stdout", 9, 1, False))
    assert [it.streams[0].offset for it in after.state.sessions] == [9, 0]
    given(output, *past, *drained(1), model.LogSessionForgotten(1)).when(late).then()


def test_an_offset_never_goes_back_and_a_live_stream_is_never_drained():
    past = [opened(1), model.OffsetCommitted(1, "stdout", 9, 1, False)]
    given(output, *past).when(model.CommitOffset("s1", "stdout", 4, 1)).then()
    given(output, *past).when(model.CommitOffset("s1", "stdout", 9, 1, drained=True)).then()


def test_what_a_full_disk_cost_is_recorded_as_a_gap():
    gap = model.GapRecorded(1, None, "disk_full", 0, 70)
    given(output, opened(1)).when(model.Retire(1, 70)).then(gap, model.LogSessionRetired(1))


def test_each_advance_of_retention_is_recorded_once():
    past = [opened(1), model.GapRecorded(1, "stdout", "retention", 0, 40)]
    same, further = (
        model.CommitOffset("s1", "stderr", 0, 0, horizons=(model.Horizon("stdout", 1, offset),))
        for offset in (40, 90)
    )
    given(output, *past).when(same).then()
    given(output, *past).when(further).then(model.GapRecorded(1, "stdout", "retention", 40, 90))


def test_a_crash_loop_behind_a_dead_sink_is_bounded(monkeypatch):
    monkeypatch.setattr(model, "MOST_SESSIONS", 10)
    past = [event for n in range(1, 11) for event in (opened(n), model.LogSessionRetired(n))]
    gaps = [model.GapRecorded(1, name, "backlog", 0, None) for name in model.STREAMS]
    after = given(output, *past).when(model.Open(11)).then(*gaps, model.LogSessionForgotten(1), ANY)
    assert {it.source.generation for it in model.pending(after.state)} == {2, 3, 4, 5, 11}


def test_sessions_that_waited_only_for_delivery_go_when_it_is_turned_off():
    past = [model.RouteChanged(HTTP), opened(1), model.LogSessionRetired(1), *drained(1, 3)]
    off = model.Route()
    given(output, *past).when(model.Reroute(off)).then(
        model.RouteChanged(off), model.LogSessionForgotten(1)
    )


def test_a_function_gets_what_the_spool_holds_before_any_later_line():
    past = [model.RouteChanged(HTTP), opened(1), model.OffsetCommitted(1, "stdout", 9, 1, False)]
    switched = given(output, *past).when(model.Reroute(model.Route("python", "r2")))
    emptied = switched.when(model.NoteDelivered("s1", "stdout", 9))
    for step, kind in ((switched, model.Ship), (emptied, model.Tail)):
        effects = model.pending(step.state)
        assert [type(it) for it in effects if it.source.stream == "stdout"] == [kind]


class Lines(NamedTuple):
    """How many lines of each generation's stdout have come how far. Each is one byte."""

    written: tuple = ()
    spooled: tuple = (0, 0)
    received: tuple = (0, 0)
    running: bool = False


def put(counts, generation, count):
    return (*counts[: generation - 1], count, *counts[generation:])


def build(machine):
    def tail(effect: model.Tail, attempt, scene):
        source, world = effect.source, scene.world
        count = world.written[source.generation - 1] if source.stream == "stdout" else 0
        if count > effect.offset:
            yield Outcome(AttemptFailed("refused"), fault=True)
            world = world._replace(spooled=put(world.spooled, source.generation, count))
        if count > effect.offset or effect.final:
            done = model.CommitOffset(source.session, source.stream, count, count, effect.final)
            yield Outcome(done, world)

    def ship(effect: model.Ship, attempt, scene):
        source, world = effect.source, scene.world
        count = world.spooled[source.generation - 1] if source.stream == "stdout" else 0
        if count > effect.delivered:
            world = world._replace(received=put(world.received, source.generation, count))
            yield Outcome(model.NoteDelivered(source.session, source.stream, count), world)

    def the_process_lives(scene):
        world, generation = scene.world, len(scene.world.written)
        if world.running:
            yield Outcome(
                [Send(machine, "a", model.Retire(generation))], world._replace(running=False)
            )
            if not world.written[-1]:
                yield Outcome(world=world._replace(written=put(world.written, generation, 1)))
        elif generation < 2:
            sends = [
                Send(machine, "a", it)
                for it in (model.Reroute(HTTP), model.Open(generation + 1, 1))
            ]
            yield Outcome(sends, world._replace(written=(*world.written, 0), running=True))

    def no_offset_is_ahead_of_the_sink(scene):
        sessions = scene.state(machine, "a").sessions
        return all(
            it.streams[0].offset <= scene.world.spooled[it.generation - 1] for it in sessions
        )

    def only_what_was_received_is_forgotten(scene):
        kept = {it.generation for it in scene.state(machine, "a").sessions}
        counts = zip(scene.world.written, scene.world.received, strict=False)
        return all(n in kept or a == b for n, (a, b) in enumerate(counts, 1))

    return Model(
        [machine],
        World(Lines(), [tail, ship], [the_process_lives]),
        commands=[model.Open(0)],
        invariants=[no_offset_is_ahead_of_the_sink, only_what_was_received_is_forgotten],
        settled=lambda scene: not scene.pending() and scene.world.written == scene.world.received,
    )


@pytest.mark.thorough
def test_every_line_of_two_generations_is_delivered_whatever_fails():
    assert explore(build(output), commands=0, faults=1).complete
    check(build(output), histories=5)


def test_a_machine_that_forgets_before_delivery_is_caught(tmp_path):
    def decide(
        state: model.Output, command: model.OutputCommand, ctx: Context
    ) -> list[model.OutputEvent]:
        if isinstance(command, model.CommitOffset):
            state = replace(state, route=model.Route())
        return model.decide(state, command, ctx)

    hasty = Machine("output", model.Output, decide, model.evolve, model.pending)
    with pytest.raises(Counterexample, match="only_what_was_received_is_forgotten"):
        explore(build(hasty), commands=0, faults=0, save_to=tmp_path)
