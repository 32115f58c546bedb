"""Once a failed close has offered a retry, the documents wait for it."""

import threading

import pytest

from durafold import cleanup, session
from durafold.blocking import open_engine
from durafold.session import CloseFailed, Session, Status
from tests.kits.session.support import failing, opened
from tests.kits.session.test_closing import stuck, unremovable
from tests.support.programs import durafold, eventually

__all__ = ["stuck", "unremovable"]


def retry_until_idle(engine):
    eventually(lambda: not engine.retry() and not engine.pending_effects())


@pytest.mark.parametrize("retain", [True, False, None])
def test_the_leases_own_retries_release_all_but_the_documents(tmp_path, provider, retain):
    with open_engine(tmp_path / "data", session.MACHINES, handlers=session.HANDLERS) as engine:
        main = Session(engine, "main", provider)
        documents = main.open("a").documents
        provider.wont_close.add("a")
        error = failing(CloseFailed, main.close, retry_operation="close")
        provider.wont_close.clear()
        eventually(lambda: not engine.pending_effects())
        assert provider.on_disk() == ["documents"] and main.status().cleanup_pending
        assert error.recovery and [it.name for it in error.leftovers] == list(documents)
        assert main.close(retain_documents=retain).retained == documents * bool(retain)
        assert (provider.on_disk(), main.status()) == (["documents"] * bool(retain), Status())


def test_no_restart_operator_or_other_caller_deletes_them(tmp_path, provider):
    provider.wont_close.add("a")
    with opened(tmp_path) as engine:
        main = Session(engine, "main", provider)
        documents = main.open("a").documents
        failing(CloseFailed, main.close, retry_operation="close")
        failing(CloseFailed, main.close)  # Neither of these withdraws the offer.
        failing(CloseFailed, main.open, "b")
    provider.wont_close.clear()
    with opened(tmp_path) as engine:
        retry_until_idle(engine)
        error = failing(cleanup.CleanupIncomplete, cleanup.finish, engine, "session/main")
        assert "waits for a caller" in error.reason
        why = durafold("why", "session/main", "--data-dir", tmp_path / "data").stdout
        assert "waits for a caller" in why
        assert Session(engine, "main").close(retain_documents=True).retained == documents


def test_they_wait_after_a_close_that_only_timed_out(engine, provider):
    gate, main = threading.Event(), Session(engine, "main", provider)
    documents = main.open("a").documents
    provider.during["close a"] = lambda run: gate.wait(60)
    hasty = Session(engine, "main", timeout=0.01)
    assert failing(CloseFailed, hasty.close, retry_operation="close").recovery
    gate.set()
    retry_until_idle(engine)
    assert provider.on_disk() == ["documents"]
    assert main.close(retain_documents=True).retained == documents


@pytest.mark.parametrize("retain", [True, False])
def test_they_wait_after_their_own_removal_has_failed(engine, main, provider, unremovable, retain):
    documents = main.open("a").documents
    unremovable.add("documents")
    failing(CloseFailed, main.close, retry_operation="close")
    unremovable.clear()
    retry_until_idle(engine)
    assert provider.on_disk() == ["documents"]
    assert main.close(retain_documents=retain).retained == documents * retain
    assert provider.on_disk() == ["documents"] * retain


def test_an_open_takes_the_place_of_the_retry(engine, main, provider, stuck):
    failing(CloseFailed, main.close, retry_operation="close")
    provider.wont_close.clear()
    retry_until_idle(engine)
    assert main.open("b").documents != stuck.documents
    assert provider.on_disk() == ["documents", "runtime"]


def test_a_close_that_offers_a_retry_and_succeeds_deletes_them(main, provider):
    main.open("a")
    main.close(retry_operation="close")
    assert (provider.on_disk(), main.status()) == ([], Status())
