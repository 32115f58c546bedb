"""A flow never goes wrong in silence."""

import asyncio
import contextlib
import functools
import linecache
import threading

import pytest
import trio

from durafold import Attempt, Command, DefinitionError, LimitExceeded, UnstorableEvent, UsageError
from durafold.flows import Run, StepFailed, flow, step
from tests.flows.playing import Ping, Play, do


def source_of(failure):
    file, number = failure.line.split(":")
    assert file == "test_mistakes.py"
    assert failure.line in failure.message
    return linecache.getline(__file__, int(number))


class Foreign:
    def __await__(self):
        yield 7


async def with_a_timeout():
    async with asyncio.timeout(0):  # Here.
        await do("a")


async def with_a_cancel_scope():
    with trio.move_on_after(0):  # Here.
        await do("a")


FOREIGN = {
    "asyncio.sleep": lambda run: asyncio.sleep(1),
    "asyncio.sleep(0)": lambda run: asyncio.sleep(0),
    "asyncio.gather": lambda run: asyncio.gather(do("a")),  # Here.
    "asyncio.timeout": lambda run: with_a_timeout(),
    "trio.sleep": lambda run: trio.sleep(1),
    "trio.checkpoint": lambda run: trio.lowlevel.checkpoint(),
    "trio.move_on_after": lambda run: with_a_cancel_scope(),
    "an awaitable": lambda run: Foreign(),
    "in a group": lambda run: run.all([Foreign()]),  # Here.
}


@flow
async def straying(run: Run, how: str) -> None:
    with contextlib.suppress(Exception):
        await FOREIGN[how](run)  # Here.


def test_a_foreign_await_fails_the_run_and_names_its_line(front, tmp_path):
    async def scenario():
        async with front.open(tmp_path, [straying], handlers=[do]) as engine:
            for how in FOREIGN:
                state = (await front.call(engine.send(straying, how, straying.start(how)))).state
                assert "a flow can't use" in state.failure.message, how
                assert "Here" in source_of(state.failure) or how == "an awaitable", how

    front.run(scenario)


@pytest.mark.parametrize("how", FOREIGN)
def test_a_foreign_await_fails_the_same_way_with_no_event_loop(how):
    assert Play(straying, how).state.failure.code == "misuse"


def test_only_the_type_and_the_line_of_an_exception_are_stored(caplog):
    @flow
    async def faulty(run: Run) -> None:
        raise ValueError("hunter" + "2")

    play = Play(faulty)
    assert "ValueError" in source_of(play.state.failure)
    assert "hunter2" not in repr(play.events)
    assert "hunter2" in caplog.text


def test_a_step_that_is_never_awaited_fails_the_run():
    @flow
    async def forgetful(run: Run) -> None:
        try:
            await do("a")
        except StepFailed:
            do("refund")
            raise

    assert "refund" in source_of(Play(forgetful).give_up("a").state.failure)


async def twice(run):
    call = run.all([])
    await call
    await call


async def spinning(run):
    while True:
        run.new_id()


async def restarting(run):
    run.restart(misusing.start("restarted 2,000 times"))


MISUSES = {
    "awaited twice": twice,
    "50,000 times without a wait": spinning,
    "restarted 2,000 times": restarting,
    "does not take Ping": lambda run: run.receive(Ping),
    "needs a time zone": lambda run: run.sleep(run.now().replace(tzinfo=None)),
    "must be finite": lambda run: run.sleep(float("nan")),
    "must be 1 to 1,000": lambda run: run.all([do("a")], limit=0),
    "takes 1 to 1,000": lambda run: run.race(),
    "10,000 things at once": lambda run: run.all(
        [run.all([run.sleep(1) for _ in range(1000)], limit=1000) for _ in range(11)]
    ),
    "a machine that takes": lambda run: run.send(straying, "k", Ping()),
    "a key must be": lambda run: run.child(straying, "", straying.start("")),
    "own `start": lambda run: run.restart(straying.start("")),
    "arguments of step do can't be stored": lambda run: do(7),
    "missing a required argument": lambda run: do(),
    "result of flow misusing can't be stored": lambda run: run.all([]),
    "add it to @flow(steps=": lambda run: HIDDEN.step(),
}
HIDDEN = threading.local()
HIDDEN.step = step(lambda attempt: None, name="hidden")
SLOW = ("restarted 2,000 times", "50,000 times without a wait", "10,000 things at once")


@flow
async def misusing(run: Run, how: str) -> None:
    return await MISUSES[how](run)


@pytest.mark.parametrize(
    "how", [pytest.param(it, marks=[pytest.mark.thorough] * (it in SLOW)) for it in MISUSES]
)
def test_a_misuse_fails_the_run_and_says_why(how):
    failure = Play(misusing, how).state.failure
    assert failure.code == "misuse"
    assert how in failure.message


def test_wrong_arguments_to_start_are_refused_at_once():
    with pytest.raises(UnstorableEvent, match=r"Expected `str`, got `int` - at `\$.how`"):
        straying.start(7)
    with pytest.raises(LimitExceeded, match="the limit is 499,712"):
        straying.start("x" * 500_000)


def test_a_step_cannot_be_awaited_outside_a_flow():
    async def outside():
        await do("a")

    with pytest.raises(UsageError, match="only in a flow"):
        asyncio.run(outside())
    assert do.body(None, "a") == "A"


class Locked(Command):
    lock: threading.Thread


async def fine(run: Run) -> None: ...
async def without_run(cents: int) -> None: ...
async def starred(run: Run, *cents: int) -> None: ...
def unstorable(attempt: Attempt) -> threading.Thread: ...


@pytest.mark.parametrize(
    ("define", "problem"),
    [
        (lambda: flow(unstorable), "must be an `async def`"),
        (lambda: flow(without_run), "must take `run: Run` first"),
        (lambda: flow(starred), "name each parameter"),
        (lambda: flow(fine, receives=Ping), "list of Command classes"),
        (lambda: flow(fine, receives=[Locked]), "can't be stored"),
        (lambda: flow(fine, colour=1), "no option colour"),
        (lambda: flow(fine, steps=[do, step(do.body)]), "both stored as 'do'"),
        (lambda: step(unstorable), "result of step unstorable holds a Thread"),
        (lambda: step(functools.partial(do.body, what="secret")), "not a partial"),
        (lambda: step(fine), "must take `attempt: Attempt` first"),
        (lambda: step(do.body, timeout=0), "more than 0 seconds"),
    ],
)
def test_a_wrong_definition_is_refused(define, problem):
    with pytest.raises(DefinitionError, match=problem):
        _ = define().effects
