"""Connections that drop or go silent, engines that stall, and a server that restarts."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import durafold
from durafold.blocking import open_engine
from durafold.core.errors import Unreachable
from durafold.log.location import find
from durafold.log.postgres.patience import Patience
from durafold.log.reading import open_source, read_log
from tests.support import postgres
from tests.support.machines import Finish, Want, Work, is_done, journal, task, write
from tests.support.programs import eventually, hear, program, tell

pytestmark = pytest.mark.thorough

APPEND = b"commit_batch("


def stored(place):
    return read_log(place.url, [journal]).state(journal, "k").lines


@pytest.mark.parametrize("how", ["drop_request", "drop_reply", "stall_reply", "hold_request"])
@pytest.mark.parametrize("command_id", [None, "its id"])
def test_a_commit_whose_connection_is_lost_is_settled_and_happens_once(
    place, relay, how, command_id
):
    lease = 1 if how == "stall_reply" else 60
    with open_engine(place.at(relay, lease=lease), [journal], lock_timeout=100) as engine:
        engine.send(journal, "k", write("before"))
        relay.strike(APPEND, how)
        receipt = engine.send(journal, "k", write("struck"), command_id=command_id)
        assert relay.struck.is_set()
        assert (receipt.state.lines, receipt.duplicate) == (("before", "struck"), False)
        relay.heal()  # A request that was held arrives only now.
        engine.send(journal, "k", write("after"))
    assert stored(place) == ("before", "struck", "after")


@pytest.mark.parametrize(
    ("how", "order"), [("drop_request", ("rival", "struck")), ("drop_reply", ("struck", "rival"))]
)
def test_a_lost_commit_is_settled_after_another_engine_has_appended(place, relay, how, order):
    with (
        ThreadPoolExecutor() as pool,
        open_engine(place.at(relay, lease=60), [journal], lock_timeout=100) as engine,
        open_engine(place.url, [journal], lock_timeout=100) as rival,
    ):
        relay.strike(APPEND, how, then=relay.refuse)
        sending = pool.submit(engine.send, journal, "k", write("struck"))
        relay.struck.wait()
        rival.send(journal, "k", write("rival"))
        relay.heal()
        assert sending.result().version == order.index("struck") + 1
        assert engine.state(journal, "k").lines == stored(place) == order


@pytest.mark.parametrize(("how", "landed"), [("drop_request", False), ("drop_reply", True)])
def test_a_commit_that_cannot_be_settled_in_time_is_settled_by_its_command_id(
    place, relay, how, landed
):
    with open_engine(place.at(relay, lease=1), [journal], lock_timeout=0.1) as engine:

        def send():
            try:
                return engine.send(journal, "k", write("a"), command_id="1")
            except (Unreachable, durafold.LockTimeout):
                return None

        relay.strike(APPEND, how, then=relay.refuse)
        with pytest.raises(durafold.OutcomeUnknown, match="repeat it by its command_id"):
            eventually(send)
        relay.heal()
        assert eventually(send).duplicate == landed
    assert stored(place) == ("a",)


def test_a_lost_commit_that_was_compacted_meanwhile_is_settled_by_its_command_id(place, relay):
    with (
        ThreadPoolExecutor() as pool,
        open_engine(place.at(relay, lease=60), [journal], lock_timeout=100) as engine,
        open_engine(place.url, [journal], lock_timeout=100) as rival,
    ):
        relay.strike(APPEND, "drop_reply", then=relay.refuse)
        sending = pool.submit(engine.send, journal, "k", write("a"), command_id="1")
        relay.struck.wait()
        rival.send(journal, "k", write("rival"))
        rival.compact()
        relay.heal()
        assert isinstance(sending.exception(), durafold.OutcomeUnknown)
        assert engine.send(journal, "k", write("a"), command_id="1").duplicate
    assert stored(place) == ("a", "rival")


def test_while_the_server_is_away_sends_give_up_reads_go_on_and_the_engine_recovers(place, relay):
    with open_engine(place.at(relay, lease=60), [journal]) as engine:
        engine.send(journal, "k", write("a"))
        engine._runtime.pipeline._lock_timeout = 0.1
        records = engine.subscribe()
        relay.cut()
        with pytest.raises(Unreachable, match=r"gave up after 0\.1 s: .*Nothing was appended"):
            engine.send(journal, "k", write("refused"))
        assert engine.state(journal, "k").lines == ("a",)
        with pytest.raises(durafold.WaitTimeout, match="connect"):
            engine.wait(journal, "k", lambda state: not state.lines, timeout=0.05)
        with ThreadPoolExecutor() as pool:
            record = pool.submit(next, records)
            engine._runtime.pipeline._lock_timeout = 100
            sending = pool.submit(engine.send, journal, "k", write("b"))
            engine.wait(journal, "k", lambda state: state.lines, timeout=0.2)
            relay.heal()
            assert (record.result().seq, sending.result().state.lines) == (1, ("a", "b"))


@pytest.mark.parametrize("key", ["k", "once missing"])
def test_get_gives_no_outdated_state_when_the_server_goes_away_in_its_middle(place, relay, key):
    with open_engine(place.at(relay), [journal]) as one, open_engine(place.url, [journal]) as other:
        one.send(journal, "k", write("a"))
        before = one.get(journal, key)
        other.send(journal, key, write("b"))
        relay.strike(b"SELECT news(", "drop_request", then=relay.cut)
        with pytest.raises(Unreachable):
            one.get(journal, key)
        assert one.state(journal, key).lines == (before.lines if before else ())


@pytest.mark.parametrize("key", ["k", "nobody"])
def test_a_wait_for_a_cold_instance_that_begins_in_an_outage_outlasts_it(place, relay, key):
    with open_engine(place.at(relay), [journal]) as one, open_engine(place.url, [journal]) as other:
        other.send(journal, "k", write("a"))
        relay.cut()
        with ThreadPoolExecutor() as pool:
            waiting = pool.submit(one.wait, journal, key, lambda state: True, timeout=60)
            eventually(lambda: one._view.watched() or waiting.done())
            relay.heal()
            assert waiting.result() == other.state(journal, key)


HOLDER = """
    from durafold import Machine
    first = ["holding"]
    def decide(state, command: Write, ctx):
        if first:
            say(first.pop())
            sys.stdin.readline()
        return decide_journal(state, command, ctx)
    slow = Machine("journal", Journal, decide, evolve_journal)
    with open_engine(sys.argv[1], [slow], lock_timeout=100) as engine:
        say(*engine.send(slow, "k", write("holder")).state.lines)
"""


def test_an_engine_that_stalls_in_decide_delays_nobody_and_then_decides_again(place):
    with program(HOLDER, place.at(lease=3600)) as holder:
        assert hear(holder) == "holding"
        holder.send_signal(signal.SIGSTOP)
        with open_engine(place.at(lease=3600), [journal], lock_timeout=100) as engine:
            engine.send(journal, "k", write("other"))
        holder.send_signal(signal.SIGCONT)
        tell(holder)
        assert hear(holder) == "other holder"
    assert stored(place) == ("other", "holder")


def test_waiters_name_a_live_holder_of_the_lock_and_go_on_when_it_has_gone(place):
    import psycopg

    from durafold.log.postgres.connection import lock_key

    with open_engine(place.at(lease=1), [journal], lock_timeout=0.1) as engine:
        with psycopg.connect(place.server.url(application_name="a-script")) as holder:
            holder.execute(
                "SELECT pg_advisory_xact_lock(%s)", [lock_key(find(place.url), "append")]
            )
            with pytest.raises(durafold.LockTimeout, match=r"a-script \(server process"):
                engine.send(journal, "k", write("refused"))
        engine._runtime.pipeline._lock_timeout = 100
        assert engine.send(journal, "k", write("mine")).state.lines == ("mine",)


@pytest.mark.parametrize("how", ["half_request", "no_commit"])
def test_an_engine_that_stalls_in_the_middle_of_its_commit_is_ended_by_a_waiter(place, relay, how):
    with (
        ThreadPoolExecutor() as pool,
        open_engine(place.at(relay, lease=3600), [journal], lock_timeout=100) as stalled,
        open_engine(place.at(lease=1), [journal], lock_timeout=100) as other,
    ):
        relay.strike(APPEND, how)
        sending = pool.submit(stalled.send, journal, "k", write("x" * 2000))
        relay.struck.wait()
        try:
            assert other.send(journal, "k", write("other")).version == 1
        finally:
            relay.cut()
            relay.heal()
        assert sending.result().version == 2


@pytest.mark.parametrize("how", ["no_commit", "no_sync"])
def test_a_holder_that_stalls_in_the_middle_of_a_renewal_loses_its_effects(place, relay, how):
    def stuck(effect: Work, attempt):
        eventually(lambda: attempt.cancelled, 100)

    def work(effect: Work, attempt):
        return Finish()

    with open_engine(place.at(relay, lease=1), [task], handlers=[stuck]) as holder:
        holder.send(task, "k", Want())
        relay.strike(b"UPDATE sessions", how, then=relay.stall)
        relay.struck.wait()
        try:
            with open_engine(place.at(lease=1), [task], handlers=[work]) as heir:
                heir.wait(task, "k", is_done, timeout=100)
        finally:
            relay.cut()
            relay.heal()


@pytest.mark.parametrize("is_noticed", [False, True])
def test_closing_gives_a_silent_server_up_once_and_for_all(place, relay, monkeypatch, is_noticed):
    waits, wait = [], Patience.wait

    def counted(self, answers):
        is_new = self.is_closing and not self.has_run_out
        answered = wait(self, answers)
        waits.extend([self] if is_new and not answered else [])
        return answered

    def work(effect: Work, attempt):
        return Finish()

    monkeypatch.setattr(Patience, "wait", counted)
    with open_engine(place.at(relay, lease=1), [task], handlers=[work]) as engine:
        relay.stall()
        eventually(lambda: engine._ledger.outage or not is_noticed)
        patience = engine._ledger.server._line.patience
    assert len(waits) <= 2  # Its two connections may wait side by side.
    assert patience.has_run_out or is_noticed  # Just after a failed dial, no other is tried.


def test_a_restart_of_the_server_is_ridden_out():
    postgres.require()
    keys, is_back = [], threading.Event()

    def work(effect: Work, attempt):
        keys.append(attempt.idempotency_key)
        eventually(lambda: attempt.cancelled or is_back.is_set(), 100)
        return Finish()

    with (
        postgres.Server() as server,
        ThreadPoolExecutor() as pool,
        open_engine(server.url(), [journal, task], handlers=[work], lock_timeout=100) as engine,
    ):
        source, records = open_source(server.url()), engine.subscribe(machine=journal)
        changes = source.changes()
        assert next(changes)
        engine.send(task, "k", Want())
        eventually(lambda: keys)
        server.stop()
        sending = pool.submit(engine.send, journal, "k", write("a"))
        with pytest.raises(Unreachable):
            source.last_seq()
        eventually(lambda: not next(changes))
        server.start()
        is_back.set()
        assert sending.result().events == (next(records).event,)
        engine.wait(task, "k", is_done)
        eventually(lambda: next(changes))
        assert source.last_seq() == 3 and len(set(keys)) == 1
        changes.close()
        source.close()


def test_an_engine_stops_if_the_server_comes_back_with_another_history(place):
    with open_engine(place.url, [journal]) as engine:
        for line in "ab":
            engine.send(journal, "k", write(line))
        place.sql("DELETE FROM {}.events WHERE seq = 2; DELETE FROM {}.appends WHERE last_seq = 2")
        with pytest.raises(durafold.CorruptLog, match="at event 2: the server no longer has"):
            engine.send(journal, "k", write("c"))
    assert stored(place) == ("a",)
