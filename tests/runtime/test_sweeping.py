"""Folding the table anew for changed code, while other code goes on."""

from durafold import Command, Event, Machine, State
from durafold.blocking import open_engine
from durafold.log.table.database import TableLost
from durafold.log.table.sweep import Sweep
from tests.support.postgres import postgres_url  # noqa: F401


class Tally(State):
    count: int = 0


class Add(Command):
    pass


class Added(Event):
    pass


def decide(state, command: Add, ctx):
    return [Added()]


def evolve(state, event: Added):
    return Tally(state.count + 1)


def evolve_anew(state, event: Added):
    return Tally(sum((state.count, 1)))


old, new = (Machine("tally", Tally, decide, it, index=["count"]) for it in (evolve, evolve_anew))


def test_a_compaction_between_two_steps_of_a_sweep_skips_no_event(
    postgres_url,  # noqa: F811
    monkeypatch,
    caplog,
):
    def step_and_compact(sweep, now):
        has_gone_on = step(sweep, now)
        if sweep._machine is old and sweep._parts and not compacted:
            writer.send(new, "k", Add())
            compacted.append(writer.compact())
            writer.send(new, "k", Add())
        return has_gone_on

    step, compacted = Sweep.step, []
    with open_engine(postgres_url, [old]):
        pass
    with open_engine(postgres_url, [new]) as writer:
        writer.send(new, "k", Add())
        writer.compact()
        monkeypatch.setattr(Sweep, "step", step_and_compact)
        with open_engine(postgres_url, [old]) as reader:
            reader.find(old)
            assert compacted and reader.find(old, where={"count": 3}).states == {"k": Tally(3)}
    assert "damaged" not in caplog.text


def test_a_read_that_outlasts_its_fold_leaves_the_next_one_alone(postgres_url):  # noqa: F811
    with open_engine(postgres_url, [old]) as engine, open_engine(postgres_url, [old]) as other:
        engine.send(old, "k", Add())
        first = engine._view.fold
        engine._ledger.start_over(first, TableLost("it was deleted"))
        other.send(old, "k", Add())
        with first.turn:
            first.check([("tally", "k")])
        assert first.state(old, "k") == engine.state(old, "k") == Tally(2)
