"""Through PgBouncer in transaction mode, with three server connections for all its clients."""

import contextlib
import itertools
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from durafold import Handler, Machine, Refused, Send
from durafold.blocking import open_engine
from tests.support.invoking import invoke
from tests.support.machines import (
    Arm,
    Finish,
    Journal,
    Want,
    Work,
    Write,
    alarm,
    decide_journal,
    everything,
    evolve_journal,
    is_done,
    journal,
    task,
    write,
)
from tests.support.programs import DURAFOLD, eventually, hear, started
from tests.support.tcp_relay import Relay

APP = ["--app", "tests.support.machines:everything"]
COMMIT = b"commit_batch("

_SESSION = """
    SELECT (SELECT json_object_agg(name, setting) FROM pg_settings WHERE name !~ '^plpgsql'),
        coalesce(current_setting('durafold.schema', true), ''),
        (SELECT count(*) FROM pg_prepared_statements),
        (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()),
        (SELECT count(*) FROM pg_listening_channels()),
        (SELECT count(*) FROM pg_cursors),
        pg_my_temp_schema()
"""


def sessions(pooler):
    """By process, the state of each server connection, as the application's queries find it."""
    import psycopg

    found = {}
    with contextlib.ExitStack() as stack:
        for _ in range(pooler.size):  # An open transaction keeps the next from getting the same.
            client = stack.enter_context(psycopg.connect(pooler.url()))
            [(pid,)] = client.execute("SELECT pg_backend_pid()")
            found[pid] = client.execute(_SESSION).fetchone()
    return found


@pytest.fixture
def url(place, pooler):
    """Afterwards, the server connections must be just as they were."""
    before = sessions(pooler)
    yield place.at(pooler, lease=60)
    after = sessions(pooler)
    assert after.keys() & before.keys()  # It drops one whose client leaves in a transaction.
    assert list(after.values()) == list(before.values())


def finish(effect: Work, attempt):
    return Finish()


@pytest.mark.thorough
def test_racing_writers_and_their_subscribers_see_one_order_and_the_application_sees_nothing(
    url, pooler, place
):
    import psycopg

    def send(engine, name):
        for number in range(10):
            sends = [Send(journal, it, write(f"{name} {number}")) for it in "ab"]
            for is_repeat in (False, True):
                assert (
                    engine.send_all(sends, command_id=f"{name} {number}")[0].duplicate == is_repeat
                )

    def subscribe(engine):
        return [(it.seq, it.key, it.data) for it in itertools.islice(engine.subscribe(), 60)]

    customers = f"customers_{place.schema}"
    place.sql(f"CREATE TABLE {customers} AS SELECT 'ada' AS name")
    with ThreadPoolExecutor(7) as pool, contextlib.ExitStack() as stack:
        engines = [
            stack.enter_context(open_engine(url, [journal], lock_timeout=100)) for _ in "abc"
        ]
        application = stack.enter_context(psycopg.connect(pooler.url(), autocommit=True))
        seen = [pool.submit(subscribe, it) for it in engines]
        waiting = pool.submit(engines[0].wait, journal, "b", lambda it: len(it.lines) == 30)
        sending = [pool.submit(send, it, name) for name, it in enumerate(engines)]
        while True:
            query = f"SELECT name, current_setting('enable_seqscan') FROM {customers}"
            assert application.execute(query, prepare=False).fetchall() == [("ada", "on")]
            if all(it.done() for it in sending):
                break
        assert [it.result() for it in sending] == [None] * 3
        first, second, third = (it.result() for it in seen)
        assert first == second == third and [it[0] for it in first] == list(range(1, 61))
        assert waiting.result() == engines[2].state(journal, "a")


def test_each_effect_runs_once_and_timers_fire_with_more_workers_than_connections(url):
    ran, go = [], threading.Event()

    def work(effect: Work, attempt):
        ran.append(attempt.key)
        go.wait(100)
        return Finish()

    keys, handlers = [str(it) for it in range(20)], [Handler(work, concurrency=2)]
    with contextlib.ExitStack() as stack:
        engines = [
            stack.enter_context(open_engine(url, everything, handlers=handlers)) for _ in range(4)
        ]
        stack.callback(go.set)
        engines[0].send_all([Send(task, key, Want()) for key in keys])
        eventually(lambda: len(ran) == 8)
        engines[1].send(alarm, "k", Arm(0.1))
        for engine in engines:
            assert len(engine.wait(alarm, "k", lambda it: it.rang_at, timeout=100).rang_at) == 1
        go.set()
        for key in keys:
            engines[2].wait(task, key, is_done, timeout=100)
    assert sorted(ran) == sorted(keys)


def test_compaction_and_erasure_work_beside_another_engine(url, place):
    with open_engine(url, [journal]) as engine, open_engine(url, [journal]) as other:
        for key in ("kept", "early"):
            other.send(journal, key, write(f"the {key} secret"))
        assert engine.compact() == 3
        other.send(journal, "late", write("the late secret"))
        for key in ("early", "late"):
            engine.erase(journal, key)
        assert list(other.states(journal)) == ["kept"]
    exported = invoke("export", "--data-dir", url).out
    assert "kept secret" in exported and exported.count("secret") == 1


@pytest.mark.thorough
def test_the_commands_verbs_work(url, place, pooler, tmp_path):
    def run(*arguments, **options):
        return invoke(*arguments, "--data-dir", url, **options).out

    with open_engine(tmp_path / "data", everything) as engine:
        engine.send(journal, "k", write("imported"))
        engine.compact()
        engine.send(task, "t", Want())
    invoke("export", tmp_path / "log.jsonl", "--data-dir", tmp_path / "data")
    run("import", tmp_path / "log.jsonl")
    assert run("export") == (tmp_path / "log.jsonl").read_text()
    run("import", tmp_path / "log.jsonl", status=1)
    with started([*DURAFOLD, "tail", "-f", "--json", "--data-dir", url]) as tail:
        assert json.loads(hear(tail))["type"] == "Wanted"
        run("send", "journal", "k", "Write", '{"lines": ["sent"]}', *APP)
        assert json.loads(hear(tail))["data"] == {"line": "sent"}
        tail.terminate()
    assert "sent" in run("replay", *APP) and "Work" in run("why", "t")
    assert "idle" in run("list", "journal", *APP) and "durafold_" in run("metrics")
    for verb in (["verify", *APP], ["doctor"], ["retry", "t"], ["compact", *APP]):
        run(*verb)
    run("erase", "journal", "k", *APP)
    assert "sent" not in run("export")
    with open_engine(url, everything, handlers=[finish]) as engine:
        engine.wait(task, "t", is_done, timeout=100)


def test_the_death_of_the_pooler_is_ridden_out_and_cancels_no_attempt(place, pooler):
    attempts, go = [], threading.Event()

    def work(effect: Work, attempt):
        attempts.append(attempt)
        go.wait(100)
        return Finish()

    url = place.at(pooler, lease=3600)
    with (
        ThreadPoolExecutor() as pool,
        open_engine(url, everything, handlers=[work], lock_timeout=100) as engine,
        open_engine(url, everything, handlers=[work]) as other,
    ):
        engine.send(task, "k", Want())
        record = pool.submit(next, other.subscribe(machine=journal))
        eventually(lambda: attempts)
        pooler.kill()
        sending = pool.submit(engine.send, journal, "k", write("a"))
        go.set()
        eventually(lambda: engine._ledger.outage)
        pooler.start()
        assert sending.result().events == (record.result().event,)
        other.wait(task, "k", is_done, timeout=100)
        assert other.seq == 3 and [it.cancelled for it in attempts] == [False]


@pytest.mark.thorough
@pytest.mark.parametrize("how", ["drop_request", "drop_reply", "no_commit"])
def test_a_commit_that_is_lost_on_the_way_to_the_pooler_or_back_happens_once(place, pooler, how):
    with (
        Relay(pooler.port) as relay,
        open_engine(place.at(relay, lease=1), [journal], lock_timeout=100) as engine,
    ):
        relay.strike(COMMIT, how)
        receipt = engine.send(journal, "k", write("a"))
        assert relay.struck.is_set() and (receipt.version, engine.seq) == (1, 1)


def test_a_commit_that_arrives_after_it_was_given_up_is_refused(place, pooler):
    """Nothing else stops it: its instance is unchanged, and its connection is still there."""
    answers = iter([False, True])

    def decide(state, command: Write, ctx):
        if next(answers):
            raise Refused("too_late", "not any more")
        return decide_journal(state, command, ctx)

    fickle = Machine("journal", Journal, decide, evolve_journal)
    with Relay(pooler.port) as relay, open_engine(place.at(relay, lease=60), [fickle]) as engine:
        relay.strike(COMMIT, "hold_request")
        with pytest.raises(Refused, match="not any more"):
            engine.send(fickle, "k", write("a"))
        relay.heal()
        assert b'"outdated"' in relay.late_answers and engine.seq == 0
