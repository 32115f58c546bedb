"""Effects spread over the engines, and a holder that is cut off is fenced."""

import contextlib
import threading
import time
from collections import Counter

import pytest

from durafold import Handler, Send
from durafold.blocking import open_engine
from durafold.core.errors import ClaimLost
from durafold.log.postgres.sessions import PostgresClaim
from durafold.runtime import effects, sharing
from durafold.runtime.claims import SHARDS, shard_of
from tests.support.machines import Finish, Want, Work, is_done, journal, task, write
from tests.support.programs import eventually, hear, program, tell

KEYS = list({shard_of("task", str(key)): str(key) for key in range(100)}.values())
"""One in each shard."""


def held(engine):
    return set(engine._ledger.claims.held)


def want_all(engine, name="it"):
    engine.send_all([Send(task, key, Want(name)) for key in KEYS])


def knows_of(engine, count):
    return eventually(lambda: engine._ledger.claims._sharing._quota("task") == -(-SHARDS // count))


def test_the_shards_spread_over_the_engines_and_each_effect_runs_in_one(place, monkeypatch):
    monkeypatch.setattr(sharing, "_SPARE_SECONDS", 1000)
    ran, go = [], threading.Event()

    def handlers(name):
        def work(effect: Work, attempt):
            ran.append((name, attempt.key))
            go.wait(100)
            return Finish()

        return [work]

    with contextlib.ExitStack() as stack:
        engines = [
            stack.enter_context(open_engine(place.at(lease=60), [task], handlers=handlers(name)))
            for name in "abc"
        ]
        stack.callback(go.set)
        for engine in engines:
            knows_of(engine, 3)
        want_all(engines[0])
        eventually(lambda: len(ran) == SHARDS)
        assert sorted(Counter(name for name, _ in ran).values()) == [2, 3, 3]
        go.set()
        eventually(lambda: not engines[0].pending_effects())
    assert sorted(key for _, key in ran) == sorted(KEYS)


def test_a_busy_engine_hands_shards_to_a_newcomer_between_attempts(place, monkeypatch):
    monkeypatch.setattr(sharing, "_SPARE_SECONDS", 1000)
    ran = []

    def handlers(name):
        def work(effect: Work, attempt):
            ran.append((name, attempt.key, attempt.idempotency_key))
            time.sleep(0.03)
            again = Send(task, attempt.key, Want(effect.name + "+"))
            return [Send(task, attempt.key, Finish(effect.name)), again]

        return [work]

    with open_engine(place.at(lease=60), [task], handlers=handlers("old")) as old:
        want_all(old)
        assert len(held(old)) == SHARDS
        with open_engine(place.at(lease=60), [task], handlers=handlers("new")) as new:
            eventually(lambda: len({key for name, key, _ in list(ran) if name == "new"}) == 4)
            assert len(held(old)) == len(held(new)) == 4
            keys = [it[2] for it in list(ran)]
            assert len(keys) == len(set(keys))
        eventually(lambda: len(held(old)) == SHARDS)


def test_an_attempt_that_does_not_end_keeps_its_shard_and_holds_nothing_up(place, monkeypatch):
    monkeypatch.setattr(effects, "_HANDOVER_SECONDS", 0.2)
    endless, go = [], threading.Event()

    def work(effect: Work, attempt):
        if effect.name == "endless":
            endless.append(attempt)
            go.wait(100)
        return Finish(effect.name)

    handlers = [Handler(work, concurrency=None)]
    with open_engine(place.at(lease=60), [task], handlers=handlers) as old:
        want_all(old, "endless")
        with open_engine(place.at(lease=60), [task], handlers=handlers) as new:
            knows_of(old, 2)
            want_all(new, "brief")
            eventually(lambda: all(it.done for it in new.states(task).values()))
            assert len(endless) == SHARDS and not any(it.cancelled for it in endless)
            go.set()


def test_shards_beyond_the_quota_are_taken_if_the_other_engines_decline_them(place, monkeypatch):
    monkeypatch.setattr(sharing, "_SPARE_SECONDS", 0.1)
    ran, go = [], threading.Event()

    def work(effect: Work, attempt):
        ran.append(attempt.key)
        go.wait(100)
        return Finish()

    with (
        open_engine(place.url, [task], handlers=[Handler(work, pool=lambda effect: None)]),
        open_engine(place.at(lease=60), [task], handlers=[work]) as engine,
    ):
        knows_of(engine, 2)
        want_all(engine)
        eventually(lambda: len(ran) == SHARDS)
        go.set()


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
        eventually(lambda: self.refusals and not self.holder._runtime.effects._running)
        assert self.holder.send(journal, "k", write("as itself")).state.lines == ("as itself",)
        assert [(it.idempotency_key, it.failures) for it in self.holder.pending_effects()] == [
            (new.idempotency_key, 0)
        ]
        self.heir_may_end.set()
        assert self.holder.wait(task, "k", is_done).done == ("it",)


@pytest.mark.parametrize("fault", ["cut", "stall"])
def test_a_holder_that_is_cut_off_is_cancelled_and_replaced_and_commits_no_more(
    place, relay, fault
):
    url = place.at(relay, lease=2 if fault == "stall" else 60)
    with Pair().open(url, place.at(lease=60)) as pair:
        getattr(relay, fault)()
        eventually(lambda: "heir" in pair.attempts and pair.attempts["holder"].cancelled)
        relay.heal()
        pair.check_that_only_the_heir_commits()


def test_a_holder_that_has_not_noticed_its_loss_is_fenced_at_the_commit(place, monkeypatch):
    """As after a long pause: its handler is not cancelled, and it trusts its own clock."""
    monkeypatch.setattr(effects.Effects, "cancel_lapsed", lambda self: None)
    monkeypatch.setattr(PostgresClaim, "valid", lambda self: not self._connection.closed)
    with Pair().open(place.at(lease=60), place.at(lease=60)) as pair:
        ledger = pair.holder._ledger
        monkeypatch.setattr(ledger, "poll", lambda *arguments: None)
        with ledger.mutex:
            place.sql("SELECT pg_terminate_backend(%s)", [ledger.store._sessions.line.last.pid])
        eventually(lambda: "heir" in pair.attempts)
        assert not pair.attempts["holder"].cancelled
        pair.holder_may_end.set()
        eventually(lambda: pair.refusals and not pair.holder._runtime.effects._running)
        monkeypatch.undo()
        pair.check_that_only_the_heir_commits()


def test_a_result_on_its_way_when_the_holder_is_cut_off_is_not_committed_later(place, relay):
    with Pair().open(place.at(relay, lease=60), place.at(lease=60)) as pair:
        relay.strike(b"by the holder", "drop_request", then=relay.refuse)
        pair.holder_may_end.set()
        eventually(lambda: "heir" in pair.attempts)
        relay.heal()
        eventually(lambda: not pair.holder._runtime.effects._running)
        assert pair.holder.send(task, "k", Want()).state.done == ()
        pair.heir_may_end.set()
        assert pair.holder.wait(task, "k", is_done).done == ("it",)


def test_a_killed_holder_is_replaced_at_once_even_if_it_has_forked(place):
    code = """
        import warnings
        warnings.simplefilter("ignore")
        def work(effect: Work, attempt):
            say(attempt.idempotency_key)
            time.sleep(100)
        with open_engine(sys.argv[1], [task, journal], handlers=[work]) as engine:
            engine.send(task, "k", Want())
            sys.stdin.readline()
            if os.fork():
                say(engine.send(journal, "k", write("the parent goes on")).version)
                time.sleep(100)
            sys.stdin.readline()
            os._exit(0)
    """
    keys = []

    def work(effect: Work, attempt):
        keys.append(attempt.idempotency_key)
        return Finish()

    with program(code, place.at(lease=3600)) as parent:
        key = hear(parent)
        tell(parent)
        assert hear(parent) == "1"
        with open_engine(place.at(lease=60), [task], handlers=[work]) as engine:
            parent.kill()
            engine.wait(task, "k", is_done, timeout=100)
        tell(parent)
    assert keys == [key]
