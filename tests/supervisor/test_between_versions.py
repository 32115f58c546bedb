"""What a running supervisor of version 0.1 and a later one rely on in each other.

The values here are those of 0.1, and are written out on purpose. Add to them, and change none:
docs/upgrading.md has the contract.
"""

import fcntl
import json
import os
import struct
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest

import durafold
from durafold.os import files
from durafold.os.processes import tree
from durafold.os.processes.identity import Identity
from durafold.supervisor import layout, presence
from durafold.supervisor.control import protocol
from durafold.supervisor.guardian import daemons
from durafold.supervisor.owner import launching, replacing
from durafold.supervisor.owner.model import Authority
from durafold.supervisor.owner.runtimes import copies
from durafold.supervisor.process import specs
from durafold.supervisor.proxy import program
from durafold.supervisor.proxy.program.routes import Route
from tests.end_to_end.project import until
from tests.supervisor.guardian.test_guardian import RECORD_AND_SLEEP, start

__all__ = ["start"]

LATER = {"a_later_field": [1]}
DIGEST = "0123456789abcdef01234567"


def test_the_shared_files_and_entry_points_stay_where_they_are(tmp_path):
    assert (layout.CONTROL_POINTER, layout.EPOCH) == ("run/control-path", "run/epoch")
    assert (layout.CONTROL_SOCKET, layout.GUARDIAN_SOCKET) == ("control.sock", "run/guardian.sock")
    assert f"{layout.child_folder('g')}/{layout.STARTED}" == "children/g/started.json"
    assert (layout.FAILED, layout.EXITED) == ("failed.json", "exited.json")
    assert program.socket_path("proxy@1") == "run/proxy/proxy@1.sock"
    assert program.ROUTES_CACHE == "run/proxy/routes.json"
    assert (protocol.VERSION, daemons.ALREADY_DOWN, copies.VERSION) == (1, 4, "version.json")

    boot = f"runtimes/{DIGEST}/durafold/system/boot.py"
    assert copies.argv("a.module", DIGEST)[-2:] == [boot, "a.module"]
    files.write_json(f"{tmp_path}/runtimes/{DIGEST}/owner-c.json", ["an", "owner"])
    assert launching.recorded_argv(tmp_path, Authority("c", DIGEST)) == ["an", "owner"]
    assert launching.later_argv(tmp_path, "another") == ["an", "owner"]
    assert launching.later_argv(tmp_path, DIGEST) is None


def test_the_owner_starts_by_the_path_and_name_that_an_older_up_knows(tmp_path):
    script = Path(durafold.__file__).with_name("system") / "boot.py"
    argv = [sys.executable, "-I", script, "durafold.daemon"]
    ended = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True)
    assert "supervisor/owner/__main__.py" in ended.stderr  # Where it misses its orders.


@pytest.mark.parametrize(("role", "span"), [("owner", 1), ("guardian", 3), ("candidate", 5)])
def test_a_role_is_held_by_the_same_lock(tmp_path, role, span):
    folder = os.open(tmp_path, os.O_RDONLY)
    lock = struct.pack("hhqqi4x", fcntl.F_RDLCK, os.SEEK_SET, (span << 32) + 1234, 1, 0)
    fcntl.fcntl(folder, fcntl.F_OFD_SETLK, lock)
    assert presence.holder(tmp_path, role) == 1234
    os.close(folder)


def test_an_unchanged_process_keeps_its_digest_and_its_descendants_their_mark():
    spec = specs.Spec(["sleep", "1"], "/srv", {"A": "b"}, ports=(20000, 32767), release="v1")
    assert specs.digest_of(spec, bytes(32)) == "1ccda4879aacc0c58b19a74c"
    assert tree._mark(Identity("boot/1:2", 1234, 5678)) == 0x4027B20B1D8004D2


def test_owner_and_proxy_ignore_the_fields_that_a_later_version_adds():
    authority = {"config": "c", "runtime": DIGEST, **LATER}
    prepare = {"command": "replace.prepare", "id": "i", "epoch": 1, "pid": 2, "start_ticks": 3}
    prepare |= {"expected": authority, "authority": authority, "timeout": 10.0, **LATER}
    assert msgspec.convert(prepare, replacing.Request).authority == Authority("c", DIGEST)
    commit = {"command": "replace.commit", "id": "i", **LATER}
    assert msgspec.convert(commit, replacing.Request) == replacing.CommitRequest("i")
    orders = {"settings": {"control_mode": 0o660, **LATER}, "open_files": 64, **LATER}
    assert msgspec.convert(orders, launching.Orders).settings.control_mode == 0o660
    route = {"backends": ["localhost:1"], "group": "v1", **LATER}
    assert msgspec.convert(route, Route) == Route(("localhost:1",), "v1")


def test_a_guardian_hands_over_to_any_program_whatever_its_protocol(start, tmp_path):
    owner = start()
    pid = owner.call("hello", protocol=1, epoch=1, revive=[], **LATER)["pid"]
    assert owner.call("a_later_operation") == "unknown_op"
    child = owner.call("spawn", **owner.order(RECORD_AND_SLEEP), **LATER)["child"]

    successor = tmp_path / "successor"
    successor.write_text("#!/bin/sh\ncat > draft; echo $$ > pid; mv draft given; exec sleep 600\n")
    successor.chmod(0o700)
    owner.send(
        "hello", protocol=99, epoch=2, revive=["r"], runtime="later", upgrade=["./successor"]
    )
    until((tmp_path / "given").exists)
    given = json.loads((tmp_path / "given").read_text())
    assert int((tmp_path / "pid").read_text()) == pid == presence.holder(tmp_path, "guardian")
    assert given.keys() >= {"revive", "role", "wards", "spare", "sockets"}
    ward = given["wards"]["g"]
    assert ward.keys() >= {"output", "own", "started", "exited", "outcome", "pidfd", "pipes"}
    assert (given["revive"], ward["child"], len(child)) == (["r"], child, 3)
