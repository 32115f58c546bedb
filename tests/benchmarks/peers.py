"""The same workloads on the peers, each with an fsync for every commit, as they ship."""

import contextlib
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from eventsourcing.application import Application
from eventsourcing.domain import Aggregate, event

from tests.support.postgres import PASSWORD, USER, fresh_schema

FULL = 2
"""SQLite's `synchronous` setting at which every commit is fsynced."""


class Counter(Aggregate):
    def __init__(self):
        self.total = 0

    @event("Added")
    def add(self, amount):
        self.total += amount


def _application(folder):
    folder.mkdir(exist_ok=True)
    settings = {"PERSISTENCE_MODULE": "eventsourcing.sqlite", "SQLITE_DBNAME": str(folder / "db")}
    application = Application(env=settings)
    with application.factory.datastore.transaction(commit=False) as cursor:
        cursor.execute("PRAGMA synchronous")
        assert cursor.fetchone()[0] == FULL
    return application


def eventsourcing_sender(folder, count):
    """The aggregate stays in memory between commands, which is its quickest use."""
    application, counter = _application(folder), Counter()
    application.save(counter)
    began = time.perf_counter()
    for _ in range(count):
        counter.add(1)
        application.save(counter)
    rate = count / (time.perf_counter() - began)
    application.close()
    return rate


def eventsourcing_on_postgres(server, senders, count=2048):
    """A thread for each sender, on its default pool of connections."""
    server.sql(f"CREATE SCHEMA {(schema := fresh_schema())}")
    settings = {"DBNAME": "postgres", "HOST": "127.0.0.1", "PORT": str(server.port)}
    settings |= {"USER": USER, "PASSWORD": PASSWORD, "SCHEMA": schema, "CONNECT_TIMEOUT": "60"}
    env = {f"POSTGRES_{name}": value for name, value in settings.items()}
    application = Application(env={"PERSISTENCE_MODULE": "eventsourcing.postgres", **env})
    counters = [Counter() for _ in range(senders)]
    application.save(*counters)

    def send(counter):
        for _ in range(count // senders):
            counter.add(1)
            application.save(counter)

    began = time.perf_counter()
    with ThreadPoolExecutor(senders) as threads:
        list(threads.map(send, counters))
    rate = count / (time.perf_counter() - began)
    application.close()
    return rate


def eventsourcing_fill(folder, count):
    application, counter = _application(folder), Counter()
    for _ in range(count):
        counter.add(1)
    application.save(counter)
    application.close()
    return counter.id


def eventsourcing_replay(folder, count, identity):
    application = _application(folder)
    began = time.perf_counter()
    counter = application.repository.get(identity)
    rate = count / (time.perf_counter() - began)
    assert counter.total == count
    application.close()
    return rate


@contextlib.contextmanager
def _dbos(place):
    """In a new SQLite file if `place` is a folder, or else in a new schema of that server. Gives a
    workflow of so many steps in a row."""
    from dbos import DBOS

    if is_folder := isinstance(place, Path):
        place.mkdir()
        config = {"system_database_url": f"sqlite:///{place}/db"}
    else:
        config = {"system_database_url": place.url(), "dbos_system_schema": fresh_schema()}
    dbos = DBOS(config={"name": "bench", "log_level": "ERROR", **config})

    @DBOS.step()
    def step(number):
        return number

    @DBOS.workflow()
    def chain(count):
        return sum(step(1) for _ in range(count))

    DBOS.launch()
    try:
        ask, durable = (
            ("PRAGMA synchronous", FULL) if is_folder else ("SHOW synchronous_commit", "on")
        )
        with dbos._sys_db.engine.connect() as connection:
            assert connection.exec_driver_sql(ask).scalar() == durable
        yield chain
    finally:
        DBOS.destroy(destroy_registry=True)


def dbos_steps(folder, count):
    with _dbos(folder) as chain:
        began = time.perf_counter()
        assert chain(count) == count
        return count / (time.perf_counter() - began)


def dbos_at_once(place, count, threads):
    """Workflows of three steps a second. Calling them from a few threads is its quickest use."""
    with _dbos(place) as chain, ThreadPoolExecutor(threads) as pool:
        began = time.perf_counter()
        assert list(pool.map(chain, [3] * count)) == [3] * count
        return count / (time.perf_counter() - began)


def eventsourcing_many(folder, count):
    """Returns the ids of some."""
    application, identities = _application(folder), []
    for _ in range(count // 1000):
        application.save(*(counters := [Counter() for _ in range(1000)]))
        identities += [it.id for it in counters[:10]]
    application.close()
    return identities


def eventsourcing_cold(folder, identities, count=2000):
    application = _application(folder)
    began = time.perf_counter()
    for identity in random.sample(identities, count):
        counter = application.repository.get(identity)
        counter.add(1)
        application.save(counter)
    application.close()
    return count / (time.perf_counter() - began)


def eventsourcing_creating(folder, count=3000):
    """SQLite takes one writer at a time, so more threads would only slow it."""
    application = _application(folder)
    began = time.perf_counter()
    for _ in range(count):
        application.save(Counter())
    application.close()
    return count / (time.perf_counter() - began)
