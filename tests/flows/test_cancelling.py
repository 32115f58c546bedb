import contextlib

import pytest

from durafold.flows import Cancel, Cancelled, Run, StepFailed, flow
from tests.flows.playing import Ping, Play, do


@flow
async def order(run: Run) -> None:
    payment = await do("charge")
    try:
        await run.all([do("a"), do("b"), do("c")], limit=2)
        await run.sleep(60)
    except (StepFailed, Cancelled):
        await do("put back")
        await run.sleep(1)
        await run.all([do(f"refund {payment}")])
        raise


def compensates(play):
    return play.end("put back").wake().end("refund CHARGE").state.phase


def test_a_cancel_ends_a_sleep_and_lets_compensation_run():
    assert compensates(Play(order).end("charge", "a", "b", "c").send(Cancel())) == "cancelled"


def test_a_step_in_flight_gives_its_result_before_the_cancellation_is_raised():
    play = Play(order).send(Cancel())
    assert play.doing == ["charge"]
    assert compensates(play.end("charge")) == "cancelled"


def test_a_cancelled_group_begins_nothing_more_and_waits_for_its_steps():
    play = Play(order).end("charge").send(Cancel()).end("a")
    assert play.doing == ["b"]
    assert compensates(play.end("b")) == "cancelled"


def test_a_cancelled_step_is_not_tried_again():
    state = Play(order).fail_once("charge").send(Cancel()).fail_once("charge").state
    assert (state.phase, state.failure.step, state.failure.uncertain) == ("cancelled", "do", True)


def test_a_cancel_does_not_interrupt_compensation_that_has_begun():
    play = Play(order).end("charge").give_up("a").end("b").send(Cancel()).send(Cancel())
    assert compensates(play.fail_once("put back")) == "failed"


def test_a_run_that_is_cancelled_before_it_starts_does_nothing():
    assert Play(order, before=[Cancel()]).state.phase == "cancelled"


async def release():
    await do("b")
    await do("c")


@contextlib.asynccontextmanager
async def held():
    try:
        yield
    finally:
        await release()


async def by_finally(run: Run) -> None:
    try:
        await do("a")
    finally:
        await release()
    await do("never")


async def by_context_manager(run: Run) -> None:
    async with held():
        await do("a")
    await do("never")


async def by_shield(run: Run) -> None:
    await do("a")
    with run.shield():
        await release()
    await do("never")


@pytest.mark.parametrize("function", [by_finally, by_context_manager, by_shield])
@pytest.mark.parametrize("during", "abc")
def test_cleaning_up_after_success_is_not_skipped_either(function, during):
    play = Play(flow(function))
    for what in "abc":
        if what == during:
            play.send(Cancel())
        play.end(what)
    assert play.state.phase == "cancelled"


async def undoing():
    try:
        await do("a")
        yield
    except StepFailed:
        await release()
        raise


async def relaying():
    async for it in undoing():
        yield it


class Awaitable:
    def __await__(self):
        return self.enter().__await__()

    async def enter(self):
        await anext(undoing())


async def entering():
    async with contextlib.asynccontextmanager(undoing)():
        pass


@pytest.mark.parametrize(
    "begin", [entering, Awaitable, lambda: anext(relaying()), lambda: anext(undoing(), None)]
)
def test_a_cancel_does_not_interrupt_compensation_in_an_async_generator(begin):
    @flow(steps=[do])
    async def job(run: Run) -> None:
        await begin()

    play = Play(job).give_up("a").send(Cancel()).fail_once("b").end("b", "c")
    assert play.state.phase == "failed"


def test_an_async_generator_that_is_not_cleaning_up_can_be_cancelled():
    @flow
    async def job(run: Run) -> None:
        await entering()

    assert Play(job).send(Cancel()).fail_once("a").end("b", "c").state.phase == "cancelled"


def test_code_after_an_except_block_can_be_cancelled():
    @flow(receives=[Ping])
    async def retrying(run: Run) -> str:
        while True:
            try:
                return await do("a")
            except Exception:
                pass
            try:
                while await run.receive(Ping):
                    pass
            except StepFailed:
                pass

    assert Play(retrying).give_up("a").send(Ping()).send(Cancel()).state.phase == "cancelled"


def test_a_run_may_answer_a_cancel_with_a_result_but_not_with_a_restart():
    @flow
    async def polite(run: Run, again: bool) -> str:
        with contextlib.suppress(Cancelled):
            await run.sleep(5)
        if again:
            run.restart(polite.start(again))
        return await do("bye")

    assert Play(polite, False).send(Cancel()).end("bye").state.result == "BYE"
    assert Play(polite, True).send(Cancel()).state.phase == "cancelled"
