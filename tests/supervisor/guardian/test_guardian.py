import json
import os
import signal
import sys
from pathlib import Path

import pytest

from durafold.os import sockets, syscalls
from durafold.supervisor import guardian, layout, presence
from durafold.supervisor.guardian import daemons
from durafold.supervisor.output import segments
from durafold.supervisor.proxy import listeners
from tests.end_to_end.project import alive, kill, kill_all_in, program, running_in, until

BOOT = Path(guardian.__file__).with_name("boot.py")
RECORD_AND_SLEEP = ["sh", "-c", "echo $$ >> starts; exec sleep 600"]


class Owner:
    """The protocol, spoken by hand."""

    def __init__(self, folder):
        self.folder = folder
        self.socket = until(self._connect)
        self.socket.settimeout(30)
        self.replies = self.socket.makefile("rb")

    def _connect(self):
        try:
            return sockets.connect(str(self.folder / layout.GUARDIAN_SOCKET))
        except OSError:
            return None

    def send(self, op, **arguments):
        self.socket.sendall(json.dumps({"id": 1, "op": op, **arguments}).encode() + b"\n")

    def call(self, op, **arguments):
        self.send(op, **arguments)
        reply = json.loads(self.replies.readline())
        return reply.get("error") or reply["result"]

    def hello(self, epoch, protocol=guardian.PROTOCOL):
        return self.call("hello", protocol=protocol, epoch=epoch, revive=[])

    def order(self, argv):
        folder = self.folder / layout.child_folder("g")
        if not folder.exists():
            folder.mkdir()
            for stream in layout.STREAMS:
                os.mkfifo(folder / stream)
        where = {"cwd": str(self.folder), "env": {"PATH": os.defpath}, "open_files": 64}
        return {"generation": "g", "output": "out", "argv": argv, **where}


@pytest.fixture
def start(tmp_path):
    """Starts a guardian that can import nothing but the standard library, and connects to it."""
    guardians, owners = [], []

    def start(new=True):
        if new:
            guardians.append(daemons.launch([sys.executable, "-I", "-S", BOOT], tmp_path))
        owners.append(Owner(tmp_path))
        return owners[-1]

    yield start
    kill_all_in(tmp_path)
    for process in guardians:
        process.wait()
    for owner in owners:
        owner.replies.close()
        owner.socket.close()


def test_a_repeated_spawn_gives_the_same_child_also_from_the_next_guardian(start, tmp_path):
    owner = start()
    first_guardian = owner.hello(1)["pid"]
    assert owner.call("find", generation="g") is None
    receipt = owner.call("spawn", **owner.order(RECORD_AND_SLEEP))
    assert owner.call("spawn", **owner.order(RECORD_AND_SLEEP)) == receipt
    kill(first_guardian)
    owner = start()
    owner.hello(1)
    assert owner.call("spawn", **owner.order(RECORD_AND_SLEEP)) == receipt
    starts = tmp_path / "starts"
    assert until(lambda: starts.exists() and starts.read_text()) == f"{receipt['child'][1]}\n"


def test_a_guardian_that_is_killed_as_it_sends_a_signal_neither_drops_nor_doubles_it(
    start, tmp_path
):
    owner = start()
    pid = owner.hello(1)["pid"]
    _, *child = owner.call("spawn", **owner.order(program("witness", "w")))["child"]
    until((tmp_path / "w.pid").exists)
    receipt = tmp_path / layout.child_folder("g") / "signalled.json"
    os.mkfifo(draft := receipt.with_suffix(".json.draft"))  # Opening it blocks.
    order = {"generation": "g", "number": signal.SIGTERM, "targets": [[*child, True]]}
    owner.send("signal", **order)
    until(lambda: len(running_in(tmp_path)) == 3, "the fork")
    kill(pid)
    assert presence.holder(str(tmp_path), "guardian"), "a successor would find no receipt yet"
    written = draft.read_bytes()
    until(lambda: presence.holder(str(tmp_path), "guardian") is None)
    receipt.unlink()
    receipt.write_bytes(written)
    signals = tmp_path / "w.signals"
    until(lambda: signals.exists() and signals.read_text())

    owner = start()
    owner.hello(1)
    assert [it[:2] for it in owner.call("signal", **order)] == [child]
    (tmp_path / "cue").touch()
    until(lambda: not alive(child[0]))
    assert signals.read_text() == "SIGTERM\n"


def test_a_fork_whose_receipt_was_never_written_runs_nothing(start, tmp_path):
    owner = start()
    pid = owner.hello(1)["pid"]
    order = owner.order(RECORD_AND_SLEEP)
    os.mkfifo(tmp_path / layout.child_folder("g") / "started.json.draft")  # Opening it blocks.
    owner.send("spawn", **order)
    until(lambda: len(running_in(tmp_path)) == 2, "the fork")
    kill(pid)
    until(lambda: not running_in(tmp_path), "the fork to give up")
    assert not (tmp_path / "starts").exists()


def test_a_spawn_whose_receipt_cannot_be_written_fails_and_runs_nothing(start, tmp_path):
    owner = start()
    owner.hello(1)
    order = owner.order(RECORD_AND_SLEEP)
    (tmp_path / layout.child_folder("g") / "started.json.draft").symlink_to("/dev/full")
    assert owner.call("spawn", **order) == {
        "failed": "it can't be spawned: No space left on device",
        "untried": True,
    }
    until(lambda: len(running_in(tmp_path)) == 1, "the fork to give up")
    assert not (tmp_path / "starts").exists()


def test_an_older_epoch_is_refused_also_by_the_next_guardian(start):
    old, new = start(), start(new=False)
    assert old.call("find", generation="g") == "fenced"
    assert old.hello(1, protocol=0) == "unsupported_protocol"
    old.hello(1)
    pid = new.hello(2)["pid"]
    assert old.call("spawn", **old.order(RECORD_AND_SLEEP)) == "fenced"
    kill(pid)
    assert start().hello(1) == "fenced"


def test_a_child_outwaits_a_dead_guardian_on_a_full_pipe_and_loses_nothing(start, tmp_path):
    owner = start()
    pid = owner.hello(1)["pid"]
    script = "until [ -e cue ]; do sleep 0.02; done; touch writing; seq 200000"
    owner.call("spawn", **owner.order(["sh", "-c", script]))
    kill(pid)
    (tmp_path / "cue").touch()
    until((tmp_path / "writing").exists)
    owner = start()
    owner.hello(1)
    assert owner.call("wait", generation="g")["code"] in (0, None)
    assert owner.call("release", generation="g") == {"lost_bytes": 0}
    assert (tmp_path / "out/stdout.0").read_bytes() == b"".join(
        b"%d\n" % n for n in range(1, 200001)
    )
    assert os.listdir(tmp_path / layout.CHILDREN) == []


def test_output_that_the_disk_refuses_to_the_end_is_counted(start, tmp_path):
    (tmp_path / "out").write_text("not a folder")
    owner = start()
    owner.hello(1)
    owner.call("spawn", **owner.order(["echo", "12345"]))
    assert owner.call("wait", generation="g")["code"] == 0
    assert owner.call("release", generation="g") == {"lost_bytes": 6}


def test_the_next_guardian_goes_on_counting_what_the_disk_refused_and_leaves_a_hole(
    start, tmp_path
):
    (tmp_path / "out").write_text("not a folder")
    owner = start()
    pid = owner.hello(1)["pid"]
    script = "head -c 3000000 /dev/zero; until [ -e cue ]; do sleep 0.02; done; echo kept"
    owner.call("spawn", **owner.order(["sh", "-c", script]))
    until(lambda: segments.dropping(tmp_path, "g") == 3_000_000)
    owner.call("find", generation="g")  # The count comes first, and the read is done by now.
    kill(pid)
    (tmp_path / "out").unlink()
    owner = start()
    owner.hello(1)
    (tmp_path / "cue").touch()
    owner.call("wait", generation="g")
    assert owner.call("release", generation="g") == {"lost_bytes": 0}
    assert (tmp_path / "out/stdout.3000000").read_text() == "kept\n"
    assert segments.dropped_from(f"{tmp_path}/out/stdout.3000000") == 0


def test_a_dismissed_guardian_leaves_no_child(start, tmp_path):
    owner = start()
    pid = owner.hello(1)["pid"]
    assert owner.call("dance") == "unknown_op" and owner.call("spawn") == "bad_request"
    owner.call("spawn", **owner.order(RECORD_AND_SLEEP))
    owner.send("exit")
    until(lambda: not alive(pid))
    assert (running_in(tmp_path), presence.holder(tmp_path, "guardian")) == ([], None)


def test_a_guardian_that_cannot_execute_its_upgrade_carries_on(start):
    owner = start()
    pid = owner.hello(1)["pid"]
    receipt = owner.call("spawn", **owner.order(RECORD_AND_SLEEP))
    upgrade = {"runtime": "newer", "upgrade": [sys.executable, "-I", "-S", "gone/boot.py"]}
    assert (
        owner.call("hello", protocol=guardian.PROTOCOL, epoch=2, revive=[], **upgrade)["pid"] == pid
    )
    assert owner.call("find", generation="g") == receipt


def test_an_upgrade_keeps_the_listener_and_all_about_a_child_that_ends_during_it(
    start, tmp_path, monkeypatch
):
    owner = start()
    pid = owner.hello(1)["pid"]
    monkeypatch.chdir(tmp_path)
    with listeners.bind("127.0.0.1:0", 0, None) as listener:
        port = listeners.port_of(listener)
        listeners.deposit(listeners.GUARDIAN, "127.0.0.1:0", listener, 1).close()
    script = "until [ -e cue ]; do sleep 0.02; done; echo last words; exit 7"
    child = owner.call("spawn", **owner.order(["sh", "-c", script]))["child"][1]
    (tmp_path / "slowly.py").write_text(
        f"import runpy, select\nopen('cue', 'w').close()\n"
        f"pidfd = runpy.run_path({syscalls.__file__!r})['pidfd_open']({child})\n"
        "select.select([pidfd], [], [])\n"
        f"runpy.run_path({str(BOOT)!r}, run_name='__main__')"
    )
    upgrade = {"runtime": "newer", "upgrade": [sys.executable, "-I", "-S", "slowly.py"]}
    owner.send("hello", protocol=guardian.PROTOCOL + 1, epoch=2, revive=[], **upgrade)
    assert owner.replies.readline() == b""
    until((tmp_path / "cue").exists)
    owner = start(new=False)
    assert owner.hello(2)["pid"] == pid
    assert owner.call("wait", generation="g")["code"] == 7
    assert (tmp_path / "out/stdout.0").read_text() == "last words\n"
    with listeners.borrow("127.0.0.1:0") as listener:
        assert listeners.port_of(listener) == port
