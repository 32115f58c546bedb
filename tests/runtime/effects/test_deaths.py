"""A handler that kills its process: with real processes, then at length on a simulated disk."""

import contextlib
import itertools
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import trio
import trio.testing

from durafold import AttemptFailed, Handler, Retry, Send, WaitTimeout, blocking
from durafold.log.reading import open_store
from durafold.testing.disk import Crash, Drive, SimulatedDisk
from tests.support import postgres
from tests.support.fronts import location
from tests.support.hosts import SeededHost, VirtualHost, simulated
from tests.support.invoking import invoke
from tests.support.machines import Arm, Finish, Want, Work, alarm, is_done, task
from tests.support.postgres import place, relay
from tests.support.programs import eventually

__all__ = ["location", "place", "relay"]

WORKER = """
import asyncio, ctypes, os, resource, signal, sys, time, trio
import durafold, durafold.aio, durafold.blocking
from tests.support.machines import *

location, front, how = sys.argv[1:]
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

def work(effect: Work, attempt):
    os.write(1, f"{attempt.key} {attempt.number}\\n".encode())
    if attempt.key != "deadly":
        time.sleep(0.2)
        return Finish()
    if how == "segfault": ctypes.string_at(0)
    if how == "exit": os._exit(3)
    if how == "kill": os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(600)

def at_rest(engine):
    return all(it.parked for it in engine.pending_effects())

async def main(opener, sleep):
    async with opener(location, [task], handlers=[work]) as engine:
        while not at_rest(engine): await sleep(0.02)

if front == "trio": trio.run(main, durafold.open_engine, trio.sleep)
elif front == "asyncio": asyncio.run(main(durafold.aio.open_engine, asyncio.sleep))
else:
    with durafold.blocking.open_engine(location, [task], handlers=[work]) as engine:
        while not at_rest(engine): time.sleep(0.02)
"""


def worker(location, *arguments):
    lease = "&lease=2" if location.startswith("postgresql:") else ""  # Each death costs one.
    argv = [sys.executable, "-c", WORKER, location + lease, *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(argv, cwd=Path(__file__).parents[3], **pipes)


def want(location, *keys):
    with blocking.open_engine(location, [task]) as engine:
        engine.send_all([Send(task, key, Want()) for key in keys])


@pytest.mark.parametrize(
    ("front", "how", "status"),
    [
        ("blocking", "kill", -signal.SIGKILL),
        pytest.param("asyncio", "segfault", -signal.SIGSEGV, marks=pytest.mark.thorough),
        pytest.param("trio", "exit", 3, marks=pytest.mark.thorough),
    ],
)
def test_a_handler_that_kills_its_process_is_parked_and_its_neighbours_finish(
    location, front, how, status
):
    want(location, "a", "deadly", "b", "c")
    statuses = []
    while not statuses or statuses[-1]:
        assert len(statuses) < 9
        with worker(location, front, how) as process:
            said, complaints = process.communicate(timeout=120)
        statuses.append(process.returncode)
        assert process.returncode in (0, status), complaints
        assert all(line.endswith(" 1") for line in said.splitlines())
    assert statuses == [status] * 5 + [0]
    assert "Work for task 'deadly' is parked" in complaints
    with blocking.open_engine(location, [task]) as engine:
        (parked,) = engine.pending_effects()
        assert (parked.key, parked.parked, parked.failures) == ("deadly", True, 0)
        with pytest.raises(WaitTimeout, match="Work is parked: its process died 5 times"):
            engine.wait(task, "deadly", is_done, timeout=0)
    told = invoke("why", "deadly", "--data-dir", location).out
    assert "its process died 5 times" in told and "durafold retry" in told
    assert "attempt 0" not in told and "0 attempts" not in told


@pytest.mark.thorough
def test_a_sigkill_from_outside_is_no_failed_attempt(location):
    want(location, "deadly")
    for _ in range(4):
        with worker(location, "blocking", "hang") as process:
            try:
                assert process.stdout.readline() == "deadly 1\n"
            finally:
                process.kill()

    def work(effect: Work, attempt):
        return Finish()

    handler = Handler(work, retry=Retry(attempts=1))
    with blocking.open_engine(location, [task], handlers=[handler]) as engine:
        engine.wait(task, "deadly", is_done, timeout=60)
        assert engine.seq == 2


@pytest.mark.thorough
def test_a_connection_that_is_lost_again_and_again_is_no_death(place, relay):
    runs = []

    async def work(effect: Work, attempt):
        runs.append(attempt)
        if len(runs) < 8:
            await trio.sleep_forever()
        return Finish()

    url = place.at(relay, lease=0.5)
    with blocking.open_engine(url, [task], handlers=[Handler(work, trio=True)]) as engine:
        engine.send(task, "k", Want())
        for count in range(1, 8):
            eventually(lambda count=count: len(runs) >= count)
            relay.cut()
            eventually(lambda count=count: runs[count - 1].cancelled)
            relay.heal()
        eventually(lambda: is_done(engine.state(task, "k")))
    assert place.sql("SELECT note FROM {}.effects WHERE key <> ''") == []


@pytest.mark.thorough
def test_a_note_on_a_server_waits_for_no_disk_and_leaves_appends_waiting():
    postgres.require()
    with postgres.Server() as server, contextlib.closing(open_store(server.url())) as store:
        assert store.prepare()
        session = store.begin_session()
        row = "INSERT INTO durafold.effects VALUES ('it', 1, '', '', '', 0, %s, true)"
        server.sql(row, [session.id])
        server.reload("synchronous_standby_names", "absent")
        store.leave_note(session, "it", "a note")  # A commit that waited would never show.
        assert server.sql("SELECT note FROM durafold.effects") == [("a note",)]
        assert store._ask(("SHOW synchronous_commit",)) == [[b"on"]]
        server.reload("synchronous_standby_names", "")


class Service:
    """Restarts its engine after each death. An effect's name says what its handler does: `die 5`
    kills the process after five seconds, and `work 5` finishes then."""

    def __init__(self, **options):
        self.drive, self.deaths, self.engine = Drive(), 0, None
        self.starts = []
        """The number of deaths until then, the key, and the keys that were running."""
        self._running = set()
        self._handler = Handler(self._work, **options)

    async def _work(self, effect: Work, attempt):
        verb, seconds = effect.name.split()
        self.starts.append((self.deaths, attempt.key, set(self._running)))
        self._running.add(attempt.key)
        try:
            await trio.sleep(float(seconds))
        finally:
            self._running.discard(attempt.key)
        if verb == "fail" or (verb == "fail-or-die" and len(self.starts) % 2):
            raise AttemptFailed("down")
        if verb != "work":
            self.kill()
            await trio.sleep_forever()
        return Finish(effect.name)

    def kill(self):
        self.deaths += 1
        self._disk.kill()
        self._life.cancel()

    async def run(self, task_status):
        while True:
            self._disk, self._life = SimulatedDisk(self.drive), trio.CancelScope()
            host = VirtualHost(self._disk)
            try:
                with self._life:
                    async with simulated(self.drive, [task, alarm], [self._handler], host) as it:
                        if self.engine is None:
                            task_status.started()
                        self.engine = it
                        await trio.sleep_forever()
            except* Crash:
                pass

    def close(self):
        self._life.cancel()

    async def want(self, **names):
        await trio.testing.wait_all_tasks_blocked()
        await self.engine.send_all([Send(task, key, Want(name)) for key, name in names.items()])

    def pending(self):
        return {it.key: it.parked for it in self.engine.pending_effects(task)}


@pytest.fixture
def serve(nursery, monkeypatch):
    monkeypatch.setattr(VirtualHost, "poll_seconds", 1.0, raising=False)

    async def start(**options):
        await nursery.start((service := Service(**options)).run)
        return service

    return start


async def test_suspects_start_singly_after_two_deaths_and_not_before(autojump_clock, serve):
    service = await serve()
    await service.want(a="work 2", b="work 2", c="work 2", deadly="die 1")
    await trio.sleep(60)
    assert (service.deaths, service.pending()) == (5, {"deadly": True})
    for deaths in range(6):
        company = [len(others) for before, _, others in service.starts if before == deaths]
        assert company == ([0, 1, 2, 3] if deaths < 2 else [0] * len(company))


@pytest.mark.parametrize(
    "options",
    [
        {"retry": Retry(attempts=1)},
        {"concurrency": 1},
        {"pool": lambda effect: "named"},
        {"pool": lambda effect: Handler.ALONE},
    ],
)
async def test_five_deaths_park_an_effect_whatever_its_handlers_options(
    autojump_clock, serve, options
):
    service = await serve(**options)
    await service.want(deadly="die 0")
    await trio.sleep(60)
    assert (service.deaths, service.pending()) == (5, {"deadly": True})


async def test_retry_starts_the_count_over(autojump_clock, serve):
    service = await serve()
    await service.want(deadly="die 1")
    await trio.sleep(60)
    await service.engine.retry()
    await trio.sleep(60)
    assert (service.deaths, service.pending()) == (10, {"deadly": True})


async def test_an_interruptible_effect_is_never_parked_or_held_back(autojump_clock, serve):
    service = await serve(interruptible=True)
    await service.want(a="work 99", b="work 99")
    for _ in range(12):
        await trio.sleep(3)
        service.kill()
    await trio.sleep(3)
    assert len(service.starts) == 26 and service.pending() == {"a": False, "b": False}


async def test_closing_in_good_order_is_no_death(autojump_clock, serve):
    service = await serve()
    await service.want(a="work 99", b="work 99")
    for _ in range(2):  # So that they are noted.
        await trio.sleep(3)
        service.kill()
    for _ in range(12):
        await trio.sleep(15)
        service.close()
    await trio.sleep(200)
    assert service.pending() == {}


async def test_a_death_is_not_held_against_an_effect_that_was_backing_off(autojump_clock, serve):
    service = await serve(retry=Retry(delay=999, max_delay=999))
    await service.want(waiting="fail 0")
    await service.engine.send(alarm, "k", Arm(50))
    await service.want(deadly="die 1")
    await trio.sleep(60)
    assert service.pending() == {"waiting": False, "deadly": True}
    assert service.engine.state(alarm, "k").rang_at


async def test_failures_between_the_deaths_do_not_clear_them(autojump_clock, serve):
    service = await serve(retry=Retry(delay=0))
    await service.want(deadly="fail-or-die 1")
    await trio.sleep(60)
    assert (service.deaths, service.pending()) == (5, {"deadly": True})


@pytest.mark.parametrize("seconds", [0, 3, 45])
async def test_suspects_that_never_end_neither_shield_the_culprit_nor_take_the_blame(
    autojump_clock, serve, seconds
):
    service = await serve()
    await service.want(a="work inf", b="work inf", deadly=f"die {seconds}")
    await trio.sleep(2000)
    assert service.pending() == {"a": False, "b": False, "deadly": True}
    assert {key for deaths, key, _ in service.starts if deaths == service.deaths} == {"a", "b"}


async def test_many_suspects_that_never_end_all_get_going_soon(autojump_clock, serve):
    service = await serve()
    await service.want(**{str(it): "work inf" for it in range(40)})
    for _ in range(2):
        await trio.sleep(3)
        service.kill()
    await trio.sleep(45)
    assert sum(deaths == 2 for deaths, _, _ in service.starts) == 40


@pytest.mark.parametrize("seed", [0, pytest.param(1000, marks=pytest.mark.thorough)])
async def test_one_deadly_effect_after_another_never_parks_a_long_healthy_one(
    autojump_clock, serve, monkeypatch, seed
):
    """The effects' ids decide who goes first. If the healthy one does, its turn may last for the
    ten minutes that are the most."""
    monkeypatch.setattr(SeededHost, "_seeds", itertools.count(seed))
    service = await serve()
    await service.want(healthy="work inf")
    for number in range(6):
        await service.want(**{(key := f"deadly {number}"): "die 1"})
        with trio.fail_after(600 + 60):
            while not service.pending()[key]:
                await trio.sleep(30)
    assert [key for key, parked in service.pending().items() if not parked] == ["healthy"]


@pytest.mark.parametrize("concurrency", [1, 4, 256])
async def test_a_backlog_with_many_deadly_effects_ends_with_just_those_parked(
    autojump_clock, serve, concurrency
):
    service = await serve(concurrency=concurrency)
    names = {str(it): "die 0.5" if it % 6 == 3 else "work 1" for it in range(24)}
    await service.want(**names)
    await trio.sleep(300)
    assert service.pending() == {key: True for key, name in names.items() if "die" in name}
    assert service.deaths <= 4 * 6


async def test_a_culprit_is_parked_under_a_steady_flow_of_healthy_effects(autojump_clock, serve):
    service = await serve()
    await service.want(deadly="die 2")
    async with simulated(service.drive, [task]) as sender:
        for number in range(60):
            await sender.send(task, str(number), Want("work 1.5"))
            await trio.sleep(0.5)
    await trio.sleep(60)
    assert service.pending() == {"deadly": True} and service.deaths == 5


async def test_the_usual_attempt_writes_nothing_but_its_result(autojump_clock):
    async def work(effect: Work, attempt):
        return Finish()

    disk, calls = SimulatedDisk(drive := Drive()), []
    async with simulated(drive, [task], [work], VirtualHost(disk)) as engine:
        disk.before = lambda *call: calls.append(call)
        for count in range(1, 51):
            await engine.send(task, "k", Want())
            await engine.wait(task, "k", lambda it, count=count: len(it.done) == count)
        changes = [it for it in calls if it[0] in ("write", "sync", "sync_folder")]
    assert [call for call, path in changes if "/locks" in path] == ["write"]
    assert sum(call != "write" for call, _ in changes) == 100


@pytest.mark.parametrize("note", [b"{", b"\xff\0", b"[" * 9999, b'{"counts":{"x":[9,9]}}\n'])
def test_a_damaged_note_stops_no_effect(tmp_path, note):
    def work(effect: Work, attempt):
        return Finish()

    want(tmp_path, "k")
    for shard in range(8):
        (tmp_path / "locks" / f"effects-task-{shard}").write_bytes(note)
    with blocking.open_engine(tmp_path, [task], handlers=[work]) as engine:
        engine.wait(task, "k", is_done, timeout=60)
