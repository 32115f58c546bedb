"""`durafold erase`, and what every view says of an erased instance, on both stores."""

import contextlib
import os
import signal
import subprocess
import sys

import pytest

from durafold import StorageError
from durafold.blocking import open_engine
from durafold.kits.cleanup.model import Hold, Resource, cleanup
from durafold.log.erasure import Erasing
from durafold.log.reading import open_source, open_store
from durafold.runtime.erasing import Eraser
from durafold.runtime.host import Host
from durafold_projections.timeline.lanes import Mark, Timeline
from durafold_projections.verify import table_check
from tests.cli.tickets import Put, Ticket, app, namesake, put, ticket
from tests.end_to_end.project import SLEEP, Project, kill_all_in
from tests.support.invoking import invoke
from tests.support.machines import Finish, Want, task
from tests.support.viewing import APP, call, objects

SECRET = "ada@example.test"


def holds_secret(log):
    if os.path.isdir(log):
        for folder, _, names in os.walk(log):
            for path in filter(os.path.isfile, (os.path.join(folder, it) for it in names)):
                with open(path, "rb") as file:
                    if SECRET.encode() in file.read():
                        return True
    return SECRET in invoke("export", "--data-dir", log).out


@contextlib.contextmanager
def scrubs_failing(monkeypatch):
    async def fail(self, upkeep):
        raise StorageError("the disk has gone")

    with monkeypatch.context() as patch:
        patch.setattr(Eraser, "scrub", fail)
        yield


def erase_without_scrub(log, monkeypatch, *name):
    with scrubs_failing(monkeypatch):
        call(log, "erase", *name, "--force", status=1)
    assert open_source(log).erasing() is not None


def test_it_erases_without_code_beside_a_running_engine(log):
    with open_engine(log, [ticket]) as engine:
        for key, email in (("a", SECRET), ("b", "bob"), ("c", SECRET)):
            engine.send(ticket, key, Put(Ticket(email=email)))
        assert holds_secret(log)
        said = call(log, "erase", "ticket", "a", "c").out
        assert said.startswith("erased ticket a\nerased ticket c\nWhat remains:\n  the key")
        assert not holds_secret(log)
        assert engine.get(ticket, "a") is None and engine.get(ticket, "b").email == "bob"
    assert len(open_source(log).read_revisions().revisions) == 1
    assert not holds_secret(log)


def test_a_repeat_succeeds_and_an_unknown_name_fails(log):
    assert "no durafold log" in call(
        log, "erase", "ticket", "a", status=1
    ).err and not os.path.exists(log)
    put(log, a=Ticket(), b=Ticket())
    call(log, "erase", "ticket", "a")
    assert "ticket a was already erased" in call(log, "erase", "ticket", "a").out
    [found] = objects(log, "erase", "ticket", "a", "b", "typo", status=1)
    assert (found["erased"], found["already_erased"], found["unknown"]) == (["b"], ["a"], ["typo"])
    assert found["error"]["code"] == "unknown_instance"
    assert "Did you mean 'ticket'?" in call(log, "erase", "tiket", "a", status=1).err
    for arguments in ([], ["ticket"], ["ticket", "a", "--finish"]):
        assert "at least one KEY" in call(log, "erase", *arguments, status=2).err


def test_pending_effects_spare_every_key_unless_it_is_forced(log):
    with open_engine(log, [task]) as engine:
        engine.send(task, "busy", Want())
        engine.send(task, "other", Finish())
    [refused] = objects(log, "erase", "task", "other", "busy", status=1)
    assert refused["error"]["code"] == "effects_pending" and open_source(log).last_seq() == 2
    assert "erased task busy, and dropped Work" in call(log, "erase", "task", "busy", "--force").out
    assert objects(log, "top")[0]["pending"] == []


@pytest.mark.parametrize("again", [["ticket", "a"], ["--finish"]])
def test_a_scrub_that_was_cut_is_reported_and_finished(log, monkeypatch, again):
    put(log, a=Ticket(email=SECRET))
    erase_without_scrub(log, monkeypatch, "ticket", "a")
    assert holds_secret(log) and "a scrub is owed" in call(log, "doctor").out
    assert "yet to be scrubbed" in call(log, "why", "a").out
    monkeypatch.setattr(table_check, "_GRACE_SECONDS", 0)
    assert "run `durafold erase --finish`" in call(log, "doctor", status=1).out
    assert objects(log, "verify", status=1)[0]["error"]["code"] == "scrub_overdue"
    assert "finished the scrub" in call(log, "erase", *again).out
    assert not holds_secret(log) and "a scrub is" not in call(log, "doctor").out


_KILLED = """
import os, signal, sys
from durafold.runtime.erasing import _Scrub
from durafold_projections.cli.main import main

setattr(_Scrub, sys.argv.pop(1), lambda *_: os.kill(os.getpid(), signal.SIGKILL))
main()
"""


@pytest.mark.thorough
@pytest.mark.parametrize("step", ["rewrite", "finish"])
def test_an_erase_that_was_killed_is_finished_by_a_repeat(log, step):
    put(log, a=Ticket(email=SECRET), b=Ticket())
    command = [sys.executable, "-c", _KILLED, step, "erase", "ticket", "a", "--data-dir", log]
    assert subprocess.run(command, check=False).returncode == -signal.SIGKILL
    [found] = objects(log, "erase", "ticket", "a")
    assert found["already_erased"] == ["a"] and found["finished_scrub"]
    assert not holds_secret(log) and objects(log, "verify", *app())[0]["ok"]


def test_a_scrub_that_is_not_due_is_no_problem(log):
    put(log, a=Ticket())
    with contextlib.closing(open_store(log)) as store:
        if "://" in log:
            noting = "UPDATE log SET erasing_after = 0, erasing_until = 1, erasing_due = $1"
            store.database.write([(noting, 1 << 60)])
        else:
            assert store.prepare() and store.try_lock()
            list(store.cursor(0).chunks())
            store.note_erasing(Erasing(0, 1, 1 << 60))
            store.unlock()
        assert store.erasing() == Erasing(0, 1, 1 << 60)
    assert objects(log, "verify")[0]["scrub_overdue"] is False


def test_a_scope_that_holds_something_is_kept_even_by_force(log):
    with open_engine(log, [cleanup]) as engine:
        engine.send(cleanup, "here", Hold("it", (Resource("file", "x"),)))
    assert "would be leaked" in call(log, "erase", "cleanup", "here", "--force", status=1).err
    assert open_source(log).last_seq() == 1


@pytest.mark.thorough
def test_a_supervised_process_is_kept_even_by_force(tmp_path):
    project = Project(tmp_path)
    try:
        project.up(web={"command": SLEEP})
        [before] = objects(project.data, "status")[0]["processes"]
        [refused] = objects(project.data, "erase", "process", "web", "--force", status=1)
        assert refused["error"]["code"] == "in_use"
        assert objects(project.data, "status")[0]["processes"][0]["pid"] == before["pid"]
        assert call(project.data, "list", "process").out.split()[3] == "web"
        project.run("down")
    finally:
        kill_all_in(tmp_path)


def test_a_users_machine_with_a_built_in_name_is_erased_and_replayed(log):
    put(log, namesake, a=Ticket(), b=Ticket())
    call(log, "erase", "process", "a")
    assert "for want of --app MODULE:ATTR: process" in call(log, "replay").err
    assert "give --app for process" in call(log, "compact", status=2).err


@pytest.fixture(params=["scrubbed", "unscrubbed", "from the base"])
def erased(request, log, monkeypatch):
    """Events 1 and 2 are of `gone` and `again`, which 4 and 5 erase. 6 uses `again` again."""
    monkeypatch.setattr(Host, "save_every", 10)
    first = Ticket("wrong", 7, email=SECRET)
    put(log, gone=first, again=first, kept=Ticket("open"))
    if request.param == "from the base":
        call(log, "compact", *app())
    with scrubs_failing(monkeypatch) if request.param != "scrubbed" else contextlib.nullcontext():
        call(log, "erase", "ticket", "gone", "again", status=int(request.param != "scrubbed"))
        put(log, again=Ticket("open", 9))
        yield log


def test_views_of_the_present_have_only_what_came_after_an_erasure(erased):
    assert objects(erased, "replay", *app())[0]["ticket"].keys() == {"again", "kept"}
    assert "it was erased" in call(erased, "replay", "--key", "gone", *app()).err
    for code in (app(), ()):
        [page] = objects(erased, "list", "ticket", *code)
        assert [(it["key"], it["version"]) for it in page["instances"]] == [
            ("again", 1),
            ("kept", 1),
        ]
    [report] = objects(erased, "verify", *app("strict"))
    [found] = report["machines"]
    assert (found["instances"], found["states"]["changed"]["count"]) == (2, 0)
    for verb in (["status"], ["top"], ["metrics"], ["doctor"], ["settle", "ticket"], ["retry"]):
        call(erased, *verb)
    for verb in (["settle", "ticket", "gone"], ["retry", "gone"]):
        assert objects(erased, *verb, status=1)[0]["error"]["code"] == "unknown_instance"
    send = ("send", "ticket", "gone", "Put", '{"ticket": {}}', "--expected-version", 0)
    assert objects(erased, *send, *app())[0]["version"] == 1


def test_why_says_that_it_was_erased_and_tells_nothing_of_it(erased):
    for code in (app(), ()):
        said = call(erased, "why", "gone", *code).out
        assert said.startswith("ticket gone was erased.\n") and "erase by pid" in said
        again = call(erased, "why", "ticket", "again", "-n", 9, *code).out
        assert "An earlier instance with this key was erased at event 5." in again
        assert SECRET not in said + again
    [found] = objects(erased, "why", "again", *app())
    assert [it["seq"] for it in found["chain"]] == [6] == [found["asked"]["seq"]]
    assert (found["erased"], found["state"]) == (False, "open")


def test_diff_names_erasures_and_compares_a_new_instance_with_nothing(erased):
    [found] = objects(erased, "diff", 3, *app())
    again, gone = found["instances"]
    assert (gone["key"], gone["erased"], gone["changes"]) == ("gone", True, [])
    assert again["erased"] and again["versions"] == [0, 1]
    assert {"field": "total", "before": 0, "after": 9} in again["changes"]
    said = call(erased, "diff", 3, *app()).out
    assert "ticket gone  (erased)" in said and "(erased, and used again: version 0 -> 1)" in said


def test_an_erasure_is_a_step_that_leaves_no_state(erased):
    steps = objects(erased, "replay", "--step", "--since", 4, *app())
    assert [(it["version"], bool(it["changes"])) for it in steps] == [(0, False)] * 2 + [(1, True)]
    call(erased, "replay", "--until", "phase=new", *app(), status=1)
    assert objects(erased, "tail", "--key", "gone", *app())[-1]["type"] == "durafold.Erased"
    marks = [it for it in Timeline(open_source(erased), [ticket], key="again") if type(it) is Mark]
    assert [it.stage for it in marks if it.stage][-2:] == ["erased", "open"]


def test_placeholders_show_as_such_and_compaction_ends_the_trace(log):
    with open_engine(log, [task]) as engine:
        engine.send(task, "a", Want(SECRET))
    call(log, "erase", "task", "a", "--force")
    types = [it["type"] for it in objects(log, "tail", "--key", "a", *APP)]
    assert types == ["durafold.Placeholder", "durafold.Erased"]
    assert "was erased later" in call(log, "why", "a", "--at", 1).out
    assert SECRET not in invoke("replay", "--html", "-", *APP, "--data-dir", log).out
    assert "compacted 2 events" in call(log, "compact", *APP).out
    assert "is named 'a'" in call(log, "why", "a", status=1).err
