"""Steps, groups, sleeps and messages."""

from datetime import UTC, datetime, timedelta

import pytest

from durafold import Refused, UsageError
from durafold.flows import FlowFailed, Run, StepFailed, flow
from tests.flows.playing import Ping, Play, Pong, do


def test_equal_steps_in_a_row_are_different_effects():
    @flow
    async def twice(run: Run) -> list[str]:
        return [await do("a"), await do("a")]

    play = Play(twice)
    (first,) = twice.pending(play.state)
    (second,) = twice.pending(play.end("a").state)
    assert first != second
    assert play.send(do.reply(first, "late")).doing == ["a"]
    assert play.end("a").state.result == ["A", "A"]


def test_all_keeps_to_its_limit_and_gives_the_results_in_order():
    @flow
    async def fan(run: Run) -> list[str]:
        return [*await run.all([]), *await run.all(map(do, "abcd"), limit=2)]

    play = Play(fan)
    assert play.doing == ["a", "b"]
    assert play.end("b").doing == ["a", "c"]
    assert play.end("c", "d", "a").state.result == ["A", "B", "C", "D"]


def test_branches_go_on_in_the_order_of_their_results():
    @flow
    async def fan(run: Run) -> str:
        order = []

        async def branch(name):
            order.append(await do(name))
            await do(f"{name}{len(order)}")

        await run.all([branch("a"), branch("b")])
        return "".join(order)

    assert Play(fan).end("b", "a", "a2", "b1").state.result == "BA"


def test_all_raises_only_once_every_step_that_it_began_has_ended():
    @flow
    async def fan(run: Run) -> tuple[bool, list[bool]]:
        try:
            await run.all([do("a"), do("b"), do("c"), run.sleep(9), do("d")], limit=4)
        except StepFailed as error:
            await do("undo")
            return error.uncertain, [it.uncertain for it in error.others]

    play = Play(fan).give_up("a", uncertain=False)
    assert (play.doing, play.timers) == (["b", "c"], [])
    assert play.end("b").doing == ["c"]
    assert play.fail_once("c").end("undo").state.result == (False, [True])


def test_a_fault_in_one_branch_is_not_hidden_by_a_failed_step_in_another():
    @flow
    async def fan(run: Run) -> None:
        async def faulty():
            return (await do("b"))[9]

        await run.all([do("a"), faulty()])

    assert "IndexError" in Play(fan).give_up("a").end("b").state.failure.message


@flow(receives=[Ping, Pong])
async def racing(run: Run) -> list[str]:
    first = await run.race(run.receive(Ping), run.receive(Pong), run.sleep(5))
    second = await run.race(run.receive(Ping), run.receive(Pong))
    return [type(first).__name__, type(second).__name__]


def test_a_race_gives_the_first_to_end():
    assert Play(racing).send(Pong()).send(Ping()).state.result == ["Pong", "Ping"]
    assert Play(racing).wake().send(Pong()).state.result == ["NoneType", "Pong"]


def test_a_race_takes_only_one_of_the_messages_that_came_early():
    assert Play(racing, before=[Pong(), Ping()]).state.result == ["Ping", "Pong"]


def test_a_race_waits_for_the_attempt_of_a_step_that_has_lost():
    @flow
    async def bounded(run: Run) -> str | None:
        return await run.race(do("a"), run.sleep(5))

    play = Play(bounded).fail_once("a").wake()
    assert play.doing == ["a"]
    assert play.fail_once("a").state.result is None


def test_a_sleep_takes_seconds_a_length_or_a_moment():
    @flow
    async def sleeper(run: Run) -> None:
        await run.sleep(1)
        await run.sleep(timedelta(minutes=1))
        await run.sleep(datetime.fromtimestamp(5000, UTC))

    play = Play(sleeper)
    assert [play.wake().now for _ in range(3)] == [1001, 1061, 5000]
    assert play.state.phase == "succeeded"


@flow(receives=[Ping, Pong])
async def listener(run: Run) -> list[str | None]:
    await do("a")
    pings = [await run.receive(Ping, timeout=5) for _ in range(3)]
    return [it and it.text for it in pings]


def test_early_messages_wait_in_order_and_a_timeout_gives_none():
    play = Play(listener, before=[Ping("1")]).send(Pong()).send(Ping("2")).end("a").wake()
    assert play.state.result == ["1", "2", None]
    assert [it.name for it in play.state.inbox] == ["Pong"]
    with pytest.raises(Refused, match="has ended"):
        play.send(Ping())


def test_a_full_inbox_refuses_all_but_the_awaited_message():
    play = Play(listener).end("a")
    play.replay = lambda: None
    for _ in range(1000):
        play.send(Pong())
    with pytest.raises(Refused, match="1,000 unread"):
        play.send(Pong())
    play.send(Ping())


def test_the_time_and_ids_stay_the_same_in_a_replay():
    @flow
    async def stamped(run: Run) -> None:
        await do(f"{run.key} {run.now():%M:%S} {run.new_id()} {run.new_id()}")
        await run.sleep(60)
        await do(f"{run.now():%M:%S}")

    assert Play(stamped).end("k 16:40 id-0 id-1").wake().doing == ["17:40"]


def test_starting_twice_is_harmless_and_other_arguments_are_refused():
    @flow
    async def once(run: Run, names: frozenset[int], size: int = 1) -> None:
        await do("a")

    play = Play(once, frozenset([0, 8]))
    for _ in ("running", "done"):
        count = len(play.events)
        play.send(once.start(size=1, names=frozenset([8, 0])))
        with pytest.raises(Refused, match="other arguments"):
            play.send(once.start(frozenset([0, 8]), 2))
        with pytest.raises(Refused, match="made by racing"):
            play.send(racing.start())
        assert len(play.events) == count
        play.end(*play.doing)


def test_a_run_that_has_not_succeeded_has_no_result():
    @flow
    async def refusing(run: Run) -> str:
        await do("a")
        raise FlowFailed("sold_out", "none is left")

    play = Play(refusing)
    with pytest.raises(UsageError, match="no result yet"):
        _ = play.state.result
    with pytest.raises(FlowFailed, match="none is left") as caught:
        _ = play.end("a").state.result
    assert (caught.value.code, play.state.phase) == ("sold_out", "failed")
    failure = Play(refusing).give_up("a").state.failure
    assert (failure.code, failure.step, failure.uncertain) == ("step_failed", "do", True)


@flow(receives=[Ping])
async def counter(run: Run, total: int) -> int:
    ping = await run.receive(Ping)
    if ping.text == "stop":
        return total
    try:
        run.restart(counter.start(total + 1))
    finally:
        if ping.text:
            await do(ping.text)


def test_a_flow_that_restarts_keeps_its_size_and_its_unread_messages():
    play = Play(counter, 100).send(Ping())
    history = play.state.history
    for _ in range(7):
        play.send(Ping())
    assert len(repr(play.state.history)) == len(repr(history))
    play.send(counter.start(100)).send(Ping("a")).send(Ping()).send(Ping("stop"))
    assert play.end("a").state.result == 110
