"""A group that fails or is abandoned loses no undo, no failure and no message."""

import contextlib

import pytest

from durafold.flows import Cancel, Cancelled, Run, StepFailed, flow
from durafold.flows.state import EndChild, Failure
from tests.flows.playing import Ping, Play, Pong, do


async def undo_all(run):
    await run.all([do("x"), run.all([do("y"), do("z")], limit=1), do("last")], limit=2)


async def in_except(run: Run) -> None:
    try:
        await do("a")
    except StepFailed:
        await undo_all(run)


async def in_finally(run: Run) -> None:
    try:
        await do("a")
    finally:
        await undo_all(run)


async def in_shield(run: Run) -> None:
    with contextlib.suppress(StepFailed):
        await do("a")
    with run.shield():
        await undo_all(run)


@pytest.mark.parametrize("function", [in_except, in_finally, in_shield])
def test_one_failed_undo_stops_no_other(function):
    play = Play(flow(function)).give_up("a").give_up("x", uncertain=False).fail_once("y")
    assert play.doing == ["y", "last"]
    failure = play.give_up("y").end("z", "last").state.failure
    assert (failure.code, failure.uncertain) == ("step_failed", False)


async def by_except(run):
    try:
        await do("a")
        await run.sleep(60)
    except (StepFailed, Cancelled):
        await do("undo")
        raise


async def by_suppress(run):
    with contextlib.suppress(Cancelled):
        await do("a")
        await run.sleep(60)
    await do("undo")


def within_all(run):
    return run.all([do("b"), by_except(run)])


def racing(loser):
    @flow(steps=[do])
    async def job(run: Run) -> str:
        await run.race(loser(run), run.sleep(5))
        return "timed out"

    return Play(job)


@pytest.mark.parametrize("loser", [by_except, by_suppress])
def test_a_race_raises_the_failed_undo_of_a_loser(loser):
    assert racing(loser).end("a").wake().give_up("undo").state.phase == "failed"
    assert racing(loser).end("a").wake().end("undo").state.result == "timed out"


def test_a_failed_undo_is_not_hidden_behind_another_failure_of_the_loser():
    play = racing(within_all).end("a").give_up("b").wake().give_up("undo", uncertain=False)
    assert (play.state.phase, play.state.failure.uncertain) == ("failed", False)


def test_a_race_drops_a_failure_that_the_loser_has_undone():
    assert racing(by_except).give_up("a").wake().end("undo").state.result == "timed out"
    assert racing(by_except).wake().fail_once("a").end("undo").state.result == "timed out"


@pytest.mark.parametrize(("code", "phase"), [("cancelled", "succeeded"), ("step_failed", "failed")])
def test_a_race_raises_the_failure_of_a_child_that_was_to_be_cancelled(code, phase):
    play = racing(lambda run: flow(in_finally)()).wake()
    (child,) = play.state.waits
    assert play.send(EndChild(child.number, child.key, "", Failure(code, ""))).state.phase == phase


def pings(run, count):
    return [run.receive(Ping) for _ in range(count)]


ABANDONED = {
    "timed out": (lambda run: run.race(run.all(pings(run, 3)), run.sleep(5)), Play.wake),
    "failed": (lambda run: run.all([*pings(run, 2), do("a")]), lambda it: it.give_up("a")),
    "cancelled": (lambda run: run.all(pings(run, 3)), lambda it: it.send(Cancel())),
    "ended too late": (
        lambda run: run.race(run.all([*pings(run, 2), do("a")]), run.sleep(5)),
        lambda it: it.wake().end("a"),
    ),
    "won within": (
        lambda run: run.all([run.race(*pings(run, 2)), run.all(pings(run, 1)), do("a")]),
        lambda it: it.give_up("a"),
    ),
}


@pytest.mark.parametrize("is_early", [True, False])
@pytest.mark.parametrize("how", ABANDONED)
def test_the_messages_of_an_abandoned_group_go_back_in_order(how, is_early):
    group, abandon = ABANDONED[how]

    @flow(receives=[Ping, Pong], steps=[do])
    async def job(run: Run) -> list[str]:
        with contextlib.suppress(StepFailed, Cancelled):
            await group(run)
        await do("b")
        return [it.text for it in await run.all(pings(run, 3))]

    messages = [Ping("1"), Pong(), Ping("2"), Pong()]
    play = Play(job, before=messages * is_early)
    for message in messages * (not is_early):
        play.send(message)
    abandon(play).send(Ping("3"))
    assert [it.name for it in play.state.inbox] == ["Ping", "Pong", "Ping", "Pong", "Ping"]
    assert play.end("b").state.result == ["1", "2", "3"]
    assert [it.name for it in play.state.inbox] == ["Pong", "Pong"]


def test_a_message_that_goes_back_reaches_a_branch_that_waits_for_one():
    @flow(receives=[Ping])
    async def job(run: Run) -> str:
        hasty = run.race(run.all([run.receive(Ping), run.sleep(9)]), run.sleep(5))
        _, ping = await run.all([hasty, run.receive(Ping)])
        return await do(ping.text)

    state = Play(job).send(Ping("a")).wake().end("a").state
    assert (state.result, state.inbox) == ("A", ())


def test_a_message_that_the_code_has_seen_stays_read():
    @flow(receives=[Ping])
    async def job(run: Run) -> None:
        async def reading():
            await run.all(pings(run, 1))
            await run.sleep(60)

        await run.race(reading(), run.sleep(5))

    assert Play(job).send(Ping()).wake().state.inbox == ()
