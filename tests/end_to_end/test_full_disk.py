"""A supervisor whose data folder is on a small file system of its own, which is then filled."""

import contextlib
import errno
import itertools
import json
import os
import shutil
import subprocess
import sys
import urllib.request

import pytest

from durafold.supervisor import layout
from tests.end_to_end.project import SLEEP, Project, alive, kill, kill_all_in, until

MIB = 1 << 20
LINE_BYTES = 2000
APP = f"""
import http.server, os
class App(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        os.write(1, self.path[1:].ljust({LINE_BYTES - 1}).encode() + b"\\n")
        self.send_response(200)
        self.end_headers()
    def log_message(*_): pass
http.server.HTTPServer(("127.0.0.1", int(os.environ["PORT"])), App).serve_forever()
"""
WEB = {"command": [sys.executable, "-c", APP], "port": "auto", "ready": {"tcp": True}}
GREEDY = """
import os, sys
file = os.open(sys.argv[1], os.O_WRONLY | os.O_CREAT | os.O_APPEND)
while True:
    try: os.write(file, bytes(4096))
    except OSError: os.sched_yield()
"""
KINDS = [
    "tmpfs",
    pytest.param("ext4", marks=pytest.mark.thorough),
    pytest.param("inodes", marks=pytest.mark.thorough),
]


class Disk:
    def __init__(self, folder, kind):
        self.folder, self._kind = folder, kind
        self.project = Project(folder.parent / "project")
        self.project.data.symlink_to(folder / "data")
        (folder / "data").mkdir(0o700)

    def fill(self):
        assert os.path.ismount(self.folder)
        (junk := self.folder / "junk").mkdir(exist_ok=True)
        if self._kind == "inodes":
            with _until_full():
                for number in itertools.count(len(os.listdir(junk))):
                    (junk / str(number)).touch()
        with _until_full(), open(junk / "0", "ab", buffering=0) as file:
            for size in (MIB, 1024):
                with _until_full():
                    while True:
                        file.write(bytes(size))
                os.fsync(file.fileno())

    def free(self):
        shutil.rmtree(self.folder / "junk")


@contextlib.contextmanager
def _until_full():
    try:
        yield
    except OSError as error:
        assert error.errno == errno.ENOSPC


@pytest.fixture
def disk(request, tmp_path):
    kind, folder = getattr(request, "param", "tmpfs"), tmp_path / "disk"
    folder.mkdir()
    how = ["-t", "tmpfs", "-o", "size=64m,nr_inodes=4000", "none"]
    if kind == "ext4":
        if not shutil.which("mkfs.ext4"):
            pytest.skip("mkfs.ext4 is not installed")
        subprocess.run(["mkfs.ext4", "-q", "-b4096", tmp_path / "image", "80M"], check=True)
        how = ["-o", "loop", tmp_path / "image"]
    if subprocess.run(["mount", *how, folder], capture_output=True).returncode:
        pytest.skip("the kernel does not let this user mount such a file system")
    try:
        yield Disk(folder, kind)
    finally:
        kill_all_in(tmp_path)
        subprocess.run(["umount", "--lazy", folder], check=True)
        (tmp_path / "image").unlink(missing_ok=True)


def ask(port, numbers):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for number in numbers:
        opener.open(f"http://127.0.0.1:{port}/{number}", timeout=30).close()


def gaps(project):
    lines = project.run("tail", "-n", "100000", "--json").stdout.splitlines()
    return [it["data"] for it in map(json.loads, lines) if it["type"] == "GapRecorded"]


def await_reserve(project):
    until((project.data / layout.RESERVE / "15").exists, "the reserve")


@pytest.mark.parametrize("disk", KINDS, indirect=True)
def test_a_child_that_logs_keeps_serving_and_each_dropped_byte_is_in_a_gap(disk):
    project = disk.project
    project.apply(web=WEB)
    web = project.row("web", ready=True)
    ask(web["port"], range(10))
    until(lambda: len(project.output("web")) == 10 * LINE_BYTES)
    disk.fill()
    ask(web["port"], range(10, 300))
    until(lambda: len(project.output("web")) + dropped(project) == 300 * LINE_BYTES)
    assert "the output of web is being dropped" in project.run("status").stdout
    kill(project.guardian)
    disk.fill()
    ask(web["port"], range(300, 600))
    until(lambda: len(project.output("web")) + dropped(project) == 600 * LINE_BYTES)
    lost = dropped(project)
    assert lost > 500 * LINE_BYTES

    disk.free()
    project.row("web", output_dropped=0, pid=web["pid"])
    ask(web["port"], [600])
    project.run("retry")
    recorded = until(lambda: gaps(project), "the gap")
    assert {(it["reason"], it["stream"]) for it in recorded} == {("disk_full", "stdout")}
    until(lambda: sum(it["end"] - it["start"] for it in gaps(project)) == lost, "every gap")
    shown = project.run("logs", "web").stdout
    assert f"{lost:,} bytes of stdout are missing" in shown and shown.split()[-1] == "600"


def dropped(project):
    return project.rows()["web"]["output_dropped"]


@pytest.mark.thorough
@pytest.mark.parametrize("disk", KINDS, indirect=True)
def test_stop_runs_its_hook_and_down_ends_everything(disk):
    project = disk.project
    chatty = {"command": "while seq 100; do sleep 0.01; done", "stop": {"drain": "touch drained"}}
    rows = project.apply(chatty=chatty, idle={"command": SLEEP, "replicas": 5})
    await_reserve(project)
    disk.fill()
    until(lambda: project.rows()["chatty"]["output_dropped"])
    assert project.refusal("restart", name="chatty").code == "disk_full"
    assert alive(rows["chatty"]["pid"])
    project.run("stop", "chatty")
    assert (project.folder / "drained").exists() and not alive(rows["chatty"]["pid"])
    disk.fill()
    project.run("down")
    project.assert_nothing_runs()
    assert project.client.status()["supervisor"] == "down"
    assert "disk_full" in {it["reason"] for it in gaps(project)}


@pytest.mark.thorough
@pytest.mark.parametrize("disk", ["tmpfs", "ext4"], indirect=True)
@pytest.mark.parametrize("top", ["", 'history_limit = "1MiB"'], ids=["one file", "past its end"])
def test_stop_and_down_work_while_a_program_takes_every_byte_that_is_freed(disk, top):
    project = disk.project
    project.apply(top, many={"command": SLEEP, "replicas": 200}, flood={"command": SLEEP})
    await_reserve(project)
    disk.fill()
    with subprocess.Popen([sys.executable, "-c", GREEDY, disk.folder / "greedy"]) as greedy:
        try:
            project.run("stop", "flood")
            project.run("down", patience=200)
        finally:
            greedy.kill()
    project.assert_nothing_runs()
    assert project.client.status()["supervisor"] == "down"


@pytest.mark.thorough
@pytest.mark.parametrize("disk", ["tmpfs", "ext4", "inodes"], indirect=True)
@pytest.mark.parametrize("roles", [["owner"], ["owner", "guardian"]], ids="+".join)
def test_down_works_after_a_kill_on_a_full_disk(disk, roles):
    project = disk.project
    pid = project.apply(web={"command": SLEEP})["web"]["pid"]
    await_reserve(project)
    disk.fill()
    kill(*(getattr(project, role) for role in roles))
    project.run("down")
    assert not alive(pid) and project.client.status()["supervisor"] == "down"


@pytest.mark.thorough
def test_the_log_has_room_for_every_stop_by_the_time_that_up_answers(disk):
    project = disk.project
    hooks = {"quiet": "true", "drain": "true"}
    many = {"command": "trap exit TERM; sleep 600 & wait", "replicas": 160, "stop": hooks}
    project.apply(many=many)
    (last,) = project.data.glob("log/*.log")
    allocated = last.stat().st_blocks * 512
    project.run("down", patience=200)
    assert list(project.data.glob("log/*.log")) == [last] and last.stat().st_size < allocated


def test_a_new_file_of_the_log_has_its_room_at_once(disk):
    project = disk.project
    project.apply('history_limit = "1MiB"', idle={"command": SLEEP})
    await_reserve(project)
    first = max(project.data.glob("log/*.log"))
    while (last := max(project.data.glob("log/*.log"))) == first:
        project.client.ask("signal", name="idle", signal="SIGWINCH")
    project.client.ask("signal", name="idle", signal="SIGWINCH")  # It waits for the roll to end.
    assert last.stat().st_blocks * 512 >= MIB


@pytest.mark.thorough
def test_down_works_when_its_events_outgrow_the_last_file_of_the_log(disk):
    project = disk.project
    project.apply('history_limit = "1MiB"', many={"command": SLEEP, "replicas": 150})
    await_reserve(project)
    disk.fill()
    project.run("down", patience=200)
    project.assert_nothing_runs()
    last = max(project.data.glob("log/*.log"))
    disk.free()
    project.apply('history_limit = "1MiB"', one={"command": SLEEP})
    assert max(project.data.glob("log/*.log")) > last


@pytest.mark.thorough
def test_the_reserve_serves_one_stop_after_another_and_output_resumes_afterwards(disk):
    project = disk.project
    project.apply(web=WEB, idle={"command": SLEEP, "replicas": 6, "stop": {"drain": "echo >> ran"}})
    port = project.row("web", ready=True)["port"]
    await_reserve(project)
    for number in range(6):
        disk.fill()
        project.client.ask("stop", name=f"idle#{number}")
        until(lambda: not (project.data / layout.RESERVE / "spent").exists())
    assert len(project.lines("ran")) == 6
    disk.free()
    ask(port, [1])
    assert until(lambda: project.output("web")).split() == [b"1"]
