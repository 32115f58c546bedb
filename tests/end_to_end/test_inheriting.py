"""One rule for the variables, umask and limits of children, whoever runs `up`."""

import os
import resource

import msgspec
import pytest

from durafold.os import surroundings
from durafold.supervisor import layout
from durafold.supervisor.config import loading
from durafold.supervisor.owner import up_down
from tests.end_to_end.project import SLEEP, kill

FIRST = {"who": "s3cret-first", "path": "/first", "umask": 0o027, "core": 4096, "files": 500}
OTHER = {"who": "s3cret-other", "path": "/other", "umask": 0o002, "core": 8192, "files": 600}
WEB = {"command": SLEEP}


def shell(who, path, umask, core, files, **more):
    def prepare():
        os.umask(umask)
        for limit, soft in (resource.RLIMIT_CORE, core), (resource.RLIMIT_NOFILE, files):
            resource.setrlimit(limit, (soft, resource.getrlimit(limit)[1]))

    variables = {"WHO": who, "PATH": f"{path}:{os.defpath}", f"ONLY{path[1:]}": "1", **more}
    return {"env": variables, "preexec_fn": prepare}


def given_to(project, name, restart=True):
    if restart:
        project.client.ask("restart", name=name)
    variables, pid = project.environment(name), project.row(name)["pid"]
    path, limits = variables["PATH"].split(":")[0], surroundings.limits_of(pid)
    assert [it for it in variables if it.startswith("ONLY")] == [f"ONLY{path[1:]}"]
    found = {"who": variables["WHO"], "path": path, "umask": surroundings.umask_of(pid)}
    return found | {"core": limits["core"][0], "files": limits["nofile"][0]}


def up(project, who, *options, **more):
    said = project.run("up", "-d", *options, **shell(**who, **more)).stderr
    assert "s3cret" not in said
    return said


def test_another_shell_changes_nothing_until_it_asks_to_and_up_says_what_differs(project):
    project.configure(web=WEB)
    assert up(project, FIRST) == ""
    owner = project.owner
    project.configure(web=WEB, new=WEB)
    said = up(project, OTHER)
    assert project.owner != owner
    for words in (
        "PATH, ONLYfirst, ONLYother, WHO",
        "umask 002 instead of 027",
        "limit core 8192:",
        "limit nofile 600:",
        "`durafold up -d --update-env`",
    ):
        assert words in said
    assert given_to(project, "web") == given_to(project, "new", restart=False) == FIRST

    pid = project.row("web")["pid"]
    assert "`durafold restart NAME`" in up(project, OTHER, "--update-env")
    assert project.row("web")["pid"] == pid
    kill(project.owner)
    assert given_to(project, "web") == OTHER
    stored = (it.read_bytes() for it in project.data.glob("[rsl]*/*") if it.is_file())
    assert not any(b"s3cret" in it for it in stored)


@pytest.mark.thorough
def test_what_differs_between_any_two_terminals_or_under_systemd_is_not_mentioned(project):
    project.configure(web=WEB)
    up(project, FIRST, SHLVL="1", SSH_TTY="/dev/pts/1", INVOCATION_ID="a", SYSTEMD_EXEC_PID="1")
    assert up(project, FIRST, SHLVL="2", OLDPWD="/", MAINPID="1", SYSTEMD_EXEC_PID="2") == ""


@pytest.mark.thorough
@pytest.mark.parametrize("roles", [["owner"], ["guardian"], ["owner", "guardian"]], ids="+".join)
def test_they_outlast_a_replacement_and_then_any_kill(project, roles):
    project.configure(web=WEB)
    up(project, FIRST)
    project.configure(web=WEB, new=WEB)
    up(project, OTHER)
    kill(*(getattr(project, role) for role in roles))
    assert "this shell differs" in up(project, OTHER)
    assert given_to(project, "web") == FIRST


@pytest.mark.thorough
def test_an_update_reaches_what_the_same_up_starts_and_outlasts_the_next_replacement(project):
    project.configure(web=WEB)
    up(project, FIRST)
    project.configure(web=WEB, new=WEB)
    up(project, OTHER, "--update-env", ODD="caf\udce9")
    assert given_to(project, "new", restart=False) == OTHER
    up(project, {**FIRST, "who": "third"}, "--update-env", ODD="caf\udce8")
    project.configure(web=WEB)
    up(project, OTHER)
    assert given_to(project, "web") == {**FIRST, "who": "third"}
    assert project.environment("web")["ODD"] == "caf\udce8"


@pytest.mark.thorough
def test_up_says_so_if_no_survivor_knows_a_value_and_path_umask_and_limits_still_hold(project):
    project.configure(web={"command": ["env", "-i", *SLEEP]}, idle=WEB)
    up(project, FIRST)
    project.client.ask("stop", name="idle")
    kill(project.owner, project.guardian)
    said = up(project, OTHER, ONLYfirst="1")
    assert "what it handed down is lost: WHO. " in said
    assert given_to(project, "idle") == {**FIRST, "who": OTHER["who"]}


@pytest.mark.thorough
@pytest.mark.parametrize("end", ["down", "power cut"])
def test_a_supervisor_that_starts_afresh_takes_those_of_its_up(project, end):
    project.configure(web=WEB)
    up(project, FIRST)
    if end == "down":
        project.run("down")
    else:
        kill(project.owner, project.guardian, project.row("web")["pid"])
    assert up(project, OTHER) == ""
    assert given_to(project, "web") == OTHER


@pytest.mark.thorough
def test_a_supervisor_without_a_record_keeps_its_own_too(project):
    project.configure(web=WEB)
    up(project, FIRST)
    (project.data / layout.SURROUNDINGS).unlink()
    project.configure(web=WEB, new=WEB)
    assert "this shell differs" in up(project, OTHER)
    assert given_to(project, "web") == FIRST


@pytest.mark.thorough
def test_surroundings_that_no_process_can_have_are_refused_and_change_nothing(project):
    project.configure(web=WEB)
    up(project, FIRST)
    plan = msgspec.to_builtins(
        up_down._with_digest(loading.load(str(project.config)).plan, str(project.data))
    )
    usual = {"nofile": [64, 64]}
    for given in [{"A=B": ""}, 0, usual], [{}, 0o1000, usual], [{}, 0, {"nofile": [65, 64]}]:
        refusal = project.refusal("up", id="bad", plan=plan, surroundings=given)
        assert refusal.code == "bad_request"
    assert given_to(project, "web") == FIRST


@pytest.mark.parametrize(
    "locale",
    [
        {},
        *(
            pytest.param(it, marks=pytest.mark.thorough)
            for it in ({"LANG": "C"}, {"LC_CTYPE": "C"}, {"LC_CTYPE": "C.UTF-8"})
        ),
    ],
    ids=str,
)
def test_children_get_no_variable_that_python_added(project, locale):
    project.configure(web=WEB)
    variables = {"PATH": os.defpath, **locale}
    project.run("up", "-d", env=variables)
    ours = {
        "PWD": str(project.folder),
        "PYTHONUNBUFFERED": "1",
        "DURAFOLD_CONTROL_SOCKET": str(project.data / "control.sock"),
        "DURAFOLD_PROCESS": "web",
    }
    assert project.environment("web") == variables | ours
    kill(project.owner)
    project.client.ask("restart", name="web")
    assert project.environment("web") == variables | ours
