"""What a function begins and does not finish fails its run, whenever garbage is collected."""

import contextlib
import gc
import linecache
import warnings

import pytest

from durafold.flows import Cancel, Run, StepFailed, flow
from tests.flows.playing import Play, do


def playing(function):
    return Play(flow(function, steps=[do]))


def mistake(play):
    """Its message, and the source of its line."""
    failure = play.state.failure
    assert failure.code == "misuse"
    return failure.message, linecache.getline(__file__, int(failure.line.split(":")[1]))


async def swallowing():
    with contextlib.suppress(StepFailed):
        await do("a")


async def before_a_race(run: Run) -> None:
    _payment = do("forgotten")
    await run.race(run.sleep(5), swallowing())


async def before_a_failure(run: Run) -> None:
    [do("forgotten") for _ in range(2)]
    with run.shield(), contextlib.suppress(StepFailed):
        await do("a")


async def in_a_branch(run: Run) -> None:
    async def branch():
        do("forgotten")
        await do("a")

    await run.all([branch()])


@pytest.mark.parametrize("function", [before_a_race, before_a_failure, in_a_branch])
def test_an_error_elsewhere_does_not_excuse_a_forgotten_await(function):
    message, source = mistake(playing(function).give_up("a"))
    assert "do was called, but never awaited" in message
    assert "forgotten" in source


async def in_turn(*calls):
    for call in calls:
        await call


async def pay():
    return await do("a")


@pytest.mark.parametrize(
    "begin",
    [
        lambda run: in_turn(do("a"), do("b"), run.sleep(1)),
        lambda run: run.all([do("a"), in_turn(do("b"))], limit=1),
        lambda run: run.race(do("a"), in_turn(run.sleep(5), do("b"))),
        lambda run: run.all([pay(), pay()], limit=1),
    ],
)
def test_a_call_that_an_error_kept_from_being_awaited_is_no_mistake(begin):
    async def job(run: Run) -> None:
        with contextlib.suppress(StepFailed):
            await begin(run)

    assert playing(job).give_up("a").state.phase == "succeeded"


async def as_a_statement(run: Run) -> None:
    pay()
    await do("b")


async def as_a_condition(run: Run) -> None:
    if pay():
        await do("b")


async def as_a_result(run: Run) -> None:
    async def prepay():
        await do("b")
        return pay()

    await prepay()


async def in_a_variable(run: Run) -> None:
    _payment = pay()
    await do("b")


async def in_a_list(run: Run) -> None:
    _payments = [pay() for _ in range(2)]
    await do("b")


@pytest.mark.parametrize(
    "function", [as_a_statement, as_a_condition, as_a_result, in_a_variable, in_a_list]
)
def test_a_helper_that_is_never_awaited_fails_the_run(function):
    with warnings.catch_warnings(action="ignore"):
        message, source = mistake(playing(function).end("b"))
    assert "pay was called, but never awaited" in message
    assert "pay()" in source


def test_a_helper_may_be_awaited_later_and_by_another():
    async def job(run: Run) -> str:
        async def prepare():
            payment = pay()
            return [payment]

        [[payment]] = await run.all([prepare()])
        return await payment

    assert playing(job).end("a").state.result == "A"


def test_a_coroutine_that_the_collector_frees_is_not_blamed_on_the_run():
    async def job(run: Run) -> None:
        outside.clear()
        gc.collect(0)

    gc.disable()
    try:
        outside = [[pay()]]
        outside[0].append(outside[0])
        with pytest.warns(RuntimeWarning, match="never awaited"):
            assert playing(job).state.phase == "succeeded"
    finally:
        gc.enable()


async def pages(run):
    try:
        yield 1
    finally:
        await do("unlock")


async def stamped_pages(run):
    try:
        yield 1
    finally:
        await do(run.new_id())


async def shielded_pages(run):
    with run.shield():
        yield 1


async def plain_pages(run):
    with contextlib.suppress(StepFailed):
        yield 1


def reading(generator):
    async def job(run: Run) -> None:
        async for _ in generator(run):
            await run.sleep(5)
            break
        for _ in range(20):
            await anext(plain_pages(run))

    return playing(job)


@pytest.mark.parametrize("generator", [pages, stamped_pages, shielded_pages])
def test_a_generator_that_is_left_before_its_cleanup_fails_the_run(generator):
    message, source = mistake(reading(generator).wake())
    assert f"aclosing({generator.__name__}(...))" in message
    assert "async for" in source


def test_a_cancel_in_the_body_of_such_a_loop_fails_the_run():
    assert "aclosing" in mistake(reading(pages).send(Cancel()))[0]


def test_a_generator_with_nothing_to_clean_up_may_be_left():
    assert reading(plain_pages).wake().state.phase == "succeeded"


def test_a_generator_cleans_up_within_aclosing():
    async def job(run: Run) -> None:
        async with contextlib.aclosing(pages(run)) as each:
            async for _ in each:
                await run.sleep(5)
                break

    assert playing(job).send(Cancel()).end("unlock").state.phase == "cancelled"
    play = playing(job).wake().send(Cancel()).fail_once("unlock")
    assert play.end("unlock").state.phase == "succeeded"
