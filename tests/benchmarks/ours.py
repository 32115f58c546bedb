"""The benchmarks' workloads on durafold. Each returns operations a second."""

import asyncio
import shutil
import time

import trio

import durafold.aio
import durafold.blocking
from durafold import Attempt, Command, Effect, Event, Machine, Send, State, open_engine, replace
from durafold.log.reading import read_log


class Counter(State):
    total: int = 0


class Add(Command):
    amount: int


class Added(Event):
    amount: int


def decide(state, command: Add, ctx):
    return [Added(command.amount)]


def evolve(state, event: Added):
    match event:
        case Added(amount):
            return replace(state, total=state.total + amount)


counter = Machine("counter", Counter, decide, evolve)


class Chain(State):
    steps: int = 0
    done: int = 0


class Begin(Command):
    steps: int


class Finish(Command):
    step: int


class Begun(Event):
    steps: int


class Finished(Event):
    step: int


class Step(Effect):
    step: int


def decide_chain(state, command: Begin | Finish, ctx):
    return [Begun(command.steps) if isinstance(command, Begin) else Finished(command.step)]


def evolve_chain(state, event: Begun | Finished):
    return Chain(event.steps) if isinstance(event, Begun) else replace(state, done=event.step)


def pending_chain(state) -> list[Step]:
    return [Step(state.done + 1)] if state.done < state.steps else []


chain = Machine("chain", Chain, decide_chain, evolve_chain, pending_chain)


def _rate(count, began, engine):
    rate = count / (time.perf_counter() - began)
    assert sum(state.total for state in engine.states(counter).values()) == count
    return rate


def trio_senders(folder, count, senders=1):
    async def sender(engine, key):
        for _ in range(count // senders):
            await engine.send(counter, key, Add(1))

    async def main():
        async with open_engine(folder, [counter]) as engine:
            began = time.perf_counter()
            async with trio.open_nursery() as nursery:
                for number in range(senders):
                    nursery.start_soon(sender, engine, f"c{number}")
            return _rate(count // senders * senders, began, engine)

    return trio.run(main)


def asyncio_senders(folder, count, senders=1):
    async def sender(engine, key):
        for _ in range(count // senders):
            await engine.send(counter, key, Add(1))

    async def main():
        async with durafold.aio.open_engine(folder, [counter]) as engine:
            began = time.perf_counter()
            await asyncio.gather(*(sender(engine, f"c{number}") for number in range(senders)))
            return _rate(count // senders * senders, began, engine)

    return asyncio.run(main())


def blocking_sender(folder, count):
    with durafold.blocking.open_engine(folder, [counter]) as engine:
        began = time.perf_counter()
        for _ in range(count):
            engine.send(counter, "c", Add(1))
        return _rate(count, began, engine)


def effects(folder, count):
    async def step(effect: Step, attempt: Attempt):
        return Finish(effect.step)

    async def main():
        async with open_engine(folder, [chain], handlers=[step]) as engine:
            began = time.perf_counter()
            await engine.send(chain, "c", Begin(count))
            await engine.wait(chain, "c", lambda state: state.done == count)
            return count / (time.perf_counter() - began)

    return trio.run(main)


def fill_one_by_one(folder, count):
    """A frame for each event, which is the slowest kind of log to replay."""
    blocking_sender(folder, count)


def fill_widely(folder, count, instances):
    with durafold.blocking.open_engine(folder, [counter]) as engine:
        for first in range(0, count, 250):
            numbers = range(first, first + 250)
            engine.send_all([Send(counter, f"c{it % instances}", Add(1)) for it in numbers])


def replay(folder, count):
    began = time.perf_counter()
    fold = read_log(folder, [counter], use_table=False)
    rate = count / (time.perf_counter() - began)
    assert sum(state.total for state in fold.states(counter).values()) == count
    return rate


def reopen(folder, count, cached=True):
    """From `open_engine` until it is ready for a command."""
    for cache in () if cached else ("table", "snapshots"):  # The last release has the latter.
        shutil.rmtree(folder / cache, ignore_errors=True)

    async def main():
        began = time.perf_counter()
        async with open_engine(folder, [counter]) as engine:
            return _rate(count, began, engine)

    return trio.run(main)


def fill_and_reopen(folder, count):
    fill_widely(folder, count, instances=100)
    return reopen(folder, count, cached=False)
