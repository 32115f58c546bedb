"""What durafold makes is closed to other users, with no help from the umask.

The supervisor's and the sessions' files are checked where their secrets are.
"""

import os
import pwd
import stat

import pytest

from durafold import Refused, jobs
from durafold.blocking import open_engine
from durafold.jobs import Job, Scope
from durafold.projections import InFile, Projection, project
from durafold.supervisor.instance.replicas.stores import open_store
from tests.end_to_end.project import SLEEP
from tests.privacy.looking import said, save_table
from tests.privacy.modes import open_to_others
from tests.support.machines import journal, write
from tests.support.programs import contents

APP = ("--app", "tests.support.machines:journal")
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="the kernel lets only root chown")


def fill(data):
    with open_engine(data, [journal]) as engine:
        for line in ("first", "second", "third"):
            engine.send(journal, "k", write(line))
    save_table(data, [journal])


def damage(data):
    segment = next(data.glob("log/*.log"))
    segment.write_bytes(segment.read_bytes().replace(b"second", b"secone"))


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def give_away(folder):
    for path in (folder, *folder.rglob("*")):
        os.chown(path, pwd.getpwnam("nobody").pw_uid, -1)


def test_what_the_engine_and_the_verbs_of_a_log_make_is_private(tmp_path):
    data, copy = tmp_path / "a/b/data", tmp_path / "c/d/copy"
    fill(data)
    said("export", tmp_path / "export", "--data-dir", data)
    said("import", tmp_path / "export", "--data-dir", copy)
    said("replay", "--html", tmp_path / "page", "--data-dir", data, *APP)
    said("compact", "--data-dir", copy, *APP)
    count = Projection("count", int, lambda count, record: count + 1)
    assert project(count, data, InFile(tmp_path / "e/f/count")) == 3
    damage(data)
    said("repair", "--data-dir", data)
    assert len(list(data.rglob("*.log"))) == 2 and (copy / "log/base").exists()
    assert open_to_others(tmp_path) == {}


def test_the_root_of_workspaces_and_a_store_of_replicas_are_private(tmp_path):
    with open_engine(tmp_path / "data", jobs.MACHINES, handlers=jobs.HANDLERS) as engine:
        job = Job("j", Scope("s", "w"), "files.write", "a/b", content="")
        jobs.Jobs(engine, tmp_path / "new/workspaces", server_roots={}).run(job)
    open_store(str(tmp_path / "new/store"), {}).write("moves/a.test/move.json", [b"{}"], 2)
    assert open_to_others(tmp_path / "new") == {}


def test_up_closes_an_empty_folder_and_warns_of_one_that_it_must_leave_open(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    project.data.mkdir(0o777)
    project.configure('control.path = "a/b/control.sock"', web={"command": SLEEP})
    assert "other users" not in said("up", "-d")
    assert open_to_others(project.data) == {}
    assert open_to_others(project.folder / "a") == {".": "drwxr-xr-x", "b": "drwxr-xr-x"}
    project.data.chmod(0o777)
    for verb in (["up", "-d"], ["doctor"]):
        assert f"other users can write in {project.data} (mode 777)" in said(*verb)
    assert mode(project.data) == 0o777


def test_an_engine_in_an_open_folder_leaves_its_mode_and_keeps_its_own_files_private(tmp_path):
    (tmp_path / "data").mkdir(0o755)
    fill(tmp_path / "data")
    assert open_to_others(tmp_path / "data") == {".": "drwxr-xr-x"}


@needs_root
def test_root_may_read_another_users_log_but_leaves_no_file_of_its_own_there(tmp_path):
    data, here = tmp_path / "data", ("--data-dir", tmp_path / "data", *APP)
    fill(data)
    give_away(data)
    before = contents(data)
    assert "third" in said("tail", *here)
    with pytest.raises(Refused, match="belongs to uid") as caught:
        fill(data)
    assert caught.value.code == "another_user"
    for verb in (["compact"], ["retry"], ["repair"], ["send", "journal", "k", "Write", "-"]):
        options = here[:2] if verb[0] in ("repair", "retry") else here
        assert "run this as that user" in said(*verb, *options, given='{"lines": []}', status=1)
    export = said("export", *here)
    assert "run this as that user" in said("import", "-", *here, given=export, status=1)
    assert contents(data) == before


@needs_root
def test_up_refuses_another_users_folder(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    project.configure(web={"command": SLEEP})
    project.data.mkdir()
    give_away(project.data)
    assert "run this as that user" in said("up", "-d", status=1)
    assert "only that user can run `up`" in said("doctor")
    assert list(project.data.iterdir()) == []
