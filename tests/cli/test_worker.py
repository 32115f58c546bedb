"""`durafold worker`."""

import signal
import subprocess
import sys

import pytest

from durafold.blocking import open_engine
from tests.support.invoking import invoke
from tests.support.machines import Want, is_done, task
from tests.support.programs import DURAFOLD, hear, started, tell

pytestmark = pytest.mark.thorough

APP = """
import asyncio
from durafold import aio, blocking
from tests.support.machines import *

def work(effect: Work, attempt):
    print("begun", flush=True)
    input()
    return Finish()

async def work_async(effect: Work, attempt):
    return await asyncio.to_thread(work, effect, attempt)

plain = blocking.declare_engine("data", [task], handlers=[work], run_effects=False,
                                close_timeout=60)
on_a_loop = aio.declare_engine("elsewhere", [task], handlers=[work_async], close_timeout=60)
listed = [task, journal, work_async]
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "app.py").write_text(APP)
    with open_engine(tmp_path / "data", [task]) as engine:
        engine.send(task, "a", Want())
    return tmp_path


@pytest.fixture
def in_this_process(folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.delitem(sys.modules, "app", raising=False)
    before = signal.getsignal(signal.SIGTERM)
    yield
    del sys.modules["app"]
    signal.signal(signal.SIGTERM, before)


def worker(folder, *arguments):
    return started([*DURAFOLD, "worker", "--app", *arguments], cwd=folder, stderr=subprocess.PIPE)


@pytest.mark.parametrize(
    ("arguments", "stop"),
    [
        (["app:plain"], signal.SIGTERM),
        (["app:on_a_loop", "--data-dir", "data"], signal.SIGINT),
        (["app:listed", "--data-dir", "data"], signal.SIGTERM),
    ],
)
def test_it_runs_handlers_and_lets_them_finish_when_it_is_stopped(folder, arguments, stop):
    with worker(folder, *arguments) as process:
        assert process.stderr.readline() == f"durafold: running task on {folder}/data\n"
        assert hear(process) == "begun"
        process.send_signal(stop)
        assert process.stderr.readline().startswith("durafold: stopping")
        tell(process)
        assert (process.wait(), process.stderr.read()) == (0, "")
    with open_engine(folder / "data", [task]) as engine:
        assert is_done(engine.state(task, "a"))


def test_a_second_signal_ends_it_at_once(folder):
    with worker(folder, "app:plain") as process:
        assert process.stderr.readline() and hear(process) == "begun"
        process.terminate()
        assert process.stderr.readline().startswith("durafold: stopping")
        process.terminate()
        assert process.wait() == -signal.SIGTERM


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["app:task", "--data-dir", "data"], 2, "there is nothing to run"),
        (["app:plain", "--app", "app:task"], 2, "give no other --app"),
        (["app:engine", "--data-dir", "data"], 2, "Its declared engines are: plain, on_a_loop"),
        (["app:plain", "--data-dir", "app.py/data"], 1, "app.py"),
    ],
)
def test_it_says_why_it_cant_run(in_this_process, arguments, status, words):
    assert words in invoke("worker", "--app", *arguments, status=status).err


def test_other_verbs_take_a_declared_engine_and_leave_it_unopened(folder, in_this_process):
    assert "Work" in invoke("replay", "--app", "app:on_a_loop", "--data-dir", "data").out
    assert not (folder / "elsewhere").exists()
