"""The real supervisor in a real cgroup, which each test makes and hands over."""

import json
import os
import signal
from pathlib import Path

import pytest

from durafold import Refused
from durafold.kits.cleanup.model import cleanup
from durafold.log.reading import read_log
from durafold.supervisor.builtin import MACHINES
from durafold.supervisor.config import loading
from durafold.supervisor.containment import status as containment_report
from tests.end_to_end.project import PATIENCE, SLEEP, alive, freeze, kill, program, until
from tests.support.cgroups import group_of, groups_in, join, scratch_group, unkillable

pytestmark = pytest.mark.thorough

# `ulimit -x` undoes the mark by which descendants are tracked, so only the group can find this one.
ESCAPE = ["bash", "-c", 'ulimit -x unlimited; exec "$@"', "-", *program("escape", "stay")]
QUICK = {"stop": {"timeout": "50ms"}, "backoff": {"delay": "10ms", "max_delay": "10ms"}}
STRICT = {"containment": "strict"}


@pytest.fixture
def root():
    with scratch_group() as group:
        yield group


def up_within(project, root, configured=True, **processes):
    project.configure(f"cgroup_root = {json.dumps(str(root))}" if configured else "", **processes)
    project.run("up", "-d", preexec_fn=lambda: join(root))


def preflight(project, name):
    return project.client.ask("preflight", name=name)["processes"][0]


def refusal(project, command, name):
    with pytest.raises(Refused) as caught:
        project.client.ask(command, name=name)
    return caught.value.code


def leases(project):
    return read_log(project.data, MACHINES).states(cleanup)


def test_no_descendant_survives_a_stop_or_an_exit_though_owner_and_guardian_were_killed(
    project, root
):
    up_within(
        project,
        root,
        web={
            "command": ESCAPE,
            "ready": {"command": "cp /proc/self/cgroup probe"},
            **QUICK,
            **STRICT,
        },
        first={"command": ["cp", "/proc/self/cgroup", "first.cgroup"], "restart": "never"},
        broken={"command": ["/no/such/program"], "restart": "never", **STRICT},
    )
    pid, (escaped,) = project.row("web", state="running")["pid"], project.numbers("escaped.pids", 1)
    group = group_of(pid)
    assert (group.parent, group_of(escaped)) == (root, group)
    assert f"/{group.name}\n" in (project.folder / "probe").read_text()
    project.row("first", state="exited")
    assert f"{root.name}/first-" in (project.folder / "first.cgroup").read_text()
    project.row("broken", state="failed")
    assert groups_in(root) == [group], "a group whose start failed is closed too"

    report = json.loads(project.run("doctor", "web", "--json").stdout)
    assert (report["containment"], report["subtree"]["path"]) == ("cgroup", str(root))
    assert [(it["group"], it["strict"]) for it in report["processes"]] == [(str(group), True)]

    kill(project.owner, project.guardian)
    project.run("up", "-d", preexec_fn=lambda: join(root))
    assert project.adopted("web")["pid"] == pid
    inode = group.stat().st_ino
    kill(pid)
    project.row("web", state="running", generation=2)
    assert not alive(escaped)
    assert group.stat().st_ino != inode

    escaped = project.numbers("escaped.pids", 2)[1]
    project.client.ask("stop", name="web")
    assert not alive(escaped)
    assert not group.exists()
    project.run("down")
    assert groups_in(root) == []
    assert not any(scope.leases for scope in leases(project).values())


def test_being_root_in_a_writable_group_is_not_delegation(project, root):
    up_within(
        project,
        root,
        configured=False,
        easy={"command": SLEEP},
        strict={"command": "touch ran", "restart": "never", **STRICT},
    )
    assert group_of(project.row("easy", state="running")["pid"]) == root
    assert refusal(project, "start", "strict") == "strict_required"
    assert preflight(project, "strict")["reason"] == "no_delegation"
    said = project.run("doctor", status=1).stdout
    assert "tracking" in said and "refused (strict_required)" in said
    project.run("down")
    assert not (project.folder / "ran").exists()
    assert (leases(project), groups_in(root)) == ({}, [])


def test_doctor_foresees_that_a_supervisor_started_outside_its_subtree_refuses_strict(
    project, root
):
    top = f'cgroup_root = "{root}"\ntier.default.pids = 100'
    project.configure(top, web={"command": SLEEP, **STRICT}, easy={"command": SLEEP})
    foreseen = json.loads(project.run("doctor", "--json", status=1).stdout)
    assert (foreseen["running"], foreseen["reason"]) == (False, "outside_subtree")
    assert not project.data.exists()
    assert "the tier of easy is not fully enforced" in project.up().stderr
    assert refusal(project, "start", "web") == "strict_required"
    assert preflight(project, "web")["reason"] == "outside_subtree"
    assert groups_in(root) == []


def test_an_up_from_outside_the_subtree_leaves_the_new_owner_inside_it(project, root):
    up_within(project, root)
    before = project.owner
    project.configure(f'cgroup_root = "{root}"', web={"command": SLEEP, **STRICT})
    project.up()
    assert project.owner != before and group_of(project.owner).is_relative_to(root)
    assert group_of(project.row("web", state="running")["pid"]).parent == root


def test_a_group_that_will_not_close_holds_up_its_own_slot_until_it_does(project, root):
    up_within(project, root, web={"command": ESCAPE, **QUICK}, other={"command": SLEEP})
    pid, (escaped,) = project.row("web", state="running")["pid"], project.numbers("escaped.pids", 1)
    group = group_of(pid)
    with unkillable(escaped):
        kill(pid)
        until(lambda: leases(project)["slot/web"].leases[0].failures, "a failed close")
        assert preflight(project, "web")["code"] == "cleanup_pending"
        assert refusal(project, "start", "web") == "cleanup_pending"
        assert project.client.ask("restart", name="other")["state"] == "running"
        assert f"pid {escaped} is still alive" in project.row("web")["cleanup_error"]
        kill(project.owner)
        project.adopted("other")
        assert (project.row("web")["pid"], group.exists()) == (None, True)
    # The one restart has waited: it was not tried and refused over and over.
    assert project.row("web", state="running")["generation"] == 2


def test_other_slots_proceed_while_one_spawn_hangs(project, root):
    up_within(project, root, slow={"command": SLEEP}, other={"command": SLEEP})
    group = group_of(project.row("slow", state="running")["pid"])
    project.client.ask("stop", name="slow")
    freeze(guardian := project.guardian)
    starting = project.begin("start", "slow")
    until(lambda: any(it.resources[0].identity for it in leases(project)["slot/slow"].leases))
    Path(group, "cgroup.freeze").write_text("1")
    os.kill(guardian, signal.SIGCONT)
    until(Path(group, "cgroup.procs").read_text, "the child to hang in its frozen group")
    assert project.client.ask("restart", name="other")["state"] == "running"
    assert project.row("slow")["state"] == "starting"
    Path(group, "cgroup.freeze").write_text("0")
    starting.communicate(timeout=PATIENCE)
    assert starting.returncode == 0


def test_the_query_answers_for_a_sleeping_instance_that_is_named(project):
    top = '[proxy]\nlisten = "127.0.0.1:0"\n[instance."a.example"]\ncommand = "true"'
    project.configure(f'{top}\ncontainment = "strict"')
    plan = loading.load(str(project.config)).plan
    [row] = containment_report.from_log(plan, str(project.data), "A.example")["processes"]
    assert (row["name"], row["code"]) == ("instance@a.example", "strict_required")
    project.apply()
    assert preflight(project, "a.example") == preflight(project, "instance@a.example") == row
