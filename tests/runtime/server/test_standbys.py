"""Real servers whose settings are reloaded, and real standbys that lag or are cut off."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import durafold
from durafold.blocking import open_engine
from durafold.projections import Projection, project
from tests.support import postgres
from tests.support.invoking import invoke
from tests.support.machines import Finish, Want, Work, WriteOnce, is_done, journal, task, write
from tests.support.programs import eventually

pytestmark = pytest.mark.thorough

count = Projection("count", int, lambda total, record: total + 1, [journal])
WAITING = "SELECT pid FROM pg_stat_activity WHERE wait_event = 'SyncRep'"
COMMITTING = f"""
    {WAITING} INTERSECT SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND mode ~ 'Exclusive'
"""


@pytest.fixture
def primary():
    postgres.require()
    with postgres.Server(wal_writer_delay="10s") as server:
        yield server


@pytest.fixture
def standby(primary):
    with postgres.Server(primary) as server:
        yield server


@pytest.fixture
def synchronous(primary, standby):
    primary.reload("synchronous_standby_names", "*")
    eventually(lambda: primary.sql("SELECT sync_state FROM pg_stat_replication") == [("sync",)])
    return standby


def lines(url):
    with open_engine(url, [journal]) as engine:
        return engine.state(journal, "k").lines


def fail_over(primary, standby):
    primary.kill()
    standby.start()
    standby.sql("SELECT pg_promote()")
    return standby.url()


def expose_a_commit_that_the_standby_lacks(primary, standby, machine, command, **options):
    """Its sender gives up, and ends the session that waited."""
    with open_engine(primary.url(lease=1), [journal, task], lock_timeout=1) as engine:
        engine.send(journal, "k", write("safe"))
        standby.kill()
        with pytest.raises(durafold.OutcomeUnknown):
            engine.send(machine, "k", command, **options)
    primary.sql(f"SELECT pg_terminate_backend(pid) FROM ({WAITING}) waiting")
    eventually(lambda: primary.sql("SELECT max(seq) FROM durafold.events") == [(2,)])


def test_a_reload_of_synchronous_commit_to_off_loses_no_acknowledged_commit(primary):
    with open_engine(primary.url(), [journal]) as engine:
        engine.send(journal, "k", write("before"))
        primary.reload("synchronous_commit", "off")
        for number in range(20):
            acknowledged = engine.send(journal, "k", write(str(number))).state.lines
        primary.kill()
    primary.start()
    assert lines(primary.url()) == acknowledged


def test_a_server_that_commits_locally_by_default_still_waits_for_its_standby(primary, synchronous):
    primary.reload("synchronous_commit", "local")
    expose_a_commit_that_the_standby_lacks(primary, synchronous, journal, write("lost"))
    asked = primary.url(options="-csynchronous_commit%3Dlocal")
    assert lines(asked) == ("safe", "lost")


def test_no_duplicate_or_empty_result_rests_on_a_commit_that_the_standby_lacks(
    primary, synchronous
):
    with open_engine(primary.url(lease=1), [journal], lock_timeout=1) as engine:
        engine.send(journal, "k", write("safe"))
        synchronous.kill()
        with pytest.raises(durafold.OutcomeUnknown):
            engine.send(journal, "k", write("paid"), command_id="pay")
        no_answer = (durafold.Unreachable, durafold.OutcomeUnknown)
        with pytest.raises(no_answer, match="synchronous standby"):
            engine.send(journal, "k", write("paid"), command_id="pay")
        with pytest.raises(no_answer):
            engine.send(journal, "k", WriteOnce("paid"))
        assert engine.state(journal, "k").lines == ("safe",)
        assert len(primary.sql(WAITING)) <= 2, "sessions that were given up are ended"
    with open_engine(fail_over(primary, synchronous), [journal]) as engine:
        receipt = engine.send(journal, "k", write("paid"), command_id="pay")
    assert (receipt.duplicate, receipt.state.lines) == (False, ("safe", "paid"))


def test_the_duplicate_is_answered_once_the_standby_is_back_and_outlasts_a_failover(
    primary, synchronous
):
    paid = write("paid")
    expose_a_commit_that_the_standby_lacks(primary, synchronous, journal, paid, command_id="pay")
    synchronous.start()
    with open_engine(primary.url(), [journal]) as engine:
        assert engine.send(journal, "k", paid, command_id="pay").duplicate
    assert lines(fail_over(primary, synchronous)) == ("safe", "paid")


def test_no_effect_runs_and_no_projection_folds_until_the_standby_has_the_commit(
    primary, synchronous
):
    ran = []

    def work(effect: Work, attempt):
        ran.append(attempt.idempotency_key)
        return Finish()

    expose_a_commit_that_the_standby_lacks(primary, synchronous, task, Want())
    with pytest.raises(durafold.Unreachable, match="synchronous standby"):
        open_engine(primary.url(lease=1), [task], handlers=[work]).__enter__()
    with pytest.raises(durafold.Unreachable, match="synchronous standby"):
        project(count, primary.url(lease=1))
    assert ran == []
    assert "Wanted" in invoke("tail", "--data-dir", primary.url()).out, "an operator can look"
    synchronous.start()
    with open_engine(primary.url(), [task], handlers=[work]) as engine:
        engine.wait(task, "k", is_done, timeout=100)
    assert (len(ran), project(count, primary.url())) == (1, 1)


def test_a_commit_whose_wait_for_the_standby_is_cancelled_is_not_acknowledged(primary, synchronous):
    with (
        ThreadPoolExecutor() as pool,
        open_engine(primary.url(lease=60), [journal], lock_timeout=100) as engine,
    ):
        engine.send(journal, "other", write("a"))
        engine.wait(journal, "other", lambda state: True)
        synchronous.stop(signal.SIGQUIT)
        try:
            sending = pool.submit(engine.send, journal, "k", write("a"))
            [(first,)] = eventually(lambda: primary.sql(COMMITTING))
            primary.sql("SELECT pg_cancel_backend(%s)", [first])
            eventually(lambda: sending.done() or set(primary.sql(COMMITTING)) - {(first,)})
            assert not sending.done()
        finally:
            synchronous.start()
        assert sending.result().state.lines == ("a",)
    assert lines(fail_over(primary, synchronous)) == ("a",)


def test_a_standby_is_read_only_when_the_url_asks_for_it(primary, standby, tmp_path):
    with open_engine(primary.url(), [journal]) as engine:
        engine.send(journal, "k", write("a"))
    eventually(lambda: standby.sql("SELECT to_regclass('durafold.log')") != [(None,)])
    eventually(lambda: standby.sql("SELECT count(*) FROM durafold.events") == [(1,)])
    standby.sql("SELECT pg_wal_replay_pause()")
    eventually(lambda: standby.sql("SELECT pg_get_wal_replay_pause_state()") == [("paused",)])
    both = primary.url(port=f"{standby.port},127.0.0.1:{primary.port}")
    asked = f"{both}?target_session_attrs=prefer-standby"
    with open_engine(asked, [journal]) as engine:
        engine.send(journal, "k", write("b"))

    invoke("export", tmp_path / "log.jsonl", "--data-dir", both)
    invoke("import", tmp_path / "log.jsonl", "--data-dir", tmp_path / "copy")
    assert lines(tmp_path / "copy") == ("a", "b")
    assert (project(count, both), project(count, asked)) == (2, 1)
    for verb in ("export", "verify", "tail"):
        said = invoke(verb, "--data-dir", standby.url(), status=1)
        assert "add target_session_attrs=any" in said.err
    assert "it is a standby" in invoke("doctor", "--data-dir", asked).out


def test_doctor_warns_of_a_server_without_fsync(primary):
    def server():
        findings = invoke("doctor", "--json", "--data-dir", primary.url()).json["findings"]
        return [(it["level"], "fsync=off" in it["detail"]) for it in findings[1:]]

    assert server() == [("ok", False)]
    primary.reload("fsync", "off")
    assert server() == [("warning", True)]
