import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from durafold import Refused, UsageError, cleanup, session
from durafold.blocking import open_engine
from durafold.session import (
    CancelToken,
    CloseFailed,
    Lineage,
    OpenCancelled,
    Session,
    StartFailed,
    Status,
)
from tests.kits.cleanup.support import stored
from tests.kits.session.support import failing, opened
from tests.support.programs import eventually


def cancelling_in(provider, call, reason="the user left"):
    token = CancelToken()
    provider.during[call] = lambda run: token.cancel(reason)
    return token


def test_a_session_opens_executes_and_closes(main, provider):
    assert main.status() == Status()
    status = main.open("a")
    assert (status.open, status.cleanup_pending, status.health) == (True, False, "healthy")
    assert (status.run_id, status.target) == (provider.runs[0].id, "a")
    assert main.execute("hello") == "client of a: hello"
    main.close()
    assert main.status() == Status()
    assert provider.calls == ["start a", "execute a", "close a"]
    assert provider.on_disk() == []


def test_lineage_is_not_observed_until_it_is_seen(main, provider):
    assert main.open("a").lineage == "not_observed"
    main.execute(lambda: provider.runs[0].observe(lineage=Lineage(41, 40)))
    assert main.status().lineage == Lineage(launcher_pid=41, process_group=40)


def test_a_starting_run_is_neither_open_nor_pending(main, provider):
    seen = []
    provider.during["start a"] = lambda run: seen.append(main.status())
    main.open("a")
    assert [(it.open, it.cleanup_pending, it.health) for it in seen] == [(False, False, "starting")]


def test_opening_the_open_target_keeps_its_run_unless_it_is_unhealthy(main, provider):
    first = main.open("a")
    assert main.open("a") == first
    provider.runs[0].observe(healthy=False)
    assert main.open("a").run_id != first.run_id
    assert provider.calls == ["start a", "close a", "start a"]


def test_a_switch_closes_the_old_target_before_it_starts_the_new(main, provider):
    first = main.open("a")
    provider.during["start b"] = lambda run: provider.calls.append(provider.on_disk())
    assert main.open("b").run_id != first.run_id
    assert provider.calls == ["start a", "close a", "start b", ["documents", "runtime"]]
    assert main.execute("x") == "client of b: x"


def test_if_the_old_target_will_not_close_a_switch_fails_and_nothing_starts(main, provider):
    old = main.open("a")
    provider.wont_close.add("a")
    error = failing(CloseFailed, main.open, "b")
    assert (error.code, error.recovery) == ("cleanup_incomplete", None)
    assert [it.kind for it in error.leftovers] == ["client", "directory", "documents"]
    assert provider.calls == ["start a", "close a"]
    status = main.status()
    assert (status.open, status.cleanup_pending, status.run_id) == (False, True, old.run_id)


def test_a_switch_does_not_retry_a_close_that_failed_before_it_looked(main, provider, monkeypatch):
    async def look_late(self, opening, call):
        await self._engine.wait(cleanup.machine, "session/main", lambda it: it.leases[0].failures)
        await time_releases(self, opening, call)

    main.open("a")
    time_releases = Session._time_releases
    monkeypatch.setattr(Session, "_time_releases", look_late)
    provider.wont_close.add("a")
    assert failing(CloseFailed, main.open, "b").cleanup_error.reason == "a is stuck"
    assert provider.calls == ["start a", "close a"]


def test_a_switch_gives_up_on_a_close_that_outlasts_its_timeout(engine, main, provider):
    gate = threading.Event()
    main.open("a")
    provider.during["close a"] = lambda run: gate.wait(60)
    error = failing(CloseFailed, Session(engine, "main", provider, timeout=0.01).open, "b")
    assert "not released within 0.01 s" in error.cleanup_error.reason
    gate.set()
    eventually(lambda: main.status() == Status())
    assert provider.calls == ["start a", "close a"]


@pytest.mark.parametrize("heard", ["at once", "too late"])
def test_a_switch_cancelled_while_the_old_target_closes_starts_nothing(main, provider, heard):
    main.open("a")
    token = cancelling_in(provider, "close a")
    if heard == "too late":  # The release ends before the caller can tell the machine.
        token.cancel = token._reasons.append
    assert failing(OpenCancelled, main.open, "b", cancel=token).reopened is None
    assert (main.status(), provider.on_disk()) == (Status(), [])
    assert provider.calls == ["start a", "close a"]


def test_if_the_new_target_will_not_start_the_old_is_reopened_under_a_new_run_id(main, provider):
    old = main.open("a")
    provider.wont_start.add("b")
    error = failing(StartFailed, main.open, "b")
    status = main.status()
    assert (status.open, status.target, status.run_id) == (True, "a", error.reopened)
    assert status.run_id != old.run_id
    assert (str(error), error.leftovers) == ("'b' could not be opened: no licence for b", ())
    assert provider.calls == ["start a", "close a", "start b", "close b", "start a"]
    assert main.execute("x") == "client of a: x"


def test_a_target_is_reopened_by_the_provider_that_had_it(main, engine, provider, tmp_path):
    main.open("a")
    other = type(provider)(tmp_path / "other")
    other.wont_start.add("b")
    failing(StartFailed, Session(engine, "main", other).open, "b")
    assert (provider.calls, other.calls) == (
        ["start a", "close a", "start a"],
        ["start b", "close b"],
    )


def test_if_the_reopening_fails_too_its_leftovers_are_kept_for_a_later_close(main, provider):
    main.open("a")
    provider.wont_start |= {"a", "b"}
    provider.during["start b"] = lambda run: provider.wont_close.add("a")
    error = failing(StartFailed, main.open, "b")
    assert (str(error.__cause__), str(error.reopen_error)) == (
        "no licence for b",
        "no licence for a",
    )
    assert error.reopened is None and error.leftovers[0].name == provider.runs[2].id
    assert (main.status().cleanup_pending, main.status().run_id) == (True, provider.runs[2].id)
    provider.wont_close.clear()
    main.close()
    assert (main.status(), provider.on_disk()) == (Status(), [])


def test_the_old_target_is_not_reopened_over_the_leftovers_of_the_new(main, provider):
    main.open("a")
    provider.wont_start = provider.wont_close = {"b"}
    assert failing(StartFailed, main.open, "b").reopened is None
    assert provider.calls == ["start a", "close a", "start b", "close b"]


def test_a_failed_start_is_cleaned_up(main, provider):
    provider.wont_start.add("a")
    error = failing(StartFailed, main.open, "a")
    assert error.to_dict() == {"code": "start_failed", "message": str(error)}
    assert (main.status(), provider.on_disk()) == (Status(), [])


def test_a_failed_start_whose_cleanup_fails_keeps_the_candidate(main, provider):
    provider.wont_start = provider.wont_close = {"a"}
    error = failing(StartFailed, main.open, "a")
    assert isinstance(error.__cause__, RuntimeError)
    assert error.cleanup_error.reason == "a is stuck"
    assert "no licence for a" in str(error) and "a is stuck" in str(error)
    status = main.status()
    assert (status.open, status.cleanup_pending, status.health) == (False, True, "unhealthy")
    assert (status.run_id, status.leftovers) == (provider.runs[0].id, error.leftovers)
    assert len(error.to_dict()["leftovers"]) == 3


def test_a_cancelled_start_whose_cleanup_fails_keeps_its_reason(main, provider):
    provider.wont_close.add("a")
    reason = TimeoutError("took too long")
    error = failing(
        OpenCancelled, main.open, "a", cancel=cancelling_in(provider, "start a", reason)
    )
    assert error.code == "open_cancelled" and error.reason is reason
    assert error.cleanup_error.reason == "a is stuck" and len(error.leftovers) == 3
    assert (main.status().cleanup_pending, main.status().run_id) == (True, provider.runs[0].id)


@pytest.mark.parametrize("kind", [StartFailed, OpenCancelled])
@pytest.mark.parametrize("by", ["close", "retry"])
def test_once_the_leftovers_are_released_the_same_error_reports_only_its_primary_cause(
    tmp_path, provider, kind, by
):
    provider.wont_start, provider.wont_close = {"a"}, {"a"}
    token = cancelling_in(provider, "start a") if kind is OpenCancelled else None
    with opened(tmp_path) as engine:
        main = Session(engine, "main", provider)
        error = failing(kind, main.open, "a", cancel=token)
        assert str(error) != error.primary
        provider.wont_close.clear()
        main.close() if by == "close" else engine.retry()
        eventually(lambda: main.status() == Status())
    assert (str(error), error.cleanup_error, error.leftovers) == (error.primary, None, ())
    assert error.to_dict() == {"code": kind.code, "message": error.primary}


def test_a_start_that_gives_up_because_it_was_cancelled_reports_the_cancellation(main, provider):
    token = CancelToken()

    def give_up(run):
        assert not run.cancelled
        token.cancel("first")
        token.cancel("second")
        assert run.cancelled

    provider.during["start a"] = give_up
    provider.wont_start.add("a")
    assert failing(OpenCancelled, main.open, "a", cancel=token).reason == "first"
    assert (main.status(), provider.on_disk()) == (Status(), [])


def test_a_cancellation_after_a_failed_start_is_not_the_primary_cause(main, provider):
    provider.wont_start.add("a")
    failing(StartFailed, main.open, "a", cancel=cancelling_in(provider, "close a"))


def test_cancellation_stays_primary_when_the_previous_client_then_fails_to_close(main, provider):
    old = main.open("a")
    provider.wont_close.add("a")
    error = failing(OpenCancelled, main.open, "b", cancel=cancelling_in(provider, "close a"))
    assert (error.reason, error.cleanup_error.reason) == ("the user left", "a is stuck")
    assert error.leftovers[0].name == old.run_id
    assert provider.calls == ["start a", "close a"]


def test_an_open_cancelled_during_pending_cleanup_lets_it_finish_and_starts_nothing(main, provider):
    main.open("a")
    provider.wont_close.add("a")
    failing(CloseFailed, main.close)
    provider.wont_close.clear()
    error = failing(OpenCancelled, main.open, "b", cancel=cancelling_in(provider, "close a"))
    assert (error.leftovers, main.status(), provider.on_disk()) == ((), Status(), [])
    assert provider.calls == ["start a", "close a", "close a"]


def test_a_switch_cancelled_while_the_new_target_starts_reopens_the_old(main, provider):
    main.open("a")
    seen = []
    provider.during["start a"] = lambda run: seen.append(run.cancelled)
    error = failing(OpenCancelled, main.open, "b", cancel=cancelling_in(provider, "start b"))
    assert (main.status().target, main.status().run_id, seen) == ("a", error.reopened, [False])


def test_an_open_that_is_cancelled_already_touches_nothing(main, provider):
    status, token = main.open("a"), CancelToken()
    token.cancel()
    failing(OpenCancelled, main.open, "b", cancel=token)
    assert (main.status(), provider.calls) == (status, ["start a"])


def test_cancelling_after_the_open_changes_nothing(main, provider):
    token = CancelToken()
    status = main.open("a", cancel=token)
    token.cancel()
    assert main.status() == status and not provider.runs[0].cancelled


def test_concurrent_opens_take_turns(main, provider):
    provider.wont_start.add("c")
    with ThreadPoolExecutor(6) as pool:
        opens = {target: pool.submit(main.open, target) for target in "abcdef"}
    assert [target for target, it in opens.items() if it.exception()] == ["c"]
    assert all(it.result().target == t for t, it in opens.items() if t != "c")
    main.close()
    starts, closes = provider.calls[::2], provider.calls[1::2]
    assert closes == [call.replace("start", "close") for call in starts]


def test_a_start_that_hangs_delays_no_other_session_and_no_caller_forever(engine, main, provider):
    gate = threading.Event()
    provider.during["start slow"] = lambda run: gate.wait(30)
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(main.open, "slow")
        eventually(lambda: provider.calls)
        assert all(Session(engine, f"other-{n}", provider).open("a").open for n in range(10))
        assert failing(Refused, Session(engine, "main", timeout=0).close).code == "session_busy"
        gate.set()
        assert slow.result().open


def test_a_run_that_has_ended_can_acquire_nothing(main, provider, tmp_path):
    main.open("a")
    main.close()
    run = provider.runs[0]
    assert failing(Refused, run.make_directory, tmp_path / "late").code == "no_active_target"
    assert failing(Refused, run.spawn, ["touch", tmp_path / "late"]).code == "no_active_target"
    assert failing(Refused, run.hold, cleanup.Resource("thing", "a")).code == "no_active_target"
    assert not (tmp_path / "late").exists()


def test_no_error_text_request_or_reason_is_stored(main, provider, tmp_path):
    def leak(run):
        raise RuntimeError("hunter" + "2")

    main.open("a")
    main.execute("hunter2")
    failing(OpenCancelled, main.open, "b", cancel=cancelling_in(provider, "start b", "hunter2"))
    provider.during["start c"] = provider.during["close c"] = leak
    assert "hunter2" in str(failing(StartFailed, main.open, "c"))
    assert b"RuntimeError" in stored(tmp_path) and b"hunter2" not in stored(tmp_path)


def test_an_error_can_be_sent_to_another_process(main, provider):
    provider.wont_start = provider.wont_close = {"a"}
    error = failing(StartFailed, main.open, "a")
    assert pickle.loads(pickle.dumps(error)).primary == error.primary


def test_bad_arguments_are_refused_before_anything_is_stored(engine, main, provider, tmp_path):
    class Asynchronous(type(provider)):
        async def start(self, run): ...

    for call in [
        lambda: Session(engine, "", provider),
        lambda: Session(engine, "main", object()),
        lambda: Session(engine, "main", type(provider)),
        lambda: Session(engine, "main", Asynchronous(tmp_path)),
        lambda: Session(engine, "main", provider, timeout=-1),
        lambda: Session(engine, "main").open("a"),
        lambda: main.open(""),
        lambda: main.open(None),
        lambda: main.open("a", cancel=threading.Event()),
        lambda: main.close(retain_documents="yes"),
        lambda: main.close(retry_operation=""),
        lambda: main.close(save_to=3),
    ]:
        failing(UsageError, call)
    with open_engine(tmp_path / "data", session.MACHINES) as bare:
        assert "session.HANDLERS" in str(
            failing(UsageError, Session(bare, "a", provider).open, "a")
        )
    assert engine.states(session.MACHINES[0]) == {}
