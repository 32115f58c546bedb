"""What a child is started with: its variables, its user, and a Procfile's defaults."""

import json
import os
import pwd
from pathlib import Path

import pytest

from tests.end_to_end.project import SLEEP, alive, program, until

OWNED = ["HOST", "REGION", "SOCKET", "DB", "RELEASE", "REPLICA", "PORT", "PURGE", "PID", "PORT_DB"]
FORGED = {f"DURAFOLD_{name}": "forged" for name in [*OWNED, "CONTROL_SOCKET"]} | {"PORT": "1"}


def ours(variables):
    return {name: value for name, value in variables.items() if name in FORGED}


def test_layers_stack_secrets_are_not_inherited_and_owned_variables_cannot_be_forged(project):
    lines = [f"{name}={value}" for name, value in {**FORGED, "C": "file"}.items()]
    (project.folder / "app.env").write_text("\n".join(lines))
    layered = {"command": SLEEP, "env": {**FORGED, "B": "config", "C": "config"}}
    processes = {
        "web": {**layered, "env_file": "app.env", "port": "auto", "replicas": 1},
        "bare": {**layered, "env_file": "missing.env"},
        "trusted": {"command": SLEEP, "env": {"BOAT_API_KEY": "given"}},
    }
    project.configure('region = "eu-west"\nproxy.purge = true', **processes)
    shell = {**os.environ, **FORGED, **dict.fromkeys(["A", "B", "C", "BOAT_API_KEY"], "shell")}
    assert "bare: PORT is ignored" in project.run("up", "-d", env=shell).stderr
    web, port = project.environment("web#0"), str(project.row("web#0")["port"])
    control = {"DURAFOLD_CONTROL_SOCKET": str(project.data / "control.sock")}
    always = {**control, "DURAFOLD_REGION": "eu-west", "DURAFOLD_PURGE": "header"}
    assert [web.get(name) for name in ("A", "B", "C", "BOAT_API_KEY")] == [
        "shell",
        "config",
        "file",
        None,
    ]
    assert ours(web) == {**always, "DURAFOLD_REPLICA": "0", "PORT": port, "DURAFOLD_PORT": port}
    assert ours(project.environment("bare")) == always
    assert project.environment("trusted")["BOAT_API_KEY"] == "given"
    project.configure("proxy.purge = false", **processes)
    project.run("up", "-d", env=shell)
    project.row("bare", generation=2, state="running")
    assert ours(project.environment("bare")) == control


def test_a_removed_variable_is_gone_and_each_start_reads_the_env_file(shared):
    file, table = shared.folder / "vars.env", {"command": SLEEP, "env_file": "vars.env"}
    shared.apply(varied={**table, "env": {"OLD": "1"}})
    assert shared.environment("varied")["OLD"] == "1"
    shared.apply(varied=table)
    assert "OLD" not in shared.environment("varied")
    file.write_text("NEW=1")
    assert shared.apply()["varied"]["generation"] == 3
    file.write_text("# A comment changes nothing.\nNEW=1")
    assert shared.apply()["varied"]["generation"] == 3
    file.write_text("NEW=2")
    shared.client.ask("restart", name="varied")
    assert shared.environment("varied")["NEW"] == "2"
    file.write_text("NEW='s3cret")
    refusal = str(shared.refusal("restart", name="varied"))
    assert "its env file can't be used: line 1" in refusal and "s3cret" not in refusal


def test_env_reports_shadowed_names_sorted_and_without_values(project):
    key = "DURAFOLD_INSTANCE_KEY"
    env = dict.fromkeys(["Z", "A", "ONLY_CONFIG", key], "s3cret")
    project.configure(web={"command": SLEEP, "env": env, "env_file": ".env", "replicas": 2})
    (project.folder / ".env").write_text(f"Z=s3cret\nA=\nONLY_FILE=s3cret\n{key}=s3cret\nPORT=1")
    result = project.run("env", "web")
    assert result.stdout == f"A\n{key}\nZ\n" and "s3cret" not in result.stderr
    (project.folder / ".env").write_text(f"Z=s3cret\n{key}=")
    assert json.loads(project.run("env", "web#1", "--json").stdout)["shadowed"] == ["Z"]
    assert not project.data.exists()


def test_env_does_not_call_the_port_that_a_procfile_takes_ignored(project):
    (project.folder / "Procfile").write_text("web: serve")
    (project.folder / ".env").write_text("PORT=3000\nDURAFOLD_REGION=forged")
    assert json.loads(project.run("env", "web", "--json").stdout)["ignored"] == ["DURAFOLD_REGION"]


def test_a_procfile_and_a_dotenv_are_enough(project):
    serve = " ".join(program("server", "web"))
    (project.folder / "Procfile").write_text(
        f"web: echo $WORD >> steps; exec {serve}\nrelease: echo released >> steps\n"
    )
    (project.folder / ".env").write_text("WORD='from the file'\nPORT=0\n")
    assert project.run("up", "-d").stderr == ""
    assert project.lines("steps", 2) == ["released", "from the file"]
    assert project.environment("web")["PORT"] == str(project.row("web")["port"])
    project.run("down")
    project.assert_nothing_runs()


@pytest.mark.skipif(os.geteuid() != 0, reason="the kernel lets only root change its user")
def test_a_process_and_its_hooks_run_as_their_user(shared):
    nobody = pwd.getpwnam("nobody")
    table = {"user": "nobody", "cwd": "/", "restart": "never"}
    script = "(setsid sleep 600 & echo $! >&2); "
    script += "echo $(id -u) $(id -G) $HOME $USER $PWD > /dev/stdout; exec sleep 600"
    rows = shared.apply(
        humble={**table, "command": script, "stop": {"drain": "id -u"}},
        barred={**table, "command": ["/etc/passwd"]},
    )
    try:
        words = f"{nobody.pw_uid} {nobody.pw_gid} {nobody.pw_dir} nobody /\n".encode()
        assert until(lambda: shared.output("humble")) == words
        status = Path(f"/proc/{rows['humble']['pid']}/status").read_text()
        assert "Uid:" + f"\t{nobody.pw_uid}" * 4 in status and f"CapPrm:\t{0:016}" in status
    finally:
        shared.client.ask("stop", name="humble")
    assert not alive(int(shared.output("humble", "stderr")))
    assert shared.output("humble") == words + b"%d\n" % nobody.pw_uid
    assert "Permission denied" in shared.row("barred", state="failed")["error"]


def test_an_unknown_user_fails_that_process_alone(shared):
    rows = shared.apply(
        nameless={"command": SLEEP, "user": "no-such-user"},
        myself={"command": SLEEP, "user": f"{os.geteuid()}:{os.getegid()}"},
    )
    assert rows["nameless"]["error"] == "there is no user no-such-user"
    assert rows["myself"]["state"] == "running"
