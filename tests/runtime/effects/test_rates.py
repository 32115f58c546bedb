"""A handler's `Rate` holds among all the engines of a log, and across restarts."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import trio

from durafold import AttemptFailed, DefinitionError, Handler, Rate, Send, WaitTimeout, blocking
from durafold.log.rates import Asking, grant
from durafold.runtime.effects import lookout
from durafold.testing.disk import Drive
from tests.runtime.effects.test_pools import Move, chore
from tests.runtime.effects.test_pools import Work as Chore
from tests.runtime.tickets import host_on
from tests.support.hosts import simulated
from tests.support.invoking import invoke
from tests.support.machines import Finish, Want, Work, is_done, task
from tests.support.postgres import place, pooler
from tests.support.programs import eventually

__all__ = ["place", "pooler"]

DAY = 86400


def wanting(count, prefix="k"):
    return [Send(task, f"{prefix}{n}", Want("job")) for n in range(count)]


def limited(starts, rate, refusal=None, now=trio.current_time, **options):
    def work(effect: Work, attempt):
        starts.append(now())
        if refusal and len(starts) == 1:
            raise refusal
        return Finish(effect.name)

    return Handler(work, rate=rate, **options)


def calm(drive, handlers, machines=(task,), **seams):
    return simulated(drive, machines, handlers, host_on(drive, poll_seconds=1, **seams))


def shortest_window(starts, count):
    return min(late - early for early, late in zip(starts, starts[count:], strict=False))


@pytest.mark.parametrize("concurrency", [1, None])
async def test_a_burst_starts_at_once_and_no_window_has_more(autojump_clock, concurrency):
    handler = limited(starts := [], Rate(10, per=timedelta(seconds=5)), concurrency=concurrency)
    async with calm(Drive(), [handler], queue_length=4) as engine:
        await engine.send_all(wanting(3, "early"))
        await trio.sleep(4)
        await engine.send_all(wanting(97))
        await trio.sleep(60)
        assert not engine.pending_effects() and engine.seq == 200
    assert starts[9] < 4.1 and starts[-1] < 4 + 45 * 1.06
    assert shortest_window(starts, 10) >= 5


async def test_retries_count_too(autojump_clock):
    handler = limited(starts := [], Rate(1, per=10), AttemptFailed("no"))
    async with calm(Drive(), [handler]) as engine:
        await engine.send(task, "k", Want())
        await engine.wait(task, "k", is_done, timeout=12)
    assert shortest_window(starts, 1) >= 10


async def test_handlers_whose_rates_have_one_name_share_it(autojump_clock):
    def other(effect: Chore, attempt):
        starts.append(trio.current_time())
        return Move("")

    starts, rate = [], Rate(2, per=3, name="bank")
    handlers = [limited(starts, rate), Handler(other, rate=rate)]
    async with calm(Drive(), handlers, [task, chore]) as engine:
        await engine.send_all([*wanting(5), *(Send(chore, it, Move("x")) for it in "abcde")])
        await trio.sleep(20)
    assert len(starts) == 10 and shortest_window(starts, 2) >= 3
    with pytest.raises(DefinitionError, match="differ on its limit"):
        calm(Drive(), [handlers[0], Handler(other, rate=Rate(3, name="bank"))], [task, chore])
    with pytest.raises(DefinitionError, match="give each Rate a name"):
        calm(Drive(), [limited([], Rate(1)), Handler(other, rate=Rate(1))], [task, chore])


async def test_retry_after_holds_back_the_whole_handler_and_then_lets_go(autojump_clock):
    handler = limited(starts := [], Rate(100), AttemptFailed("429", retry_after=45), concurrency=1)
    async with calm(Drive(), [handler]) as engine:
        await engine.send_all(wanting(5))
        with pytest.raises(WaitTimeout, match="held back by a retry_after"):
            await engine.wait(task, "k3", is_done, timeout=5)
        await trio.sleep(45)
    assert len(starts) == 6 and 45 <= starts[1] - starts[0] < 46


@pytest.mark.parametrize(("rate", "independent"), [(None, False), (Rate(100), True)])
async def test_retry_after_delays_only_its_effect_without_a_rate_or_if_independent(
    autojump_clock, rate, independent
):
    refusal = AttemptFailed("mailbox full", retry_after=45)
    handler = limited(starts := [], rate, refusal, concurrency=1, independent=independent)
    async with calm(Drive(), [handler]) as engine:
        await engine.send_all(wanting(5))
        await trio.sleep(50)
    assert len(starts) == 6 and starts[4] - starts[0] < 1 and 45 <= starts[5] - starts[0] < 46


async def test_a_clock_that_is_set_back_makes_no_wait_longer_than_a_window(autojump_clock):
    host = host_on(drive := Drive(), poll_seconds=1)
    async with simulated(drive, [task], [limited([], Rate(1, per=10))], host) as engine:
        await engine.send(task, "first", Want())
        await engine.wait(task, "first", is_done)
        host.offset = -DAY
        await engine.send(task, "second", Want())
        await engine.wait(task, "second", is_done, timeout=11)


def test_what_is_kept_of_a_rate_is_small_whatever_its_count():
    uses, asking = [], Asking("n", 10**6, 10**6, 1)
    for now in range(0, 2 * 10**6, 2000):
        uses, granted = grant(uses, asking, now)
        assert granted.starts == 1 and len(uses) <= 210


def test_it_works_on_each_front_end_and_store(front, location):
    async def scenario():
        handler = limited(starts, Rate(2, per=0.05), now=time.time)
        async with front.open(location, [task], handlers=[handler]) as engine:
            await front.call(engine.send_all(wanting(6)))
            await front.until(lambda: not engine.pending_effects())

    starts, began = [], time.time()
    front.run(scenario)
    assert len(starts) == 6 and max(starts) - began >= 0.1


def check_it_holds(where, monkeypatch, refusal, expected, reason):
    """For two engines at once, and for a third after they have closed."""
    monkeypatch.setattr(lookout, "_LOOK_SECONDS", 0.2)
    handler = limited(starts := [], Rate(7, per=DAY), refusal, now=time.time)

    def is_held_back(engine, key):
        with pytest.raises(WaitTimeout) as timeout:
            engine.wait(task, key, is_done, timeout=0.01)
        return reason in str(timeout.value)

    with contextlib.ExitStack() as stack:
        first, second = (
            stack.enter_context(blocking.open_engine(where, [task], handlers=[handler]))
            for _ in range(2)
        )
        first.send(task, "first", Want())
        eventually(lambda: all(it.failures for it in first.pending_effects()))
        for n in range(20):
            (first, second)[n % 2].send(task, f"k{n}", Want())
        eventually(lambda: len(starts) >= expected)
    with blocking.open_engine(where, [task], handlers=[handler]) as third:
        key = next(it.key for it in third.pending_effects() if not it.failures)
        eventually(lambda: is_held_back(third, key))
        eventually(lambda: reason in " ".join(invoke("why", key, "--data-dir", where).out.split()))
    assert len(starts) == expected


CASES = [(None, 7, "has reached its rate"), (AttemptFailed("429", retry_after=DAY), 1, "held back")]


@pytest.mark.thorough
@pytest.mark.parametrize("case", CASES)
def test_it_holds_across_engines_and_restarts_and_why_says_so(location, monkeypatch, case):
    check_it_holds(location, monkeypatch, *case)


@pytest.mark.thorough
def test_it_holds_behind_a_transaction_pooler(pooler, place, monkeypatch):
    check_it_holds(pooler.url(schema=place.schema), monkeypatch, *CASES[0])


def test_engines_that_ask_at_once_get_no_more_than_the_count_together(location):
    def take(_):
        with blocking.open_engine(location, [task]) as engine:
            store, asking = engine._ledger.store, Asking("é", 50, DAY * 10**6, 3)
            grants = [store.take_starts(asking, time.time_ns() // 1000) for _ in range(60)]
            return sum(it.starts for it in grants if it)

    with ThreadPoolExecutor(3) as pool:
        assert sum(pool.map(take, range(3))) + take(0) == 50


@pytest.mark.parametrize(
    "arguments",
    [{"count": 0}, {"count": 1.5}, {"count": True}, {"per": 0}, {"per": "1s"}, {"name": ""}],
)
def test_a_bad_rate_is_refused(arguments):
    with pytest.raises(DefinitionError, match=f"Rate's {next(iter(arguments))} must be"):
        Rate(**{"count": 1} | arguments)
