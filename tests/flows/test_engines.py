"""Flows on real engines."""

import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest

from durafold import Attempt, AttemptFailed, Refused, Retry, Send
from durafold.blocking import open_engine
from durafold.flows import Cancel, Cancelled, ChildFailed, Run, StepFailed, flow, step
from tests.flows.playing import Ping, do
from tests.support.programs import REPOSITORY, eventually


def finish(engine, flow, *arguments, key="k"):
    engine.send(flow, key, flow.start(*arguments))
    return engine.wait(flow, key, lambda state: state.done, timeout=60)


@pytest.mark.thorough
def test_the_checkout_example_runs(location):
    subprocess.run(
        [sys.executable, REPOSITORY / "fixtures/examples/checkout.py", location], check=True
    )


@dataclass(frozen=True)
class Quote:
    price: Decimal
    until: datetime


def test_plain_and_async_steps_give_their_values_back_exactly(front, location):
    @step(trio=front.name == "blocking")
    async def double(attempt: Attempt, quote: Quote, *, times: int = 2) -> Quote:
        return Quote(quote.price * times, quote.until)

    @flow
    async def pricing(run: Run, quote: Quote) -> tuple[str, Quote]:
        await run.sleep(0.001)
        return await do("a"), await double(await double(quote), times=5)

    async def scenario():
        async with front.open(location, [pricing], handlers=pricing.steps) as engine:
            quote = Quote(Decimal("1.50"), datetime(2030, 1, 1, tzinfo=ZoneInfo("Europe/Rome")))
            await front.call(engine.send(pricing, "k", pricing.start(quote)))
            state = await front.call(engine.wait(pricing, "k", lambda it: it.done, timeout=60))
            assert repr(state.result) == repr(("A", Quote(Decimal("15.00"), quote.until)))

    front.run(scenario)


@step(retry=Retry(attempts=2, delay=0))
def failing(attempt: Attempt, how: str) -> int:
    if how == "declined":
        raise StepFailed("declined", uncertain=False)
    if how == "busy":
        raise AttemptFailed(f"busy {attempt.number}", uncertain=False)
    return "text" if how == "mistyped" else 1 // 0


def test_a_failed_step_says_whether_it_may_have_happened(tmp_path):
    @flow
    async def trying(run: Run, how: str) -> tuple[str, bool]:
        try:
            await failing(how)
        except StepFailed as error:
            return error.message, error.uncertain

    with open_engine(tmp_path, [trying], handlers=[failing]) as engine:
        hows = ("declined", "busy", "mistyped", "faulty")
        declined, busy, mistyped, faulty = (
            finish(engine, trying, it, key=it).result for it in hows
        )
    assert (declined, busy) == (("declined", False), ("busy 2", False))
    assert "result of step failing can't be stored" in mistyped[0] and mistyped[1]
    assert faulty[0].startswith("ZeroDivisionError at test_engines.py:") and faulty[1]


def test_a_step_that_has_timed_out_fails_only_once_its_thread_has_ended(tmp_path):
    order = []

    @step(retry=Retry(attempts=1), timeout=0.01)
    def slow(attempt: Attempt) -> None:
        eventually(lambda: attempt.cancelled)
        time.sleep(0.1)  # Gives a wrong engine the time to undo it.
        order.append("done")

    @step
    def undo(attempt: Attempt) -> None:
        order.append("undone")

    @flow
    async def careful(run: Run) -> None:
        try:
            await slow()
        except StepFailed:
            await undo()

    with open_engine(tmp_path, [careful], handlers=careful.steps) as engine:
        finish(engine, careful)
    assert order == ["done", "undone"]


def test_a_cancel_gets_past_a_step_that_would_be_tried_for_ever(location):
    tried = threading.Event()

    @step(retry=Retry(delay=0.001))
    def hopeless(attempt: Attempt) -> None:
        tried.set()
        raise OSError

    @flow
    async def stuck(run: Run) -> None:
        await hopeless()

    with open_engine(location, [stuck], handlers=[hopeless]) as engine:
        engine.send(stuck, "k", stuck.start())
        assert tried.wait(60)
        engine.send(stuck, "k", Cancel())
        assert finish(engine, stuck).phase == "cancelled"


@flow(receives=[Ping])
async def child(run: Run, what: str) -> str:
    try:
        return await do(what or (await run.receive(Ping)).text)
    except Cancelled:
        return await do("undone")


@flow
async def parent(run: Run) -> list[str]:
    said = await run.all([child("a"), child("a")])
    await run.send(child, "named", Ping("b"))
    said.append(await run.child(child, "named", child.start("")))
    for call in (lambda: child("bad"), lambda: run.child(child, "named", child.start(""))):
        try:
            await call()
        except ChildFailed as error:
            said.append(error.code)
    try:
        await run.send(child, "named", Ping())
    except Refused as error:
        said.append(error.code)
    return said


def test_children_and_sends_give_their_results_and_refusals(location):
    with open_engine(location, [parent, child], handlers=[do]) as engine:
        said = finish(engine, parent).result
        assert said == ["A", "A", "B", "step_failed", "already_started", "ended"]
        assert len(engine.states(child)) == 4


def test_cancelling_a_parent_cancels_its_child_and_waits_for_it(location):
    @flow
    async def waiting(run: Run) -> str:
        return await child("")

    with open_engine(location, [waiting, child], handlers=[do]) as engine:
        engine.send_all([Send(waiting, "k", waiting.start()), Send(waiting, "k", Cancel())])
        assert finish(engine, waiting).result == "UNDONE"


@flow(receives=[Ping], retain=timedelta(days=1))
async def staged(run: Run) -> str:
    run.set_stage("approval")
    try:
        said = await do("a")
        ping = await run.receive(Ping)
        run.set_stage("approved")
        return said + ping.text
    finally:
        await do("last")


def test_runs_are_found_by_phase_and_stage(location):
    with open_engine(location, [staged], handlers=[do]) as engine:
        engine.send(staged, "waits", staged.start())
        engine.send(staged, "k", Ping("b"))
        finish(engine, staged)
        assert list(engine.find(staged, where={"phase": "succeeded"}).states) == ["k"]
        assert list(engine.find(staged, where={"stage": "approval"}).states) == ["waits"]


def test_a_run_goes_on_in_other_code_after_compaction(location):
    with open_engine(location, [staged], handlers=[do]) as engine:
        engine.send(staged, "k", staged.start())
        (wait,) = engine.wait(staged, "k", lambda it: it.waits[0].kind == "receive").waits
        engine.compact()
    assert wait.line.startswith("test_engines.py:")
    again = flow(staged.function, receives=[Ping])
    with open_engine(location, [again], handlers=[do]) as engine:
        engine.send(again, "k", Ping("b"))
        assert finish(engine, again).result == "Ab"


def test_what_a_failed_commit_gave_to_a_run_is_forgotten(location):
    with open_engine(location, [staged], handlers=[do]) as engine:
        engine.send(staged, "k", staged.start())
        engine.wait(staged, "k", lambda it: it.waits[0].kind == "receive")
        with pytest.raises(Refused):
            engine.send_all([Send(staged, "k", Ping("lost")), Send(staged, "k", child.start(""))])
        engine.send(staged, "k", Ping("kept"))
        assert finish(engine, staged).result == "Akept"
