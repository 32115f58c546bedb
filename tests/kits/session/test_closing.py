import errno
import json
import os
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from durafold import Refused
from durafold.kits.session import clients
from durafold.os import directories
from durafold.session import Closed, CloseFailed, Lineage, SaveFailed, Session, Status
from tests.kits.session.support import failing, opened
from tests.support.programs import durafold, eventually


@pytest.fixture
def stuck(main, provider):
    """Open on a target that will not close."""
    provider.wont_close.add("a")
    return main.open("a")


@pytest.fixture
def unremovable(monkeypatch):
    """Holds parts of the names of directories that can't be removed."""
    parts, remove = set(), directories.remove

    def refuse(path, *arguments):
        if any(part in os.path.basename(path) for part in parts):
            raise OSError(errno.EBUSY, "it is busy")
        remove(path, *arguments)

    monkeypatch.setattr(directories, "remove", refuse)
    return parts


def test_closing_nothing_succeeds_and_executing_nothing_is_refused(main):
    assert main.close() == Closed()
    assert failing(Refused, main.execute, "x").code == "no_active_target"


def test_when_closing_fails_there_is_no_active_target(main, provider, stuck):
    provider.runs[0].observe(healthy=False, lineage=Lineage(41, 40))
    error = failing(CloseFailed, main.close)
    assert str(error.__cause__) == "a is stuck"
    assert failing(Refused, main.execute, "x").code == "no_active_target"
    assert main.status() == Status(
        open=False,
        cleanup_pending=True,
        run_id=stuck.run_id,
        target="a",
        health="unhealthy",
        lineage=Lineage(41, 40),
        documents=stuck.documents,
        leftovers=error.leftovers,
        cleanup_error="a is stuck",
    )
    assert provider.calls == ["start a", "close a"]


def test_every_later_call_retries_first_and_no_client_starts_until_that_succeeds(
    main, provider, stuck
):
    for call in main.close, main.close, lambda: main.open("a"), lambda: main.open("b"):
        failing(CloseFailed, call)
    assert provider.calls == ["start a", *["close a"] * 4]
    provider.wont_close.clear()
    assert main.open("b").open
    assert provider.calls[5:] == ["close a", "start b"]


def test_a_retry_does_not_close_a_closed_client_again(main, provider, unremovable):
    main.open("a")
    unremovable.add("runtime")
    assert [it.kind for it in failing(CloseFailed, main.close).leftovers] == [
        "directory",
        "documents",
    ]
    unremovable.clear()
    main.close()
    assert (provider.calls, provider.on_disk()) == (["start a", "close a"], [])


def test_the_retry_command_finishes_a_close(main, provider, stuck, tmp_path):
    failing(CloseFailed, main.close)
    provider.wont_close.clear()
    assert durafold("retry", "--data-dir", tmp_path / "data").returncode == 0
    eventually(lambda: main.status() == Status())
    assert provider.on_disk() == []


def test_a_client_and_its_pending_cleanup_outlast_the_reopening_of_the_log(tmp_path, provider):
    provider.wont_close.add("a")
    with opened(tmp_path) as engine:
        Session(engine, "main", provider).open("a")
    with opened(tmp_path) as engine:
        main = Session(engine, "main", provider)
        main.execute(lambda: provider.runs[0].observe(healthy=False))
        failing(CloseFailed, main.close)
    provider.wont_close.clear()
    with opened(tmp_path) as engine:
        assert Session(engine, "main").status().cleanup_pending
        Session(engine, "main").close()
    assert provider.calls == ["start a", "execute a", "close a", "close a"]


def test_retained_documents_are_left_and_named(main, provider):
    documents = main.open("a").documents
    assert main.close(retain_documents=True).retained == documents
    assert (provider.on_disk(), main.status()) == (["documents"], Status())
    assert os.path.isdir(documents[0]) and provider.runs[0].retain_documents


@pytest.mark.parametrize("retry", ["close", "open", "retry"])
def test_a_choice_to_retain_survives_retries(engine, main, provider, stuck, retry):
    failing(CloseFailed, main.close, retain_documents=True)
    assert "documents" not in [it.kind for it in failing(CloseFailed, main.close).leftovers]
    provider.wont_close.clear()
    {"close": main.close, "open": lambda: main.open("b"), "retry": engine.retry}[retry]()
    eventually(lambda: not main.status().cleanup_pending)
    main.close()
    assert [str(it) for it in provider.root.iterdir()] == list(stuck.documents)


@pytest.mark.parametrize("afresh", [False, True])
def test_a_retry_may_state_the_choice_afresh(main, provider, stuck, afresh):
    told = []
    provider.during["close a"] = lambda run: told.append(run.retain_documents)
    failing(CloseFailed, main.close, retain_documents=not afresh)
    provider.wont_close.clear()
    assert main.close(retain_documents=afresh).retained == stuck.documents * afresh
    assert (told, provider.on_disk()) == ([not afresh, afresh], ["documents"] * afresh)


def test_documents_that_can_not_be_removed_can_still_be_retained(main, unremovable):
    documents = main.open("a").documents
    unremovable.add("documents")
    failing(CloseFailed, main.close)
    assert main.close(retain_documents=True).retained == documents
    assert main.status() == Status()


def test_a_named_operation_is_offered_only_while_the_session_holds_the_cleanup(
    main, provider, stuck
):
    error = failing(CloseFailed, main.close, retry_operation="x")
    assert error.code == "cleanup_incomplete"
    assert error.recovery == {"kind": "retry_cleanup", "operation": "x"}
    told = json.loads(json.dumps(error.to_dict()))
    assert told["recovery"] == error.recovery
    assert [it["kind"] for it in told["leftovers"]] == ["client", "directory", "documents"]
    provider.wont_close = {"b"}
    main.open("b")
    failing(CloseFailed, main.close)  # Another run's cleanup is not this error's.
    assert (error.recovery, error.leftovers) == (None, ())
    assert error.to_dict().keys() == {"code", "message"}


def test_a_caller_who_names_no_operation_gets_no_offer(main, stuck):
    failing(CloseFailed, main.close, retry_operation="x")
    error = failing(CloseFailed, main.close)
    assert error.recovery is None and "recovery" not in error.to_dict() and error.leftovers


def test_close_saves_the_results_first(main, provider, tmp_path):
    run, path = main.open("a").run_id, tmp_path / "results.json"
    main.execute("one")
    main.execute("two")
    path.write_text("older")
    provider.during["close a"] = lambda run: provider.calls.append(json.loads(path.read_text()))
    saved = main.close(save_to=path).saved
    assert (saved.path, saved.size) == (str(path), path.stat().st_size)
    assert provider.calls[-1] == {
        "run_id": run,
        "target": "a",
        "omitted": 0,
        "results": [{"request": it, "result": f"client of a: {it}"} for it in ("one", "two")],
    }
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert sorted(os.listdir(tmp_path)) == ["data", "results.json", "runs"]


def test_results_that_are_too_many_or_not_json_are_counted(main, tmp_path, monkeypatch):
    monkeypatch.setattr(clients, "MOST_RESULT_BYTES", 100)
    main.open("a")
    for request in "one", "two", "three", "x" * 100, object:
        main.execute(request)
    main.close(save_to=tmp_path / "results.json")
    saved = json.loads((tmp_path / "results.json").read_text())
    assert ([it["request"] for it in saved["results"]], saved["omitted"]) == (["two", "three"], 3)


@pytest.mark.parametrize("where", ["absent/results.json", "runs", "in the documents"])
def test_if_saving_fails_nothing_closes_and_no_retry_is_offered(main, provider, tmp_path, where):
    status = main.open("a")
    path = f"{status.documents[0]}/results" if where == "in the documents" else tmp_path / where
    error = failing(SaveFailed, main.close, save_to=path, retry_operation="x")
    assert (error.code, error.recovery, error.leftovers) == ("save_failed", None, ())
    assert (main.status(), provider.calls) == (status, ["start a"])
    assert sorted(os.listdir(tmp_path)) == ["data", "runs"]


@pytest.mark.parametrize("make", [os.mkfifo, lambda path: os.symlink("elsewhere", path)])
def test_a_save_replaces_nothing_but_a_regular_file(main, tmp_path, make):
    status, path = main.open("a"), tmp_path / "results"
    make(path)
    before = os.lstat(path)
    assert "not a regular file" in str(failing(SaveFailed, main.close, save_to=path))
    assert os.path.samestat(os.lstat(path), before) and main.status() == status


def test_a_failed_save_that_leaves_cleanup_pending_offers_no_retry_either(
    engine, main, provider, tmp_path, unremovable
):
    status = main.open("a")
    unremovable.add(".durafold-")
    error = failing(SaveFailed, main.close, save_to=tmp_path / "runs", retry_operation="x")
    [draft] = error.leftovers
    assert os.path.isdir(draft.name) and "it is busy" in str(error)
    assert error.recovery is None and "recovery" not in error.to_dict()
    assert main.status() == status and main.execute("x")
    (tmp_path / "elsewhere").mkdir()
    assert main.close(save_to=tmp_path / "elsewhere" / "results.json").saved
    unremovable.clear()
    engine.retry()
    eventually(lambda: not error.leftovers)
    assert not os.path.exists(draft.name)


def test_a_good_save_and_a_failed_cleanup_report_the_size_and_offer_a_retry(
    main, provider, stuck, tmp_path
):
    path = tmp_path / "results.json"
    main.execute("one")
    error = failing(CloseFailed, main.close, save_to=path, retry_operation="x")
    size = path.stat().st_size
    assert error.to_dict()["saved"] == {"path": str(path), "size": size}
    assert f"{size} bytes" in str(error)
    assert error.recovery == {"kind": "retry_cleanup", "operation": "x"}
    provider.wont_close.clear()
    assert main.close(save_to=path, retry_operation="x").saved.size == size


def test_there_is_nothing_to_save_before_a_run(main, tmp_path):
    assert "no results" in str(failing(SaveFailed, main.close, save_to=tmp_path / "results.json"))


def test_what_execute_raises_reaches_the_caller_and_leaves_the_target_open(main):
    status = main.open("a")
    failing(ZeroDivisionError, main.execute, lambda: 1 / 0)
    assert main.status() == status


def test_close_tells_a_running_call_to_give_up_and_waits_for_it(main, provider):
    def patient():
        eventually(lambda: provider.runs[0].cancelled)
        provider.calls.append("gave up")

    main.open("a")
    with ThreadPoolExecutor() as pool:
        call = pool.submit(main.execute, patient)
        eventually(lambda: "execute a" in provider.calls)
        main.close()
        call.result()
    assert provider.calls == ["start a", "execute a", "gave up", "close a"]


def test_a_call_that_will_not_give_up_does_not_prevent_a_close(main, provider, monkeypatch):
    monkeypatch.setattr(clients, "DRAIN_SECONDS", 0.01)
    gate = threading.Event()
    main.open("a")
    with ThreadPoolExecutor() as pool:
        pool.submit(main.execute, lambda: gate.wait(30))
        eventually(lambda: "execute a" in provider.calls)
        main.close()
        gate.set()
    assert provider.on_disk() == []


def test_concurrent_closes_share_one_attempt(engine, main, provider, stuck):
    def until_all_wait(run):
        eventually(lambda: len(engine._view._watches.get(("cleanup", "session/main"), ())) == 4)

    provider.during["close a"] = until_all_wait
    with ThreadPoolExecutor(4) as pool:
        closes = [pool.submit(main.close) for _ in range(4)]
    assert [it.exception().cleanup_error.reason for it in closes] == ["a is stuck"] * 4
    assert provider.calls == ["start a", "close a"]
