"""A state that holds lists is the same, live, as a replay makes it."""

from durafold import Command, Context, Event, Machine, State
from durafold.blocking import open_engine


class Queue(State):
    waiting: list[str] = []  # noqa: RUF012
    everyone: list[str] = []  # noqa: RUF012


class Join(Command):
    names: list[str]


class Joined(Event):
    names: list[str]


def decide(state: Queue, command: Join, ctx: Context) -> list[Joined]:
    return [Joined(command.names)]


def evolve(state: Queue, event: Joined) -> Queue:
    if not state.waiting:
        return Queue(event.names, event.names)  # One list in two fields, which a copy parts.
    state.waiting.extend(event.names)
    return state


queue = Machine("queue", Queue, decide, evolve)


def replayed(folder):
    with open_engine(folder, [queue]) as engine:
        return engine.state(queue, "k")


def test_an_evolve_that_changes_a_list_in_place_gives_live_what_it_gives_in_a_replay(tmp_path):
    with open_engine(tmp_path, [queue]) as engine:
        engine.send(queue, "k", Join(["a"]))
        engine.send(queue, "k", Join(["b"]))
        assert engine.state(queue, "k") == replayed(tmp_path)


def test_a_caller_who_changes_what_it_sent_or_got_changes_no_state(tmp_path):
    with open_engine(tmp_path, [queue]) as engine:
        receipt = engine.send(queue, "k", command := Join(["a"]))
        for it in (command, *receipt.events):
            it.names.append("stray")
        for it in (receipt.state, engine.state(queue, "k")):
            it.waiting.append("stray")
        assert engine.state(queue, "k") == replayed(tmp_path) == Queue(["a"], ["a"])
