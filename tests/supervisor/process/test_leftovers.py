"""Which processes the owner forgets. The engine is real, and the tests play its handlers."""

import contextlib
import time

import pytest
import trio

from durafold import Send, open_engine
from durafold.kits.cleanup.model import Disown, Hold, Resource, cleanup
from durafold.supervisor.builtin import MACHINES
from durafold.supervisor.output import model as o
from durafold.supervisor.output.model import output
from durafold.supervisor.owner import model as owners
from durafold.supervisor.process import leftovers
from durafold.supervisor.process import vocabulary as v
from durafold.supervisor.process.leftovers import Leftovers
from durafold.supervisor.process.model import process

DAY = 86_400
JOB = "job@a"


class Owner:
    def __init__(self, engine, folder):
        self.engine, self.folder = engine, folder

    async def run(self, key, days_ago, removed=False, spawned=True, passed_on=True):
        at, engine = time.time() - days_ago * DAY, self.engine
        life = [
            v.NoteStarted(1, v.Child("r", 7, 1), at, v.Watcher(1, 2)),
            v.NoteExited(1, 0, at=at),
        ]
        commands = [
            v.Declare("spec", v.Policy(restart="never"), "r"),
            *(life if spawned else [v.NoteNotStarted(1, "no such program")]),
            v.NoteCleared(1),
            *[v.Stop("removed")] * removed,
        ]
        await engine.send_all([Send(process, key, it) for it in commands])
        await engine.send_all([Send(output, key, it) for it in (o.Open(1, at), o.Retire(1))])
        if passed_on:
            await self.pass_on(key)

    async def pass_on(self, key):
        (session,) = self.engine.state(output, key).sessions
        for stream in o.STREAMS:
            await self.engine.send(output, key, o.CommitOffset(session.id, stream, 0, 0, True))

    def capture(self, key):
        (folder := self.folder / "output" / key).mkdir(parents=True)
        return folder

    async def forgets(self, key, keep_for=7 * DAY):
        await Leftovers(self.engine, keep_for, lambda: None).forget()
        generations = {self.engine.state(it, key).generation for it in (process, output)}
        assert len(generations) == 1
        return generations == {0}


@pytest.fixture
def opened(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    @contextlib.asynccontextmanager
    async def opened():
        async with open_engine(tmp_path, MACHINES) as engine:
            yield Owner(engine, tmp_path)

    return opened


@pytest.mark.parametrize("spawned", [True, False])
async def test_a_job_goes_with_its_output_once_its_time_is_up(opened, spawned):
    async with opened() as owner:
        await owner.run(JOB, days_ago=6, spawned=spawned)
        folder, seq = owner.capture(JOB), owner.engine.seq
        assert not await owner.forgets(JOB)
        assert not await owner.forgets(JOB, keep_for=None)
        assert folder.exists() and owner.engine.seq == seq
        assert await owner.forgets(JOB, keep_for=5 * DAY)
        assert not folder.exists()


async def test_a_job_stays_while_it_has_a_line_to_pass_on_or_a_cgroup(opened):
    async with opened() as owner:
        await owner.run(JOB, days_ago=8, passed_on=False)
        folder = owner.capture(JOB)
        assert not await owner.forgets(JOB)
        await owner.pass_on(JOB)
        await owner.engine.send(cleanup, f"slot/{JOB}", Hold("g", (Resource("cgroup", "path"),)))
        assert not await owner.forgets(JOB) and folder.exists()
        await owner.engine.send(cleanup, f"slot/{JOB}", Disown("g"))
        assert await owner.forgets(JOB)


async def test_a_job_whose_owner_died_halfway_through_forgetting_it_goes(opened):
    async with opened() as owner:
        await owner.run(JOB, days_ago=0, removed=True)
        folder = owner.capture(JOB)
        assert await owner.forgets(JOB) and not folder.exists()


async def test_a_job_that_is_started_again_while_it_is_being_forgotten_keeps_its_output(opened):
    async with opened() as owner:
        await owner.run(JOB, days_ago=8)
        engine, folder = owner.engine, owner.capture(JOB)
        read_and_send = engine.read_and_send

        async def and_then_start(*arguments, **options):
            await read_and_send(*arguments, **options)
            await engine.send(process, JOB, v.Declare("spec", v.Policy(restart="never"), "r"))

        engine.read_and_send = and_then_start
        await Leftovers(engine, DAY, lambda: None).forget()
        assert folder.exists() and engine.state(process, JOB).generation == 2


async def test_the_owner_looks_again_only_when_something_has_changed(opened, monkeypatch):
    monkeypatch.setattr(leftovers, "_LONGEST_PAUSE", 0.001)
    monkeypatch.setattr(leftovers, "_SHORTEST_PAUSE", 0.001)
    async with opened() as owner, trio.open_nursery() as nursery:
        await owner.engine.send(owners.owner, owners.KEY, owners.Claim(1, "r", revived=False))
        forgetter, looks = Leftovers(owner.engine, DAY, lambda: None), []
        forget = forgetter.forget
        forgetter.forget = lambda: looks.append(1) or forget()
        nursery.start_soon(forgetter.keep_forgetting)
        await trio.sleep(0.05)
        assert len(looks) <= 1
        await owner.run(JOB, days_ago=2)
        await owner.engine.wait(process, JOB, lambda state: not state.generation, timeout=10)
        nursery.cancel_scope.cancel()


async def test_a_removed_service_keeps_its_output_and_goes_once_that_is_deleted(opened):
    async with opened() as owner:
        await owner.run("web", days_ago=8, removed=True)
        folder = owner.capture("web")
        assert not await owner.forgets("web")
        folder.rmdir()
        assert await owner.forgets("web")


@pytest.mark.parametrize(
    ("key", "days_ago", "removed", "goes"),
    [
        ("web", 100, False, False),
        ("web", 6, True, False),
        ("web#3", 8, True, True),
        ("web:pruned", 0, True, True),
        ("instance@gone.example", 8, True, True),
        ("proxy@1", 100, True, False),
    ],
)
async def test_which_processes_without_output_go(opened, key, days_ago, removed, goes):
    async with opened() as owner:
        await owner.run(key, days_ago, removed)
        assert await owner.forgets(key) is goes
