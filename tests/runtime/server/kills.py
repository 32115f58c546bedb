"""Three engine processes under load, while they, their server and its pooler are killed.

A longer run than the suite's: python -m tests.runtime.server.kills ROUNDS [pooled]
"""

import contextlib
import itertools
import json
import os
import random
import signal
import sys
import tempfile
import threading
from collections import Counter, defaultdict

from durafold import box
from durafold.blocking import open_engine
from durafold.log.reading import read_log
from tests.runtime.server.load import MACHINES, fingerprint, tally
from tests.support.machines import Finish, Work, is_done, task
from tests.support.postgres import Pooler, Server
from tests.support.programs import eventually, hear, program, tell

KEY = box.Simulator.api_key

# One warm parent forks the engines, since starting Python would take most of the time.
_PARENT = """
    import json, logging, signal, ssl, trio, httpx
    import durafold.log.postgres.store, durafold.runtime.front_ends.engine
    from tests.runtime.server.load import main
    logging.disable(logging.WARNING)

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
                    trio.run(main, name, owners, *sys.argv[1:])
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
        self._by_kind = defaultdict(list)
        self.acknowledged = Counter()
        self._thread = threading.Thread(target=self._listen, args=(parent,))
        self._thread.start()

    def _listen(self, parent):
        while line := hear(parent):
            kind, *told = json.loads(line)
            self._by_kind[kind].append(told)
            if kind == "acknowledged":
                self.acknowledged[told[0]] += 1

    def of(self, kind):
        return list(self._by_kind[kind])

    def await_progress(self, names):
        wanted = {name: self.acknowledged[name] + 6 for name in names}
        eventually(
            lambda: self.of("failed") or all(self.acknowledged[it] >= wanted[it] for it in names),
            100,
        )
        assert not self.of("failed")

    def end(self):
        self._thread.join()


@contextlib.contextmanager
def _engines(url, sim):
    with (
        tempfile.TemporaryDirectory() as locks,
        program(_PARENT, url, sim.base_url, KEY, locks) as parent,
    ):
        told = _Told(parent)
        try:
            yield parent, told
        finally:
            parent.stdin.close()  # It kills its engines, and then ends.
            parent.wait()
            told.end()


def run(server, sim, rounds, seed=0, pooler=None):
    """Each round kills the engine that began a create, before it hears of its box. Every third
    kills the server too, and the round before that the pooler."""
    chance, names, owners = random.Random(seed), {}, []
    deaths = Counter()
    with _engines((pooler or server).url(lease=2), sim) as (parent, told):

        def replace(slot, generation):
            names[slot] = f"{slot}{generation}"
            tell(parent, " ".join([names[slot], *owners[-2:]]))

        for slot in "xyz":
            replace(slot, "")
        told.await_progress(names.values())
        for number in range(rounds):
            print(f"round {number + 1} of {rounds}", file=sys.stderr)
            owners.append(f"owner-{number}")
            sim.fail("create", "hold_reply")
            creates = len(sim.calls("create"))
            for slot in (racers := chance.sample("xyz", 2)):
                replace(slot, f"{number}a")
            eventually(lambda: len(sim.calls("create")) > creates, 100)  # noqa: B023
            told.await_progress(names.values())
            if victim := [pooler, server, None][number % 3]:
                victim.kill()
                victim.start()
                deaths[f"kills of the {type(victim).__name__.lower()}"] += 1
                told.await_progress(names.values())
            for slot in racers:
                replace(slot, f"{number}b")
            told.await_progress(names.values())
            sim.heal()
            eventually(lambda: owners[-1] in dict(told.of("box")) or told.of("failed"), 100)
    assert not told.of("failed")
    assert {status for _, status in told.of("ended")} == {-signal.SIGKILL}
    _check_boxes(server, sim, told, owners)
    return {"kills of engines": len(told.of("ended")), **deaths, **_check_log(server, told)}


def _check_boxes(server, sim, told, owners):
    boat = box.Boat(KEY, sim.base_url)
    with open_engine(server.url(), box.MACHINES, handlers=box.handlers(boat)) as engine:
        boxes = box.Boxes(engine, boat)
        theirs = {owner: boxes.ensure(owner, desktop=False).box_id for owner in owners}
    assert sorted(theirs.values()) == sorted(sim.boxes())
    assert all(theirs[owner] == box_id for owner, box_id in told.of("box"))


def _check_log(server, told):
    def work(effect: Work, attempt):
        return Finish()

    with open_engine(server.url(), MACHINES, handlers=[work]) as engine:
        eventually(lambda: not engine.pending_effects(task), 100)
        records = list(itertools.islice(engine.subscribe(), engine.seq))
        states = {it: engine.states(it) for it in (tally, task)}
    assert [it.seq for it in records] == list(range(1, len(records) + 1))
    replayed = read_log(server.url(), [tally, task], use_table=False)
    assert states == {it: replayed.states(it) for it in states}

    # Each commit is there whole and once, and was decided on the latest states.
    lines, counts = defaultdict(list), Counter()
    for it in [it for it in records if it.machine == tally.name]:
        assert it.event.before == counts[it.key]
        counts[it.key] += 1
        lines[it.event.line].append((it.seq, counts[it.key]))
    assert all(len(it) == 2 and it[1][0] == it[0][0] + 1 for it in lines.values())
    acknowledged = told.of("acknowledged")
    for _, line, versions, _ in acknowledged:
        assert [version for _, version in lines[line]] == versions
    firsts = Counter(line for _, line, _, is_duplicate in acknowledged if not is_duplicate)
    assert set(firsts.values()) == {1}

    last = {}
    for name, seq, seen in told.of("seen"):
        assert seen == fingerprint(records[seq - 1]) and last.get(name, seq - 1) == seq - 1
        last[name] = seq

    assert all(is_done(it) and len(it.done) == 1 for it in states[task].values())
    assert {key for (key,) in told.of("wanted")} <= states[task].keys()
    keys = {}
    for key, idempotency_key, uncertain, is_alone in told.of("ran"):
        assert is_alone and (uncertain or key not in keys)
        assert keys.setdefault(key, idempotency_key) == idempotency_key
    return {
        "events": len(records),
        "acknowledged commits": len(acknowledged),
        "duplicates among them": len(acknowledged) - len(firsts),
        "records that subscribers saw": len(told.of("seen")),
        "effects": len(keys),
        "runs of them": len(told.of("ran")),
    }


if __name__ == "__main__":
    with (
        Server() as its_server,
        Pooler(its_server)
        if sys.argv[2:] == ["pooled"]
        else contextlib.nullcontext() as its_pooler,
        box.Simulator() as its_sim,
    ):
        figures = run(its_server, its_sim, int(sys.argv[1]), os.getpid(), its_pooler)
    print(*(f"{count:9,} {what}" for what, count in figures.items()), sep="\n")
    print("Nothing was lost or doubled.")
