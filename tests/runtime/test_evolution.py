"""Today's code on yesterday's log."""

import pytest
import trio

import durafold
from durafold import Effect, Event, Machine, State, Upcaster
from durafold.testing.disk import Drive
from tests.support.hosts import simulated
from tests.support.machines import (
    Finish,
    Journal,
    Task,
    Want,
    Work,
    Write,
    decide_task,
    diary,
    evolve_task,
    is_done,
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
    with pytest.raises(durafold.UnreadableEvent, match=r"event 6 \(Written\).*stored at version 3"):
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
    before = [bytes(file.data) for _, file in old.files()]
    with pytest.raises(durafold.UnreadableEvent, match=r"event 2 \(Written\)") as caught:
        await lines(old, machine)
    assert advice in str(caught.value) and (caught.value.seq, caught.value.type) == (2, "Written")
    assert [bytes(file.data) for _, file in old.files()] == before


async def test_an_evolve_that_fails_on_history_names_the_event(old):
    class Written(Event):
        line: str

    with pytest.raises(durafold.MachineFault, match=r"event 3 \(Written\): KeyError"):
        await lines(old, journal_of(Written, lambda it: {"a": "a"}[it.line]))


async def test_an_unreadable_event_from_another_process_stops_the_engine(old, autojump_clock):
    class Later(Event):
        line: str

    async with simulated(drive := Drive(), [journal]) as engine:
        async with simulated(drive, [newer := journal_of(Later, str)]) as other:
            await other.send(newer, "k", write("a"))
        with pytest.raises(durafold.UnreadableEvent, match="Later"):
            await engine.failed()
        with pytest.raises(durafold.UnreadableEvent):
            await engine.send(journal, "k", write("b"))


async def test_a_process_that_loads_only_some_machines_leaves_the_others_intact(old):
    async with simulated(old, [journal]) as engine:
        await engine.send(journal, "k", write("c"))
        await engine._runtime.upkeep.snapshot()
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
    with pytest.raises(durafold.UnreadableEvent, match="base snapshot's state of journal 'k'"):
        await lines(old, journal_of(Written, str, Pages))
    upcaster = Upcaster(Pages2, 1, lambda fields: {"pages": fields["lines"]})
    machine = journal_of(Written, str, Pages2, upcasters=[upcaster])
    async with simulated(old, [machine]) as engine:
        assert engine.state(machine, "k").pages == ("a", "b")


class Grown(Effect, name="Work"):
    name: str
    hard: bool = False


class Reshaped(Effect, name="Work"):
    title: str


class Labour(Effect):
    name: str


class Unrelated(Effect):
    subject: str


def task_with(effect, order=list):
    def pending(state) -> list[effect]:
        return [effect(name) for name in order(state.wanted)]

    async def work(it: effect, attempt):
        name = getattr(it, effect.__struct_fields__[0])
        keys[name] = attempt.idempotency_key
        return Finish(name)

    keys = {}
    return Machine("task", Task, decide_task, evolve_task, pending), work, keys


@pytest.mark.parametrize(
    ("effect", "order"), [(Grown, reversed), (Labour, reversed), (Reshaped, list)]
)
async def test_a_pending_effect_keeps_its_key_when_its_class_changes(old, effect, order):
    machine, work, keys = task_with(effect, order)
    async with simulated(old, [machine], [work]) as engine:
        await engine.wait(machine, "k", is_done)
    assert keys == old.keys


async def test_effects_that_only_the_new_code_wants_are_recorded_before_they_run(old):
    machine, work, keys = task_with(Unrelated)
    async with simulated(old, [machine], [work]) as engine:
        await engine.wait(machine, "k", is_done)
        assert (await anext(engine.subscribe(5))).type == "durafold.EffectsChanged"
        assert engine.pending_effects() == [] and not set(keys.values()) & set(old.keys.values())


async def test_a_pending_that_fails_on_an_old_state_is_an_error_for_those_who_wait(old):
    machine, work, _ = task_with(Work, lambda names: [1 / 0 for _ in names])
    async with simulated(old, [machine, journal], [work]) as engine:
        await trio.testing.wait_all_tasks_blocked()
        with pytest.raises(durafold.MachineFault, match="pending of task 'k' failed"):
            await engine.wait(machine, "k", is_done, timeout=5)
        await engine.send(journal, "k", write("others go on"))
