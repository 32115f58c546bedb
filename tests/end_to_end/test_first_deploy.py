"""`deploy` on a host that has no supervisor, and deploys over the control socket."""

import json
import socket
import subprocess

import pytest

from tests.end_to_end.deploying import PROXY, WEB, Site
from tests.end_to_end.project import SLEEP, kill, kill_all_in, until


@pytest.fixture
def site(project):
    return Site(project)


def test_nothing_runs_before_the_first_release_however_its_deploy_ends(project, site):
    worker = site.writer("worker", "companion")
    project.configure(PROXY, web=WEB, worker=worker, cache=site.writer("cache"))
    failed = project.run("deploy", str(site.folder("v1", "worker.broken")), status=1)
    assert "v1 failed, and no release is active" in failed.stderr
    assert site.written() == ["start cache", "stop cache"] and site.rows() == {}
    assert "nothing runs before the first release" in project.run("up", "-d").stdout
    assert site.rows() == {} and site.status()["awaiting_first_release"]
    assert "`durafold deploy PATH`" in str(project.refusal("start", name="web"))
    project.run("down")
    assert "before the first release" in project.run("run", "web", "--", "pwd", status=125).stderr

    with project.begin("deploy", str(site.folder("v2", "worker.slow"))) as command:
        site.await_line("start worker v2")
        kill(command.pid)
        kill_all_in(project.folder)
    (project.folder / "v2/worker.slow").unlink()
    assert "v2" in project.run("deploy", "v2").stdout
    assert site.get()[0] == "v2" and not site.status()["awaiting_first_release"]
    assert site.rows().keys() == {"cache", "web:v2", "worker:v2"}
    assert "initial" not in site.states() and not any("initial" in it for it in site.written())


@pytest.mark.thorough
def test_a_first_deploy_after_adopt_opens_the_proxy_and_leaves_the_service_alone(project, site):
    project.configure(PROXY, web=WEB, db={"command": SLEEP})
    with subprocess.Popen(SLEEP, cwd=project.folder) as db:
        try:
            project.run("adopt", "db", "--pid", str(db.pid))
            alert = '[alert.ops]\ncommand = "true"'
            project.configure(PROXY + alert, web=WEB, db={"command": SLEEP, "env": {"A": "1"}})
            project.run("deploy", str(site.folder("v1")))
            assert site.get()[0] == "v1" and site.pids()["db"] == db.pid
            assert [it["name"] for it in project.client.ask("alert.test")["alerts"]] == ["ops"]
        finally:
            db.kill()


def test_a_request_on_the_socket_is_carried_out_once_however_late_it_is_repeated(project, site):
    def deploy(id, name, **fields):
        return project.client.ask("deploy", id=id, path=str(site.folder(name)), **fields)

    def refusal(id, path, **fields):
        return project.refusal("deploy", id=id, path=str(path), **fields)

    processes = {"worker": site.writer("worker", "companion")}
    project.apply("[releases]\nkeep = 1", **processes)
    project.configure("[releases]\nkeep = 1", **processes, new=site.writer("new", "companion"))
    request = {"v": 1, "command": "deploy", "id": "a", "path": str(site.folder("v1", "new.slow"))}
    with socket.socket(socket.AF_UNIX) as lost, pytest.MonkeyPatch.context() as patch:
        patch.chdir(project.data)
        lost.connect("control.sock")
        lost.sendall(json.dumps(request).encode() + b"\n")
    site.await_line("start new v1")
    kill(project.owner)
    (project.folder / "v1/new.slow").unlink()
    assert deploy("a", "v1")["changed"] and not deploy("b", "v1")["changed"]
    assert refusal("c", site.folder("bad", "new.broken")).code == "deploy_failed"
    deploy("d", "v2")
    assert project.client.ask("rollback", id="e")["release"]["id"] == "v1"
    deploy("f", "v3"), deploy("g", "v4")
    until(lambda: site.states().keys() == {"v3", "v4"}, "the pruning")

    starts = site.written().count("start worker v1")
    assert deploy("a", "v1")["changed"] and not deploy("b", "v1")["changed"]
    assert refusal("c", project.folder / "bad").code == "deploy_failed"
    assert project.client.ask("rollback", id="e")["release"]["state"] == "stopped"
    assert site.status()["active_release"] == "v4"
    assert site.written().count("start worker v1") == starts

    assert refusal("a", project.folder / "v2").code == "id_reused"
    assert project.refusal("rollback", id="a").code == "id_reused"
    assert refusal("h", "v2").code == "bad_request"
    assert refusal("h", "/\ud800").code == refusal("\ud800", project.folder).code == "bad_request"
    assert refusal("h", project.folder / "v2", revision="\x1b[2J").code == "bad_request"
    assert refusal("h", project.folder / "missing").code == "no_such_folder"
    project.configure(PROXY, web=WEB)
    assert "`durafold up -d` first" in str(refusal("h", project.folder / "v2"))
    project.config.write_text("[process.worker]\ncomand = 1")
    assert refusal("h", project.folder / "v2").code == "bad_config"
    assert deploy("g", "v4")["release"]["state"] == "active"
