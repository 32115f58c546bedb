import datetime
import enum
import errno
import threading
import uuid
from datetime import timedelta
from decimal import Decimal
from typing import Any

import pytest
import trio
import trio.testing

import durafold
from durafold import Command, Event, Machine, Refused, Send, State, open_engine
from durafold.core import limits
from durafold.log.file.disk import Disk
from durafold.log.reading import read_log
from durafold.runtime.front_ends.engine import open_with
from durafold.runtime.front_ends.wiring import Options
from durafold.runtime.host import Host
from durafold.testing.disk import Drive, SimulatedDisk
from durafold.testing.drive import nothing_unsynced, os_error
from tests.support.hosts import VirtualHost, die_at, read_lines, simulated
from tests.support.machines import (
    Finish,
    Journal,
    Want,
    Work,
    WriteOnce,
    Written,
    decide_journal,
    diary,
    evolve_journal,
    journal,
    task,
    write,
)


async def together(*calls):
    """The result or the error of each call, all made in one batch."""
    results = [None] * len(calls)

    async def run(index):
        try:
            results[index] = await calls[index]()
        except durafold.Error as error:
            results[index] = error

    async with trio.open_nursery() as nursery:
        for index in range(len(calls)):
            nursery.start_soon(run, index)
    return results


async def test_send_returns_the_events_the_state_and_the_version(tmp_path):
    async with open_engine(tmp_path, [journal]) as engine:
        assert (engine.state(journal, "k"), engine.version(journal, "k")) == (Journal(), 0)
        receipt = await engine.send(journal, "k", write("a", "b"))
        assert receipt == durafold.Receipt((Written("a"), Written("b")), Journal(("a", "b")), 2)
        assert (await engine.send(journal, "k", write())).events == ()
    async with open_engine(tmp_path, [journal]) as engine:
        assert engine.states(journal) == {"k": Journal(("a", "b"))}
        assert engine.version(journal, "k") == 2


async def test_send_returns_only_after_fsync():
    async with simulated(drive := Drive(), [journal]) as engine:
        for count in range(1, 4):
            await engine.send(journal, "k", write("line"))
            (after := drive.clone()).power_cut(nothing_unsynced)
            assert len(read_lines(SimulatedDisk(after))) == count


async def test_concurrent_senders_share_one_fsync():
    host, calls = VirtualHost(SimulatedDisk(drive := Drive())), []
    async with simulated(drive, [journal], host=host) as engine:
        host.disk.before = lambda call, path: calls.append(call)
        receipts = await together(*[lambda: engine.send(journal, "k", write("a"))] * 100)
        assert sorted(receipt.version for receipt in receipts) == list(range(1, 101))
        assert calls.count("sync") == 1


class HeldDisk(Disk):
    """Its fsync waits to be let go."""

    def __init__(self):
        self.entered, self.go = threading.Event(), threading.Event()
        self.go.set()

    def sync(self, fd):
        self.entered.set()
        assert self.go.wait(60)
        super().sync(fd)

    def hold(self):
        self.entered.clear()
        self.go.clear()


def on(disk, folder, machines, handlers=()):
    host = Host()
    host.disk = disk
    return open_with(Options(folder, machines, handlers, host=host))


async def test_nothing_unsynced_is_seen_or_acted_on(tmp_path):
    disk, seen = HeldDisk(), []

    async def work(effect: Work, attempt):
        seen.append("handler")
        return Finish()

    async def subscriber(engine):
        async for _ in engine.subscribe():
            seen.append("subscriber")

    async with (
        on(disk, tmp_path, [task], [work]) as engine,
        open_engine(tmp_path, [task]) as other,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(subscriber, engine)
        nursery.start_soon(subscriber, other)
        disk.hold()
        nursery.start_soon(engine.send, task, "k", Want())
        await trio.to_thread.run_sync(disk.entered.wait)
        try:
            await trio.sleep(3 * Host.poll_seconds)
            assert b"Wanted" in (tmp_path / "log/00000001.log").read_bytes()
            views = [engine, other, read_log(tmp_path, [task])]
            assert ([view.states(task) for view in views], seen) == ([{}, {}, {}], [])
        finally:
            disk.go.set()
        await other.wait(task, "k", lambda state: state.done)
        nursery.cancel_scope.cancel()
    assert {"handler", "subscriber"} == set(seen)


async def test_cancellation_never_interrupts_a_commit_and_withdraws_one_not_begun(tmp_path):
    disk, receipts = HeldDisk(), []

    async def send(line):
        receipts.append(await engine.send(journal, "k", write(line)))

    async with on(disk, tmp_path, [journal]) as engine:
        async with trio.open_nursery() as nursery:
            disk.hold()
            nursery.start_soon(send, "being written")
            await trio.to_thread.run_sync(disk.entered.wait)
            nursery.start_soon(send, "still queued")
            await trio.testing.wait_all_tasks_blocked()
            nursery.cancel_scope.cancel()
            disk.go.set()
        await send("later")
    assert [it.state.lines for it in receipts] == [("being written",), ("being written", "later")]


async def test_an_error_in_the_block_comes_out_as_it_is_and_cleanup_can_still_send(tmp_path):
    with pytest.raises(KeyError):
        async with open_engine(tmp_path, [journal]) as engine:
            raise KeyError
    with trio.CancelScope() as scope:
        async with open_engine(tmp_path, [journal]) as engine:
            scope.cancel()
            with trio.CancelScope(shield=True):
                await engine.send(journal, "k", write("goodbye"))
            await trio.sleep_forever()
    assert scope.cancelled_caught and read_lines(Disk(), tmp_path) == ("goodbye",)
    with pytest.raises(durafold.EngineClosed):
        await engine.send(journal, "k", write("too late"))


async def test_send_all_commits_every_command_or_none():
    async with simulated(Drive(), [journal, diary]) as engine:
        sends = [Send(journal, "a", write("1")), Send(diary, "b", write("2"))]
        for spoiler in (Send(diary, "c", write("forbidden")), Send(diary, "b", write("3"), 0)):
            with pytest.raises((Refused, durafold.VersionConflict)):
                await engine.send_all([*sends, spoiler])
        assert engine.states(journal) == engine.states(diary) == {}
        receipts = await engine.send_all([*sends, Send(journal, "a", write("3"), 1)])
        assert [it.state.lines for it in receipts] == [("1",), ("2",), ("1", "3")]
        assert await engine.send_all([]) == []


async def test_expected_version_lets_one_of_two_racing_commands_through():
    async with simulated(Drive(), [journal]) as engine:
        results = await together(
            *[lambda: engine.send(journal, "k", write("a"), expected_version=0)] * 2
        )
        (conflict,) = [it for it in results if isinstance(it, durafold.VersionConflict)]
        assert (conflict.code, conflict.expected, conflict.actual) == ("version_conflict", 0, 1)
        assert engine.version(journal, "k") == 1


@pytest.mark.parametrize("between", ["nothing", "restart", "saving", "compaction"])
async def test_a_repeated_command_id_returns_the_first_result(between):
    async def repeat(engine):
        again = await engine.send(journal, "k", write("other"), command_id="1", expected_version=0)
        assert again == durafold.replace(first, duplicate=True)
        assert engine.state(journal, "k").lines == ("a", "b", "c")

    async with simulated(drive := Drive(), [journal]) as engine:
        first = await engine.send(journal, "k", write("a", "b"), command_id="1")
        await engine.send(journal, "k", write("c"))
        assert not first.duplicate
        if between == "saving":
            await engine._runtime.upkeep.save()
        elif between == "compaction":
            await engine.compact()
        elif between == "nothing":
            await repeat(engine)
            return
    async with simulated(drive, [journal]) as engine:
        await repeat(engine)


async def test_one_command_id_sent_many_times_at_once_is_committed_once():
    async with simulated(Drive(), [journal]) as engine:
        receipts = await together(
            *[lambda: engine.send(journal, "k", write("a"), command_id="1")] * 20
        )
        assert sorted(it.duplicate for it in receipts) == [False] + [True] * 19
        assert engine.version(journal, "k") == 1


async def test_a_command_that_did_nothing_does_nothing_when_repeated_and_a_refusal_is_forgotten():
    async with simulated(Drive(), [journal]) as engine:
        await engine.send(journal, "k", write(), command_id="idle")
        again = await engine.send(journal, "k", write("a"), command_id="idle")
        assert (again.events, again.version, again.duplicate) == ((), 0, True)
        with pytest.raises(Refused):
            await engine.send(journal, "k", write("forbidden"), command_id="refused")
        assert not (await engine.send(journal, "k", write("a"), command_id="refused")).duplicate


async def test_command_ids_are_remembered_for_the_stated_window_and_for_each_instance():
    forgetful = {"command_window": 3, "remember_ids": timedelta()}
    short = Machine("short", Journal, decide_journal, evolve_journal, **forgetful)
    async with simulated(Drive(), [short]) as engine:

        async def is_duplicate(key, command_id):
            return (await engine.send(short, key, write("a"), command_id=command_id)).duplicate

        calls = [("k", "1"), ("other", "1"), ("k", "2"), ("k", "1"), ("k", "3"), ("k", "1")]
        assert [await is_duplicate(*call) for call in calls] == [0, 0, 0, 1, 0, 0]


async def test_a_repeated_send_all_returns_each_first_result():
    sends = [
        Send(journal, "a", write("1")),
        Send(diary, "a", write()),
        Send(journal, "a", write("2")),
    ]
    async with simulated(drive := Drive(), [journal, diary]) as engine:
        first = await engine.send_all(sends, command_id="1")
    async with simulated(drive, [journal, diary]) as engine:
        again = await engine.send_all(sends, command_id="1")
        assert again == [durafold.replace(it, duplicate=True) for it in first]
        with pytest.raises(durafold.CommandIdReused):
            await engine.send_all([*sends, Send(journal, "new", write("3"))], command_id="1")


class Colour(enum.StrEnum):
    RED = "red"


class Bag(State):
    things: list[Any] = []  # noqa: RUF012
    nested: dict[str, list[int]] = {}  # noqa: RUF012


class Do(Command):
    what: Any


class Held(Event):
    anything: Any = None
    number: int = 0
    ratio: float = 0.0
    names: list[str] = []  # noqa: RUF012
    text: str = ""
    amount: Decimal = Decimal(0)


class Rich(Event):
    type: str
    seq: bytes
    at: datetime.datetime
    check: uuid.UUID
    colour: Colour
    tags: frozenset[str]
    counts: dict[int, tuple[int, ...]]


def decide_bag(state, command: Do, ctx):
    if command.what == "decide raises":
        state.things.append("left by decide")
        raise ValueError("no")
    return command.what


def evolve_bag(state, event: Held | Rich):
    state.things.append(len(state.things))  # In place, as a careless reducer would.
    state.nested.setdefault("a", []).append(1)
    if event == Held(text="evolve keeps a generator"):
        state.things.append(it for it in ())
    if event == Held(text="evolve raises"):
        raise KeyError("no")
    return None if event == Held(text="evolve forgets") else state


def pending_bag(state) -> list[Work | durafold.Timer]:
    wrong = {3: [Written("no effect")], 4: [durafold.Timer("noon", Do(0))], 6: None}
    wrong[5] = [durafold.Timer(0, Want())]
    return wrong.get(len(state.things), [])


bag = Machine("bag", Bag, decide_bag, evolve_bag, pending_bag)


def nest(depth):
    value = []
    for _ in range(depth - 1):
        value = [value]
    return value


FAULTS = [
    ("decide raises", "machine_fault", "decide of bag 'k' failed: ValueError: no"),
    (None, "machine_fault", "returned None"),
    (Held(), "machine_fault", "an event by itself"),
    ([Written("a")], "machine_fault", "Written, which evolve does not take"),
    ([Held(), Held(text="evolve raises")], "machine_fault", "evolve(Held)"),
    ([Held(text="evolve forgets")], "machine_fault", "is a case missing"),
    ([Held(text="evolve keeps a generator")], "machine_fault", "cannot pickle"),
    ([Held(text=Colour.RED)], "unstorable_event", "Held.text holds a Colour"),
    ([Held()] * 2, "machine_fault", "Written, which its annotation lacks"),
    ([Held()] * 3, "machine_fault", "a Timer's time"),
    ([Held()] * 4, "machine_fault", "Want, which decide does not take"),
    ([Held()] * 5, "machine_fault", "pending of bag"),
    ([Held(number="1")], "unstorable_event", "$.number"),
    ([Held(number=True)], "unstorable_event", "$.number"),
    ([Held(ratio=float("nan"))], "unstorable_event", "Held.ratio holds nan"),
    ([Held(names=("a",))], "unstorable_event", "Held.names holds a tuple"),
    ([Held(anything={1: 2})], "unstorable_event", "Held.anything"),
    ([Held(anything=object())], "unstorable_event", "can't be stored as JSON"),
    ([Held(text="\ud800")], "unstorable_event", "can't be stored as JSON"),
    ([Held(text="x" * limits.EVENT_BYTES)], "limit_exceeded", "the limit is 1,048,576"),
    ([Held(text="x" * 1_000_000)] * 17, "limit_exceeded", "the limit is 16,777,216"),
    ([Held(anything=nest(limits.NESTING))], "limit_exceeded", "more than 64 levels"),
    ([Held(anything=nest(5000))], "limit_exceeded", "more than 64 levels"),
]


@pytest.mark.parametrize("index", range(len(FAULTS)))
async def test_a_fault_leaves_log_and_state_untouched_and_fails_that_sender_alone(tmp_path, index):
    what, code, words = FAULTS[index]
    async with open_engine(tmp_path, [bag, journal]) as engine:
        await engine.send(bag, "k", Do([Held()]))
        neighbour = [lambda: engine.send(journal, "k", write("fine"))]
        *_, error, _ = await together(
            *neighbour, lambda: engine.send(bag, "k", Do(what)), *neighbour
        )
        assert error.code == code and words in str(error)
        engine.state(bag, "k").things.append("left by a caller")
        assert engine.state(bag, "k") == Bag([0], {"a": [1]})
        assert engine.state(journal, "k").lines == ("fine", "fine")
    fold = read_log(tmp_path, [bag])
    assert (fold.seq, fold.state(bag, "k")) == (3, Bag([0], {"a": [1]}))


async def test_a_state_that_cannot_be_copied_fails_that_sender_alone():
    plain = Machine("bag", Bag, decide_bag, evolve_bag)
    async with simulated(Drive(), [plain]) as engine:
        error, receipt = await together(
            lambda: engine.send(plain, "k", Do([Held(text="evolve keeps a generator")])),
            lambda: engine.send(plain, "k", Do([Held()])),
        )
    assert (error.code, receipt.version) == ("machine_fault", 1)


async def test_rich_values_and_fields_named_like_the_envelope_come_back_the_same(tmp_path):
    now = datetime.datetime.now(datetime.UTC)
    events = [
        Rich("t", b"\0\xff", now, uuid.uuid4(), Colour.RED, frozenset("ab"), {1: (2**70,)}),
        Held(anything=[nest(limits.NESTING - 2), "[" * 200 + '\\"'], text='\n,"check":"'),
    ]
    async with open_engine(tmp_path, [bag]) as engine:
        await engine.send(bag, Colour.RED, Do(events))
    async with open_engine(tmp_path, [bag]) as engine:
        records = engine.subscribe(key="red")
        assert [(await anext(records)).event for _ in events] == events


async def test_big_commits_sent_together_are_spread_over_batches(tmp_path):
    async with open_engine(tmp_path, [journal]) as engine:
        await together(*[lambda: engine.send(journal, "k", write("x" * 900_000))] * 8)
    assert len(read_lines(Disk(), tmp_path)) == 8


@pytest.mark.parametrize(
    ("words", "call"),
    [
        ("a key must be a str, not int", lambda e: e.send(journal, 7, write())),
        ("a key must not be empty", lambda e: e.send(journal, "", write())),
        ("the limit is 1,024", lambda e: e.send(journal, "k" * 1025, write())),
        ("not valid Unicode", lambda e: e.send(journal, "\udc80", write())),
        ("takes Write, WriteOnce, not Want", lambda e: e.send(journal, "k", Want())),
        ("not the class WriteOnce", lambda e: e.send(journal, "k", WriteOnce)),
        ("not one of the machines", lambda e: e.send(diary, "k", write())),
        ("not one of the machines", lambda e: e.send("journal", "k", write())),
        ("command_id must be a str", lambda e: e.send(journal, "k", write(), command_id=1)),
        ("a cause must be a str", lambda e: e.send(journal, "k", write(), cause=None)),
        ("expected_version must", lambda e: e.send(journal, "k", write(), expected_version=-1)),
        ("expected a Send", lambda e: e.send_all([(journal, "k", write())])),
        ("expected a list of Send", lambda e: e.send_all(Send(journal, "k", write()))),
        ("not an async one", lambda e: e.wait(journal, "k", trio.sleep)),
        ("timeout must be", lambda e: e.wait(journal, "k", bool, timeout="1s")),
        ("after must be", lambda e: e.subscribe(-1)),
        ("keep_bytes must be", lambda e: e.compact(keep_bytes="1MiB")),
    ],
)
async def test_a_bad_argument_is_named_and_appends_nothing(words, call):
    async with simulated(Drive(), [journal]) as engine:
        with pytest.raises(durafold.Error, match=words):
            await call(engine)
        assert engine.states(journal) == {}


@pytest.mark.parametrize(
    ("words", "arguments"),
    [
        ("no store for redis://", {"location": "redis://user:secret@127.0.0.1"}),
        ("must be the path of a folder", {"location": ""}),
        ("a list of machines", {"machines": journal}),
        ("is not a durafold.Machine", {"machines": [Journal]}),
        ("both named", {"machines": [diary, Machine("diary", Bag, decide_bag, evolve_bag)]}),
        ("history_limit must be", {"history_limit": 5}),
        ("lock_timeout must be", {"lock_timeout": None}),
        ("Not a directory", {"location": "file/data"}),
    ],
)
async def test_a_bad_argument_to_open_engine_creates_nothing(
    tmp_path, monkeypatch, words, arguments
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(durafold.Error, match=words) as caught:
        async with open_engine(**{"location": "data", "machines": [journal], **arguments}):
            pass
    assert "secret" not in str(caught.value) and [it.name for it in tmp_path.iterdir()] == ["file"]


async def test_a_new_data_folder_is_private(tmp_path):
    async with open_engine(tmp_path / "data", [journal]) as engine:
        await engine.send(journal, "k", write("a"))
    assert {path.stat().st_mode & 0o077 for path in tmp_path.rglob("*")} == {0}


async def test_after_a_failed_fsync_nothing_is_acknowledged_and_no_effect_starts(autojump_clock):
    host, runs = VirtualHost(SimulatedDisk(drive := Drive())), []

    async def work(effect: Work, attempt):
        runs.append(effect)
        return Finish()

    async with simulated(drive, [task], [work], host=host) as engine:
        die_at(host.disk, "sync", os_error(errno.EIO))
        results = await together(
            *[lambda: engine.send(task, "k", Want(), command_id="1")] * 2,
            lambda: engine.wait(task, "k", lambda state: state.wanted),
            lambda: anext(engine.subscribe()),
            engine.failed,
        )
        await trio.sleep(60)
        results += await together(lambda: engine.send(task, "other", Want()))
        assert ({type(it) for it in results}, runs) == ({durafold.OutcomeUnknown}, [])
        async with simulated(drive, [task], [work]) as reopened:
            await reopened.send(task, "k", Want(), command_id="1")
            assert (await reopened.wait(task, "k", lambda state: state.done)).done == ("it",)


async def test_on_a_full_disk_reading_works_and_freeing_space_is_enough_to_go_on():
    async with simulated(drive := Drive(), [journal]) as engine:
        await engine.send(journal, "k", write("a"))
    drive.capacity = drive.used() + 50
    async with simulated(drive, [journal]) as engine:
        for _ in range(2):
            with pytest.raises(durafold.DiskFull, match="Free some space"):
                await engine.send(journal, "k", write("lost"))
        assert engine.state(journal, "k").lines == read_lines(SimulatedDisk(drive)) == ("a",)
        assert (await anext(engine.subscribe())).event == Written("a")
        drive.capacity = None
        assert (await engine.send(journal, "k", write("b"))).state.lines == ("a", "b")


async def test_a_torn_log_on_a_full_disk_opens_for_reading():
    async with simulated(drive := Drive(), [journal]) as engine:
        await engine.send(journal, "k", write("a"))
    drive.find("/srv/app/data/log/00000001.log").data += b'{"seq":2,"torn'
    drive.capacity = drive.used()
    async with simulated(drive, [journal]) as engine:
        assert engine.state(journal, "k").lines == ("a",)
        drive.capacity = None
        assert (await engine.send(journal, "k", write("b"))).version == 2
