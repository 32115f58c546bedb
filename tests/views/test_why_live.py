"""`durafold why` under a real supervisor."""

import json
import shutil

from tests.end_to_end.conftest import project
from tests.end_to_end.project import SLEEP, until
from tests.views.support import explained, invoke, texts

__all__ = ["project"]


def test_deploys_probes_and_replicas_are_explained_live_and_in_a_copy(project, tmp_path):
    for name, script in {
        ".": "touch ready; exec sleep 600",
        "bad": r"printf '\033[31mno database\033]0;x\007\n' >&2; exit 3",
        "slow": "exec sleep 600",
    }.items():
        (project.folder / name).mkdir(exist_ok=True)
        (project.folder / name / "run.sh").write_text(script)
    probe = {"command": "test -e ready", "interval": "50ms", "timeout": "10m"}
    project.apply(
        app={"policy": "companion", "command": ["sh", "run.sh"], "ready": probe},
        idle={"command": SLEEP, "replicas": 2, "env": {"TOKEN": "hunter2"}},
    )
    replicas = invoke("why", "idle", "--json", data=project.data).stdout
    assert [json.loads(line)["key"] for line in replicas.splitlines()] == ["idle#0", "idle#1"]
    assert "hunter2" not in replicas and "No owner" not in replicas

    project.run("deploy", "bad", "--id", "v1", status=1)
    failed = explained(project.data, "deploy")
    assert failed["summary"] == (
        "release v1 failed to deploy: app exited with code 3. The active release is initial"
    )
    assert failed["asked"]["cause"].startswith("deploy by pid ")
    assert failed["run"]["command"] == ["sh", "run.sh"] and failed["run"]["cwd"].endswith("/bad")
    assert "stderr | no database\\x1b]0;x\\x07\n" in invoke("why", "v1", data=project.data).stdout

    def candidate():
        it = explained(project.data, "deploy")
        return it["release"] == "v2" and [
            p for p in it["related"] if p["run"] and p["run"]["probe"]
        ]

    with project.begin("deploy", "slow", "--id", "v2") as deploy:
        [held_up] = until(candidate)
        deploy.kill()
    assert held_up["key"] == "app:v2" and held_up["state"] == "starting"
    assert held_up["asked"]["cause"] == f"deploy by pid {deploy.pid}, uid {tmp_path.stat().st_uid}"

    for part in ("log", "output"):
        shutil.copytree(project.data / part, tmp_path / "copy" / part)
    copied = explained(tmp_path / "copy", "v1")
    assert copied["run"] == {**failed["run"], "command": None, "cwd": None}


def test_a_failed_wake_and_a_replacement_of_the_owner_are_explained(project):
    host = """
    proxy.listen = "127.0.0.1:0"
    instance."notes.test".command = "echo no such table >&2; exit 4"
    """
    project.apply(host)
    project.refusal("instance.wake", host="notes.test")
    it = until(lambda: (it := explained(project.data, "notes.test"))["state"] == "asleep" and it)
    assert it["summary"].startswith("instance notes.test is asleep, after a failure: ")
    assert it["asked"]["cause"].startswith("instance.wake by pid ")
    assert (it["run"]["exit"]["code"], it["run"]["output"][0]["text"]) == (4, "no such table")

    project.apply(f'history_limit = "300MiB"\n{host}')
    owner = explained(project.data, "owner", "-n", 20)
    assert owner["summary"] == f"the supervisor is up under owner {project.owner}, epoch 2"
    assert f"pid {project.owner} was to take over, since the config changed" in texts(owner)[-3]
