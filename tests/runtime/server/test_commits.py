"""Engines decide side by side, and meet only on the same instance."""

import contextlib
import functools
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from durafold import Command, Event, Machine, Refused, Send, State
from durafold.blocking import open_engine
from durafold.log.table.reading import Reading

PATIENCE = 60


class Account(State):
    balance: int = 0
    notes: tuple[str, ...] = ()


class Move(Command):
    amount: int
    note: str = ""


class Moved(Event):
    amount: int
    note: str = ""


decided, evolved, before_deciding = [], [], {}


def decide(state, command: Move, ctx):
    decided.append(command)
    before_deciding.get(command.note, lambda: None)()
    if state.balance + command.amount < 0:
        raise Refused("overdrawn", "there is too little")
    return [Moved(command.amount, command.note)] if command.amount else []


def evolve(state, event: Moved):
    evolved.append(threading.current_thread())
    notes = (*state.notes, event.note) if event.note else state.notes
    return Account(state.balance + event.amount, notes)


account = Machine("account", Account, decide, evolve)


@pytest.fixture
def engines(place):
    for it in (decided, evolved, before_deciding):
        it.clear()
    with open_engine(place.url, [account]) as one, open_engine(place.url, [account]) as other:
        yield one, other


def meanwhile(engine, *send):
    """Another engine's commit, in the middle of a decision."""

    @functools.cache
    def commit_once():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(engine.send, account, *send).result(PATIENCE)

    return commit_once


def test_an_engine_commits_while_another_decides_and_that_one_need_not_decide_again(engines):
    one, other = engines
    before_deciding["slow"] = meanwhile(other, "b", Move(2))
    one.send(account, "a", Move(1, "slow"))
    assert decided == [Move(1, "slow"), Move(2)]
    assert [(it.seq, it.key) for it in itertools.islice(one.subscribe(), 2)] == [(1, "b"), (2, "a")]


@pytest.mark.parametrize("start", [0, 5], ids=["a new key", "a known key"])
def test_a_command_is_decided_again_if_its_instance_has_changed(engines, start):
    one, other = engines
    one.send(account, "a", Move(start))
    before_deciding["slow"] = meanwhile(other, "a", Move(2))
    assert one.send(account, "a", Move(1, "slow")).state == Account(start + 3, ("slow",))
    assert decided.count(Move(1, "slow")) == 2


@pytest.mark.parametrize("start", [0, 5], ids=["a new key", "a known key"])
def test_a_refusal_is_decided_again_too(engines, start):
    one, other = engines
    one.send(account, "a", Move(start))
    before_deciding["slow"] = meanwhile(other, "a", Move(10))
    assert one.send(account, "a", Move(-8, "slow")).state.balance == start + 2


def test_a_command_without_events_gives_the_present_state(engines):
    one, other = engines
    one.send(account, "a", Move(1))
    before_deciding["slow"] = meanwhile(other, "a", Move(10))
    assert one.send(account, "a", Move(0, "slow")).state.balance == 11


def test_send_all_is_taken_back_whole_when_one_of_its_instances_has_changed(engines):
    one, other = engines
    one.send(account, "from", Move(5))
    before_deciding["slow"] = meanwhile(other, "from", Move(-5))
    with pytest.raises(Refused, match="too little"):
        one.send_all([Send(account, "to", Move(5, "slow")), Send(account, "from", Move(-5))])
    assert other.states(account) == {"from": Account(0)}


def test_send_all_that_is_repeated_by_its_id_on_any_engine_commits_once(engines):
    sends = [Send(account, key, Move(1)) for key in "aba"]
    first, *again = [it.send_all(sends, command_id="once") for it in (*engines, *engines)]
    assert [[it.duplicate for it in some] for some in again] == [[True] * 3] * 3
    assert [it.state for it in again[0]] == [it.state for it in first]
    assert engines[1].seq == 3


def test_a_send_takes_one_round_trip_for_a_new_key_and_two_after_a_conflict(place, relay):
    with open_engine(place.at(relay), [account]) as one, open_engine(place.url, [account]) as other:

        def calls(key):
            relay.requests.clear()
            one.send(account, key, Move(1))
            wanted = (
                b"commit_batch",
                b"SELECT news(",
                b"table_states WHERE edition = $2 AND key = g",
            )
            return sum(any(word in it for word in wanted) for it in relay.requests)

        assert [calls("a"), calls("a"), calls("b")] == [1, 1, 1]
        other.send(account, "a", Move(1))
        assert calls("a") == 2


@contextlib.contextmanager
def steadily(*works):
    stop = threading.Event()

    def repeat(work):
        while not stop.is_set():
            work()

    with ThreadPoolExecutor(len(works)) as pool:
        running = [pool.submit(repeat, it) for it in works]
        try:
            yield
        finally:
            stop.set()
        for it in running:
            it.result()


def test_a_slow_decider_gets_its_turns_at_an_instance_that_quick_ones_keep_changing(engines, place):
    one, other = engines
    before_deciding["slow"] = lambda: time.sleep(0.05)
    with open_engine(place.url, [account], lock_timeout=PATIENCE) as slow:
        with steadily(*(lambda it=it: it.send(account, "hot", Move(1)) for it in (one, other))):
            for number in range(5):
                slow.send(account, "hot", Move(1, "slow"), command_id=str(number))
        state = slow.get(account, "hot")
        assert state.notes == ("slow",) * 5 and state.balance == slow.seq


def test_an_engine_folds_none_of_the_events_that_it_has_no_use_for(engines):
    one, other = engines
    one.send(account, "mine", Move(1))
    other.send_all([Send(account, f"k{number}", Move(1)) for number in range(200)])
    evolved.clear()
    assert one.send(account, "mine", Move(1)).state.balance == 2
    assert one.seq == 202 and one.get(account, "k7") == Account(1)
    assert len(evolved) == 2  # Its own event: on the draft, and once that is committed.


def test_states_shows_one_moment_though_it_is_read_in_pages(engines, monkeypatch):
    one, other = engines
    other.send_all([Send(account, f"k{number:03}", Move(10)) for number in range(600)])
    pages = Reading.pages

    def with_commits_between(*arguments):
        for number, page in enumerate(pages(*arguments)):
            yield page
            moves = [("k000", -3), ("k599", 1), (f"a{number}", 1), (f"z{number}", 1)]
            other.send_all([Send(account, key, Move(amount)) for key, amount in moves])

    monkeypatch.setattr(Reading, "pages", with_commits_between)
    states = one.states(account)
    assert sum(it.balance for it in states.values()) == 6000
    assert list(states)[-5:] == ["k599", "a0", "z0", "a1", "z1"]
    monkeypatch.undo()
    other.send(account, "k001", Move(1))
    other.erase(account, "a0")
    monkeypatch.setattr(Reading, "pages", None)
    del states["a0"]
    assert one.states(account) == states | {"k001": Account(11)}


def test_states_is_read_anew_after_a_compaction_and_is_not_kept_if_it_does_not_fit(engines, place):
    one, other = engines
    other.send_all([Send(account, f"k{number}", Move(1)) for number in range(200)])
    with open_engine(place.url, [account], cache_bytes=64 << 10) as small:
        assert one.states(account) == small.states(account)
        other.send(account, "k0", Move(1))
        other.compact()
        assert one.states(account)["k0"] == small.states(account)["k0"] == Account(2)
        assert not small._view.fold._all["account"].weight


def test_a_large_state_is_not_written_at_every_commit_and_is_read_whole(engines, place):
    one, other = engines
    one.send(account, "a", Move(1, "x" * 100_000))
    written = place.sql("SELECT md5(kept) FROM {}.table_states WHERE key = 'a'")
    for _ in range(5):
        one.send(account, "a", Move(1))
    assert place.sql("SELECT md5(kept) FROM {}.table_states WHERE key = 'a'") == written
    expected = Account(6, ("x" * 100_000,))
    assert other.states(account) == other.find(account).states == {"a": expected}
    assert other.send(account, "a", Move(-6)).state.balance == 0
