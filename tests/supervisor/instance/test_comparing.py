"""No local copy goes until a restore of the replica is the same. With the real Litestream."""

import os
import shutil
import sqlite3
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.end_to_end.project import program
from tests.supervisor.instance.shuttle import kill_at
from tests.supervisor.instance.site import (
    contents,
    in_order,
    put,
    replica_in,
    until,
    wipe,
    wrap_litestream,
)

thorough = pytest.mark.thorough
REPAIR = ("RebuildBegun", "ReplicaRebuilt", "ReplicaSwitched", "ReplicaMatched")


def snapshots(host):
    return [it for it in replica_in(host.store, host.name).list().segments if it.level == 9]


def overwrite(host, old, new):
    """Behind Litestream's back, as a write is whose WAL it never read."""
    with open(host.database, "r+b") as file:
        file.seek(file.read().index(old))
        file.write(new)


def diverged(site, **table):
    """An awake instance that has the note "right", and a sound replica that has "wrong"."""
    host = site.add(**table)
    host.parked_with("wrong")
    host.ask("wake")
    until(lambda: snapshots(host), "the day's snapshot, which would mend the replica")
    overwrite(host, b"wrong", b"right")
    return host


def restored_from(folder, to):
    subprocess.run(["litestream", "restore", "-o", to, f"file://{folder}"], check=True)
    with closing(sqlite3.connect(to)) as db:
        return [text for (text,) in db.execute("SELECT text FROM notes")]


def test_a_replica_that_restores_to_other_rows_is_rebuilt_and_the_old_one_is_kept(site, tmp_path):
    host = diverged(site)
    before = host.row()["txid"]
    parked = host.ask("park")
    assert (parked["local_copy"], parked["replication"]["rebuilds"]) == (False, 1)
    assert parked["txid"] > before, "a supervisor that shares the store would find it behind"
    assert in_order(host.story(), "ComparisonBegun", *REPAIR, "LocalCopyRemoved")
    assert not [it for it in host.home.iterdir() if it.is_dir()]
    (old,) = (site.store / "_replaced" / host.name).iterdir()
    assert restored_from(old, tmp_path / "old") == ["wrong"]
    assert restored_from(site.store / host.name, tmp_path / "new") == host.get() == ["right"]
    assert host.parked_with("more")["replication"]["rebuilds"] == 1


@thorough
def test_a_replica_on_s3_is_rebuilt_too(site, s3):
    host = diverged(site, replica=s3.url())
    assert host.ask("park")["replication"]["rebuilds"] == 1
    assert host.get() == ["right"] and contents(host.store, f"_replaced/{host.name}")


@thorough
def test_a_move_hands_over_only_a_replica_that_was_compared(east, west):
    here = diverged(east)
    there = west.add(here.name)
    here.ask("move", to=str(west.data))
    assert there.get() == ["right"]
    assert in_order(here.story(), "MoveAccepted", *REPAIR, "CopyBegun")


@thorough
def test_litestream_keeps_its_read_lock_so_that_sqlite_reuses_no_wal_unread(site):
    host = site.add(command=program("ledger"))
    host.write("one")
    with closing(sqlite3.connect(host.database, timeout=0)) as db:
        for _ in range(20):
            busy, _, _ = db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
            assert busy, "nobody holds the WAL"
    host.get("/overflow")
    host.ask("park")
    assert host.get() == ["one", "before"]


@thorough
@pytest.mark.parametrize("act", ["/swap", "/swap-page-size", "/reset", "/overwrite"])
def test_a_database_that_the_app_has_replaced_is_the_one_that_wakes(site, act):
    host = site.add(command=program("ledger"))
    host.write("old")
    host.get(act)
    assert not host.parked_with("new")["local_copy"]
    assert host.get() == ["imported", "new"][act == "/reset" :]


@thorough
def test_a_replica_that_does_not_restore_is_rebuilt(site):
    host = site.add()
    host.write("one")
    until(lambda: snapshots(host), "a snapshot")
    put(host.store, host.name, {it.name: bytes(it.size) for it in snapshots(host)})
    assert host.ask("park")["replication"]["rebuilds"] == 1
    assert host.get() == ["one"]


@thorough
def test_a_damaged_local_copy_fails_the_park_and_both_are_kept(site, tmp_path):
    host = diverged(site)
    with open(host.database, "r+b") as file:
        file.seek(file.read().index(b"right") // 4096 * 4096)
        file.write(b"\xff" * 100)
    refusal = host.refusal("park")
    assert refusal.code == "database_damaged" and "keeps its local copy" in str(refusal)
    assert host.database.exists() and "ReplicaRebuilt" not in host.story()
    assert host.row()["replication"]["state"] == "failing"
    assert restored_from(site.store / host.name, tmp_path / "it") == ["wrong"]
    until(lambda: "WakeFailed" in host.story(), "another try")
    host.database.unlink()
    assert host.row(state="asleep", local_copy=False) and host.get() == ["wrong"]


@thorough
@pytest.mark.parametrize("fault", ["kill -9 $$", "exit 1", "exit 0"])
def test_a_comparison_that_cannot_be_made_keeps_the_copy_until_it_can(
    site, tmp_path, monkeypatch, fault
):
    (broken := tmp_path / "broken").touch()
    wrap_litestream(tmp_path, monkeypatch, f'[ "$1" = restore ] && [ -e {broken} ] && {fault}')
    host = site.add()
    host.write("one")
    assert "keeps its local copy" in str(host.refusal("park"))
    assert host.database.exists() and "ReplicaSwitched" not in host.story()
    assert host.row()["replication"]["state"] == "failing"
    broken.unlink()
    assert host.row(state="asleep", local_copy=False)["replication"]["state"] == "ok"
    assert host.get() == ["one"]


@thorough
def test_a_copy_that_another_program_has_open_is_kept_with_what_that_writes(site):
    host = site.add()
    host.write("one")
    with closing(sqlite3.connect(host.database, isolation_level=None, timeout=30)) as db:
        db.execute("SELECT * FROM notes").fetchall()
        assert host.refusal("park").code == "database_in_use"
        db.execute("INSERT INTO notes VALUES ('two')")
    host.row(state="asleep", local_copy=False)
    assert host.get() == ["one", "two"]


@thorough
def test_a_repair_outlasts_a_kill_at_each_of_its_steps(site):
    host = site.add(command=program("ledger"))
    kills = [(step, "owner") for step in ("ComparisonBegun", *REPAIR)]
    kills += [(step, "litestream") for step in ("RebuildBegun", "ReplicaSwitched")]
    with ThreadPoolExecutor() as pool:
        for step, kind in kills:
            host.get("/overwrite")
            host.write(step)
            armed = threading.Event()
            killing = pool.submit(kill_at, step, kind, host, [host], armed)
            armed.wait()
            host.ask("park")
            killing.result()
            host.row(state="asleep", local_copy=False)
            assert host.get() == ["imported", step]
    assert host.row()["replication"]["rebuilds"] == len(kills)


@thorough
def test_a_replica_that_lost_its_latest_files_beside_a_kept_copy_is_rebuilt_for_a_wake(
    site, tmp_path
):
    host = site.add(replica=str(tmp_path / "store"))
    host.parked_with("one")
    host.write("two")
    with closing(sqlite3.connect(host.database)) as db:
        db.execute("SELECT * FROM notes").fetchall()
        assert host.refusal("park").code == "database_in_use"
        host.ask("wake")
        until(lambda: snapshots(host), "a snapshot")
        site.run("down", status=1)
    for level in ("0", "1", "2", "3"):
        shutil.rmtree(tmp_path / "store" / host.name / "ltx" / level, ignore_errors=True)
    site.start()
    assert host.get() == ["one", "two"] and host.row()["replication"]["rebuilds"] == 1


@thorough
def test_a_park_expires_what_comes_before_the_last_two_snapshots(site):
    host, seen = site.add(), []
    for day in range(3):
        host.write(str(day))
        (newest,) = until(lambda: [it for it in snapshots(host) if it not in seen], "a snapshot")
        seen.append(newest)
        host.ask("park")
        yesterday = time.time() // 86400 * 86400 - 1  # So another is due, and it has not expired.
        os.utime(site.store / host.name / newest.name, (yesterday, yesterday))
    assert min(it.last for it in replica_in(host.store, host.name).list().segments) > seen[0].last
    assert host.get() == ["0", "1", "2"]


def take_the_replica_of(host, other):
    wipe(host.store, host.name)
    put(host.store, host.name, contents(other.store, other.name))


def test_a_wake_refuses_the_replica_of_another_database_unless_it_is_forced(site):
    host, other = site.add(), site.add()
    txid = host.parked_with("own")["txid"]
    while other.parked_with("other")["txid"] <= txid:
        pass
    take_the_replica_of(host, other)
    assert host.refusal("wake").code == "another_database"
    host.row(state="asleep")
    assert contents(host.store, host.name) == contents(other.store, other.name)
    assert host.steps() == ["start", "stop"] and not host.database.exists()
    host.ask("wake", force=True)
    assert set(host.get()) == {"other"}


@thorough
def test_a_wake_refuses_a_replica_that_has_its_mark_and_transaction_but_other_rows(site):
    host, twin = site.add(), site.add()
    host.parked_with("one")
    take_the_replica_of(twin, host)
    while (ours := host.row()["txid"]) != (theirs := twin.row()["txid"]):
        (host if ours < theirs else twin).parked_with(str(ours < theirs))
    take_the_replica_of(host, twin)
    assert "differs from the one that was parked" in str(host.refusal("wake"))


@thorough
def test_a_sleeping_instance_does_not_move_with_another_database(east, west):
    here, other = east.add(), east.add()
    txid = here.parked_with("own")["txid"]
    while other.parked_with("other")["txid"] < txid:
        pass
    take_the_replica_of(here, other)
    there = west.add(here.name)
    assert here.refusal("move", to=str(west.data)).code == "another_database"
    assert there.row(state="asleep") and not contents(there.store, there.staging)


@thorough
@pytest.mark.parametrize("parks", [1, 4], ids=["behind", "ahead"])
def test_a_kept_copy_is_not_replicated_over_a_replica_that_another_wrote(site, tmp_path, parks):
    host, other = site.add(), site.add()
    for _ in range(parks):
        other.parked_with("other")
    host.write("own")
    with closing(sqlite3.connect(host.database)) as db:
        db.execute("SELECT * FROM notes").fetchall()
        until(lambda: replica_in(host.store, host.name).list().newest > 1, "a transaction")
        site.run("down", status=1)
    take_the_replica_of(host, other)
    site.start()
    assert host.refusal("wake").code == "two_databases"
    assert contents(host.store, host.name) == contents(other.store, other.name)
    assert host.local_notes() == ["own"]
    (site.store / host.name).rename(tmp_path / "not wanted")
    assert host.row(state="asleep", local_copy=False) and host.get() == ["own"]


@thorough
def test_a_replica_that_litestream_made_by_itself_wakes_whole_and_is_marked(site, tmp_path):
    host = site.add()
    with closing(sqlite3.connect(tmp_path / "db")) as db:
        db.executescript("CREATE TABLE notes (text); INSERT INTO notes VALUES ('plain')")
    url = f"file://{site.store / host.name}"
    subprocess.run(["litestream", "replicate", "-once", tmp_path / "db", url], check=True)
    assert host.parked_with("one")["replication"]["rebuilds"] == 0
    assert host.get() == ["plain", "one"] and host.story().count("DatabaseMarked") == 1
