"""Effects and timers spread over the workers, in their order, and idle workers cost little."""

import contextlib
import threading
import time

import pytest
import trio

import durafold
from durafold import AttemptFailed, Effect, Handler, Machine, Retry, Send
from durafold.blocking import open_engine
from durafold.runtime.front_ends.engine import open_with
from durafold.runtime.front_ends.wiring import Options
from durafold.runtime.host import Host
from tests.support.machines import (
    Alarm,
    Arm,
    Drop,
    Finish,
    Ring,
    Shrug,
    Task,
    Want,
    Work,
    alarm,
    decide_alarm,
    decide_task,
    evolve_alarm,
    evolve_task,
    is_done,
    journal,
    pending_alarm,
    pending_task,
    task,
    write,
)
from tests.support.programs import eventually

WORKERS = 12


def finish(effect: Work, attempt):
    return Finish(effect.name)


def held(place):
    return place.sql("SELECT key FROM {}.effects WHERE holder IS NOT NULL")


@pytest.mark.thorough
@pytest.mark.parametrize("sender", ["a worker", "another engine"])
def test_each_of_twelve_idle_workers_gets_one_slow_effect(place, sender):
    ran, go, keys = [], threading.Event(), [str(it) for it in range(2 * WORKERS)]

    def handlers(name):
        def work(effect: Work, attempt):
            ran.append((name, attempt))
            go.wait(100)
            return Finish()

        return [Handler(work, concurrency=1)]

    with contextlib.ExitStack() as stack:
        engines = [
            stack.enter_context(open_engine(place.at(lease=3600), [task], handlers=its))
            for its in [*map(handlers, range(WORKERS)), []]
        ]
        stack.callback(go.set)
        number = 0 if sender == "a worker" else WORKERS
        for key in keys:
            engines[number].send(task, key, Want())
        eventually(lambda: len(ran) == len(held(place)) == WORKERS)
        assert sorted(name for name, _ in ran) == list(range(WORKERS))
        go.set()
        eventually(lambda: not engines[-1].pending_effects())
    assert sorted(it.key for _, it in ran) == sorted(keys)
    assert all(it.uncertain == (name != number) for name, it in ran)


@pytest.mark.thorough
def test_each_of_twelve_workers_fires_a_timer_while_the_others_are_busy(place):
    firing, go = [], threading.Event()

    def decide(state, command: Arm | Ring, ctx):
        if isinstance(command, Ring):
            firing.append(ctx.key)
            go.wait(100)  # An engine decides one command at a time.
        return decide_alarm(state, command, ctx)

    slow = Machine("alarm", Alarm, decide, evolve_alarm, pending_alarm)

    async def arm():
        async with open_with(Options(place.url, [slow], run_effects=False)) as engine:
            for number in range(WORKERS):
                await engine.send(slow, str(number), Arm(0))
                await trio.to_thread.run_sync(eventually, lambda it=number: str(it) in firing)

    with contextlib.ExitStack() as stack:
        for _ in range(WORKERS):
            stack.enter_context(open_engine(place.at(lease=3600), [slow]))
        stack.callback(go.set)
        trio.run(arm)
        go.set()
        eventually(lambda: place.sql("SELECT count(*) FROM {}.events") == [(2 * WORKERS,)])
    assert len(firing) == WORKERS


def test_a_chain_of_new_effects_does_not_keep_an_older_one_waiting(place):
    ran = []

    def work(effect: Work, attempt):
        ran.append(attempt.key)
        if "older" in ran:
            return Finish(effect.name)
        return [Send(task, "chain", it) for it in (Drop(effect.name), Want(str(len(ran))))]

    with open_engine(place.at(lease=3600), [task], handlers=[Handler(work, concurrency=1)]) as it:
        it.send(task, "chain", Want())
        with open_engine(place.url, [task]) as sender:
            sender.send(task, "older", Want())
        it.wait(task, "older", is_done, timeout=30)


class Chore(Effect):
    name: str


def pending_either(state) -> list[Work | Chore]:
    return [(Chore if name == "chore" else Work)(name) for name in state.wanted]


def test_classes_that_share_a_handler_are_served_oldest_first(place):
    either, ran = Machine("either", Task, decide_task, evolve_task, pending_either), []

    def work(effect: Work | Chore, attempt):
        ran.append(attempt.key)
        return Finish(effect.name)

    for names in (["chore", "work"], ["work", "chore"]):
        with open_engine(place.url, [either]) as sender:
            for name in names:
                sender.send(either, name, Want(name))
        with open_engine(place.url, [either], handlers=[Handler(work, concurrency=1)]) as engine:
            eventually(lambda: not engine.pending_effects())
        assert ran[-2:] == names


def test_an_effect_that_one_worker_declines_goes_to_another_and_holds_up_no_other(place):
    def handlers(name):
        pool = lambda effect: name if effect.name == name else None  # noqa: E731
        return [Handler(finish, pool=pool, concurrency=1)]

    with open_engine(place.at(lease=3600), [task], handlers=handlers("a")) as engine:
        with open_engine(place.url, [task]) as sender:
            sender.send_all([Send(task, str(it), Want("b")) for it in range(20)])
            sender.send(task, "last", Want("a"))
        engine.wait(task, "last", is_done, timeout=100)
        assert len(engine.pending_effects()) == 20
        with open_engine(place.at(lease=3600), [task], handlers=handlers("b")):
            eventually(lambda: not engine.pending_effects())


def test_a_worker_gets_past_another_pools_backlog_in_a_few_trades(place):
    with open_engine(place.url, [task]) as sender:
        sender.send_all([Send(task, str(it), Want("theirs")) for it in range(1000)])
        sender.send(task, "last", Want("ours"))
    handlers = [Handler(finish, pool=lambda it: "a" if it.name == "ours" else None, concurrency=1)]
    with open_engine(place.at(lease=3600), [task], handlers=handlers) as engine:
        engine.wait(task, "last", is_done, timeout=100)
        assert place.sql("SELECT trades FROM {}.sessions")[0][0] < 100


def test_an_effect_that_was_declined_is_taken_once_its_pool_accepts_it(place):
    pool = [None]
    handlers = [Handler(finish, pool=lambda effect: pool[0])]
    with open_engine(place.at(lease=3600), [task], handlers=handlers) as engine:
        engine.send(task, "k", Want())
        eventually(lambda: place.sql("SELECT 1 FROM {}.effects WHERE declined IS NOT NULL"))
        pool[0] = "now"
        engine.wait(task, "k", is_done, timeout=50)


def test_an_effect_in_a_long_backoff_is_held_by_nobody(place):
    def work(effect: Work, attempt):
        raise AttemptFailed("down")

    handlers = [Handler(work, retry=Retry(delay=999, max_delay=999))]
    with open_engine(place.at(lease=3600), [task], handlers=handlers) as engine:
        engine.send(task, "k", Want())
        eventually(lambda: engine.pending_effects()[0].failures and not held(place))


def test_a_timer_that_is_due_by_the_servers_clock_waits_for_a_slow_hosts(place, monkeypatch):
    behind = [60]
    monkeypatch.setattr(Host, "microseconds", lambda self: int((time.time() - behind[0]) * 1e6))
    with open_engine(place.at(lease=3600), [alarm]) as engine:
        engine.send(alarm, "k", Arm(50))
        eventually(lambda: held(place))
        trades = place.sql("SELECT trades FROM {}.sessions")
        for _ in range(5):
            assert not engine.wait(alarm, "k", lambda state: True).rang_at
        assert place.sql("SELECT trades FROM {}.sessions") == trades
        behind[0] = 0
        engine.wait(alarm, "k", lambda state: state.rang_at, timeout=30)


def test_a_timer_that_a_fast_host_has_set_ends_after_its_length(place, monkeypatch):
    with monkeypatch.context() as fast, open_engine(place.url, [alarm]) as engine:
        fast.setattr(Host, "microseconds", lambda self: int((time.time() + 3600) * 1e6))
        began = time.monotonic()
        engine.send(alarm, "k", Arm(1.5))
    with open_engine(place.url, [alarm]) as engine:
        engine.wait(alarm, "k", lambda state: state.rang_at, timeout=100)
    assert time.monotonic() - began >= 1.5


@pytest.mark.thorough
async def test_a_slow_decide_with_256_senders_commits_and_parks_no_effect_that_succeeded(place):
    def decide(state, command: Want | Drop | Finish | Shrug, ctx):
        time.sleep(0.025 if isinstance(command, Want) else 0)
        return decide_task(state, command, ctx)

    slow, ran = Machine("task", Task, decide, evolve_task, pending_task), []

    async def work(effect: Work, attempt):
        ran.append(attempt.key)
        return Finish()

    async with durafold.open_engine(place.url, [slow], handlers=[work]) as engine:
        async with trio.open_nursery() as nursery:
            for key in range(256):
                nursery.start_soon(engine.send, slow, str(key), Want())
        for key in range(256):
            await engine.wait(slow, str(key), is_done, timeout=100)
        assert engine.seq == 2 * len(ran) == 512


def polls(relay):
    return b"".join(relay.requests).count(b"trade_effects(")


@pytest.mark.thorough
def test_an_idle_worker_beside_a_busy_log_reads_none_of_it_and_stops_listening(
    place, relay, monkeypatch
):
    monkeypatch.setattr(Host, "poll_seconds", 0.2)
    with (
        open_engine(place.at(relay, lease=3600), [task, journal], handlers=[finish]) as idle,
        open_engine(place.url, [task, journal]) as busy,
    ):
        idle.wait(task, "k", lambda state: True)
        began, keys = time.monotonic(), iter(range(10**9))
        relay.requests.clear()
        while not any(b"UNLISTEN" in it for it in list(relay.requests)):
            busy.send(journal, str(next(keys)), write("a"))
        assert polls(relay) <= 12 + (time.monotonic() - began) / 0.2
        assert not any(b"FROM events" in it or b"read_events" in it for it in relay.requests)
        assert not idle._ledger.view.fold.tables["journal"].instances
        relay.requests.clear()
        busy.send(task, "k", Want())
        busy.wait(task, "k", is_done, timeout=100)
        eventually(lambda: any(b"\0LISTEN" in it for it in list(relay.requests)))


@pytest.mark.thorough
def test_a_poll_beside_100_000_waiting_timers_reads_none_and_writes_nothing(place):
    with open_engine(place.at(lease=3600), [alarm]) as engine:
        engine.send(alarm, "k", Arm(9999))
        place.sql("""
            INSERT INTO {}.effects (id, machine, key, name, effect, due, tried)
            SELECT id || n, machine, key || n, name, effect, due + n, tried
            FROM {}.effects, generate_series(1, 100000) n WHERE key = 'k'
        """)
        engine.send(alarm, "soon", Arm(0))
        engine.wait(alarm, "soon", lambda state: state.rang_at, timeout=100)
        before = place.sql("SELECT trades FROM {}.sessions")
        for _ in range(20):
            engine.wait(alarm, "k", lambda state: True)
        assert place.sql("SELECT trades FROM {}.sessions") == before
    read = """
        SELECT max(seq_tup_read) + sum(idx_tup_read)
        FROM pg_stat_user_tables JOIN pg_stat_user_indexes USING (relid)
        WHERE relid = '{}.effects'::regclass AND n_tup_del > 0 HAVING count(*) > 0
    """
    assert eventually(lambda: place.sql(read))[0][0] < 1000
