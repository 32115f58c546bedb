"""What an engine does while other code has a say in its log, or has left events it can't read."""

import pytest
import trio

from durafold import Event, Machine, Send, Stranded, UsageError, open_engine
from durafold.testing.disk import Drive
from tests.support import orders
from tests.support.hosts import simulated
from tests.support.machines import (
    Finish,
    Journal,
    Want,
    Work,
    Write,
    Written,
    is_done,
    journal,
    task,
    write,
)
from tests.support.orders import Charge, Place, Thank, is_charged

old, new = orders.version(), orders.version(beside=Thank)


async def charge(effect: Charge | Thank, attempt):
    return orders.Finish(effect.__stored_name__)


async def only_charge(effect: Charge, attempt):
    return orders.Finish("Charge")


async def test_waiting_for_newer_code_without_handlers_is_reported_once(autojump_clock, caplog):
    drive, warning = Drive(), "effects of order wait for newer code"
    async with simulated(drive, [old], [only_charge]) as engine, simulated(drive, [new]) as newer:
        await newer.send(new, "o", Place())
        await trio.sleep(4)
        assert warning not in caplog.text
        await trio.sleep(12)
        assert caplog.text.count(warning) == 1
        assert not is_charged(engine.state(old, "o"))


async def test_new_code_runs_nothing_until_it_has_entered_itself_in_the_log(autojump_clock):
    async with simulated(drive := Drive(), [old]) as other:
        await other.send(old, "o", Place())
        assert other._ledger.store.try_lock()
        async with simulated(drive, [new], [charge]) as engine:
            await trio.sleep(1)
            assert engine.state(new, "o").done == ()
            other._ledger.store.unlock()
            state = await engine.wait(new, "o", lambda it: len(it.done) == 2, timeout=5)
    assert set(state.done) == {"Charge", "Thank"}


async def test_a_rollback_after_that_is_too_long_is_refused(tmp_path):
    with pytest.raises(UsageError, match="rollback_after may be at most"):
        async with open_engine(tmp_path, [old], rollback_after=1e9):
            pass


class Scrawled(Event):
    pass


def scrawl(state, command: Write, ctx):
    return [Scrawled()]


def evolve_scrawls(state, event: Written | Scrawled):
    return state


scrawling = Machine("journal", Journal, scrawl, evolve_scrawls)


async def strand(drive, key):
    async with simulated(drive, [scrawling]) as engine:
        await engine.send(scrawling, key, write())


async def test_a_repeated_command_id_gives_no_state_of_a_stranded_instance(autojump_clock):
    async with simulated(drive := Drive(), [journal]) as engine:
        await engine.send(journal, "k", write("a"), command_id="once")
        await strand(drive, "k")
        with pytest.raises(Stranded, match="journal 'k'"):
            await engine.send(journal, "k", write("a"), command_id="once")


async def test_a_result_for_a_stranded_instance_fails_the_attempt_as_a_whole(autojump_clock):
    async def work(effect: Work, attempt):
        return [Send(task, attempt.key, Finish()), Send(journal, "lost", write("a"))]

    async with simulated(drive := Drive(), [task, journal], [work]) as engine:
        await strand(drive, "lost")
        await engine.send(task, "k", Want())
        await engine.wait(task, "k", lambda _: engine.pending_effects()[0].failures, timeout=1)
        assert "stranded" in engine.pending_effects()[0].error.lower()
        assert not is_done(engine.state(task, "k"))


def version_that_fails_on_notes():
    def pending(state) -> list[Charge]:
        return [Charge(state.total // (1 - state.notes), "diner")] if state.total else []

    return Machine("order", orders.Order, orders.decide, orders.evolve, pending)


async def test_a_wait_ends_when_its_instance_reaches_a_state_that_pending_fails_on(autojump_clock):
    async def never(effect: Charge, attempt):
        await trio.sleep_forever()

    async def note():
        await trio.sleep(1)
        await other.send(old, "o", orders.Note())

    failing = version_that_fails_on_notes()
    async with (
        simulated(drive := Drive(), [old]) as other,
        simulated(drive, [failing], [never]) as engine,
        trio.open_nursery() as nursery,
    ):
        await other.send(old, "o", Place())
        nursery.start_soon(note)
        with pytest.raises(Stranded, match="order 'o'"):
            await engine.wait(failing, "o", is_charged, timeout=5)


async def test_a_result_that_comes_after_its_instance_was_stranded_is_no_failure(autojump_clock):
    may_end = trio.Event()

    async def work(effect: Charge, attempt):
        await may_end.wait()
        return orders.Finish("Charge")

    failing = version_that_fails_on_notes()
    async with (
        simulated(drive := Drive(), [old]) as other,
        simulated(drive, [failing], [work]) as engine,
    ):
        await engine.send(failing, "o", Place())
        await trio.sleep(1)
        await other.send(old, "o", orders.Note())
        may_end.set()
        await trio.sleep(1)
        assert [it.failures for it in other.pending_effects()] == [0]
        assert not is_charged(other.state(old, "o"))
