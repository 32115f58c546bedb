"""A `Rate` holds when its count is busy or can't be stored, and under a long queue."""

import errno

import pytest
import trio

from durafold import AttemptFailed, Handler, Rate, Send, WaitTimeout
from durafold.log.file import rates
from durafold.log.file.folder import Folder
from durafold.log.file.locks import take_claim
from durafold.runtime.effects.handlers import rate_name
from durafold.testing.disk import Drive, SimulatedDisk
from tests.support.hosts import ROOT, VirtualHost, simulated
from tests.support.machines import Drop, Finish, Want, Work, is_done, task


def noting(starts, rate):
    async def work(effect: Work, attempt):
        starts.append((attempt.key, trio.current_time()))
        return Finish()

    return Handler(work, rate=rate)


def take_the_count(drive, handler):
    """As another process does while it counts an attempt."""
    return take_claim(Folder(SimulatedDisk(drive), ROOT), rates._file("rate", rate_name(handler)))


async def test_nothing_starts_while_another_process_is_counting(autojump_clock):
    handler = noting(starts := [], Rate(100))
    async with simulated(drive := Drive(), [task], [handler]) as engine:
        count = take_the_count(drive, handler)
        await engine.send(task, "k", Want())
        await trio.sleep(0.2)
        assert not starts
        count.release()
        await engine.wait(task, "k", is_done, timeout=0.1)


async def test_a_retry_after_reaches_other_engines_though_the_count_was_busy(autojump_clock):
    drive, taken, starts = Drive(), [], []

    async def work(effect: Work, attempt):
        starts.append(trio.current_time())
        if len(starts) == 1:
            taken.append(take_the_count(drive, handler))
            raise AttemptFailed("too many requests", retry_after=5)
        return Finish()

    handler = Handler(work, rate=Rate(100))
    async with simulated(drive, [task], [handler]) as engine:
        await engine.send(task, "first", Want())
        await trio.sleep(0.5)
        taken[0].release()
        await trio.sleep(0.5)
    async with simulated(drive, [task], [handler]) as engine:
        await engine.send(task, "second", Want())
        await engine.wait(task, "second", is_done, timeout=6)
    assert starts[1] - starts[0] >= 5


async def test_effects_wait_and_warn_once_while_attempts_can_not_be_counted(autojump_clock, caplog):
    def refuse(call, path):
        if "/rate-" in path:
            raise OSError(errno.EIO, "Input/output error")

    host, starts = VirtualHost(SimulatedDisk(drive := Drive())), []
    async with simulated(drive, [task], [noting(starts, Rate(100))], host) as engine:
        host.disk.before = refuse
        await engine.send(task, "k", Want())
        with pytest.raises(WaitTimeout, match="can't count its attempts"):
            await engine.wait(task, "k", is_done, timeout=3.5)
        assert not starts and caplog.text.count("can't count its attempts") == 1
        host.disk.before = None
        await engine.wait(task, "k", is_done, timeout=2)


async def test_an_effect_that_borrows_a_place_still_keeps_to_the_rate(autojump_clock):
    starts = []

    async def work(effect: Work, attempt, engine):
        starts.append(trio.current_time())
        if attempt.key == "parent":
            await engine.send(task, "child", Want())
            await engine.wait(task, "child", is_done)
        return Finish()

    handler = Handler(work, rate=Rate(1, per=2), concurrency=2)
    async with simulated(Drive(), [task], [handler]) as engine:
        await engine.send(task, "parent", Want())
        await engine.wait(task, "parent", is_done, timeout=3)
    parent, child = starts
    assert child - parent >= 2


async def test_effects_that_are_dropped_from_a_long_queue_use_up_no_permits(autojump_clock):
    keys, starts = [f"k{n}" for n in range(1100)], []
    async with simulated(Drive(), [task], [noting(starts, Rate(1, per=2))]) as engine:
        await engine.send_all([Send(task, key, Want()) for key in keys])
        await trio.sleep(1)
        [(first, began)] = starts
        *dropped, last = [key for key in keys if key != first]
        await engine.send_all([Send(task, key, Drop()) for key in dropped])
        await engine.wait(task, last, is_done, timeout=2)
    [(second, next_began)] = starts[1:]
    assert second == last and 2 <= next_began - began < 3
