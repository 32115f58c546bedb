"""What an operator is shown when replication falters, or an instance is held up."""

import json
import os
import signal
import subprocess

import pytest

from tests.end_to_end.project import freeze, kill, program
from tests.supervisor.instance.site import until, wrap_litestream
from tests.support.cgroups import group_of, join, unkillable
from tests.support.invoking import invoke

thorough = pytest.mark.thorough


def findings(site, topic, status):
    found = invoke("doctor", "--json", "-c", site.config, status=status).json["findings"]
    return [(it["level"], it["detail"]) for it in found if it["topic"] == topic]


def await_replication(host, state):
    def look():
        found = host.row()["replication"]
        return found["state"] == state and found

    return until(look, f"replication to be {state}")


def assert_shown(site, host, state):
    for verb in ("instance list", "status"):
        assert f"replication {state} for " in invoke(*verb.split(), "-c", site.config).out
    ((level, detail),) = findings(site, "replication", int(state == "failing"))
    assert level == {"failing": "problem", "lagging": "warning"}[state] and host.name in detail
    metrics = invoke("metrics", "-c", site.config).out
    assert f'durafold_instance_replicas{{state="{state}"}} 1\n' in metrics
    assert f'durafold_instance_replication_lag_seconds{{host="{host.name}"}} ' in metrics


@thorough
def test_replication_that_fails_shows_everywhere_until_it_works_again(site, tmp_path):
    (tmp_path / "disk").mkdir()
    (store := tmp_path / "store").symlink_to(tmp_path / "disk")
    host = site.add(replica=str(store))
    host.write("one")
    assert findings(site, "replication", 0) == [("ok", "no replica is failing or lagging")]
    (tmp_path / "disk").rename(tmp_path / "away")
    host.write("two")
    assert "Litestream says" in await_replication(host, "failing")["error"]
    assert_shown(site, host, "failing")
    (tmp_path / "away").rename(tmp_path / "disk")
    await_replication(host, "ok")
    assert json.loads(site.run("status", "--json").stdout)["replication"]["troubled"] == []
    assert host.story().count("ReplicationFaltered") == 1


@thorough
def test_replication_that_lags_shows_everywhere_until_it_catches_up(site):
    host = site.add()
    host.ask("wake")
    (pid,) = host.litestream()
    freeze(pid)
    try:
        os.utime(host.database)  # A real write might wait for a lock of Litestream's.
        await_replication(host, "lagging")
        assert_shown(site, host, "lagging")
    finally:
        os.kill(pid, signal.SIGCONT)
    await_replication(host, "ok")


@thorough
def test_a_replaced_database_file_shows_as_failing_until_a_park_has_rebuilt_the_replica(site):
    host = site.add(command=program("ledger"))
    host.get("/swap")
    assert "replaced its database file" in await_replication(host, "failing")["error"]
    assert host.ask("park")["replication"]["state"] == "ok"


@pytest.mark.parametrize(
    ("said", "level"),
    [
        ("v0.5.9", "problem"),
        ("v0.5.10", "ok"),
        ("0.5.16", "ok"),
        ("v0.6.0", "warning"),
        ("(development build 63225f1)", "warning"),
        ("v0.0.0-20260819145314-63225f1", "warning"),
    ],
)
def test_doctor_checks_the_version_of_litestream(tmp_path, monkeypatch, said, level):
    wrap_litestream(tmp_path, monkeypatch, f"echo '{said}'; exit")
    config = tmp_path / "durafold.toml"
    config.write_text('[instance."a.test"]\ncommand = "true"\nreplica = "replicas"\n')
    found = invoke("doctor", "--json", "-c", config, status=int(level == "problem")).json
    assert [it["level"] for it in found["findings"] if it["topic"] == "litestream"] == [level]


@thorough
def test_nothing_depends_on_what_litestreams_sync_command_prints(site, tmp_path, monkeypatch):
    script = 'case "$1" in version) echo 0.5.16; exit;; sync) echo "txid: 1"; exit;; esac'
    wrap_litestream(tmp_path, monkeypatch, script)
    host = site.add()
    assert not host.parked_with("one")["local_copy"] and host.get() == ["one"]


@thorough
def test_commands_answer_cleanup_pending_while_the_apps_cgroup_does_not_close(east):
    host = east.add(replica=None, containment="strict", stop={"timeout": "200ms"})
    app = host.ask("wake")["pid"]
    with subprocess.Popen(["sleep", "600"]) as stuck:
        try:
            join(group_of(app), stuck.pid)
            with unkillable(stuck.pid):
                kill(app)
                until(lambda: "AppEnded" in host.story(), "the end of the app")
                assert host.refusal("wake").code == host.refusal("park").code == "cleanup_pending"
                assert host.row()["error_code"] == "cleanup_pending"
        finally:
            stuck.kill()
    until(lambda: host.row()["error_code"] != "cleanup_pending", "the cgroup to close")
    assert host.ask("wake")["state"] == "awake"


@thorough
def test_down_answers_cleanup_pending_too_and_the_next_up_finishes_the_park(east):
    host = east.add(containment="strict", stop={"timeout": "200ms"})
    host.write("one")
    with subprocess.Popen(["sleep", "600"]) as stuck:
        try:
            join(group_of(host.row()["pid"]), stuck.pid)
            with unkillable(stuck.pid):
                assert "is not closed yet" in east.run("down", status=1).stderr
                assert host.database.exists() and not host.litestream()
        finally:
            stuck.kill()
    east.start()
    host.row(state="asleep", local_copy=False)
    assert "ParkFailed" not in host.story() and host.get() == ["one"]


@thorough
def test_a_move_answers_cleanup_pending_and_goes_on_once_the_cgroup_has_closed(east, west):
    here = east.add(containment="strict", stop={"timeout": "200ms"})
    there = west.add(here.name)
    here.write("one")
    with subprocess.Popen(["sleep", "600"]) as stuck:
        try:
            join(group_of(here.row()["pid"]), stuck.pid)
            with unkillable(stuck.pid):
                for _ in ("as the park gets stuck", "once it is"):
                    assert here.refusal("move", to=str(west.data)).code == "cleanup_pending"
                assert here.database.exists() and there.row()["state"] == "arriving"
        finally:
            stuck.kill()
    here.row(state="moved")
    assert there.get() == ["one"]


@thorough
def test_a_move_does_not_begin_while_a_cgroup_at_either_end_does_not_close(east, west):
    here = east.add(containment="strict", stop={"timeout": "200ms"})
    there = west.add(here.name)
    app = here.ask("wake")["pid"]
    with subprocess.Popen(["sleep", "600"]) as stuck:
        try:
            join(group_of(app), stuck.pid)
            with unkillable(stuck.pid):
                kill(app)
                here.row(error_code="cleanup_pending")
                assert here.refusal("move", to=str(west.data)).code == "cleanup_pending"
                assert "MoveBegun" not in here.story()
                assert there.refusal("move", to=str(east.data)).code == "cleanup_pending"
                assert "ArrivalExpected" not in here.story()
        finally:
            stuck.kill()
    here.row(state="asleep", local_copy=False)
