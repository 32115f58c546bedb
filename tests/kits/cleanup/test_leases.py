import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import trio

import durafold
from durafold import DefinitionError, Refused, Retry, Send, UsageError, aio, cleanup
from tests.kits.cleanup.support import ONCE, Things, logged, opened, stored, thing
from tests.support.programs import durafold as command
from tests.support.programs import eventually

ABC = thing("a"), thing("b"), thing("c")


def fail_to_release(engine, scope="scope"):
    with pytest.raises(cleanup.CleanupIncomplete) as caught:
        cleanup.release(engine, scope)
    return caught.value


def is_parked(engine):
    return [it.parked for it in engine.pending_effects()] == [True]


def test_steps_run_in_order_and_later_holdings_go_first(tmp_path):
    things = Things()
    with opened(tmp_path, things.handler) as engine:
        cleanup.hold(engine, "scope", "job", *ABC[1:])
        cleanup.hold(engine, "scope", "job", ABC[0])
        assert things.calls == []
        cleanup.release(engine, "scope", "job")
        assert things.calls == ["a", "b", "c"]
        assert engine.state(cleanup.machine, "scope").leases == ()


def test_a_lease_stays_until_its_release_is_confirmed(tmp_path):
    things = Things()
    things.gate.clear()
    with opened(tmp_path, things.handler) as engine:
        cleanup.hold(engine, "scope", "job", thing("a"))
        with pytest.raises(cleanup.CleanupIncomplete, match="was not released within 0 s"):
            cleanup.release(engine, "scope", timeout=0)
        eventually(lambda: things.calls)
        assert engine.state(cleanup.machine, "scope").leftovers == (thing("a"),)
        things.gate.set()
        engine.wait(cleanup.machine, "scope", lambda scope: not scope.leases)


def test_a_failure_is_an_event_with_the_leftovers(tmp_path):
    with opened(tmp_path, Things(stuck="b").handler) as engine:
        cleanup.hold(engine, "scope", "job", *ABC)
        error = fail_to_release(engine)
    assert (error.code, error.reason, error.leftovers) == (
        "cleanup_incomplete",
        "b is stuck",
        ABC[1:],
    )
    [event] = logged(tmp_path, "CleanupFailed")
    assert (event["error"], [it["name"] for it in event["leftovers"]]) == ("b is stuck", ["b", "c"])


def test_a_retry_resumes_at_the_failed_step_also_after_a_restart(tmp_path):
    things = Things(stuck="b")
    with opened(tmp_path, things.handler) as engine:
        cleanup.hold(engine, "scope", "job", *ABC)
        fail_to_release(engine)
    things.stuck.clear()
    with opened(tmp_path, things.handler) as engine:
        cleanup.release(engine, "scope")
    assert things.calls == ["a", "b", "b", "c"]


@pytest.mark.parametrize("failed_before", [False, True])
async def test_concurrent_releases_share_one_attempt(tmp_path, failed_before):
    calls, outcomes, gate = [], [], trio.Event()

    async def stuck(resource, attempt):
        calls.append(attempt.number)
        if attempt.number > failed_before:
            await gate.wait()
        raise durafold.AttemptFailed(f"attempt {attempt.number}")

    async def release(engine):
        with pytest.raises(cleanup.CleanupIncomplete) as caught:
            await cleanup.release(engine, "scope")
        outcomes.append(caught.value.reason)

    handlers = [*cleanup.HANDLERS, cleanup.releaser("thing", stuck, retry=ONCE)]
    async with durafold.open_engine(tmp_path, [cleanup.machine], handlers=handlers) as engine:
        await cleanup.hold(engine, "scope", "job", thing("a"))
        if failed_before:
            await release(engine)
        async with trio.open_nursery() as nursery:
            for _ in range(5):
                nursery.start_soon(release, engine)
            while len(engine._view._watches.get(("cleanup", "scope"), ())) < 5:
                await trio.lowlevel.checkpoint()
            gate.set()
    assert len(calls) == 1 + failed_before
    assert outcomes[failed_before:] == [f"attempt {calls[-1]}"] * 5


def test_callers_of_two_engines_share_one_attempt(tmp_path):
    things = Things()
    things.gate.clear()
    with (
        opened(tmp_path, things.handler) as one,
        opened(tmp_path, things.handler) as two,
        ThreadPoolExecutor() as pool,
    ):
        cleanup.hold(one, "scope", "job", thing("a"))
        releases = [pool.submit(cleanup.release, engine, "scope") for engine in (one, two)]
        eventually(lambda: things.calls and one._view._watches and two._view._watches)
        things.gate.set()
        assert [it.result() for it in releases] == [None, None]
    assert things.calls == ["a"]


def test_retries_follow_a_bounded_schedule_that_a_restart_does_not_reset(tmp_path):
    things = Things(stuck="a", retry=Retry(attempts=3, delay=0.01, jitter=0))
    with opened(tmp_path, things.handler) as engine:
        cleanup.hold(engine, "scope", "job", thing("a"))
        fail_to_release(engine)
    with opened(tmp_path, things.handler) as engine:
        eventually(lambda: is_parked(engine))
    assert len(logged(tmp_path, "CleanupFailed")) == 3
    assert [it["attempt"] for it in logged(tmp_path, "durafold.EffectFailed")] == [1, 2]
    assert [it["attempt"] for it in logged(tmp_path, "durafold.EffectParked")] == [3]


def test_after_the_last_retry_the_lease_blocks_its_scope_and_no_other(tmp_path):
    things = Things(stuck="a")
    with opened(tmp_path, things.handler) as engine:
        cleanup.hold(engine, "scope", "job", thing("a"))
        fail_to_release(engine)
    with opened(tmp_path, things.handler) as engine:
        with pytest.raises(Refused, match="thing a") as caught:
            engine.send(cleanup.machine, "scope", cleanup.Hold("next", (thing("b"),)))
        assert caught.value.code == "cleanup_pending"
        cleanup.hold(engine, "elsewhere", "job", thing("b"))
        cleanup.release(engine, "elsewhere")
        assert is_parked(engine)
    assert things.calls == ["a", "b"]


def test_the_next_caller_retries_and_goes_on_only_once_that_succeeds(tmp_path):
    things = Things(stuck="a")
    with opened(tmp_path, things.handler) as engine:
        cleanup.hold(engine, "scope", "job", thing("a"))
        fail_to_release(engine)
        with pytest.raises(cleanup.CleanupIncomplete):
            cleanup.make_directory(engine, "scope", "next", tmp_path / "next")
        assert not (tmp_path / "next").exists()
        things.stuck.clear()
        cleanup.make_directory(engine, "scope", "next", tmp_path / "next")
        assert [it.name for it in engine.state(cleanup.machine, "scope").leases] == ["next"]
    assert things.calls == ["a"] * 3


def test_the_retry_command_resumes_a_parked_release(tmp_path):
    things = Things(stuck="a")
    with opened(tmp_path, things.handler) as engine:
        cleanup.hold(engine, "scope", "job", thing("a"))
        fail_to_release(engine)
        things.stuck.clear()
        assert command("retry", "--data-dir", tmp_path / "data").returncode == 0
        engine.wait(cleanup.machine, "scope", lambda scope: not scope.leases, timeout=30)
    assert things.calls == ["a", "a"]


def test_keeping_a_kind_gives_up_on_it(tmp_path):
    with opened(tmp_path, Things(stuck="a").handler) as engine:
        cleanup.make_directory(engine, "scope", "job", tmp_path / "scratch")
        cleanup.hold(engine, "scope", "job", thing("a"))
        fail_to_release(engine)
        cleanup.release(engine, "scope", keep=["thing"])
    assert not (tmp_path / "scratch").exists()
    assert [it["name"] for it in logged(tmp_path, "LeaseEnded")[0]["kept"]] == ["a"]


def test_one_stuck_lease_does_not_hold_up_the_others_of_its_scope(tmp_path):
    with opened(tmp_path, Things(stuck="a").handler) as engine:
        cleanup.hold(engine, "scope", "one", thing("a"))
        cleanup.hold(engine, "scope", "two", thing("b"))
        assert fail_to_release(engine).leftovers == (thing("a"),)


def test_a_kind_waits_for_an_engine_that_has_its_releaser(tmp_path):
    things = Things()
    with opened(tmp_path) as without:
        cleanup.hold(without, "scope", "job", thing("a"))
        with pytest.raises(cleanup.CleanupIncomplete, match="has a releaser for 'thing'"):
            cleanup.release(without, "scope", timeout=0.05)
        with opened(tmp_path, things.handler):
            cleanup.finish(without, "scope")
    assert (things.calls, logged(tmp_path, "CleanupFailed")) == (["a"], [])


def test_a_slow_kind_in_one_engine_does_not_delay_another_kind_in_another(tmp_path):
    things = Things()
    things.gate.clear()
    only_things = [things.handler, cleanup.HANDLERS[-1]]
    with (
        durafold.blocking.open_engine(
            tmp_path / "data", [cleanup.machine], handlers=only_things
        ) as slow,
        opened(tmp_path) as quick,
    ):
        cleanup.hold(slow, "scope", "slow", thing("a"))
        cleanup.make_directory(quick, "scope", "quick", tmp_path / "scratch")
        slow.send(cleanup.machine, "scope", cleanup.Release("slow"))
        eventually(lambda: things.calls)
        cleanup.release(quick, "scope", "quick", timeout=20)
        assert not (tmp_path / "scratch").exists()
        things.gate.set()


def test_a_releaser_that_hangs_fails_at_its_timeout(tmp_path):
    things = Things(timeout=0.01)
    things.gate.clear()
    with opened(tmp_path, things.handler) as engine:
        cleanup.hold(engine, "scope", "job", thing("a"))
        assert fail_to_release(engine).reason == "timed out after 0.01 s"
        things.gate.set()


def test_the_text_of_an_unexpected_exception_is_not_stored(tmp_path):
    def leak(resource, attempt):
        raise RuntimeError("token hunter" + "2")

    with opened(tmp_path, cleanup.releaser("thing", leak, retry=ONCE)) as engine:
        cleanup.hold(engine, "scope", "job", thing("a"))
        assert fail_to_release(engine).reason.startswith("RuntimeError at test_leases.py:")
    assert b"hunter2" not in stored(tmp_path)


def test_a_releaser_that_returns_false_has_not_released(tmp_path):
    with opened(tmp_path, cleanup.releaser("thing", lambda r, a: False, retry=ONCE)) as engine:
        cleanup.hold(engine, "scope", "job", thing("a"))
        assert "returned a bool" in fail_to_release(engine).reason


def test_what_a_releaser_sends_is_committed_with_the_release_or_not_at_all(tmp_path):
    def release(resource, attempt, engine):
        assert engine.state(cleanup.machine, attempt.key).leftovers == (resource,)
        return [Send(cleanup.machine, "other", cleanup.RequireClear(vacant=True))]

    with opened(tmp_path, cleanup.releaser("thing", release, retry=ONCE)) as engine:
        cleanup.hold(engine, "scope", "job", thing("a"))
        cleanup.hold(engine, "other", "job", thing("b"))
        assert "scope_in_use" in fail_to_release(engine).reason
        engine.send(cleanup.machine, "other", cleanup.Disown("job"))
        cleanup.release(engine, "scope")


def test_an_asyncio_program_awaits_the_same_calls_and_has_its_releaser_on_its_loop(tmp_path):
    threads = []

    async def release(resource, attempt):
        await asyncio.sleep(0)
        threads.append(threading.current_thread())

    async def main():
        handlers = [*cleanup.HANDLERS, cleanup.releaser("thing", release)]
        async with aio.open_engine(tmp_path / "data", [cleanup.machine], handlers=handlers) as it:
            await cleanup.make_directory(it, "scope", "job", tmp_path / "scratch")
            await cleanup.hold(it, "scope", "job", thing("a"))
            await cleanup.release(it, "scope")

    asyncio.run(main())
    assert threads == [threading.current_thread()]
    assert not (tmp_path / "scratch").exists()


def test_bad_arguments_are_refused_before_anything_is_stored(tmp_path):
    calls = [
        lambda it: cleanup.hold(it, "", "job", thing("a")),
        lambda it: cleanup.hold(it, "scope", 7, thing("a")),
        lambda it: cleanup.hold(it, "scope", "job", "a"),
        lambda it: cleanup.hold(it, "scope", "job", cleanup.Resource("thing", 7)),
        lambda it: cleanup.hold(it, "scope", "job", cleanup.Resource("directory", "/srv/app")),
        lambda it: cleanup.hold(None, "scope", "job", thing("a")),
        lambda it: cleanup.release(it, "scope", keep="thing"),
        lambda it: cleanup.release(it, "scope", keep=True),
        lambda it: cleanup.release(it, "scope", timeout=-1),
        lambda it: cleanup.make_directory(it, "scope", "job", "/"),
        lambda it: cleanup.make_directory(it, "scope", "job", tmp_path / ".."),
        lambda it: cleanup.make_directory(it, "scope", "job", tmp_path / "a\0b"),
        lambda it: cleanup.make_directory(it, "scope", "job", tmp_path / "\udcff"),
        lambda it: cleanup.spawn(it, "scope", "job", "sleep 1"),
        lambda it: cleanup.spawn(it, "scope", "job", []),
        lambda it: cleanup.spawn(it, "scope", "job", ["sleep", 1]),
        lambda it: cleanup.spawn(it, "scope", "job", ["true"], env={"A=B": ""}),
        lambda it: cleanup.spawn(it, "scope", "job", ["true"], cwd=7),
        lambda it: cleanup.process_tree(1),
        lambda it: cleanup.process_tree(-1),
    ]
    with opened(tmp_path) as engine:
        for call in calls:
            with pytest.raises(UsageError):
                call(engine)
        assert engine.states(cleanup.machine) == {}


def test_a_badly_defined_releaser_is_refused():
    with pytest.raises(DefinitionError, match="bounded schedule"):
        cleanup.releaser("thing", lambda resource, attempt: None, retry=Retry())
    with pytest.raises(DefinitionError, match="must take"):
        cleanup.releaser("thing", lambda resource: None)
    with pytest.raises(DefinitionError, match="can't name a kind"):
        cleanup.releaser("a/b", lambda resource, attempt: None)
