"""`erase`, `final` and `retain`."""

import contextlib
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import trio

import durafold
from durafold import Erased, Machine, Placeholder, Refused, Send
from durafold.blocking import open_engine
from durafold.log.reading import open_source, read_log
from durafold.log.table import schema
from durafold.log.transfer import Export
from durafold.runtime import erasing
from durafold.testing.disk import Drive
from tests.runtime.tickets import (
    SMALL,
    Close,
    Note,
    Open,
    Ticket,
    address,
    evolve_loudly,
    host_on,
    is_closed,
    opened,
    openings,
    saved,
    ticket,
    tickets,
)
from tests.support import postgres
from tests.support.hosts import simulated
from tests.support.invoking import invoke
from tests.support.machines import Finish, Task, Want, Work, decide_task, evolve_task, task
from tests.support.programs import contents, eventually, program

SECRET = "ada.lovelace@example.test"
HOUR, DAY = 3600, 86_400


def stored(location):
    """Every byte that the log keeps, and an export of it."""
    with contextlib.closing(open_source(location)) as source:
        export = b"".join(Export(source).pieces(lambda *_: None))
    if "://" not in str(location):
        return b" ".join([export, *contents(location).values()]).lower()
    sql, name = postgres.shared().sql, location.rpartition("schema=")[2]
    tables = [it for (it,) in sql("SELECT tablename FROM pg_tables WHERE schemaname = %s", [name])]
    assert set(tables) > set(schema.NAMES)
    return (export + repr([sql(f"SELECT * FROM {name}.{it}") for it in tables]).encode()).lower()


def on(drive):
    return b" ".join(bytes(file.data) for _, file in drive.files())


@pytest.mark.parametrize("compacts", [False, True])
def test_nothing_of_an_erased_instance_is_left_and_all_others_stay(front, location, compacts):
    async def scenario():
        async with front.open(location, [machine], **SMALL) as engine:
            send = engine.send(machine, "k", Open(SECRET), command_id=SECRET, cause=SECRET)
            await front.call(send)
            await front.call(engine.send_all(openings(150, machine)))
            if compacts:
                await front.call(engine.compact())
            await front.call(engine.send(machine, "k", Open(SECRET, 1)))
            assert await front.call(engine.erase(machine, "k")) is True
            assert await front.call(engine.erase(machine, "k")) is False
            assert await front.call(engine.get(machine, "k")) is None
            assert (engine.state(machine, "k"), engine.version(machine, "k")) == (Ticket(), 0)
            assert not (await front.call(engine.find(machine, where={"email": SECRET}))).states
            assert engine.states(machine) == opened(150)

    machine = tickets(index=("email", "rank"))
    front.run(scenario)
    assert SECRET.encode() not in (left := stored(location)) and address(7).encode() in left
    assert read_log(location, [machine], use_table=False).states(machine) == opened(150)


def test_the_states_that_other_code_made_of_it_go_too(location):
    with open_engine(location, [loud := tickets(evolve_loudly, ("email",))]) as engine:
        engine.send(loud, "k", Open(SECRET))
        saved(engine)
    with open_engine(location, [ticket]) as engine:
        assert SECRET.encode() in stored(location) and engine.erase(ticket, "k")
    assert SECRET.encode() not in stored(location)


@pytest.mark.parametrize("between", ["nothing", "restart", "compaction", "losing the table"])
def test_a_repeat_is_refused_and_the_key_can_start_anew(location, between):
    def check(engine):
        with pytest.raises(Refused) as refusal:
            engine.send(ticket, "k", Open(SECRET), command_id="first")
        assert refusal.value.code == "erased" and SECRET not in str(refusal.value)
        fresh = engine.send(ticket, "k", Note(), command_id="second", expected_version=0)
        assert (fresh.state, fresh.version) == (Ticket(notes=1), 1)
        assert engine.send(ticket, "k", Note(), command_id="second").duplicate

    with open_engine(location, [ticket]) as engine:
        engine.send(ticket, "k", Open(SECRET), command_id="first")
        engine.erase(ticket, "k")
        if between == "nothing":
            check(engine)
            return
        if between == "compaction":
            engine.compact()
        if between != "restart":
            engine._ledger.store.database.discard()
    with open_engine(location, [ticket]) as engine:
        check(engine)


def test_pending_effects_refuse_an_erasure_unless_it_is_forced(location):
    started, ended = threading.Event(), threading.Event()

    def work(effect: Work, attempt):
        started.set()
        eventually(lambda: attempt.cancelled, 60)
        ended.set()
        return Finish(effect.name)

    with open_engine(location, [task], handlers=[work]) as engine:
        engine.send(task, "k", Want(SECRET))
        assert started.wait(60)
        with pytest.raises(Refused, match="still owes Work") as refusal:
            engine.erase(task, "k")
        assert refusal.value.code == "effects_pending" and engine.get(task, "k")
        assert engine.erase(task, "k", force=True) and ended.wait(30)
        assert engine.pending_effects() == []
    assert SECRET.encode() not in stored(location) and not read_log(location, [task]).states(task)


def test_other_engines_waiters_and_subscribers_are_told(location):
    with (
        open_engine(location, [ticket]) as engine,
        open_engine(location, [ticket]) as other,
        ThreadPoolExecutor(1) as pool,
    ):
        live = other.subscribe(machine=ticket, key="k")
        engine.send(ticket, "k", Open(SECRET))
        engine.send(ticket, "stays", Open("x"))
        assert next(live).event.email == SECRET
        waiter = pool.submit(other.wait, ticket, "k", lambda it: it == Ticket(), timeout=60)
        engine.erase(ticket, "k", cause="request 17")
        told = next(live)
        assert (told.seq, told.event, told.cause) == (3, Erased(), "request 17")
        assert waiter.result() == Ticket() and other.get(ticket, "k") is None
        assert other.send(ticket, "stays", Note()).version == 2
        late = other.subscribe()
        kinds = [type(next(late).event).__name__ for _ in range(4)]
        assert kinds == ["Placeholder", "Opened", "Erased", "Noted"]
        saved(other)
    assert SECRET.encode() not in stored(location)


def test_the_history_of_a_key_that_starts_anew_still_has_its_erasure(tmp_path):
    with open_engine(tmp_path, [ticket]) as engine:
        engine.send(ticket, "k", Open(SECRET))
        engine.erase(ticket, "k")
        engine.send_all(openings(300))
        saved(engine)
    with open_engine(tmp_path, [ticket]) as engine:
        engine.send(ticket, "k", Open("new"))
        saved(engine)
        records = engine.subscribe(machine=ticket, key="k")
        assert [next(records).event, next(records).event] == [Placeholder(), Erased()]


def test_erasures_from_many_threads_under_writes_all_happen(location):
    def erase(n):
        engine.send(ticket, "busy", Note())
        return engine.erase(ticket, f"t{n}")

    with open_engine(location, [ticket], **SMALL) as engine, ThreadPoolExecutor(6) as pool:
        engine.send_all(openings(100))
        assert list(pool.map(erase, range(12))) == [True] * 12
        assert engine.state(ticket, "busy").notes == 12
    left = stored(location)
    assert [n for n in range(100) if address(n).encode() not in left] == list(range(12))


DYING = """
from durafold.runtime import erasing
from tests.runtime.tickets import ticket
owner = erasing.Eraser if sys.argv[2] == "scrub" else erasing._Scrub
setattr(owner, sys.argv[2], lambda *_: os.kill(os.getpid(), 9))
with open_engine(sys.argv[1], [ticket]) as engine:
    engine.erase(ticket, "k")
"""


@pytest.mark.parametrize("step", ["scrub", "rewrite", "_wipe"])
def test_any_short_program_finishes_an_erasure_that_was_killed(location, step):
    with open_engine(location, [ticket]) as engine:
        engine.send(ticket, "k", Open(SECRET), command_id="first")
        engine.compact()
        engine.send_all([*openings(20), Send(ticket, "k", Open(SECRET))])
        saved(engine)
    with program(DYING, location, step) as process:
        assert process.wait() == -signal.SIGKILL
    with open_engine(location, [task]):
        pass
    assert SECRET.encode() not in stored(location)
    assert read_log(location, [ticket]).states(ticket) == opened(20)


def test_closing_waits_for_a_scrub_and_the_next_engine_ends_it(location, monkeypatch):
    reached, rewrite, events = threading.Event(), erasing._Scrub.rewrite, []

    def slowly(scrub, targets):
        reached.set()
        eventually(lambda: engine._runtime.pipeline._stopped)
        rewrite(scrub, targets)
        events.append(engine._view.ended)

    with ThreadPoolExecutor(1) as pool, monkeypatch.context() as patch:
        patch.setattr(erasing._Scrub, "rewrite", slowly)
        with open_engine(location, [ticket]) as engine:
            engine.send(ticket, "k", Open(SECRET))
            erasure = pool.submit(engine.erase, ticket, "k")
            assert reached.wait(60)
        assert isinstance(erasure.exception(), durafold.EngineClosed) and events == [None]
    with open_engine(location, [ticket]) as engine:
        assert engine.erase(ticket, "k") is False and engine._ledger.store.erasing() is None
    assert SECRET.encode() not in stored(location)


async def test_an_erasure_waits_for_another_processs_upkeep_but_closing_does_not(
    autojump_clock, caplog
):
    async with simulated(drive := Drive(), [ticket]) as other:
        with contextlib.closing(other._ledger.store.upkeep()):
            async with simulated(drive, [ticket], close_timeout=5) as engine:
                await engine.send(ticket, "k", Open(SECRET))
                with trio.move_on_after(15) as waiting:
                    await engine.erase(ticket, "k")
        assert waiting.cancelled_caught and trio.current_time() < 21
        assert "waiting for another process" in caplog.text and SECRET.encode() in on(drive)
        await trio.sleep(61)
        assert SECRET.encode() not in on(drive)


def retaining(**length):
    return tickets(final=is_closed, retain=timedelta(**length))


@pytest.mark.parametrize("cache_bytes", [0, 1 << 20])
async def test_a_finished_instance_is_erased_once_retain_has_run_out(autojump_clock, cache_bytes):
    machine, host = retaining(seconds=100), host_on(drive := Drive(), poll_seconds=5)
    async with simulated(drive, [machine], host=host, cache_bytes=cache_bytes) as engine:
        await engine.send_all(openings(4, machine))
        await engine.send_all([Send(machine, f"t{n}", Close()) for n in (1, 2, 3)])
        await trio.sleep(50)
        await engine.send_all([Send(machine, "t2", Note()), Send(machine, "t3", Open("again"))])
        await trio.sleep(49)
        assert len(engine.states(machine)) == 4
        await trio.sleep(12)
        assert list(engine.states(machine)) == ["t0", "t2", "t3"]
        await trio.sleep(11)
        assert address(1).encode() not in on(drive)
        await trio.sleep(40)
        assert list(engine.states(machine)) == ["t0", "t3"]
        await trio.sleep(60)
        assert address(2).encode() not in on(drive) and address(0).encode() in on(drive)


async def test_nothing_is_erased_while_it_owes_or_without_retain(autojump_clock):
    owing = Machine(
        "task", Task, decide_task, evolve_task, task.pending, final=bool, retain=timedelta()
    )
    async with simulated(Drive(), [owing, kept := tickets(final=is_closed)]) as engine:
        await engine.send_all([Send(kept, "k", it) for it in (Open(), Close())])
        await engine.send(owing, "k", Want())
        await trio.sleep(5)
        assert await engine.get(owing, "k")
        await engine.send(owing, "k", Finish())
        await trio.sleep(2)
        assert await engine.get(owing, "k") is None and await engine.get(kept, "k")


@pytest.mark.parametrize(
    "new",
    [
        tickets(evolve_loudly),
        tickets(final=is_closed),
        tickets(final=lambda state: False, retain=timedelta()),
        retaining(days=3650),
    ],
    ids=["other rules", "no retain", "another final", "a longer retain"],
)
async def test_old_code_does_not_erase_what_newer_code_retains(autojump_clock, new):
    old = retaining(seconds=0)
    async with simulated(drive := Drive(), [old]) as engine, simulated(drive, [new]):
        await engine.send_all([Send(old, "k", it) for it in (Open(), Close())])
        await trio.sleep(5)
        assert await engine.get(old, "k")


async def test_programs_that_never_stay_open_erase_and_scrub_too(autojump_clock):
    async def run(seconds, machine, *sends):
        host = host_on(drive, offset=seconds, save_every=10, short_log=0)
        async with simulated(drive, [machine], host=host, close_timeout=5) as engine:
            for it in sends:
                await engine.send(machine, "k", it)
            return engine.state(machine, "k")

    drive, machine = Drive(), retaining(days=30)
    await run(0, plain := tickets(), Open(SECRET), Close())
    assert (await run(29 * DAY, plain)).email == SECRET
    await run(30 * DAY + 1, machine)
    assert await run(30 * DAY + 2, machine) == Ticket()
    await run(30 * DAY + HOUR + 2, machine)
    assert SECRET.encode() not in on(drive)


def test_retain_erases_more_than_a_page_by_the_time_that_the_engine_is_closed(location):
    machine = retaining(seconds=0)
    with open_engine(location, [machine], close_timeout=60) as engine:
        sends = openings(620, machine)
        engine.send_all([*sends, *(Send(machine, it.key, Close()) for it in sends[20:])])
    assert read_log(location, [machine]).states(machine) == opened(20)


async def test_an_idle_engine_seldom_looks_for_what_to_erase(autojump_clock, monkeypatch):
    looks, real = [], erasing.finding.ended
    monkeypatch.setattr(erasing.finding, "ended", lambda *it: looks.append(it) or real(*it))
    async with simulated(Drive(), [retaining(seconds=0)], host=host_on(Drive(), poll_seconds=5)):
        await trio.sleep(150)
    assert len(looks) == 3


async def test_a_key_that_has_only_had_command_ids_goes_when_they_do(autojump_clock):
    machine, host = retaining(seconds=0), host_on(Drive(), poll_seconds=5)
    async with simulated(None, [machine], host=host) as engine:
        await engine.send(machine, "k", Close(), command_id="idle")
        await trio.sleep(61)
        assert (await engine.send(machine, "k", Close(), command_id="idle")).duplicate
        host.offset = 7 * DAY
        await trio.sleep(61)
        assert (await anext(engine.subscribe(1))).event == Erased()


async def test_a_final_that_raises_keeps_the_instance_and_warns_once(autojump_clock, caplog):
    machine = tickets(final=lambda it: bool(it.email and int(it.email)), retain=timedelta())
    async with simulated(Drive(), [machine]) as engine:
        await engine.send_all([Send(machine, key, Open(SECRET)) for key in "ab"])
        await trio.sleep(5)
        assert list(engine.states(machine)) == ["a", "b"]
    assert caplog.messages == ["final of ticket raises ValueError, so such instances are kept"]


@pytest.mark.parametrize("by", ["the engine", "the command"])
def test_erasing_a_key_whose_only_commit_was_torn_takes_the_copy_of_that(tmp_path, by):
    with open_engine(tmp_path, [ticket]) as engine:
        engine.send(ticket, "other", Note())
    (segment,) = tmp_path.glob("log/*.log")
    torn = b'{"seq":2,"machine":"ticket","key":"k","data":{"email":"%b' % SECRET.encode()
    segment.write_bytes(segment.read_bytes().rstrip(b"\0") + torn)
    with open_engine(tmp_path, [ticket]) as engine:
        engine.send(ticket, "other", Note())
        assert SECRET.encode() in next(tmp_path.glob("log/torn-*")).read_bytes()
        if by == "the engine":
            assert engine.erase(ticket, "k") is False
        else:
            assert (
                "has no ticket"
                in invoke("erase", "ticket", "k", "--data-dir", tmp_path, status=1).err
            )
    assert SECRET.encode() not in stored(tmp_path)
