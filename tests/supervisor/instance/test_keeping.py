"""Rare turns in which a local copy must be kept or mended, and a stale replica refused."""

import os
import sqlite3
from contextlib import closing

import pytest

from durafold import Command, Machine
from durafold.blocking import open_engine
from durafold.supervisor.instance import model
from durafold.supervisor.instance import vocabulary as v
from durafold.supervisor.instance.state import Instance
from tests.end_to_end.project import kill_all_in, program
from tests.supervisor.instance.site import (
    Site,
    in_order,
    require_litestream,
    until,
    wrap_litestream,
)

pytestmark = pytest.mark.thorough


def with_a_backup_put_back(site):
    """An awake instance whose file has been replaced by one with larger pages, and no WAL."""
    host = site.add(command=program("ledger"))
    host.write("old")
    with closing(sqlite3.connect(backup := host.home / "backup")) as db:
        db.executescript("PRAGMA page_size = 8192; CREATE TABLE notes AS SELECT 'imported' AS text")
    for suffix in ("-wal", "-shm"):
        os.unlink(f"{host.database}{suffix}")
    backup.replace(host.database)
    return host


def test_a_backup_with_another_page_size_is_parked_and_wakes(site):
    host = with_a_backup_put_back(site)
    assert not host.ask("park")["local_copy"] and host.get() == ["imported"]


def test_a_kept_copy_that_litestream_cannot_go_on_with_is_rebuilt_for_a_wake(site):
    host = with_a_backup_put_back(site)
    with closing(sqlite3.connect(host.database)) as db:
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("SELECT * FROM notes").fetchall()
        site.run("down", status=1)
    site.start()
    assert host.get() == ["imported"] and host.row()["replication"]["rebuilds"] == 1


def test_a_store_that_only_litestream_cannot_reach_is_not_rebuilt(site, tmp_path, monkeypatch):
    (broken := tmp_path / "broken").touch()
    script = f"[ -e {broken} ] && sed -i 's|/replicas/|/durafold.toml/|' replicate.yml"
    wrap_litestream(tmp_path, monkeypatch, f'[ "$1" = replicate ] && {script}')
    host = site.add()
    assert host.refusal("wake").code == "replication_failed"
    broken.unlink()
    host.row(state="asleep", local_copy=False)
    assert "RebuildBegun" not in host.story()


def test_a_write_of_another_program_during_the_comparison_is_kept(site, tmp_path, monkeypatch):
    hold, held = tmp_path / "hold", tmp_path / "held"
    script = f'while [ "$1" = restore ] && [ -e {hold} ]; do touch {held}; sleep 0.05; done'
    wrap_litestream(tmp_path, monkeypatch, script)
    host = site.add()
    host.write("one")
    hold.touch()
    parking = site.begin("instance", "park", host.name)
    until(held.exists, "the restore")
    with closing(sqlite3.connect(host.database, isolation_level=None, timeout=30)) as db:
        db.execute("INSERT INTO notes VALUES ('two')")
        hold.unlink()
        parking.communicate()
    assert host.row(state="asleep", local_copy=False) and host.get() == ["one", "two"]
    assert parking.returncode == 1


def test_a_store_that_was_left_is_not_taken_for_the_present_one(site, tmp_path):
    host = site.add(replica=str(tmp_path / "first"))
    while (stale := host.parked_with("old")["txid"]) < 10:
        pass
    notes = host.get()
    host.change(replica=str(tmp_path / "second"))
    assert host.parked_with("new")["txid"] < stale, "the second store's ids began again"
    host.change(replica=str(tmp_path / "first"))
    assert host.refusal("wake").code == "another_database"
    host.change(replica=str(tmp_path / "second"))
    assert host.get() == [*notes, "new"]


class ParkOnLitestreamsWord(Command):
    pass


def as_the_first_release_did(state, command: ParkOnLitestreamsWord, ctx) -> list[v.InstanceEvent]:
    woken = [v.WakeBegun(ctx.new_id()), v.LocalCopyChosen(state.txid, False), v.DatabaseReady()]
    synced = [v.TransactionReplicated(state.txid, last) for last in (False, True)]
    return [*woken, synced[0], v.LaunchSkipped(), synced[1], v.RemovalBegun()]


def test_a_log_of_the_first_release_that_ends_at_the_removal_has_its_copy_compared(tmp_path):
    require_litestream()
    earlier = Machine("instance", Instance, as_the_first_release_did, model.evolve, model.pending)
    earlier._revision = model.instance._revision  # Or the owner would wait for this one to go.
    try:
        site = Site(tmp_path)
        host = site.add()
        host.write("one")
        with closing(sqlite3.connect(host.database, isolation_level=None, timeout=30)) as db:
            db.execute("SELECT * FROM notes").fetchall()
            site.run("down", status=1)
            db.execute("INSERT INTO notes VALUES ('missed')")
        with open_engine(site.data, [earlier]) as engine:
            state = engine.send(earlier, host.name, ParkOnLitestreamsWord()).state
        assert (state.stint.step, state.match) == ("removing", None)
        site.start()
        host.row(state="asleep", local_copy=False)
        assert in_order(host.story(), "RemovalBegun", "ReplicaMatched", "LocalCopyRemoved")
        assert host.get() == ["one", "missed"]
        site.run("down")
    finally:
        kill_all_in(tmp_path)
