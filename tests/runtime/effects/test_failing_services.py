"""What it costs when many of a handler's effects fail, and what goes on meanwhile."""

import time
from collections import Counter

import pytest
import trio

from durafold import AttemptFailed, Handler, Retry, WaitTimeout, blocking
from durafold.runtime.effects import outages
from durafold.testing.disk import Drive
from tests.runtime.effects.test_rates import calm, wanting
from tests.support.machines import Drop, Finish, Shrug, Want, Work, is_done, task
from tests.support.programs import eventually


class Service:
    """While it is down, it serves only the keys "healthy" and, at the second try, "unlucky"."""

    def __init__(self, **options):
        self.is_down, self.calls = True, Counter()
        self.handler = Handler(self.call, **options)

    def call(self, effect: Work, attempt):
        self.calls[attempt.key] += 1
        is_spared = attempt.key == "healthy" or (attempt.key, attempt.number) == ("unlucky", 2)
        if self.is_down and not is_spared:
            raise AttemptFailed("503")
        return Finish(effect.name)


@pytest.fixture
def small_allowance(monkeypatch):
    monkeypatch.setattr(outages, "_EARLY_ALLOWANCE", 10)


@pytest.mark.thorough
@pytest.mark.parametrize("count", [300, pytest.param(20_000, marks=pytest.mark.soak)])
async def test_an_outage_costs_little_holds_up_no_neighbour_and_soon_ends(
    autojump_clock, small_allowance, caplog, count
):
    service = Service(on_failure=lambda *_: Shrug())
    async with calm(Drive(), [service.handler], queue_length=8 if count < 1000 else 512) as engine:
        await engine.send_all(wanting(count))
        await trio.sleep(10)
        calls, seq = service.calls.total(), engine.seq
        assert len(service.calls) == count and calls < count + 150
        await trio.sleep(60)
        assert 55 <= service.calls.total() - calls == engine.seq - seq <= 75
        assert len(caplog.records) < 110 and "were not shown" in caplog.text
        assert {it.key: it.failures for it in engine.pending_effects()} == service.calls
        with pytest.raises(WaitTimeout, match="retries take turns"):
            await engine.wait(task, "k0", is_done, timeout=0.1)
        for key in ("healthy", "unlucky"):
            await engine.send(task, key, Want())
            await engine.wait(task, key, is_done, timeout=0.2)
        service.is_down = False
        await trio.sleep(5)
        assert not engine.pending_effects()


async def test_a_few_failing_effects_keep_their_own_pace(autojump_clock):
    service = Service(retry=Retry(delay=0.1, factor=1, jitter=0))
    async with calm(Drive(), [service.handler]) as engine:
        await engine.send_all(wanting(3))
        await trio.sleep(5.05)
    assert set(service.calls.values()) == {51}


async def test_independent_effects_keep_their_own_pace(autojump_clock, small_allowance):
    service = Service(retry=Retry(delay=1, factor=1, jitter=0), independent=True)
    async with calm(Drive(), [service.handler]) as engine:
        await engine.send_all(wanting(110))
        await trio.sleep(2.5)
    assert set(service.calls.values()) == {3}


def test_the_handlers_of_the_supervisor_and_the_kits_are_independent():
    from durafold.kits.session.handlers import HANDLERS

    assert all(it.independent for it in HANDLERS if isinstance(it, Handler))
    assert not Service().handler.independent


async def test_a_few_attempts_run_out_on_time(autojump_clock, small_allowance):
    service = Service(retry=Retry(attempts=3), on_give_up=lambda effect, *_: Drop(effect.name))
    async with calm(Drive(), [service.handler]) as engine:
        await engine.send_all(wanting(110))
        await trio.sleep(0.5)
        assert not engine.pending_effects() and set(service.calls.values()) == {3}


async def test_retry_runs_those_that_wait_for_a_turn_now(autojump_clock, small_allowance):
    service = Service()
    async with calm(Drive(), [service.handler]) as engine:
        await engine.send_all(wanting(110))
        await trio.sleep(2)
        before = service.calls.copy()
        assert len(await engine.retry()) == 110
        await trio.sleep(0.01)
        assert len(service.calls - before) == 110


@pytest.mark.thorough
def test_on_each_store_first_attempts_go_past_the_retries_that_wait(location, small_allowance):
    service = Service(retry=Retry(delay=0.5, factor=1), concurrency=64)
    with blocking.open_engine(location, [task], handlers=[service.handler]) as engine:
        began = time.monotonic()
        engine.send_all(wanting(200))
        eventually(lambda: len(service.calls) == 200)
        calls = service.calls.total()
        engine.send(task, "healthy", Want())
        engine.wait(task, "healthy", is_done, timeout=30)
        eventually(lambda: service.calls.total() > calls + 1)
        assert service.calls.total() - calls < 30 + 2 * (time.monotonic() - began)
        service.is_down = False
        eventually(lambda: not engine.pending_effects(), 60)
