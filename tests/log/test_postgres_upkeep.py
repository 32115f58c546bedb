"""What a schema in PostgreSQL keeps beside the events: that it is erased, rebuilt and bounded."""

import contextlib
import itertools
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import durafold
from durafold import AttemptFailed, Machine, Send
from durafold.blocking import open_engine
from durafold.log.base import PART_BYTES
from durafold.log.location import find
from durafold.log.postgres.connection import Connection
from durafold.log.postgres.schema import ADDED
from durafold.log.reading import read_log
from durafold.log.table.schema import NAMES
from tests.support import dumps
from tests.support.invoking import invoke
from tests.support.machines import (
    Arm,
    Finish,
    Journal,
    Want,
    Work,
    Written,
    alarm,
    decide_journal,
    everything,
    is_done,
    journal,
    task,
    write,
)
from tests.support.postgres import place
from tests.support.programs import eventually, hear, program, tell

__all__ = ["place"]

SECRET = "canary-51d2"
DERIVED = [*NAMES, "effects"]


def tables_with(place, text=SECRET):
    """Of all that the schema has."""
    tables = place.sql("SELECT tablename FROM pg_tables WHERE schemaname = '{}'")
    counts = (
        f"SELECT '{it}' FROM {{}}.{it} t WHERE t::text LIKE ANY (%(forms)s)" for (it,) in tables
    )
    forms = [f"%{it}%" for it in (text, text.encode().hex())]
    return {it for (it,) in place.sql(" UNION ".join(counts), {"forms": forms})}


def count(place, table):
    return place.sql(f"SELECT count(*) FROM {{}}.{table}")[0][0]


def evolve_otherwise(state, event: Written):
    return Journal((*state.lines, event.line.strip()))


edited = Machine("journal", Journal, decide_journal, evolve_otherwise)


def spread(url):
    """The secret, in the base, the events, receipts, a state kept apart and two editions."""
    with open_engine(url, [journal]) as engine:
        for key in ("before", "gone", "later"):
            engine.send(journal, key, write("x" * PART_BYTES * (key != "gone")))
        engine.send(journal, "gone", write(SECRET), command_id="first")
        engine.compact()
    for machine in (edited, journal):
        with open_engine(url, [machine], rollback_after=0) as engine:
            engine.send(machine, "gone", write(SECRET * 1000), command_id=f"{id(machine)}")
            engine.send(machine, "gone", write("more"), cause=SECRET)


def test_an_erasure_leaves_nothing_in_any_row(place):
    spread(place.url)
    assert tables_with(place) == {"base_parts", "events", "table_receipts", "table_states"}
    kept = f"SELECT count(*) FROM {{}}.table_states WHERE kept LIKE '%{SECRET}%'"
    assert place.sql(kept) == [(2,)]
    with open_engine(place.url, [journal], rollback_after=0) as engine:
        assert engine.erase(journal, "gone")
        assert tables_with(place) == set()
        assert engine.send(journal, "gone", write("anew")).state.lines == ("anew",)
    assert read_log(place.url, [journal], use_table=False).state(journal, "gone").lines == ("anew",)


def test_an_erasure_by_force_leaves_nothing_of_effects_that_run_fail_or_are_parked(place):
    began = threading.Event()

    def work(effect: Work, attempt):
        if "runs" not in effect.name:
            raise AttemptFailed(SECRET, park="parked" in effect.name, retry_after=1000)
        began.set()
        eventually(lambda: attempt.cancelled)
        return Finish(effect.name)

    with open_engine(place.url, [task], handlers=[work]), open_engine(place.url, [task]) as eraser:
        for name in ("runs", "fails", "parked"):
            eraser.send(task, "gone", Want(f"{name} {SECRET}"))
        assert began.wait(30)
        eventually(lambda: sum(it.failures for it in eraser.pending_effects()) == 2)
        assert "table_instances" in tables_with(place)
        assert eraser.erase(task, "gone", force=True)
        assert tables_with(place) == set()
        eventually(lambda: not place.sql("SELECT id FROM {}.effects WHERE key <> ''"))
    assert tables_with(place) == set()


@pytest.mark.parametrize("emptied", ["table_editions", "table_machines", "table_head"])
def test_an_erasure_reaches_the_rows_that_a_lost_table_has_left_behind(place, emptied):
    with open_engine(place.url, [task]) as engine:
        engine.send(task, "gone", Want(SECRET), command_id="an id")
        place.sql(f"DELETE FROM {{}}.{emptied}")
        assert engine.erase(task, "gone", force=True)
        assert tables_with(place) == set()


@pytest.mark.thorough
def test_an_erasure_leaves_nothing_while_other_code_writes_and_reads_the_same_key(place):
    done = threading.Event()

    def meddle(machine):
        with open_engine(place.url, [machine], lock_timeout=100) as engine:
            for number in itertools.count():
                engine.send(machine, "gone", write("other"), command_id=f"{id(machine)} {number}")
                engine.states(machine)
                if done.wait(0.01):
                    break
        return number

    with (
        open_engine(place.url, [journal], lock_timeout=100) as engine,
        ThreadPoolExecutor() as pool,
    ):
        others = [pool.submit(meddle, it) for it in (journal, edited)]
        try:
            for number in range(12):
                engine.send(
                    journal, "gone", write(SECRET * 1000 ** (number % 2)), command_id=f"{number}"
                )
                assert engine.erase(journal, "gone")
                assert tables_with(place) == set()
        finally:
            done.set()
        assert all(it.result() for it in others)


ERASER = """
    import signal
    from durafold.log.postgres.connection import Connection

    def counting(*arguments, call=Connection.call, **options):
        global left
        if (left := left - 1) < 0:
            os.kill(os.getpid(), signal.SIGKILL)
        return call(*arguments, **options)

    for line in sys.stdin:
        url, left = line.split()[0], int(line.split()[1])
        if not (child := os.fork()):
            with open_engine(url, [journal], rollback_after=0) as engine:
                Connection.call = counting
                engine.erase(journal, "gone")
                os._exit(0)
        say(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


@pytest.mark.thorough
@pytest.mark.parametrize("step", [17, pytest.param(1, marks=pytest.mark.soak)])
def test_an_erasure_that_is_killed_at_any_call_is_finished_by_the_next_engine(place, step):
    spread(place.url)
    backup, unfinished = dumps.dump(place), 0
    with program(ERASER) as eraser:
        for call in range(0, 10_000, step):
            log = dumps.restore(backup)
            tell(eraser, f"{log.at(lease=1)} {call}")
            if int(hear(eraser)) != -signal.SIGKILL:
                break
            has_data = bool(tables_with(log))
            with open_engine(log.url, [journal], rollback_after=0) as engine:
                if engine.get(journal, "gone") is None:
                    unfinished += has_data
                    eventually(lambda: not tables_with(log))  # noqa: B023
                else:
                    assert len(engine.get(journal, "gone").lines) == 6
                assert engine.get(journal, "later").lines == ("x" * PART_BYTES,)
    assert unfinished and not tables_with(log)


def test_effects_that_are_listed_again_and_again_still_follow_other_engines(place):
    with open_engine(place.url, [task]) as one, open_engine(place.url, [task]) as other:
        for number in range(1, 6):
            other.send(task, f"k{number}", Want())
            assert len(one.pending_effects()) == number


def stock(engine):
    engine.send(journal, "k", write("base"), command_id="base")
    engine.send(task, "k", Want())
    engine.send(alarm, "k", Arm(1e5))
    engine.compact()
    engine.send(journal, "k", write("kept"), command_id="kept")
    return engine.pending_effects()


def assert_whole(url, engine, pending):
    for id in ("base", "kept"):
        assert engine.send(journal, "k", write(id), command_id=id).duplicate
    assert engine.send(journal, "k", write("new")).state.lines == ("base", "kept", "new")
    assert engine.states(task).keys() == {"k"} and engine.pending_effects() == pending
    keys = []

    def work(effect: Work, attempt):
        keys.append(attempt.idempotency_key)
        return Finish()

    with open_engine(url, [task], handlers=[work]):
        engine.wait(task, "k", is_done, timeout=100)
    assert keys == [it.idempotency_key for it in pending if it.machine == "task"]


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("table", "is_open"),
    [*((it, True) for it in ("all", *DERIVED)), ("all", False), ("effects", False)],
)
def test_a_derived_table_that_is_emptied_is_rebuilt(place, table, is_open):
    tables = ", {}.".join(DERIVED) if table == "all" else table
    url = place.at(lease=0.5) if "effects" in tables else place.url
    with contextlib.ExitStack() as stack:
        pending = stock(engine := stack.enter_context(open_engine(url, everything)))
        if not is_open:
            stack.close()
        eventually(lambda: _truncate(place, tables))
        if not is_open:
            engine = stack.enter_context(open_engine(url, everything))
        assert_whole(url, engine, pending)
    assert len(place.sql("SELECT id FROM {}.effects WHERE due IS NOT NULL")) == 1


@pytest.mark.parametrize(
    "meddling",
    [
        "DELETE FROM {}.table_instances WHERE key <> ''",
        "DELETE FROM {}.effects WHERE key <> ''",
        "UPDATE {}.effects SET holder = 7 WHERE key <> ''",
    ],
)
def test_the_loss_of_single_rows_is_reported_by_verify_and_mended_by_an_engine(place, meddling):
    url = place.at(lease=0.5)
    with open_engine(url, everything) as engine:
        pending = stock(engine)
    place.sql(meddling)
    app = ["--app", "tests.support.machines:everything"]
    assert (
        "table of instances is damaged" in invoke("verify", "--data-dir", url, *app, status=1).err
    )
    with open_engine(url, everything) as engine:
        assert_whole(url, engine, pending)
    invoke("verify", "--data-dir", url, *app)


def _truncate(place, tables):
    """It can meet a deadlock, with an engine that takes its tables in another order."""
    import psycopg

    with contextlib.suppress(psycopg.errors.DeadlockDetected):
        place.sql(f"TRUNCATE {{}}.{tables}")
        return True
    return False


@pytest.mark.thorough
@pytest.mark.parametrize("table", ["effects", "effects WHERE key <> ''", "table_instances"])
def test_an_effect_that_is_running_when_a_table_is_emptied_is_not_started_beside_itself(
    place, table
):
    url, running, runs, may_end = place.at(lease=2), [], [], threading.Event()

    def work(effect: Work, attempt):
        running.append(attempt)
        runs.append((attempt.idempotency_key, len(running)))
        eventually(lambda: attempt.cancelled or may_end.is_set())
        running.remove(attempt)
        return Finish()

    with open_engine(url, [task, journal], handlers=[work]) as first:
        first.send(task, "k", Want())
        eventually(lambda: runs)
        place.sql(f"DELETE FROM {{}}.{table}")
        with open_engine(url, [task, journal], handlers=[work]) as second:
            for engine in (second, first):
                engine.send(journal, "k", write("a"))
            if "effects" in table:
                eventually(lambda: len(runs) == 2)
            may_end.set()
            assert second.wait(task, "k", is_done, timeout=100).done == ("it",)
    assert runs == [(runs[0][0], 1)] * (1 + ("effects" in table))


@pytest.mark.thorough
def test_engines_that_send_while_tables_are_emptied_lose_and_double_nothing(place):
    done = threading.Event()

    def send(name):
        with open_engine(place.url, [journal], lock_timeout=100) as engine:
            for number in itertools.count():
                line = write(f"{name} {number}")
                sends = [Send(journal, key, line) for key in (name, "shared")]
                assert not engine.send_all(sends, command_id=f"{name} {number}")[0].duplicate
                if done.wait(0.005):
                    break
        return tuple(f"{name} {it}" for it in range(number + 1))

    def await_commits(seq):
        eventually(lambda: engine.seq > seq or any(it.done() for it in senders.values()))

    with open_engine(place.url, [journal]) as engine, ThreadPoolExecutor() as pool:
        senders = {name: pool.submit(send, name) for name in "ab"}
        try:
            for table in DERIVED:
                place.sql(f"DELETE FROM {{}}.{table}")
                await_commits(engine.seq + 8)
        finally:
            done.set()
        sent = {name: it.result() for name, it in senders.items()}
        states = engine.states(journal)
    assert {name: states[name].lines for name in sent} == sent
    assert sorted(states["shared"].lines) == sorted(sent["a"] + sent["b"])
    assert read_log(place.url, [journal], use_table=False).states(journal) == states


def test_a_backup_of_an_open_log_works_under_another_name(place):
    with open_engine(place.at(lease=0.5), everything) as engine:
        pending, identity = stock(engine), engine.log_id
        copy = dumps.restore(dumps.dump(place))
        engine.send(journal, "k", write("only in the original"))
    with open_engine(copy.url, everything) as engine:
        assert engine.log_id == identity
        assert_whole(copy.url, engine, pending)
    invoke("verify", "--data-dir", copy.url, "--app", "tests.support.machines:everything")
    assert read_log(place.url, [task]).state(task, "k").wanted == ("it",)


def test_a_dropped_table_is_named(place):
    with open_engine(place.url, [journal]) as engine:
        place.sql("DROP TABLE {}.table_instances")
        with pytest.raises(durafold.LogMissing, match=r"a part of it.*table_instances"):
            engine.send(journal, "k", write("a"))


def test_lost_commits_leave_no_rows_behind_and_still_cannot_land(place, monkeypatch):
    call, held = Connection.call, []

    def hold_the_first_try(connection, *statements, **options):
        if "commit_batch" in statements[0][0] and next(is_lost):
            held.append(statements)
            raise durafold.Unreachable("it is still on its way")
        return call(connection, *statements, **options)

    with open_engine(place.url, [journal]) as engine:
        monkeypatch.setattr(Connection, "call", hold_the_first_try)
        for line in "abcdef":
            is_lost = itertools.chain([True], itertools.repeat(False))
            engine.send(journal, line, write(line))
            assert count(place, "voids") <= 2
    # Without their instances' rows, only the voids stand in the way of the held calls.
    for table in ("table_instances", "table_states"):
        place.sql(f"DELETE FROM {{}}.{table} WHERE key <> ''")
    with contextlib.closing(Connection(find(place.url), writable=True)) as late:
        for statements in held:
            call(late, *statements)
    assert len(held) == count(place, "events") == 6


def test_an_erasure_ends_the_places_in_line_that_have_run_out(place):
    with open_engine(place.url, [journal]) as engine:
        engine.send(journal, "gone", write("a"))
        place.sql("INSERT INTO {}.turns VALUES (1, now(), now(), ARRAY['1 gone'])")
        assert engine.erase(journal, "gone") and count(place, "turns") == 0


def test_engines_that_come_and_go_leave_a_bounded_number_of_rows(place):
    def rows():
        return sum(count(place, it) for it in ("appends", *ADDED))

    counts = []
    for _ in range(5):
        with open_engine(place.url, [alarm]) as engine:
            engine.send(alarm, "k", Arm(1e5))
            engine.compact()
        counts.append(rows())
    assert counts[2:] == [counts[2]] * 3
