"""What jobs refuse. Every path that leads out of a scope leads to the test's own `outside`."""

import os
import random

import pytest

from durafold import Refused
from durafold.jobs import Scope
from durafold.os import workspace as disk
from tests.supervisor.job.site import job, refused
from tests.support.programs import contents, eventually


@pytest.fixture
def outside(site):
    site.plant("real/f")
    folder = site.top / "outside"
    folder.mkdir()
    (folder / "f").write_text("outside")
    yield folder
    assert contents(folder) == {folder / "f": b"outside"}


def assert_every_job_is_refused(site, target, code="path_refused", **options):
    for capability, more in (
        ("files.read", {}),
        ("files.list", {}),
        ("files.write", {"content": "x"}),
        ("config.write", {"content": "x"}),
    ):
        with refused(code) as caught:
            site.jobs.run(job(capability, target, **more, **options))
        assert str(site.top) not in str(caught.value)


def test_dot_dot_and_absolute_paths_are_refused(site, outside):
    for target in ("../../../outside/f", "real/../real/f", "..", str(outside / "f")):
        assert_every_job_is_refused(site, target)
    for scope in (Scope("..", "outside"), Scope("s1", "../../outside"), Scope(".", "s1")):
        assert_every_job_is_refused(site, "f", "bad_scope", scope=scope)


def test_odd_and_overlong_paths_are_refused(site):
    for target in (
        "",
        "a\0b",
        "a\udcffb",
        "a/" * 65,
        "abc/" * 63 + "a" * 600,
        "é" * 128,
        "a/.durafold-1",
    ):
        assert_every_job_is_refused(site, target)
    assert site.on_disk() == set()


def test_a_symlink_is_refused_wherever_it_is_and_wherever_it_leads(site, outside):
    (site.folder / "to-file").symlink_to(outside / "f")
    (site.folder / "to-folder").symlink_to(outside)
    (site.folder / "dangling").symlink_to(outside / "new")
    (site.folder / "within").symlink_to("real")
    (site.root / "s1" / "linked").symlink_to(outside)
    for target in ("to-file", "to-folder", "to-folder/f", "to-folder/a/b", "dangling", "within/f"):
        assert_every_job_is_refused(site, target)
    assert_every_job_is_refused(site, "f", scope=Scope("s1", "linked"))


def test_a_symlink_that_is_swapped_in_before_any_system_call_is_not_followed(
    site, outside, monkeypatch
):
    """Plays the race at every point, for a folder of the path and for the file itself."""
    countdown, victim = -1, None

    class Racing:
        def __getattr__(self, name):
            nonlocal countdown
            if name in ("open", "lstat", "rename", "mkdir"):
                countdown -= 1
                if countdown == -1:
                    victim.rename(site.games / f"{len(os.listdir(site.games))}")
                    victim.symlink_to(outside / "f" if victim.name == "f" else outside)
            return getattr(os, name)

    monkeypatch.setattr(disk, "os", Racing())
    refusals = 0
    for victim in (site.folder / "real", site.folder / "real/f"):
        for attempt in (
            lambda: site.read("real/f").content,
            lambda: site.write("real/f", "inside").state,
        ):
            for point in range(200):
                countdown = point
                try:
                    assert attempt() != "outside"
                except Refused as refusal:
                    assert refusal.code in ("path_refused", "file_version_conflict")
                    refusals += 1
                eventually(site.is_at_rest)
                if countdown >= 0:
                    countdown = -1
                    break
                if victim.is_symlink():
                    victim.unlink()
                site.plant("real/f")
    assert refusals > 20


def test_only_regular_files_are_read_or_replaced(site):
    site.plant("folder/f")
    os.mkfifo(site.folder / "fifo")
    for target, code in (
        ("fifo", "not_a_file"),
        ("folder", "not_a_file"),
        (".", "not_a_file"),
        ("folder/f/g", "not_a_directory"),
    ):
        with refused(code):
            site.read(target)
        with refused(code):
            site.write(target, "x")
    with refused("not_a_directory"):
        site.list("folder/f")
    for look in (site.read, site.list):
        with refused("file_not_found"):
            look("missing")


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({}, "content or data"),
        ({"content": "a", "data": b"a"}, "content or data"),
        ({"content": 5}, "content"),
        ({"content": "\ud800"}, "Unicode"),
        ({"content": "a", "recursive": True}, "takes no recursive"),
        ({"content": "a", "expected_version": -1}, "expected_version"),
        ({"content": "a", "expected_version": True}, "expected_version"),
        ({"content": "a", "expected_checksum": "abc"}, "sha256:"),
        ({"content": "a", "timeout": float("nan")}, "timeout"),
        ({"content": "a", "command_id": ""}, "command_id"),
        ({"content": "a", "id": "a\nb"}, "printable"),
    ],
)
def test_a_malformed_job_is_refused_with_its_fault_named(site, options, named):
    with refused("bad_job") as caught:
        site.jobs.run(job("files.write", "f", **options))
    assert named in str(caught.value)
    assert site.on_disk() == set()


def test_a_job_with_fields_at_random_is_done_or_refused(site):
    site.plant("a/b")
    chance = random.Random(5)
    values = [None, True, 0, -1, 1, 1 << 70, 0.5, "", "a", "a/b", "[", "\udc80", "é", [], {}, b"a"]
    names = [*job("", "").__struct_fields__, "unknown"]
    outcomes = set()
    for _ in range(600):
        capability = chance.choice(["files.read", "files.list", "files.write", "config.write"])
        fields = {"id": "j", "scope": {"server": "s1", "workspace": "w1"}, "capability": capability}
        fields |= {"target": "a"} if capability == "files.list" else {"target": "a/b"}
        fields |= {"content": "x"} if capability.endswith("write") else {}
        fields[chance.choice(names)] = chance.choice(values)
        try:
            outcomes.add(site.jobs.run(fields).state)
        except Refused as refusal:
            outcomes.add(refusal.code)
    assert {"done", "bad_job", "path_refused", "unsupported_capability"} <= outcomes
