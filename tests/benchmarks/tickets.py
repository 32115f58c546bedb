"""Workloads on many instances of one indexed machine. `python -m` runs one in a fresh process."""

import json
import os
import random
import resource
import signal
import sys
import time
from datetime import timedelta

import trio

from durafold import Command, Event, Machine, Send, State, open_engine, replace


class Ticket(State):
    phase: str = "new"
    email: str = ""
    opened_at: float = 0.0
    notes: int = 0


class Open(Command):
    email: str


class Note(Command):
    pass


class Opened(Event):
    email: str
    at: float


class Noted(Event):
    pass


def decide(state, command: Open | Note, ctx):
    return [Opened(command.email, ctx.now) if isinstance(command, Open) else Noted()]


def evolve(state, event: Opened | Noted):
    if isinstance(event, Opened):
        return Ticket("open", event.email, event.at)
    return replace(state, notes=state.notes + 1)


ticket = Machine(
    "ticket",
    Ticket,
    decide,
    evolve,
    index=("phase", "opened_at"),
    final=lambda state: state.phase == "closed",
    retain=timedelta(days=30),
)


def key_of(number):
    """In no order, as ids are, which is the worst for the table."""
    return f"{number * 0x9E3779B97F4A7C15 % 2**64:016x}"


def opening(number):
    return Open(f"user{number}@example.test")


async def fill(folder, start, count):
    async with open_engine(folder, [ticket]) as engine:
        for first in range(start, count, 250):
            numbers = range(first, first + 250)
            await engine.send_all([Send(ticket, key_of(it), opening(it)) for it in numbers])


async def open_and_send(folder):
    began = time.perf_counter()
    async with open_engine(folder, [ticket]) as engine:
        assert (await engine.send(ticket, key_of(7), Note())).state.email
        took = time.perf_counter() - began
    with open("/proc/self/status") as status:  # getrusage would count the parent's too.
        (peak,) = (int(it.split()[1]) for it in status if it.startswith("VmHWM"))
    return {"seconds": took, "mebibytes": peak / 1024}


async def die_with_a_tail(folder, count):
    """It is killed just as a saving falls due, which is the longest tail of a quiet sender."""
    async with open_engine(folder, [ticket]) as engine:
        engine._ledger.on_unsaved = lambda: os.kill(os.getpid(), signal.SIGKILL)
        for first in range(0, count, 250):
            numbers = range(first, first + 250)
            await engine.send_all([Send(ticket, key_of(it), Note()) for it in numbers])


async def cold_sends(folder, among, count=2000):
    async with open_engine(folder, [ticket]) as engine:
        keys = map(key_of, random.sample(range(among), count))
        began = time.perf_counter()
        for key in keys:
            assert (await engine.send(ticket, key, Note())).state.email
    return count / (time.perf_counter() - began)


async def create(folder, count, senders=256):
    """Until the engine has closed, and so the table has caught up."""
    start, pauses = random.randrange(1 << 40, 1 << 60), {"sender": 0.0, "loop": 0.0}

    async def sender(engine, first):
        for number in range(start + first, start + count, senders):
            began = time.perf_counter()
            await engine.send(ticket, key_of(number), opening(number))
            pauses["sender"] = max(pauses["sender"], time.perf_counter() - began)

    async def ticker():
        while True:
            began = time.perf_counter()
            await trio.sleep(0.001)
            pauses["loop"] = max(pauses["loop"], time.perf_counter() - began)

    async with open_engine(folder, [ticket]) as engine, trio.open_nursery() as ticking:
        began = time.perf_counter()
        ticking.start_soon(ticker)
        async with trio.open_nursery() as nursery:
            for first in range(senders):
                nursery.start_soon(sender, engine, first)
        ticking.cancel_scope.cancel()
    return {"rate": count / (time.perf_counter() - began), **pauses}


async def pause_during(folder, work):
    """The longest that a lone sender waits while the engine compacts, erases or saves."""
    longest = 0.0

    async def sender(engine):
        nonlocal longest
        while True:
            began = time.perf_counter()
            await engine.send(ticket, key_of(7), Note())
            await trio.sleep(0.001)
            longest = max(longest, time.perf_counter() - began)

    async with open_engine(folder, [ticket]) as engine, trio.open_nursery() as nursery:
        await engine.send(ticket, key_of(7), Note())
        nursery.start_soon(sender, engine)
        began = time.perf_counter()
        if work == "compact":
            await engine.compact()
        elif work == "save":  # 2,000 new instances a second, which the table keeps up with.
            start = random.randrange(1 << 40, 1 << 60)
            for first in range(start, start + 20_000, 20):
                numbers, due = range(first, first + 20), trio.current_time() + 0.01
                await engine.send_all([Send(ticket, key_of(it), opening(it)) for it in numbers])
                await trio.sleep_until(due)
        else:
            assert await engine.erase(ticket, key_of(random.randrange(100, 100_000)))
        nursery.cancel_scope.cancel()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return {"pause": longest, "seconds": time.perf_counter() - began, "mebibytes": peak}


async def page(folder, pages=200):
    async with open_engine(folder, [ticket]) as engine:
        began, after = time.perf_counter(), None
        for _ in range(pages):
            found = await engine.find(
                ticket, where={"phase": "open"}, order_by="opened_at", after=after
            )
            assert len(found.states) == 100
            after = found.next
        return (time.perf_counter() - began) / pages * 1000


if __name__ == "__main__":
    print(json.dumps(trio.run(globals()[sys.argv[1]], *json.loads(sys.argv[2]))))
