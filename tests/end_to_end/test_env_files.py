"""An env file that is broken or missing, and whom that affects."""

import pytest

from tests.end_to_end.project import SLEEP, alive, kill

BROKEN = 'KEY="s3cret\n'
WEB, MAILER = {"command": SLEEP}, {"command": SLEEP, "env_file": "mailer.env"}


def test_a_broken_env_file_keeps_only_its_own_process_down_until_it_is_mended(project):
    (file := project.folder / "mailer.env").write_text(BROKEN)
    said = project.up(web=WEB, mailer=MAILER).stderr
    assert f"{file}: line 1 is not NAME=value" in said and "s3cret" not in said
    project.row("web", state="running")
    assert "its env file can't be used" in project.row("mailer", state="backoff")["error"]
    file.write_text("KEY=mended")
    assert project.environment("mailer")["KEY"] == "mended"


@pytest.mark.thorough
@pytest.mark.parametrize("policy", ["service", "companion"])
def test_up_applies_the_rest_and_leaves_alone_a_running_process_whose_file_broke(project, policy):
    (file := project.folder / "mailer.env").write_text("KEY=1")
    mailer = {**MAILER, "policy": policy}
    project.up(mailer=mailer)
    pid = project.row("mailer", state="running")["pid"]
    file.write_text(BROKEN)
    project.up(mailer={**mailer, "env": {"CHANGED": "1"}}, web=WEB)
    project.row("web", state="running")
    assert project.row("mailer", state="running")["pid"] == pid
    file.write_text("KEY=1")
    project.up(mailer=mailer, web=WEB)
    assert project.row("mailer", state="running")["pid"] == pid


@pytest.mark.thorough
@pytest.mark.parametrize("policy", ["service", "companion"])
@pytest.mark.parametrize("end", ["down", "power cut"])
def test_the_others_come_back_though_one_file_broke_meanwhile(project, policy, end):
    (file := project.folder / "mailer.env").write_text("KEY=1")
    project.up(mailer={**MAILER, "policy": policy}, web={**WEB, "policy": policy})
    pids = [project.row(name, state="running")["pid"] for name in ("web", "mailer")]
    file.write_text(BROKEN)
    if end == "down":
        project.run("down")
    else:
        kill(project.owner, project.guardian, *pids)
    project.up()
    assert alive(project.row("web", state="running")["pid"])
    assert "its env file can't be used" in project.row("mailer", state="backoff")["error"]


@pytest.mark.thorough
def test_a_deploy_is_refused_only_for_a_broken_file_of_its_own(project):
    for name in ("mailer.env", "web.env"):
        (project.folder / name).write_text("KEY=1")
    (project.folder / "v2").mkdir()
    project.up(mailer=MAILER, web={**WEB, "policy": "companion", "env_file": "web.env"})
    (project.folder / "web.env").write_text(BROKEN)
    assert "process.web.env_file" in project.run("deploy", "v2", status=2).stderr
    (project.folder / "web.env").rename(project.folder / "mailer.env")
    project.run("deploy", "v2")


def test_check_calls_a_broken_env_file_a_mistake_and_warns_of_a_missing_one(project):
    project.configure(mailer=MAILER)
    warning = f"mailer: the env file {project.folder}/mailer.env does not exist"
    assert warning in project.run("check", "--strict", status=1).stdout
    (project.folder / "mailer.env").write_text(BROKEN)
    assert "process.mailer.env_file" in project.run("check", status=2).stderr


@pytest.mark.thorough
def test_up_and_doctor_warn_of_a_missing_env_file_and_of_a_reference_without_braces(project):
    (project.folder / "web.env").write_text("BIN=$HOME/bin")
    said = project.up(mailer=MAILER, web={**WEB, "env_file": "web.env"}).stderr
    diagnosed = " ".join(project.begin("doctor").communicate()[0].split())
    for warning in ("mailer.env does not exist", "web.env: line 1 does not expand $HOME"):
        assert warning in said and warning in diagnosed
    project.row("mailer", state="running")
