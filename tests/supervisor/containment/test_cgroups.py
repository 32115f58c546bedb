"""Delegation and limits: on folders that look like cgroups, and on the real mount."""

import os
import subprocess

import pytest

from durafold.supervisor.containment import cgroups, subtree
from durafold.supervisor.containment.model import Subtree
from tests.support.cgroups import group_of, join, scratch_group

FILES = {
    "cgroup.controllers": "cpu memory pids\n",
    "cgroup.events": "populated 0\nfrozen 0\n",
    "cgroup.kill": "",
    "cgroup.procs": "",
    "cgroup.subtree_control": "",
    "cgroup.type": "domain\n",
    "cgroup.max.depth": "max\n",
    "cgroup.max.descendants": "max\n",
    "cgroup.stat": "nr_descendants 0\n",
}


class Pretence:
    """A /proc and a cgroup2 mount."""

    def __init__(self, folder):
        self.proc, self.mount = folder / "proc", folder / "cgroup fs"
        (self.proc / "self").mkdir(parents=True)
        self.mount.mkdir()
        self.mounted("/")

    def mounted(self, top, kind="cgroup2"):
        point = str(self.mount).replace(" ", "\\040")
        (self.proc / "self/mountinfo").write_text(f"4 3 0:9 {top} {point} rw - {kind} none rw\n")

    def group(self, name):
        (group := self.mount / name).mkdir(parents=True)
        for file, content in FILES.items():
            (group / file).write_text(content)
        return group

    def find(self, root, *homes):
        for pid, home in enumerate(homes):
            (self.proc / str(pid)).mkdir(exist_ok=True)
            (self.proc / f"{pid}/cgroup").write_text(f"4:memory:/elsewhere\n0::{home}\n")
        return subtree.find(root and str(root), range(len(homes)), str(self.proc))


@pytest.fixture
def world(tmp_path):
    return Pretence(tmp_path)


def mark(group, name="user.delegate"):
    try:
        os.setxattr(group, name, b"1")
    except OSError as error:
        pytest.skip(f"the kernel keeps no such attribute here: {error.strerror}")


def test_a_configured_subtree_counts_only_with_owner_and_guardian_inside_it(world):
    root = world.group("apps")
    found = world.find(root, "/apps", "/apps/supervisor")
    assert found == Subtree(str(root), "config", ("cpu", "memory", "pids"))
    for homes in (["/"], ["/apps2"], ["/apps", "/other"]):
        assert world.find(root, *homes).reason == "outside_subtree"


def test_a_mount_of_part_of_the_hierarchy_is_understood(world):
    world.mounted("/docker/abc")
    assert world.find(world.group("apps"), "/docker/abc/apps").source == "config"


def test_a_root_that_is_no_group_or_is_the_whole_machines_is_no_delegation(world, tmp_path):
    (world.mount / "link").symlink_to(tmp_path)
    for root in (tmp_path, world.mount / "missing", world.mount / "link"):
        assert "not an existing group" in world.find(root, "/").detail
    assert "whole machine's" in world.find(world.mount, "/").detail


def test_a_kernel_without_cgroup_kill_or_without_cgroup_v2_is_unsupported(world):
    root = world.group("apps")
    (root / "cgroup.kill").unlink()
    assert world.find(root, "/apps").reason == "unsupported_kernel"
    world.mounted("/", "cgroup")
    assert world.find(root, "/apps") == ("unsupported_kernel", "cgroup v2 is not mounted")


def test_a_writable_unit_is_delegated_only_once_systemd_has_marked_it(world):
    unit = world.group("system.slice/app.service")
    assert world.find(None, "/system.slice/app.service").reason == "no_delegation"
    mark(unit)
    for leaf in ("", "/supervisor", "/.control"):
        assert world.find(None, f"/system.slice/app.service{leaf}")[:2] == (str(unit), "systemd")


def test_a_users_own_systemd_is_asked_whether_it_delegated_the_unit(world, tmp_path, monkeypatch):
    above = f"/user@{os.geteuid()}.service/app.slice"
    (tmp_path / "systemctl").write_text(
        f'#!/bin/sh\necho "ControlGroup={above}/$5"\necho "Delegate=${{5%.scope}}"\n'
    )
    (tmp_path / "systemctl").chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path))
    for unit in ("yes.scope", "no.scope", "other.slice/yes.scope"):
        world.group(f"{above[1:]}/{unit}")
        found = world.find(None, f"{above}/{unit}")
        assert isinstance(found, Subtree) == (unit == "yes.scope")


def test_what_was_delegated_to_somebody_else_is_not_taken(world, monkeypatch):
    monkeypatch.setenv("PATH", str(world.proc))
    for name in ("user@1000.service", "other.service"):
        mark(world.group(name))
    world.group("user@1000.service/app.slice/terminal.scope")
    mark(world.mount)  # A container's own root looks like this.
    for home in (
        "/user@1000.service",
        "/user@1000.service/app.slice/terminal.scope",
        "/other.service/its-payload",
        "/",
    ):
        assert world.find(None, home).reason == "no_delegation"


def test_limits_are_written_to_their_files_and_a_missing_file_is_reported(world):
    root, group = world.group("apps"), world.group("apps/web")
    (root / "cgroup.subtree_control").write_text("cpu\n")
    limits = {"memory.max": "1048576", "cpu.max": "50000 100000", "pids.max": "9"}
    for file in limits:
        (group / file).write_text("max 100000 and more\n")
    subtree.hand_down(world.find(root, "/apps"), [*limits, "io.max"])
    assert (root / "cgroup.subtree_control").read_text() == "+memory +pids"
    failed = cgroups.set_limits(str(group), {"memory.swap.max": "0", **limits})
    assert failed == {"memory.swap.max": "No such file or directory"}
    assert {file: (group / file).read_text() for file in limits} == limits
    assert not (group / "memory.swap.max").exists()


def test_a_real_delegated_unit_is_still_found_once_its_processes_have_moved_to_the_leaf():
    with scratch_group(".scope") as unit, subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        join(unit, child.pid)
        assert subtree.find(None, [child.pid]).reason == "no_delegation"
        mark(unit)
        subtree.vacate(str(unit))
        assert group_of(child.pid) == unit / "supervisor"
        assert subtree.find(None, [child.pid])[:2] == (str(unit), "systemd")
