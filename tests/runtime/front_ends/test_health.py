"""`engine.health()`."""

import fcntl
import os
import shutil
import signal
import threading

import pytest

from durafold import Health, UsageError, blocking
from tests.support.machines import journal
from tests.support.postgres import PASSWORD, USER, Server, place, relay, require
from tests.support.programs import eventually

__all__ = ["place", "relay"]


@pytest.fixture(autouse=True)
def _sigterm_is_as_it_was():
    before = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, before)


def test_an_open_engine_is_healthy_and_a_closed_one_is_not(front, location):
    async def scenario():
        async with front.open(location, [journal]) as engine:
            assert await front.call(engine.health(timeout=60)) == Health(True)
            assert engine.seq == 0
            with pytest.raises(UsageError, match="timeout"):
                await front.call(engine.health(timeout=-1))
        assert await front.call(engine.health(timeout=60)) == Health(False, "the engine is closed")

    front.run(scenario)


def test_a_lock_that_is_held_gets_an_answer_in_time_and_costs_one_thread(front, tmp_path):
    def probes():
        return {it for it in threading.enumerate() if it.name == "durafold health"}

    async def scenario():
        async with front.open(tmp_path, [journal], lock_timeout=60) as engine:
            folder, before = os.open(tmp_path, os.O_RDONLY), probes()
            fcntl.flock(folder, fcntl.LOCK_EX)
            for _ in range(3):
                health = await front.call(engine.health(timeout=0.01))
                assert health == Health(False, "the log has not answered within 0.01 s")
            assert len(probes() - before) == 1
            os.close(folder)
            assert await front.call(engine.health(timeout=60))

    front.run(scenario)


def test_a_full_disk_is_unhealthy(tmp_path, monkeypatch):
    full = shutil.disk_usage(tmp_path)._replace(free=4096)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: full)
    with blocking.open_engine(tmp_path, [journal]) as engine:
        assert engine.health(timeout=60).problem.endswith("is full")


def test_the_text_of_a_foreign_error_is_not_repeated():
    def location():
        raise ValueError("a secret")

    with pytest.raises(ValueError):
        (engine := blocking.declare_engine(location, [journal])).open()
    assert engine.health().problem.startswith("ValueError at test_health.py:")


@pytest.mark.thorough
def test_it_follows_a_server_that_goes_away_and_returns(place, relay):
    with blocking.declare_engine(place.at(relay), [journal], lock_timeout=1) as engine:
        assert engine.health(timeout=60)
        relay.refuse()
        relay.cut()
        health = engine.health(timeout=60)
        assert not health and "127.0.0.1" in health.problem and PASSWORD not in health.problem
        relay.heal()
        eventually(engine.health)


@pytest.mark.thorough
def test_a_server_that_refuses_writes_is_unhealthy():
    require()
    with Server() as server:
        server.sql(f"CREATE ROLE app LOGIN PASSWORD '{PASSWORD}'")
        server.sql("GRANT CREATE ON DATABASE postgres TO app")
        url = server.url(schema="shop").replace(f"//{USER}:", "//app:")
        with blocking.open_engine(url, [journal], lock_timeout=1) as engine:
            for table in ("events", "effects"):
                assert engine.health(timeout=60)
                server.sql(f"REVOKE INSERT ON shop.{table} FROM app")
                assert f"table {table}" in engine.health(timeout=60).problem
                server.sql(f"GRANT INSERT ON shop.{table} TO app")
            server.reload("default_transaction_read_only", "on")
            eventually(lambda: "read-only" in engine.health(timeout=60).problem)
