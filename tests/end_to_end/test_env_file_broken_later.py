"""An env file that breaks while its process runs costs that process nothing."""

import pytest

from tests.end_to_end.project import SLEEP, alive

BROKEN = "QUEUE='unclosed"


def test_restart_leaves_running_what_it_could_not_start_again(shared):
    (file := shared.folder / "kept.env").write_text("QUEUE=mail")
    pid = shared.apply(kept={"command": SLEEP, "env_file": file.name})["kept"]["pid"]
    file.write_text(BROKEN)
    assert "kept is left running" in str(shared.refusal("restart", name="kept"))
    assert alive(pid) and shared.row("kept")["generation"] == 1
    file.write_text("QUEUE=other")
    shared.client.ask("restart", name="kept")
    assert shared.environment("kept")["QUEUE"] == "other"


def test_a_stop_hook_runs_with_the_variables_of_its_child(shared):
    (file := shared.folder / "drained.env").write_text("QUEUE=mail")
    table = {"command": SLEEP, "env_file": file.name, "env": {"QUEUE": "shadowed"}}
    rows = shared.apply(drained={**table, "stop": {"drain": "echo $QUEUE $DURAFOLD_PID"}})
    file.write_text(BROKEN)
    shared.client.ask("stop", name="drained")
    assert shared.output("drained") == b"mail %d\n" % rows["drained"]["pid"]


def test_a_command_probe_runs_with_the_variables_of_its_child(shared):
    (file := shared.folder / "probed.env").write_text("QUEUE=mail")
    ready = {"command": "test -e probed.go && test $QUEUE = mail"}
    shared.apply(probed={"command": SLEEP, "env_file": file.name, "ready": ready})
    file.write_text(BROKEN)
    (shared.folder / "probed.go").touch()
    assert shared.row("probed", state="running")["generation"] == 1


def test_a_hook_does_not_run_without_the_variables_of_its_child(shared):
    (file := shared.folder / "bare.env").write_text("QUEUE=mail")
    table = {"command": "exec env -i sh -c 'touch bare.up; exec sleep 600'", "env_file": file.name}
    table |= {"ready": {"command": "test -e bare.up"}, "stop": {"drain": "touch bare.drained"}}
    shared.apply(bare=table)
    shared.row("bare", state="running")
    file.write_text(BROKEN)
    shared.client.ask("stop", name="bare")
    assert not (shared.folder / "bare.drained").exists()


@pytest.mark.thorough
def test_a_rollback_leaves_running_a_singleton_that_it_could_not_replace(project):
    (file := project.folder / ".env").write_text("QUEUE=mail")
    project.configure(beat={"command": SLEEP, "policy": "singleton", "env_file": file.name})
    project.run("up", "-d")
    (project.folder / "v2").mkdir()
    project.run("deploy", "v2")
    pid = project.row("beat", state="running")["pid"]
    file.write_text(BROKEN)
    assert "Nothing was rolled back" in project.run("rollback", status=1).stderr
    assert alive(pid)
    file.write_text("QUEUE=mail")
    project.run("rollback")
    assert not alive(pid)
