"""Workloads on flows, and an outage. `python -m` runs one in a fresh process."""

import json
import logging
import sys
import time
from pathlib import Path

import trio

from durafold import Attempt, AttemptFailed, Send, open_engine
from durafold.flows import Run, flow, step
from tests.benchmarks.growth import Set, alarm
from tests.benchmarks.ours import Begin, Finish, Step, chain


@step
async def increment(attempt: Attempt, number: int) -> int:
    return number + 1


@step
def increment_in_a_thread(attempt: Attempt, number: int) -> int:
    return number + 1


@flow
async def in_a_row(run: Run, count: int, threaded: bool) -> int:
    number = 0
    for _ in range(count):
        number = await (increment_in_a_thread if threaded else increment)(number)
    return number


@flow
async def fanning_out(run: Run, count: int) -> int:
    return sum(await run.all([increment(0) for _ in range(count)]))


@flow
async def sleeper(run: Run, number: int) -> int:
    await run.sleep(24 * 3600)
    return await increment(number)


def _opened(location):
    steps = [increment, increment_in_a_thread]
    return open_engine(location, [in_a_row, fanning_out, sleeper], handlers=steps)


async def _result(engine, machine, key, *arguments):
    await engine.send(machine, key, machine.start(*arguments))
    return (await engine.wait(machine, key, lambda state: state.done)).result


async def steps_in_a_row(location, count):
    """Steps a second."""
    async with _opened(location) as engine:
        began = time.perf_counter()
        assert await _result(engine, in_a_row, "k", count, False) == count
        return count / (time.perf_counter() - began)


async def at_once(location, count, threaded):
    """Flows a second. Each has a caller of its own, who starts it and waits for its result."""

    async def caller(engine, key):
        assert await _result(engine, in_a_row, key, 3, threaded) == 3

    async with _opened(location) as engine:
        began = time.perf_counter()
        async with trio.open_nursery() as nursery:
            for number in range(count):
                nursery.start_soon(caller, engine, f"k{number}")
        return count / (time.perf_counter() - began)


async def fan_out(location, count):
    """Microseconds a branch."""
    async with _opened(location) as engine:
        began = time.perf_counter()
        assert await _result(engine, fanning_out, "k", count) == count
        return (time.perf_counter() - began) / count * 1e6


def _peak_mebibytes():
    with open("/proc/self/status") as status:  # getrusage would count the parent's too.
        (peak,) = (int(it.split()[1]) for it in status if it.startswith("VmHWM"))
    return peak / 1024


async def _send_to_many(engine, machine, count, command_of):
    for first in range(0, count, 250):
        numbers = range(first, min(first + 250, count))
        await engine.send_all([Send(machine, f"k{it}", command_of(it)) for it in numbers])


async def sleeping(location, count):
    """The peak of resident memory, with all of them started."""
    async with _opened(location) as engine:
        await _send_to_many(engine, sleeper, count, sleeper.start)
        for key in ("k0", f"k{count - 1}"):
            assert [it.kind for it in (await engine.get(sleeper, key)).waits] == ["sleep"]
    return _peak_mebibytes()


async def timers(location, count):
    """As `sleeping`, for a machine that has one timer and no more."""
    async with open_engine(location, [alarm]) as engine:
        await _send_to_many(engine, alarm, count, lambda _: Set(time.time() + 24 * 3600))
    return _peak_mebibytes()


class _LineCounter(logging.Handler):
    lines = 0

    def emit(self, record):
        self.lines += len(self.format(record).splitlines())


def _log_bytes(folder):
    """A segment's file is longer than its frames, and the rest is zeros."""
    return sum(len(it.read_bytes().rstrip(b"\0")) for it in Path(folder, "log").iterdir())


async def outage(folder, count, seconds):
    """With default options, once every effect has failed and the early retries are used up."""
    is_down, attempts, tried, served = True, 0, set(), []

    async def call(effect: Step, attempt: Attempt):
        nonlocal attempts
        attempts += 1
        tried.add(attempt.key)
        if is_down:
            raise AttemptFailed("503 Service Unavailable")
        served.append(time.perf_counter())
        return Finish(effect.step)

    logging.getLogger("durafold").addHandler(counter := _LineCounter())
    async with open_engine(folder, [chain], handlers=[call]) as engine:
        await _send_to_many(engine, chain, count, lambda _: Begin(1))
        while len(tried) < count:
            await trio.sleep(0.1)
        await trio.sleep(3)
        size, lines, cpu = _log_bytes(folder), counter.lines, time.process_time()
        before = attempts
        await trio.sleep(seconds)
        spent = {"cpu": time.process_time() - cpu, "bytes": _log_bytes(folder) - size}
        spent |= {"lines": counter.lines - lines, "attempts": attempts - before}
        is_down, ended = False, time.perf_counter()
        while len(served) < count:
            await trio.sleep(0.1)
    a_minute = {name: amount * 60 / seconds for name, amount in spent.items()}
    return a_minute | {"thousandth": served[999] - ended, "last": served[-1] - ended}


if __name__ == "__main__":
    print(json.dumps(trio.run(globals()[sys.argv[1]], *json.loads(sys.argv[2]))))
