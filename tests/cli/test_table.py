"""The views beside the table of instances: they check it, lean on it, and do without it."""

import shutil

import msgspec
import pytest

from durafold import Send
from durafold.blocking import open_engine
from durafold.log.file.reader import FileReader
from durafold.log.reading import open_source
from durafold.log.table import rows
from durafold.log.table.cache import Cache
from durafold.runtime.host import Host
from durafold_projections.top.metrics import collect, exposition
from durafold_projections.top.screen import Screen, frame
from durafold_projections.top.vitals import Monitor
from tests.cli.tickets import Put, Ticket, app, put, ticket
from tests.support.machines import Arm, Finish, Want, alarm, diary, journal, task, write
from tests.support.viewing import APP, call, objects, seqs


@pytest.fixture(autouse=True)
def saving_at_close(monkeypatch):
    monkeypatch.setattr(Host, "save_every", 10)


def change(log, sql, *values):
    open_source(log).database.write([(sql, *values)])


def rewrite(log, table, unseal, **changes):
    """The row of `a` keeps a right checksum."""
    [data] = open_source(log).database.read((f"SELECT data FROM {table} WHERE key = 'a'",))
    row = msgspec.structs.replace(unseal(data)[0], **changes)
    change(log, f"UPDATE {table} SET data = $1 WHERE key = 'a'", rows.seal(row))


def test_a_damaged_table_is_reported_with_a_cure_and_no_view_needs_it(log):
    with open_engine(log, [task]) as engine:
        engine.send(task, "a", Want())
    assert "the table of instances is sound" in call(log, "doctor").out
    change(log, "UPDATE table_instances SET data = 'x' || data WHERE key = 'a'")
    said = call(log, "doctor", status=1).out
    assert "the table of instances is damaged: a row fails its checksum" in said
    [report] = objects(log, "verify", *APP, status=1)
    assert report["error"]["code"] == "table_damaged" and report["table_damaged"]
    assert len(objects(log, "top")[0]["pending"]) == 1 and seqs(log, "tail", "--key", "a") == [1]
    assert call(log, "list", "task").out == "KEY  VERSION\na    1\n"
    cure = said.partition("Nothing is lost: ")[2].partition(", and the next")[0]
    if cure.startswith("delete "):
        shutil.rmtree(cure.removeprefix("delete "))
    else:
        change(log, cure.removeprefix("run "))
    with open_engine(log, [task]):
        pass
    assert "the table of instances is sound" in call(log, "doctor").out
    call(log, "verify", *APP)


@pytest.mark.parametrize("problem", ["no row", "another version", "another state", "no state"])
def test_verify_compares_the_rows_with_the_replay(log, problem):
    put(log, a=Ticket("open"), b=Ticket())
    call(log, "verify", *app())
    if problem == "another version":
        rewrite(log, "table_instances", rows.unseal_facts, version=2)
    elif problem == "another state":
        rewrite(log, "table_states", rows.unseal_folded, state=msgspec.Raw(b"{}"))
    else:
        change(log, "DELETE FROM table_states WHERE key = 'a'")
    if problem == "no row":
        change(log, "DELETE FROM table_instances WHERE key = 'a'")
    said = call(log, "verify", *app(), status=1).err
    assert f"it has {problem}" in said and "for ticket 'a'" in said


def test_rows_that_are_behind_the_log_or_older_than_the_base_are_sound(log, monkeypatch):
    put(log, a=Ticket("open"), b=Ticket())
    call(log, "compact", *app())
    monkeypatch.setattr(Host, "save_every", 10_000)
    put(log, a=Ticket("closed"), c=Ticket())
    assert objects(log, "verify", *app())[0]["table_damaged"] is False


def test_a_monitor_counts_all_effects_and_keeps_only_the_most_urgent(log):
    with open_engine(log, [alarm]) as engine:
        engine.send_all([Send(alarm, f"k{n}", Arm(9000 - 100 * n)) for n in range(9)])
    monitor = Monitor(log, most=2)
    vitals = monitor.sample()
    assert [it.key for it in vitals.pending] == ["k8", "k7"]
    assert 'durafold_timers_pending{machine="alarm"} 9' in exposition(collect(vitals, None))
    text = "\n".join(it.plain for it in frame(vitals, Screen(100, 30)))
    assert "0 pending, 0 failing, 0 parked, 9 timers" in text and "PENDING 1-2 of 9" in text
    with open_engine(log, [alarm]) as engine:
        engine.send(alarm, "k8", Arm(None))
        engine.erase(alarm, "k7", force=True)
    vitals = monitor.sample()
    assert [it.key for it in vitals.pending] == ["k6", "k5"] and vitals.count("timer") == 7


def test_a_key_alone_finds_the_events_of_every_machine_in_order(log, monkeypatch):
    for save_every in (10, 10_000):
        monkeypatch.setattr(Host, "save_every", save_every)
        with open_engine(log, [journal, diary]) as engine:
            for machine, key in [(journal, "k"), (diary, "k"), (diary, "other"), (journal, "k")]:
                engine.send(machine, key, write("line"))
    assert seqs(log, "tail", "--key", "k") == [1, 2, 4, 5, 6, 8]
    assert seqs(log, "tail", "--key", "k", "-n", 2, "--until", 5) == [4, 5]
    assert seqs(log, "replay", "--step", "--key", "k", *APP) == [1, 2, 4, 5, 6, 8]


@pytest.fixture(scope="module")
def crowded(tmp_path_factory):
    """An effect that is opened in front of 20,000 tickets sends to another instance after them."""
    log = tmp_path_factory.mktemp("crowded") / "data"
    with open_engine(log, [ticket, task]) as engine:
        engine.send(task, "early", Want(), cause="the first request")
        for start in range(0, 20_000, 1000):
            engine.send_all([Send(ticket, f"t{start + n}", Put(Ticket())) for n in range(1000)])
        [effect] = engine.pending_effects()
        engine.send(ticket, "late", Put(Ticket()), cause=f"during:{effect.idempotency_key}")
        engine.send(task, "early", Finish())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Host, "save_every", 10)
        with open_engine(log, [ticket, task]) as engine:
            engine.send(ticket, "last", Put(Ticket()))
    return log


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        (["tail", "--key", "t5"], 0),
        (["tail", "--key", "t5", "-n", 1], 0),
        (["replay", "--step", "--key", "t5", *app()], 0),
        (["why", "late", *app()], 0),
        (["why", "ticket", "t5x", *app()], 1),
        (["why", "nobody"], 1),
        (["list", "ticket"], 0),
        (["list", "ticket", *app(), "--where", "phase=new"], 0),
        (["send", "ticket", "t6", "Put", '{"ticket": {}}', *app()], 0),
        *(([verb], 0) for verb in ("status", "top", "metrics", "retry")),
    ],
    ids=lambda it: " ".join(map(str, it[:3])) if isinstance(it, list) else "",
)
def test_a_view_neither_reads_nor_holds_all_instances(crowded, monkeypatch, arguments, status):
    read, held, next_frames, begin = [], [], FileReader._next_frames, Cache.__init__

    def reading(self, end):
        read.append(self.seq)
        return next_frames(self, end)

    def holding(self, *arguments, **named):
        held.append(self)
        begin(self, *arguments, **named)

    monkeypatch.setattr(FileReader, "_next_frames", reading)
    monkeypatch.setattr(Cache, "__init__", holding)
    said = call(crowded, *arguments, status=status)
    assert all(len(it.clean) + len(it.dirty) < 2000 for it in held)
    assert read and not [seq for seq in read if 7000 < seq < 13_000]
    if "late" in arguments:
        assert "the first request" in said.out and "through Work of task early" in said.out


def test_why_counts_the_events_that_a_base_stands_for(log):
    put(log, a=Ticket())
    call(log, "compact", *app())
    put(log, a=Ticket("open"))
    assert call(log, "why", "a").out.startswith("ticket a has had 2 events.")


def test_verify_says_what_new_code_would_erase(log):
    put(log, a=Ticket(), b=Ticket("wrong"))
    call(log, "compact", *app())
    put(log, c=Ticket())
    assert "2 instances would be erased when" in call(log, "verify", *app("patient")).out
    [report] = objects(log, "verify", *app("hasty"), status=1)
    assert report["error"]["code"] == "would_erase"
    assert report["machines"][-1]["erased"] == {"count": 2, "first": ["a", "c"]}
    assert "would be erased at once" in call(log, "verify", *app("hasty"), "--may-erase").out
