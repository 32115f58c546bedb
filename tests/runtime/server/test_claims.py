"""Each effect has one holder at a time, and a holder that is cut off is fenced."""

import contextlib
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from durafold import AttemptFailed
from durafold.blocking import open_engine
from durafold.core.errors import ClaimLost
from durafold.runtime.server.polling import ServerPoller
from tests.support.invoking import invoke
from tests.support.machines import Drop, Finish, Want, Work, is_done, journal, task, write
from tests.support.programs import eventually, hear, program, tell
from tests.support.tcp_relay import Relay

TRADE = b"trade_effects("


def holders(place):
    return dict(place.sql("SELECT key, holder FROM {}.effects WHERE key <> ''"))


def finish(effect: Work, attempt):
    return Finish(effect.name)


class Pair:
    """A holder behind a relay, in the middle of an effect, and an heir that is ready for it."""

    def __init__(self):
        self.attempts, self.refusals = {}, []
        self.holder_may_end, self.heir_may_end = threading.Event(), threading.Event()

    def in_holder(self, effect: Work, attempt, engine):
        self.attempts.setdefault("holder", attempt)
        self.holder_may_end.wait(100)
        try:
            engine.send(journal, "k", write("as the holder"))
        except ClaimLost as error:
            self.refusals.append(error)
        return Finish("by the holder")

    def in_heir(self, effect: Work, attempt):
        self.attempts["heir"] = attempt
        self.heir_may_end.wait(100)
        return Finish()

    @contextlib.contextmanager
    def open(self, url, heirs_url):
        options = {"machines": [task, journal], "lock_timeout": 100}
        with open_engine(url, handlers=[self.in_holder], **options) as self.holder:
            self.holder.send(task, "k", Want())
            eventually(lambda: self.attempts)
            with open_engine(heirs_url, handlers=[self.in_heir], **options) as self.heir:
                try:
                    yield self
                finally:
                    self.holder_may_end.set()
                    self.heir_may_end.set()

    def check_that_only_the_heir_commits(self):
        old, new = self.attempts["holder"], self.attempts["heir"]
        assert new.idempotency_key == old.idempotency_key and new.uncertain
        self.holder_may_end.set()
        eventually(lambda: self.refusals and not self.holder._runtime.effects._starter.running)
        assert self.holder.send(journal, "k", write("as itself")).state.lines == ("as itself",)
        assert [(it.idempotency_key, it.failures) for it in self.holder.pending_effects()] == [
            (new.idempotency_key, 0)
        ]
        self.heir_may_end.set()
        assert self.holder.wait(task, "k", is_done).done == ("it",)


@pytest.mark.thorough
@pytest.mark.parametrize("fault", ["cut", "stall"])
def test_a_holder_that_is_cut_off_is_cancelled_and_replaced_and_commits_no_more(
    place, relay, fault
):
    with Pair().open(place.at(relay, lease=2), place.at(lease=60)) as pair:
        getattr(relay, fault)()
        eventually(lambda: "heir" in pair.attempts and pair.attempts["holder"].cancelled)
        relay.heal()
        pair.check_that_only_the_heir_commits()


def test_a_holder_that_has_not_noticed_its_loss_is_fenced_at_the_commit(place, monkeypatch):
    """As after a long pause: its handler is not cancelled, and it trusts its own clock."""
    with Pair().open(place.at(lease=3600), place.at(lease=3600)) as pair:
        ledger = pair.holder._ledger
        with ledger.mutex:
            monkeypatch.setattr(ledger, "look_around", lambda *arguments: None)
        monkeypatch.setattr("durafold.log.postgres.sessions._renew", lambda *arguments: None)
        place.sql("UPDATE {}.sessions SET lease = '0' WHERE id = %s", [holders(place)["k"]])
        eventually(lambda: "heir" in pair.attempts)
        assert not pair.attempts["holder"].cancelled
        pair.holder_may_end.set()
        eventually(lambda: pair.refusals and not pair.holder._runtime.effects._starter.running)
        monkeypatch.undo()
        pair.check_that_only_the_heir_commits()


@pytest.mark.thorough
@pytest.mark.parametrize("how", ["drop_request", "hold_request"])
def test_a_result_on_its_way_when_the_holder_is_cut_off_is_not_committed_later(place, relay, how):
    with Pair().open(place.at(relay, lease=2), place.at(lease=60)) as pair:
        relay.strike(
            b"by the holder", how, then=relay.cut if how == "drop_request" else relay.stall
        )
        pair.holder_may_end.set()
        relay.struck.wait()
        eventually(lambda: "heir" in pair.attempts)
        relay.heal()
        assert (b'"fenced"' in relay.late_answers) == (how == "hold_request")
        eventually(lambda: not pair.holder._runtime.effects._starter.running)
        assert pair.holder.send(task, "k", Want()).state.done == ()
        pair.heir_may_end.set()
        assert pair.holder.wait(task, "k", is_done).done == ("it",)


def test_a_lost_claim_is_handed_on_only_when_its_attempt_has_ended(place):
    with Pair().open(place.at(lease=3600), place.at(lease=3600)) as pair:
        holder = holders(place)["k"]
        pair.holder._ledger.claims.lose_all()
        eventually(lambda: pair.attempts["holder"].cancelled)
        eventually(lambda: len(place.sql("SELECT 1 FROM {}.sessions")) == 3)
        assert holders(place) == {"k": holder} and "heir" not in pair.attempts
        pair.holder_may_end.set()
        pair.heir_may_end.set()
        assert pair.heir.wait(task, "k", lambda state: state.done, timeout=100)


def test_a_break_that_is_shorter_than_the_lease_cancels_nothing(place, relay):
    with Pair().open(place.at(relay, lease=3600), place.at(lease=60)) as pair:
        relay.cut()
        eventually(lambda: pair.holder._ledger.outage)
        relay.heal()
        pair.holder_may_end.set()
        assert "by the holder" in pair.heir.wait(task, "k", lambda state: state.done).done
        assert not pair.attempts["holder"].cancelled and not pair.refusals


HOLDER = """
    import warnings
    from durafold import Handler
    warnings.simplefilter("ignore")
    def work(effect: Work, attempt):
        say(attempt.idempotency_key)
        time.sleep(100)
    handlers = [Handler(work, concurrency=1)]
    with open_engine(sys.argv[1], [task, journal], handlers=handlers, close_timeout=0) as engine:
        engine.send(task, "k", Want())
        if sys.stdin.readline() == "fork\\n":
            if os.fork():
                say(engine.send(journal, "k", write("the parent goes on")).version)
                time.sleep(100)
            sys.stdin.readline()
            os._exit(0)
"""


@pytest.mark.thorough
def test_a_killed_holder_is_replaced_after_one_lease_even_if_it_has_forked(place):
    attempts = []

    def work(effect: Work, attempt):
        attempts.append((attempt, place.sql("SELECT clock_timestamp()")[0][0]))
        return Finish()

    with program(HOLDER, place.at(lease=2)) as parent:
        key = hear(parent)
        tell(parent, "fork")
        assert hear(parent) == "1"
        with open_engine(place.at(lease=3600), [task], handlers=[work]) as engine:
            parent.kill()
            [(lapse,)] = place.sql("SELECT min(seen + lease) FROM {}.sessions")
            engine.wait(task, "k", is_done, timeout=100)
        tell(parent)
    [(attempt, began)] = attempts
    assert (attempt.idempotency_key, attempt.uncertain, attempt.number) == (key, True, 1)
    assert began > lapse


@pytest.mark.thorough
def test_closing_frees_an_engines_effects_without_a_wait_for_its_lease(place):
    with program(HOLDER, place.at(lease=3600)) as holder:
        hear(holder)
        with open_engine(place.at(lease=3600), [task], handlers=[finish]) as engine:
            tell(holder, "close")
            engine.wait(task, "k", is_done, timeout=100)
    assert place.sql("SELECT 1 FROM {}.sessions") == []


@pytest.mark.thorough
def test_a_suspended_engine_delays_only_the_effect_that_it_holds(place):
    with program(HOLDER, place.at(lease=3600)) as holder:
        hear(holder)
        holder.send_signal(signal.SIGSTOP)
        with open_engine(place.at(lease=3600), [task], handlers=[finish]) as engine:
            for key in [*map(str, range(20)), "k"]:
                engine.send(task, key, Want("another"))
                engine.wait(task, key, lambda state: state.done == ("another",), timeout=100)
            assert [it.data for it in engine.pending_effects()] == [{"name": "it"}]
            eventually(lambda: engine._runtime.lookout.holders)
            said = invoke("doctor", "--data-dir", place.url, status=1).out
            assert said.count("is suspended") == 1 and f"durafold process {holder.pid} on" in said
            holder.send_signal(signal.SIGCONT)
            tell(holder, "close")
            engine.wait(task, "k", is_done, timeout=100)


def test_an_effect_that_comes_back_waits_for_its_last_run_in_another_engine(place):
    with Pair().open(place.at(lease=3600), place.at(lease=3600)) as pair:
        for command in (Drop(), Want()):
            pair.heir.send(task, "k", command)
        eventually(lambda: pair.attempts["holder"].cancelled)
        pair.heir.wait(task, "k", lambda state: True)  # It has polled since.
        assert "heir" not in pair.attempts
        pair.heir_may_end.set()
        pair.holder_may_end.set()
        assert pair.heir.wait(task, "k", lambda state: state.done, timeout=100)


def test_an_effect_that_is_parked_and_resumed_at_once_runs_under_a_new_claim(place, monkeypatch):
    seen = []

    def work(effect: Work, attempt):
        seen.append(holders(place)["k"])
        if len(seen) == 1:
            monkeypatch.setattr(ServerPoller, "_give_back", lambda self: None)
            monkeypatch.setattr(ServerPoller, "_wanted", lambda self: [])
            raise AttemptFailed("down", park=True)
        return Finish()

    with open_engine(place.at(lease=3600), [task], handlers=[work]) as engine:
        engine.send(task, "k", Want())
        eventually(engine.retry)
        engine.wait(task, "k", lambda state: True)
        monkeypatch.undo()
        engine.wait(task, "k", is_done, timeout=100)
    assert len(seen) == 2 and None not in seen


@pytest.mark.parametrize("marker", [TRADE, b"commit_batch("])
def test_an_effect_that_was_given_in_a_lost_answer_is_run_without_a_wait_for_the_lease(
    place, relay, marker
):
    with (
        open_engine(place.at(relay, lease=3600), [task], handlers=[finish]) as worker,
        open_engine(place.url, [task]) as sender,
    ):
        worker.wait(task, "k", lambda state: True)
        if marker == TRADE:
            with worker._ledger.mutex:
                sender.send(task, "k", Want())
                relay.strike(marker, "drop_reply")
        else:
            relay.strike(marker, "drop_reply")
            worker.send(task, "k", Want())
        sender.wait(task, "k", is_done, timeout=100)
        assert relay.struck.is_set()


def test_a_trade_that_arrives_late_frees_no_effect_that_was_taken_since(place, pooler):
    go = threading.Event()

    def work(effect: Work, attempt):
        go.wait(100)
        return Finish()

    with Relay(pooler.port) as relay:  # Through a pooler, a reconnection can't end the old session.
        relay.strike(b'"held"', "hold_request")
        with open_engine(place.at(relay, lease=3600), [task], handlers=[work]) as engine:
            try:
                relay.struck.wait()
                engine.send(task, "k", Want())
                holder = eventually(lambda: holders(place)["k"])
                with engine._ledger.mutex:
                    relay.heal()
                    assert relay.late_answers and holders(place) == {"k": holder}
            finally:
                go.set()


def test_a_session_that_ends_during_a_trade_keeps_no_effect(place, relay):
    with (
        ThreadPoolExecutor() as pool,
        open_engine(place.at(relay, lease=3600), [task], handlers=[finish]) as worker,
        open_engine(place.url, [task]) as sender,
    ):
        worker.wait(task, "k", lambda state: True)
        with worker._ledger.mutex:
            sender.send(task, "k", Want())
            relay.strike(TRADE, "no_commit")
        is_open = "SELECT 1 FROM pg_locks WHERE relation = '{}.effects'::regclass AND mode ~ 'RowE'"
        eventually(lambda: relay.struck.is_set() and place.sql(is_open))
        ending = pool.submit(place.sql, "DELETE FROM {}.sessions")
        blocked = "SELECT 1 FROM pg_stat_activity WHERE query ~ '{}' AND wait_event_type = 'Lock'"
        eventually(lambda: ending.done() or place.sql(blocked))
        was_waiting = not ending.done()
        relay.cut()
        relay.heal()
        sender.wait(task, "k", is_done, timeout=100)
    assert was_waiting
