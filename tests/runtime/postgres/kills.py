"""Three engine processes under load, while they and their server are killed.

A longer run than the suite's: python -m tests.runtime.postgres.kills ROUNDS
"""

import contextlib
import json
import os
import random
import signal
import sys
import threading
from collections import Counter

from durafold import box
from durafold.blocking import open_engine
from durafold.log.reading import read_log
from tests.support.machines import journal
from tests.support.postgres import Server
from tests.support.programs import eventually, hear, program, tell

KEY = box.Simulator.api_key

# One warm parent forks the engines, since starting Python would take most of the time.
_PARENT = """
    import itertools, json, logging, signal, ssl, trio, durafold, httpx
    import durafold.log.postgres.store, durafold.runtime.engine
    from durafold import Retry, Send, box
    logging.disable(logging.WARNING)
    url, base_url, key = sys.argv[1:]
    boat = box.Boat(key, base_url)
    handlers = box.handlers(boat, retry=Retry(delay=0.01, max_delay=0.1))

    async def send(engine, name):
        for number in itertools.count():
            line = f"{name}-{number}"
            sends = [Send(journal, f"{line}/{half}", write(line)) for half in "ab"]
            while True:
                try:
                    await engine.send_all(sends, command_id=line if number % 2 else None)
                    say(json.dumps(["acknowledged", name[0], line]))
                except durafold.OutcomeUnknown:
                    if number % 2:
                        continue
                break
            await trio.sleep(0.01 + number / 100)  # On a slow machine, less load and not more.

    async def ensure(boxes, owners):
        for owner in owners:
            ready = await boxes.ensure(owner, desktop=False)
            say(json.dumps(["box", owner, ready.box_id]))

    async def main(name, owners):
        machines = [journal, *box.MACHINES]
        async with durafold.open_engine(url, machines, handlers=handlers, lock_timeout=100) as it:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(ensure, box.Boxes(it, boat), owners)
                for sender in range(3):
                    nursery.start_soon(send, it, f"{name}.{sender}")

    pids = {}
    try:
        for order in sys.stdin:
            name, *owners = order.split()
            if (pid := pids.pop(name[0], None)) is not None:
                os.kill(pid, signal.SIGKILL)
                status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
                say(json.dumps(["ended", name[0], status]))
            if (pid := os.fork()) == 0:
                try:
                    trio.run(main, name, owners)
                except BaseException as error:
                    say(json.dumps(["failed", name, repr(error)]))
                finally:
                    os._exit(1)
            pids[name[0]] = pid
    finally:
        for pid in pids.values():
            os.kill(pid, signal.SIGKILL)
            say(json.dumps(["ended", "", os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])]))
"""


class _Told:
    def __init__(self, parent):
        self.lines = []
        self.acknowledged = Counter()
        self._thread = threading.Thread(target=self._listen, args=(parent,))
        self._thread.start()

    def _listen(self, parent):
        while line := hear(parent):
            self.lines.append(told := json.loads(line))
            if told[0] == "acknowledged":
                self.acknowledged[told[2].partition(".")[0]] += 1

    def of(self, kind):
        return [it[1:] for it in list(self.lines) if it[0] == kind]

    def await_progress(self, names):
        wanted = {name: self.acknowledged[name] + 3 for name in names}
        eventually(
            lambda: self.of("failed") or all(self.acknowledged[it] >= wanted[it] for it in names),
            100,
        )
        assert not self.of("failed")

    def end(self):
        self._thread.join()


@contextlib.contextmanager
def _engines(server, sim):
    with program(_PARENT, server.url(), sim.base_url, KEY) as parent:
        told = _Told(parent)
        try:
            yield parent, told
        finally:
            parent.stdin.close()  # It kills its engines, and then ends.
            parent.wait()
            told.end()


def run(server, sim, rounds, seed=0):
    """Each round kills the engine that began a create, before it hears of its box. Every third
    kills the server too."""
    chance, names, owners = random.Random(seed), {}, []
    with _engines(server, sim) as (parent, told):

        def replace(slot, generation):
            names[slot] = f"{slot}{generation}"
            tell(parent, " ".join([names[slot], *owners[-2:]]))

        for slot in "xyz":
            replace(slot, "")
        told.await_progress(names.values())
        for number in range(rounds):
            owners.append(f"owner-{number}")
            sim.fail("create", "hold_reply")
            creates = len(sim.calls("create"))
            for slot in (racers := chance.sample("xyz", 2)):
                replace(slot, f"{number}a")
            eventually(lambda: len(sim.calls("create")) > creates, 100)  # noqa: B023
            told.await_progress(names.values())
            if number % 3 == 1:
                server.kill()
                server.start()
            for slot in racers:
                replace(slot, f"{number}b")
            told.await_progress(names.values())
            sim.heal()
            eventually(lambda: owners[-1] in dict(told.of("box")) or told.of("failed"), 100)
    assert not told.of("failed")
    assert {status for _, status in told.of("ended")} == {-signal.SIGKILL}
    _check(server, sim, told, owners)
    return len(told.of("ended")), len(told.of("acknowledged"))


def _check(server, sim, told, owners):
    states = read_log(server.url(), [journal], use_table=False).states(journal)
    assert {f"{line}/a" for _, line in told.of("acknowledged")} <= states.keys()
    for key, state in states.items():
        line = key.partition("/")[0]
        assert state.lines == (line,) and states[f"{line}/a"] == states[f"{line}/b"]
    boat = box.Boat(KEY, sim.base_url)
    with open_engine(server.url(), box.MACHINES, handlers=box.handlers(boat)) as engine:
        boxes = box.Boxes(engine, boat)
        theirs = {owner: boxes.ensure(owner, desktop=False).box_id for owner in owners}
    assert sorted(theirs.values()) == sorted(sim.boxes())
    assert all(theirs[owner] == box_id for owner, box_id in told.of("box"))


if __name__ == "__main__":
    with Server() as its_server, box.Simulator() as its_sim:
        kills, commits = run(its_server, its_sim, int(sys.argv[1]), os.getpid())
    print(f"{kills} engines killed, {commits:,} commits acknowledged: none lost, no box doubled")
