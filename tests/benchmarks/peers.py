"""The same workloads on the peers, each with an fsync for every commit, as they ship."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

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


def dbos_steps(folder, count):
    from dbos import DBOS

    folder.mkdir()
    url = f"sqlite:///{folder}/db"
    dbos = DBOS(config={"name": "bench", "system_database_url": url, "log_level": "ERROR"})

    @DBOS.step()
    def step(number):
        return number

    @DBOS.workflow()
    def chain():
        return sum(step(1) for _ in range(count))

    DBOS.launch()
    try:
        with dbos._sys_db.engine.connect() as connection:
            assert connection.exec_driver_sql("PRAGMA synchronous").scalar() == FULL
        began = time.perf_counter()
        assert chain() == count
        return count / (time.perf_counter() - began)
    finally:
        DBOS.destroy(destroy_registry=True)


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
