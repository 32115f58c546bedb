"""Today's code on yesterday's log."""

import pytest

import durafold
from durafold import Event, Machine, State, Upcaster
from durafold.testing.disk import Drive
from tests.support.hosts import simulated
from tests.support.machines import (
    Journal,
    Want,
    Write,
    diary,
    journal,
    task,
    write,
)


@pytest.fixture
async def old():
    async with simulated(drive := Drive(), [journal, diary, task]) as engine:
        await engine.send(diary, "k", write("dear diary"))
        await engine.send(journal, "k", write("a", "b"), command_id="1")
        await engine.send_all([durafold.Send(task, "k", Want(name)) for name in "xy"])
        drive.keys = {it.data["name"]: it.idempotency_key for it in engine.pending_effects()}
    return drive


def journal_of(event, line_of, state=Journal, **options):
    def decide(state, command: Write, ctx):
        return [event(line) for line in command.lines]

    def evolve(before, it: event):
        return state((*getattr(before, state.__struct_fields__[0]), line_of(it)))

    return Machine("journal", state, decide, evolve, **options)


async def lines(drive, machine):
    async with simulated(drive, [machine]) as engine:
        return engine.state(machine, "k").lines


async def test_events_survive_a_renamed_class(old):
    class Noted(Event, name="Written"):
        line: str

    assert await lines(old, journal_of(Noted, lambda it: it.line)) == ("a", "b")


async def test_events_survive_an_added_field(old):
    class Written(Event):
        line: str
        mark: str = "!"

    assert await lines(old, journal_of(Written, lambda it: it.line + it.mark)) == ("a!", "b!")


async def test_other_changes_go_through_upcasters_step_by_step(old):
    class Written(Event, version=3):
        words: str

    machine = journal_of(
        Written,
        lambda it: it.words,
        upcasters=[
            Upcaster(Written, 2, lambda fields: {"words": fields["text"].upper()}),
            Upcaster(Written, 1, lambda fields: {"text": fields["line"] * 2}),
        ],
    )
    async with simulated(old, [machine]) as engine:
        await engine.send(machine, "k", write("new"))
        again = await engine.send(machine, "k", write("a", "b"), command_id="1")
        assert again.events == (Written("AA"), Written("BB"))
    assert await lines(old, machine) == ("AA", "BB", "new")
    with pytest.raises(durafold.Stranded, match=r"event 6 \(Written\).*stored at version 3"):
        await lines(old, journal)


class Renamed(Event):
    line: str


class Required(Event, name="Written"):
    line: str
    author: str


class Reworded(Event, name="Written"):
    text: str = ""


class Second(Event, name="Written", version=2):
    line: str


@pytest.mark.parametrize(
    ("event", "convert", "advice"),
    [
        (Renamed, None, 'name="Written"'),
        (Required, None, "`author`. Give a new field a default"),
        (Reworded, None, "unknown field `line`"),
        (Second, lambda fields: fields["text"], "from version 1 failed: KeyError"),
        (Second, lambda fields: None, "not a dict"),
        (Second, lambda fields: {"line": 1}, "Correct its upcaster"),
    ],
)
async def test_an_event_that_cannot_be_read_is_named_by_number_and_type(
    old, event, convert, advice
):
    machine = journal_of(event, str, upcasters=[Upcaster(event, 1, convert)] if convert else [])
    with pytest.raises(durafold.Stranded, match=r"event 2 \(Written\)") as caught:
        await lines(old, machine)
    assert advice in str(caught.value) and caught.value.reason == "unreadable"
    assert await lines(old, journal) == ("a", "b")


async def test_an_evolve_that_fails_on_history_names_the_event(old):
    class Written(Event):
        line: str

    with pytest.raises(durafold.Stranded, match=r"event 3 \(Written\), with KeyError"):
        await lines(old, journal_of(Written, lambda it: {"a": "a"}[it.line]))


async def test_a_process_that_loads_only_some_machines_leaves_the_others_intact(old):
    async with simulated(old, [journal]) as engine:
        await engine.send(journal, "k", write("c"))
        await engine._runtime.upkeep.save()
        with pytest.raises(durafold.Refused, match="would lose the state of diary, task"):
            await engine.compact()
    async with simulated(old, [journal, diary, task]) as engine:
        await engine.compact()
    async with simulated(old, [journal]) as engine:
        await engine.send(journal, "k", write("d"))
        await engine.compact()
    async with simulated(old, [journal, diary, task]) as engine:
        assert engine.state(diary, "k").lines == ("dear diary",)
        assert engine.state(journal, "k").lines == (*"abcd",)
        assert [it.idempotency_key for it in engine.pending_effects()] == list(old.keys.values())


async def test_a_compacted_state_is_upcast(old):
    class Written(Event):
        line: str

    class Pages(State):
        pages: tuple[str, ...] = ()

    class Pages2(Pages, version=2):
        pass

    async with simulated(old, [journal, diary, task]) as engine:
        await engine.compact()
    with pytest.raises(durafold.Stranded, match="base snapshot's state of journal 'k'"):
        await lines(old, journal_of(Written, str, Pages))
    upcaster = Upcaster(Pages2, 1, lambda fields: {"pages": fields["lines"]})
    machine = journal_of(Written, str, Pages2, upcasters=[upcaster])
    async with simulated(old, [machine]) as engine:
        assert engine.state(machine, "k").pages == ("a", "b")
