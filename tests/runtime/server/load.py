"""What each engine of kills.py does until it is killed. It prints all that it is told."""

import contextlib
import fcntl
import itertools
import json
import os
import random
import zlib

import trio

import durafold
from durafold import Command, Event, Machine, Retry, Send, State, box
from tests.support.machines import Finish, Want, Work, task

_HOT_KEYS = ["a", "b", "c", "d"]


class Tally(State):
    count: int = 0


class Add(Command):
    line: str


class Added(Event):
    line: str
    before: int


def decide(state, command: Add, ctx):
    return [Added(command.line, state.count)]


def evolve(state, event: Added):
    return Tally(state.count + 1)


tally = Machine("tally", Tally, decide, evolve)
MACHINES = [tally, task]


def fingerprint(record):
    return zlib.crc32(repr((record.machine, record.key, record.type, record.data)).encode())


def _say(*words):
    os.write(1, json.dumps(words).encode() + b"\n")


async def _commit(engine, name, line, keys, command_id):
    sends = [Send(tally, key, Add(line)) for key in keys]
    while True:
        with contextlib.suppress(durafold.OutcomeUnknown):
            receipts = await engine.send_all(sends, command_id=command_id)
            _say("acknowledged", name, line, [it.version for it in receipts], receipts[0].duplicate)
            return
        if command_id is None:
            return


async def _paced():
    """On a slow machine, less load and not more."""
    for number in itertools.count():
        yield number
        await trio.sleep(0.005 + number / 1000)


async def _send(engine, name, kind):
    async with contextlib.aclosing(_paced()) as numbers:
        async for number in numbers:
            line = f"{name} {kind} {number}"
            if kind == "effects":
                with contextlib.suppress(durafold.OutcomeUnknown):
                    await engine.send(task, line, Want())
                    _say("wanted", line)
                continue
            if kind == "shared ids":  # The engines send these at about the same time, and again.
                line = f"shared {engine.seq // 20 - number % 3}"
            is_hot = kind != "own keys"
            keys = random.Random(line).sample(_HOT_KEYS, 2) if is_hot else [line, name]
            has_id = kind == "shared ids" or number % 2
            await _commit(engine, name, line, keys, line if has_id else None)


async def _subscribe(engine, name):
    async for record in engine.subscribe(max(engine.seq - 20, 0)):
        _say("seen", name, record.seq, fingerprint(record))


async def _ensure(boxes, owners):
    for owner in owners:
        _say("box", owner, (await boxes.ensure(owner, desktop=False)).box_id)


async def main(name, owners, url, base_url, key, locks):
    async def work(effect: Work, attempt):
        with open(f"{locks}/{attempt.idempotency_key}", "w") as lock:
            is_alone = False
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                is_alone = True
            _say("ran", attempt.key, attempt.idempotency_key, attempt.uncertain, is_alone)
            await trio.sleep(0.05)
        return Finish()

    boat = box.Boat(key, base_url)
    handlers = [
        durafold.Handler(work, concurrency=2),
        *box.handlers(boat, retry=Retry(delay=0.01, max_delay=0.1)),
    ]
    machines = [*MACHINES, *box.MACHINES]
    async with (
        durafold.open_engine(url, machines, handlers=handlers, lock_timeout=100) as engine,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(_ensure, box.Boxes(engine, boat), owners)
        nursery.start_soon(_subscribe, engine, name)
        for kind in ("own keys", "hot keys", "shared ids", "effects"):
            nursery.start_soon(_send, engine, name, kind)
