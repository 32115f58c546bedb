"""Sessions that several real processes share, and whose holders are killed."""

import os

import pytest

from durafold import Refused
from durafold.session import CloseFailed, SaveFailed, Session, Status
from tests.kits.cleanup.crashes import at_every_commit, processes_in
from tests.kits.cleanup.support import tracked
from tests.kits.session.support import failing, opened
from tests.support.programs import eventually, hear, program, tell

HOLDER = """
    from pathlib import Path
    from durafold.session import *
    from tests.kits.session.support import *
    provider = Scripted(Path(sys.argv[1], "runs"))
    provider.during["start a"] = lambda run: say(run.spawn(["sleep", "300"]).pid)
    with opened(Path(sys.argv[1])) as engine:
        main = Session(engine, "main", provider)
        main.open("a")
        say("open")
        for line in sys.stdin:
            say(eval(line))
"""


@pytest.fixture
def holder(tmp_path, provider):
    with program(HOLDER, tmp_path) as process, tracked(hear(process)) as running:
        assert hear(process) == "open"
        process.running = running
        yield process


def ask(holder, code):
    tell(holder, code)
    return hear(holder)


def kill(holder):
    holder.kill()
    holder.wait()


def test_a_client_lives_in_the_process_that_opened_it(main, provider, holder):
    assert main.status().open
    for call in main.close, lambda: main.open("b"), lambda: main.execute("x"):
        error = failing(Refused, call)
        assert error.code == "session_in_use" and str(holder.pid) in str(error)
    assert ask(holder, "main.close() and provider.calls") == "['start a', 'close a']"
    assert main.open("b").open and provider.calls == ["start b"]


def test_another_process_retries_a_failed_close_through_the_holder(main, provider, holder):
    ask(holder, "provider.wont_close.add('a') or failing(CloseFailed, main.close).code")
    assert failing(CloseFailed, main.open, "b").cleanup_error.reason == "a is stuck"
    ask(holder, "provider.wont_close.clear()")
    assert main.open("b").open and holder.running() == []
    assert ask(holder, "provider.calls.count('close a')") == "3"


@pytest.mark.parametrize("use", ["open", "close", "execute"])
def test_the_next_to_use_the_session_cleans_up_after_a_killed_holder(main, provider, holder, use):
    before = main.status()
    kill(holder)
    status = main.status()
    assert (status.open, status.cleanup_pending, status.run_id) == (False, True, before.run_id)
    if use == "execute":
        assert failing(Refused, main.execute, "x").code == "no_active_target"
    elif use == "open":
        provider.during["start a"] = lambda run: provider.calls.append(holder.running())
        assert main.open("a").run_id != before.run_id
        assert provider.calls == ["start a", []]
    if use != "execute":
        main.close()
    assert (main.status(), provider.on_disk(), holder.running()) == (Status(), [], [])


def test_a_killed_holders_processes_end_without_a_call_and_its_documents_wait_for_one(
    engine, main, provider, holder
):
    kill(holder)
    eventually(lambda: not engine.pending_effects())
    assert (provider.on_disk(), holder.running()) == (["documents"], [])
    assert [it.kind for it in main.status().leftovers] == ["documents"]
    main.close()
    assert (provider.on_disk(), main.status()) == ([], Status())


def test_an_offer_to_retry_outlasts_the_process_that_got_it(engine, main, provider, holder):
    ask(holder, "provider.wont_close.add('a')")
    ask(holder, "failing(CloseFailed, main.close, retry_operation='close').code")
    kill(holder)
    eventually(lambda: not engine.retry() and not engine.pending_effects())
    assert (provider.on_disk(), holder.running()) == (["documents"], [])
    assert len(main.close(retain_documents=True).retained) == 1


def test_the_documents_of_a_killed_holder_can_be_retained_but_its_results_are_gone(
    main, provider, holder, tmp_path
):
    kill(holder)
    failing(SaveFailed, main.close, save_to=tmp_path / "results.json")
    assert len(main.close(retain_documents=True).retained) == 1
    assert (provider.on_disk(), holder.running()) == (["documents"], [])


def test_a_choice_to_retain_survives_the_death_of_the_process_that_made_it(main, provider, holder):
    ask(holder, "provider.wont_close.add('a')")
    ask(holder, "failing(CloseFailed, main.close, retain_documents=True).code")
    kill(holder)
    main.close()
    assert (provider.on_disk(), holder.running()) == (["documents"], [])


WORK = """
def work(folder):
    script = "(setsid sleep 300 &); echo ready; exec cat"
    provider = session.SubprocessProvider(["sh", "-c", script], runtime_root=folder)
    with open_engine(folder + "/data", session.MACHINES, handlers=session.HANDLERS) as engine:
        main = session.Session(engine, "main", provider)
        main.open("a")
        main.execute("hello")
        main.close(save_to=folder + "/results.json")
"""


@pytest.mark.thorough
def test_a_kill_at_any_commit_leaks_nothing_past_the_next_use(tmp_path):
    leaked_for_a_time = 0
    for folder in at_every_commit(WORK, tmp_path, at_least=36):
        leaked_for_a_time += bool(processes_in(folder))
        with opened(folder) as engine:
            Session(engine, "main").close()
            eventually(lambda: not engine.pending_effects())
        assert set(os.listdir(folder)) <= {"data", "results.json"}
        assert eventually(lambda folder=folder: not processes_in(folder))
        for saved in folder.glob("results.json"):
            assert saved.read_text().endswith('"result":"hello"}]}\n')
    assert leaked_for_a_time >= 10
