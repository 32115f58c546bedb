"""The engine against eventsourcing and DBOS."""

from tests.benchmarks import floors, ours, peers
from tests.benchmarks.rows import Comparison, Row
from tests.support.postgres import Server, fresh_schema


def senders(fresh):
    yield Comparison(
        "eventsourcing",
        lambda: peers.eventsourcing_sender(fresh(), 2000),
        [
            Row("one sender, trio", lambda: ours.trio_senders(fresh(), 4000), 2),
            Row("floor: a bare send, trio", lambda: floors.bare_sender(fresh(), 4000, "trio")),
            Row("one sender, asyncio", lambda: ours.asyncio_senders(fresh(), 4000), 2),
            Row(
                "floor: a bare send, asyncio", lambda: floors.bare_sender(fresh(), 4000, "asyncio")
            ),
            Row("one sender, blocking", lambda: ours.blocking_sender(fresh(), 4000), 2),
            Row(
                "floor: a bare send, blocking",
                lambda: floors.bare_sender(fresh(), 4000, "blocking"),
            ),
            Row("floor: write + fdatasync", lambda: floors.write_and_fdatasync(fresh(), 4000)),
            Row("256 senders, trio", lambda: ours.trio_senders(fresh(), 40_000, 256), 15),
            Row("256 senders, asyncio", lambda: ours.asyncio_senders(fresh(), 40_000, 256), 15),
        ],
    )


def replay(fresh):
    mine, theirs, count = fresh(), fresh(), 30_000
    ours.fill_one_by_one(mine, count)
    identity = peers.eventsourcing_fill(theirs, count)
    yield Comparison(
        "eventsourcing",
        lambda: peers.eventsourcing_replay(theirs, count, identity),
        [
            Row("full replay", lambda: ours.replay(mine, count), 20),
            Row(
                "floor: checksum, decode, fold",
                lambda: floors.checksum_decode_and_fold(mine, count),
            ),
        ],
    )


def effects(fresh):
    yield Comparison(
        "DBOS",
        lambda: peers.dbos_steps(fresh(), 300),
        [Row("effects in a row", lambda: ours.effects(fresh(), 2000), 5)],
    )


def postgres(fresh):
    with Server() as server:
        assert server.sql("SHOW fsync") == server.sql("SHOW synchronous_commit") == [("on",)]

        def senders(run):
            return run(server.url(schema=fresh_schema()), 20_000, 256)

        yield Comparison(
            "eventsourcing",
            lambda: peers.eventsourcing_on_postgres(server, 256),
            [
                Row("256 senders on PostgreSQL, trio", lambda: senders(ours.trio_senders), 5),
                Row("256 senders on PostgreSQL, asyncio", lambda: senders(ours.asyncio_senders), 5),
                Row(
                    "eventsourcing, one sender", lambda: peers.eventsourcing_on_postgres(server, 1)
                ),
            ],
        )


def reopen(fresh):
    folder, count = fresh(), 1_000_000
    ours.fill_widely(folder, count, instances=10_000)
    yield Comparison(
        "own full replay",
        lambda: ours.reopen(folder, count, cached=False),
        [Row("reopen 1,000,000 events", lambda: ours.reopen(folder, count), 20)],
    )
