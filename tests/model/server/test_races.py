"""Orders of calls that random histories seldom reach."""

import contextlib
import time
from random import Random
from types import SimpleNamespace

import pytest
import trio

from durafold import Send, blocking, open_engine
from durafold.runtime.front_ends.engine import open_with
from durafold.runtime.front_ends.wiring import Options
from tests.model.server.accounts import CODES, Finish, Move, Work, account
from tests.model.server.network import Link
from tests.support import postgres
from tests.support.programs import eventually


@pytest.fixture
def place():
    return postgres.Place(postgres.shared())


@pytest.fixture
def link(place):
    weather = SimpleNamespace(is_pooled=True, rate=0, mishaps=[], jitter=0)
    with contextlib.closing(Link(place.server.port, weather, Random(0))) as it:
        yield it


def through(place, link):
    return place.at(link, sslmode="disable", gssencmode="disable")


async def test_a_late_sweep_does_not_delete_the_base_that_is_being_drafted(place, link):
    async with open_engine(through(place, link), [account]) as engine:
        for key in "abc":
            await engine.send(account, key, Move(key, 1))
        place.sql("UPDATE {}.log SET erasing_after = 0, erasing_until = 0, erasing_due = 0")
        link.hold(b"DELETE FROM base_parts", until=b"SET first_seq")
        assert await engine.compact() == 4
    assert link.played["held"] == 1
    place.sql("DELETE FROM {}.table_machines")
    async with open_engine(place.url, [account]) as engine:
        assert (await engine.get(account, "a")).last == "a"


async def test_a_key_is_not_taken_for_absent_because_the_table_has_just_gone(place, link):
    async with (
        open_engine(through(place, link), [account]) as engine,
        open_engine(place.url, [account]) as other,
    ):
        assert await engine.get(account, "a") is None
        await other.send(account, "a", Move("new", 1))
        emptying = "DELETE FROM {}.table_machines; DELETE FROM {}.table_instances"
        link.before(b"SELECT news(", lambda: place.sql(emptying))
        assert (await engine.get(account, "a")).last == "new"
    assert link.played["before"] == 1


async def test_a_result_gets_its_turn_at_an_instance_that_memory_has_no_room_for(place, link):
    def overtake(times):
        rival.send(account, "hot", Move(f"rival {times}", 1))
        if times > 1:
            link.before(b"commit_batch", lambda: overtake(times - 1))

    async def work(effect: Work, attempt):
        link.before(b"commit_batch", lambda: overtake(2))
        return [Send(account, "a", Finish("done", "job")), Send(account, "hot", Move("result", 1))]

    options = Options(through(place, link), [account], [work], lock_timeout=600)
    options.cache_bytes = 0
    opening = blocking.open_engine(place.url, [account])
    rival = await trio.to_thread.run_sync(opening.__enter__)
    try:
        async with open_with(options) as engine:
            await engine.send(account, "a", Move("job", 1, "hire"))
            await engine.wait(account, "a", lambda it: it.last == "done", timeout=60)
            assert (await engine.get(account, "hot")).balance == 3
    finally:
        await trio.to_thread.run_sync(opening.__exit__, None, None, None)


async def test_a_wait_sees_the_state_between_two_commits_that_it_learns_of_together(place, link):
    def commit_twice():
        with blocking.open_engine(place.url, [account]) as other:
            for mark in ("first", "second"):
                other.send_all([Send(account, key, Move(mark, 1)) for key in "ba"])

    def is_first(state):
        if state.last == "":
            link.before(b"SELECT outlook(", commit_twice)
        return state.last != ""

    async with open_engine(through(place, link), [account]) as engine:
        assert (await engine.wait(account, "a", is_first)).last == "first"


async def test_a_worker_opens_what_lower_code_left_once_another_has_swept(place):
    async def work(effect: Work, attempt):
        return Finish("done", effect.job)

    new, editions = CODES[1].machines[0], "UPDATE {}.table_editions SET "
    async with open_engine(place.url, [account]) as lower, open_engine(place.url, [new]) as higher:
        await higher.send(new, "a", Move("taken", 1))
        await lower.send(account, "a", Move("job", 1, "hire"))
        await higher.find(new)  # Which waits for the sweep.
    place.sql(f"{editions} upto = 0, proof = id, sweeper = 1, swept = %s", [time.time() * 1e6])
    async with open_engine(place.url, [new], handlers=[work]) as worker:
        await trio.sleep(0.3)  # It finds that the sweep is another's.
        place.sql(f"{editions} upto = 2, proof = id + 2")
        await worker.get(new, "b")  # A look at the log tells it that the sweep is over.
        done = "SELECT seq FROM {}.events WHERE strpos(entry, 'Finished') > 0"
        await trio.to_thread.run_sync(eventually, lambda: place.sql(done))
