"""How OOM kills are noticed, on files in the kernel's formats."""

import time
from types import SimpleNamespace

import pytest
import trio

from durafold.os.processes import oom
from durafold.supervisor.process.children import Children, Slot
from durafold.supervisor.process.vocabulary import NoteExited

SLOT = Slot("web", 1, "id")


class Kernel:
    def __init__(self, folder, has_controller):
        self.folder, self.kills = folder, 0
        self.has_controller = has_controller
        (folder / "memory.max").write_text(f"{40 << 20}\n")
        self.count(0, 0, 0)
        groups = SimpleNamespace(path=lambda slot, generation: str(folder))
        self.children = Children(None, None, groups)
        self.children._alarm = oom.Alarm(str(folder / "vmstat"))

    def count(self, everywhere, in_group, at_limit):
        (self.folder / "vmstat").write_text(f"pgfault 7\noom_kill {everywhere}\n")
        if self.has_controller:
            events = f"low 0\nhigh 0\nmax 9\noom {at_limit}\noom_kill {in_group}\n"
            (self.folder / "memory.events").write_text(events)

    def at_exit(self, code=None, signal=None):
        exit = NoteExited(1, code, signal, time.time())
        return self.children.kills_at_exit(SLOT, exit)


@pytest.mark.trio
async def test_each_further_kill_in_a_group_is_told_once(tmp_path, nursery, autojump_clock):
    kernel, told = Kernel(tmp_path, has_controller=True), []

    async def tell(kills):
        told.append(kills)

    nursery.start_soon(kernel.children.watch_kills, SLOT, tell)
    for counts in [(1, 0, 0), (2, 1, 0), (2, 1, 0), (4, 3, 1)]:
        kernel.count(*counts)
        await trio.sleep(5)
    assert told == [
        (1, "the machine or an outer cgroup ran short"),
        (3, "its tier's limit is 40 MiB"),
    ]


def test_a_group_that_counts_no_kill_is_believed_whatever_died_elsewhere(tmp_path):
    kernel = Kernel(tmp_path, has_controller=True)
    kernel.count(1, 0, 0)
    assert kernel.at_exit(signal="SIGKILL").total == 0


def test_without_a_controller_a_sigkill_at_the_time_of_an_oom_kill_is_probably_that(tmp_path):
    kernel = Kernel(tmp_path, has_controller=False)
    assert kernel.at_exit(signal="SIGKILL") is None
    kernel.count(1, 0, 0)
    assert kernel.at_exit(code=1) is kernel.at_exit(signal="SIGSEGV") is None
    assert "probably" in kernel.at_exit(signal="SIGKILL").detail
    assert "probably" in kernel.at_exit(code=137).detail
