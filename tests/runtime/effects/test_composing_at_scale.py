"""Sends and reactions in great numbers, among several processes, and under SIGKILL."""

import random
import signal
import threading
import time

import pytest
import trio

import durafold
from durafold import Reaction, Send
from durafold.blocking import open_engine
from durafold.runtime.front_ends.engine import open_with
from durafold.runtime.front_ends.wiring import Options
from tests.support import postgres
from tests.support.composed import (
    AwaitChildren,
    AwaitNeeds,
    Begin,
    Credit,
    Finish,
    Pay,
    Start,
    account,
    await_children,
    await_needs,
    awaiting,
    do_work,
    node,
    task,
)
from tests.support.programs import eventually, program

pytestmark = pytest.mark.thorough

# It dies after so many steps: while it decides, or between a commit and knowing of it.
WORKER = """
import asyncio, signal
from durafold import Handler, aio
from durafold.runtime import view
from durafold.runtime.commit import serving
from tests.support.composed import *

moment, left = sys.argv[2], int(sys.argv[3])
serve, apply = serving.serve, view.View.apply

def step(at, count):
    global left
    left -= count * (at == moment)
    if left <= 0:
        os.kill(os.getpid(), signal.SIGKILL)

def serve_and_step(*arguments):
    failure = serve(*arguments)
    step("deciding", 1)
    return failure

def step_and_apply(self, entries, own, **options):
    step("committed", own * len(entries))
    apply(self, entries, own, **options)

serving.serve, view.View.apply = serve_and_step, step_and_apply

async def main():
    # Or the handler would be blamed for the deaths, and parked.
    machines, handlers = [account, node], [await_children, Handler(do_work, interruptible=True)]
    async with aio.open_engine(sys.argv[1], machines, handlers=handlers) as engine:
        await engine.failed()

asyncio.run(main())
"""


def is_remote(location):
    return location.startswith("postgresql")


@pytest.mark.timeout(600)
def test_parents_that_await_children_all_finish_with_a_few_calls_each(location):
    count, calls = 1000 if is_remote(location) else 10_000, []

    def counted(effect: AwaitChildren, reader):
        calls.append(1)
        return await_children.function(effect, reader)

    async def scenario():
        handlers = [Reaction(counted), do_work]
        async with durafold.open_engine(location, [node], handlers=handlers) as engine:
            await engine.send_all([Send(node, str(n), Start(1)) for n in range(count)])
            for n in range(count):
                await engine.wait(node, str(n), lambda it: it.ends)
            states = engine.states(node)
            assert len(states) == 2 * count
            assert {(it.starts, it.ends) for it in states.values()} == {(1, 1)}

    trio.run(scenario)
    assert len(calls) <= 6 * count  # At first and for each of two changes, and after a conflict.


def test_waiting_reactions_hold_no_task_and_no_claim(location):
    count, called = 1500, set()

    def counted(effect: AwaitNeeds, reader):
        called.add(reader.key)
        return await_needs(effect, reader)

    def tasks(task):
        return 1 + sum(tasks(it) for nursery in task.child_nurseries for it in nursery.child_tasks)

    async def scenario():
        async with durafold.open_engine(location, [task], handlers=[Reaction(counted)]) as engine:
            await engine.send_all([Send(task, str(n), Begin((f"{n}/0",))) for n in range(count)])
            runtime = engine._runtime
            while len(called) < count or runtime.effects.instances() or runtime.ledger.claims.held:
                await trio.sleep(0.01)
            assert tasks(trio.lowlevel.current_task()) < 30
            assert len(engine.pending_effects()) == count
            if is_remote(location):
                table = location.rpartition("schema=")[2] + ".effects"
                is_live = "holder IS NOT NULL OR due < 1::bigint << 62"
                assert postgres.shared().sql(f"SELECT id FROM {table} WHERE {is_live}") == []

    trio.run(scenario)


def test_an_instance_with_many_reactions_has_only_the_woken_one_called(location):
    calls = []

    def pending(state) -> list[AwaitNeeds]:
        return [AwaitNeeds((it,)) for it in state.needs]

    def react(effect: AwaitNeeds, reader):
        calls.append(effect.needs)
        if not reader.state(task, effect.needs[0]).done:
            return None
        return Begin(
            tuple(it for it in reader.state(many, reader.key).needs if (it,) != effect.needs)
        )

    many = durafold.Machine("many", task.state, task.decide, task.evolve, pending)
    keys = tuple(map(str, range(60)))
    with open_engine(location, [many, task], handlers=[Reaction(react)]) as engine:
        engine.send(many, "parent", Begin(keys))
        for key in keys:
            engine.send(task, key, Finish())
            engine.wait(many, "parent", lambda it, key=key: key not in it.needs, timeout=60)
    assert len(calls) <= 4 * len(keys)


def test_a_reader_of_a_whole_machine_gets_its_turn_among_busy_writers(location):
    def write(key):
        with open_engine(location, [account], lock_timeout=60) as engine:
            while not stop.is_set():
                engine.send(account, key, Credit(""))

    def slowly(reader):
        reader.states(account)
        time.sleep(0.05)
        return Finish()

    stop = threading.Event()
    threads = [threading.Thread(target=write, args=(key,)) for key in "ab"]
    with open_engine(location, [task, account], handlers=[awaiting], lock_timeout=60) as engine:
        try:
            for thread in threads:
                thread.start()
            eventually(lambda: len(engine.states(account)) == 2)
            assert engine.read_and_send(task, "t", slowly).state.done == 1
        finally:
            stop.set()
            for thread in threads:
                thread.join()


@pytest.mark.timeout(600)
def test_sends_and_reactions_happen_exactly_once_whenever_workers_are_killed(location):
    location += "&lease=1" if is_remote(location) else ""
    chance, paid, parents = random.Random(0), [], []
    options = Options(location, [account, node], lock_timeout=60, run_effects=False)

    async def scenario():
        async with open_with(options) as web:
            for turn, moment in enumerate(["deciding", "committed"] * 3):
                refs = [f"{turn}.{n}" for n in range(60)]
                sends = [Send(node, it, Start(2)) for it in refs[:30]]
                for n, ref in enumerate(refs):
                    sends.append(Send(account, f"a{n % 20}", Pay(f"a{n % 7}", ref)))
                await web.send_all(sends)
                paid.extend(refs)
                parents.extend(refs[:30])
                # The other is killed wherever it is by then.
                worker = (WORKER, location, moment, chance.randrange(1, 60))
                with program(*worker) as first, program(*worker) as second:
                    while not (status := first.poll() or second.poll()):
                        await trio.sleep(0.001)
                assert status == -signal.SIGKILL
            with program(WORKER, location, "never", 1):
                for key in parents:
                    await web.wait(node, key, lambda it: it.ends)
                for n in range(20):
                    await web.wait(account, f"a{n}", lambda it: not it.owing)

    trio.run(scenario)
    with open_engine(location, [account, node]) as engine:
        accounts, nodes = engine.states(account).values(), engine.states(node)
    assert sorted(ref for it in accounts for ref in it.credits) == sorted(paid)
    assert [outcome for it in accounts for outcome in it.outcomes] == ["paid"] * len(paid)
    assert len(nodes) == 3 * len(parents)
    assert {(it.starts, it.ends) for it in nodes.values()} == {(1, 1)}
