"""Fresh boots, transaction ids and staging, with the real Litestream."""

import os
import sqlite3
from contextlib import closing

import pytest

from durafold.supervisor.instance.replicas.objects import Listing
from tests.supervisor.instance.seaweed import KEYS
from tests.supervisor.instance.site import (
    contents,
    in_order,
    isolated,
    put,
    replica_in,
    until,
    wipe,
)
from tests.support.ports import free_port

pytestmark = pytest.mark.thorough


@pytest.fixture(scope="session")
def other(_site):
    """The objects of a replica in a folder, which has the one note "other"."""
    with isolated():
        donor = _site.add()
        donor.parked_with("other")
    return contents(donor.store, donor.name)


def assert_wake_fails(host, code, words=""):
    started = host.steps().count("start")
    refusal = host.refusal("wake")
    assert (refusal.code, words in str(refusal)) == (code, True), refusal
    assert host.row(state="asleep")["error_code"] == code
    assert host.steps().count("start") == started, "the app was started"


def test_a_replica_that_the_log_knows_nothing_of_is_restored_and_not_booted_over(site, other):
    host = site.add()
    put(host.store, host.name, other)
    assert host.get() == ["other"]


def test_the_claim_of_a_supervisor_that_is_gone_holds_until_a_wake_is_forced(site):
    host = site.add()
    put(host.store, f"_claims/{host.name}", {"log_place": b"lost:/srv/.durafold"})
    assert_wake_fails(host, "claimed", "lost:/srv/.durafold")
    assert host.ask("wake", force=True)["state"] == "awake"
    host.ask("park")
    assert not contents(host.store, f"_claims/{host.name}")


def test_an_empty_replica_is_no_fresh_boot_once_the_log_records_a_transaction(site):
    host, store = site.add(), site.store
    txid = host.parked_with("one")["txid"]
    objects = contents(store, host.name)
    wipe(store, host.name)
    assert_wake_fails(host, "replica_behind", f"transaction {txid} was replicated")
    assert not host.database.exists() and not contents(store, host.name)
    put(store, host.name, objects)
    assert host.get() == ["one"]


def test_a_replica_that_lacks_its_last_file_fails_the_wake_and_gives_no_fewer_rows(site):
    host = site.add()
    txid = host.parked_with("one")["txid"]
    replica = replica_in(host.store, host.name)
    last = [it.name for it in replica.list().segments if it.last >= txid]
    replica.store.delete(host.name, last)
    assert_wake_fails(host, "replica_behind")


@pytest.mark.parametrize("damage", ["garbled", "gap", "foreign"])
def test_a_damaged_replica_fails_the_wake_and_is_left_as_it_is(site, other, damage):
    objects = {
        "garbled": {name: data[:120] + bytes(len(data) - 120) for name, data in other.items()},
        "gap": {k: data for k, data in other.items() if "/0000000000000001-" not in k},
        "foreign": {"generations/0a1b/snapshots/00000000.snapshot.lz4": b"of Litestream 0.3"},
    }[damage]
    host = site.add()
    put(host.store, host.name, objects)
    assert_wake_fails(host, "replica_damaged" if damage == "foreign" else "restore_failed")
    assert contents(host.store, host.name) == objects and not host.database.exists()


def test_a_restore_goes_past_the_recorded_transaction_to_what_was_replicated_later(site):
    host = site.add()
    host.parked_with("one")
    twin = site.add()
    put(twin.store, twin.name, contents(host.store, host.name))
    twin.parked_with("two")
    put(host.store, host.name, contents(twin.store, twin.name))
    assert host.get() == ["one", "two"]


def test_an_error_listing_a_replica_fails_the_wake(site, s3, tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "unmounted").symlink_to(tmp_path / "nowhere")
    nobody = f"s3://tests/x?region=us-east-1&endpoint=http://127.0.0.1:{free_port()}"
    for store in (tmp_path / "file", tmp_path / "unmounted", s3.url("missing"), nobody):
        host = site.add(replica=str(store), staging="keep")
        assert_wake_fails(host, "replica_error", "can't be listed")
        assert not host.database.exists()


def test_wrong_keys_fail_the_wake_and_no_key_reaches_the_log_or_the_app(site, s3, monkeypatch):
    monkeypatch.setenv("LITESTREAM_SECRET_ACCESS_KEY", "a-wrong-secret")
    host = site.add(replica=s3.url())
    assert_wake_fails(host, "replica_error", "SignatureDoesNotMatch")
    monkeypatch.undo()
    site.reapply()
    seen = str(host.get("/env")).encode()
    host.parked_with("one")
    seen += b"".join(it.read_bytes() for it in (site.data / "log").iterdir() if it.is_file())
    assert host.name.encode() in seen
    assert not [it for it in (*KEYS.values(), "a-wrong-secret") if it.encode() in seen]


def test_a_local_copy_that_fails_its_integrity_check_is_not_served(site):
    host = site.add(replica=None)
    host.parked_with(*("x" * 3000 for _ in range(3)))
    with open(host.database, "r+b") as file:
        file.seek(4096)
        file.write(b"\xff" * 4096)
    assert_wake_fails(host, "database_damaged", "integrity")


def test_a_database_that_is_put_there_by_hand_is_taken_unless_there_is_a_replica_too(site):
    def seed():
        host.home.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(host.database)) as db:
            db.executescript("CREATE TABLE notes (text); INSERT INTO notes VALUES ('seed')")

    host = site.add()
    seed()
    host.parked_with("one")
    seed()
    assert_wake_fails(host, "two_databases")
    host.database.unlink()
    assert host.get() == ["seed", "one"]


def test_the_local_copy_stays_until_replication_works_again_and_then_goes_unasked(site, tmp_path):
    store = tmp_path / "store"
    host = site.add(replica=str(store), env={"LAST_WORDS": "goodbye"})
    host.write("hello")
    (store / host.name).rename(tmp_path / "away")
    (store / host.name).touch()
    refusal = host.refusal("park")
    assert refusal.code == "replication_failed" and "keeps its local copy" in str(refusal)
    assert host.local_notes() == ["hello", "goodbye"]
    until(lambda: host.row()["error_code"] == "replica_error", "another try")
    (tmp_path / "back").symlink_to(tmp_path / "away")
    (tmp_path / "back").replace(store / host.name)
    assert host.row(state="asleep", local_copy=False)["error"] is None
    assert host.steps() == ["start", "stop"] and host.get() == ["hello", "goodbye"]


def test_litestreams_word_is_not_taken_for_a_replica_that_lost_files_under_it(site):
    host = site.add()
    host.ask("wake")
    replica = replica_in(host.store, host.name)
    # Its first snapshot would mend the replica. It makes no other on the same day.
    until(lambda: 9 in {it.level for it in replica.list().segments}, "a snapshot")
    host.write("one")
    replica.store.delete(host.name, [it.name for it in replica.list().segments if it.first == 1])
    parked = host.ask("park")
    assert (parked["local_copy"], parked["replication"]["rebuilds"]) == (False, 1)
    assert host.get() == ["one"]


def test_a_litestream_that_is_too_old_is_named(site, tmp_path, monkeypatch):
    old = tmp_path / "litestream"
    old.write_text("#!/bin/sh\necho v0.3.13\n")
    old.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    assert_wake_fails(site.add(), "no_litestream", "v0.3.13 is too old")


def test_a_staged_copy_replaces_an_existing_replica_and_leaves_none_of_its_lineage(site, other):
    staged, store = other, str(site.store)
    host = site.add()
    newest = Listing(dict.fromkeys(staged, 1)).newest  # A slow machine makes more transactions.
    while (stale := host.parked_with("stale")["txid"]) <= newest + 2:
        pass
    before = set(contents(store, host.name).items())
    put(store, host.staging, staged)
    assert host.get() == ["other"]
    after = contents(store, host.name)
    assert not (before - set(staged.items())) & set(after.items())
    assert host.row()["txid"] < stale and not contents(store, host.staging)
    assert in_order(
        host.story(),
        *("StagingFound", "PromotionBegun", "litestream ProcessExited"),
        *("StagingPromoted", "StagingDropped"),
    )


def test_a_staged_copy_that_does_not_restore_is_not_dropped_and_replaces_nothing(site, other):
    host, own = site.add(), other
    put(host.store, host.name, own)
    broken = {name: data[:-30] for name, data in own.items()}
    put(host.store, host.staging, broken)
    assert_wake_fails(host, "restore_failed")
    assert (contents(host.store, host.staging), contents(host.store, host.name)) == (broken, own)
    wipe(host.store, host.staging)
    assert host.get() == ["other"]


def test_a_failure_to_list_staging_fails_the_wake_unless_staging_is_kept(site, tmp_path):
    (tmp_path / "moves").touch()
    host = site.add(replica=str(tmp_path))
    assert_wake_fails(host, "replica_error", f"{host.staging} can't be listed")
    host.change(staging="keep")
    assert host.get() == []


def test_kept_staging_is_left_exactly_as_found_and_an_empty_replica_boots_fresh_beside_it(
    site, other
):
    host = site.add(staging="keep")
    put(host.store, host.staging, other)
    assert host.get() == []
    host.parked_with("own")
    assert host.get() == ["own"] and contents(host.store, host.staging) == other


def test_receipts_alone_mean_a_fresh_boot_and_are_never_promoted_restored_from_or_swept(
    site, other
):
    host = site.add()
    put(host.store, f"_receipts/{host.name}", other)
    assert host.get() == []
    host.parked_with("own")
    put(host.store, host.staging, contents(host.store, host.name))
    assert host.get() == ["own"] and "StagingDropped" in host.story()
    assert contents(host.store, f"_receipts/{host.name}") == other


def test_a_copy_left_by_a_move_that_the_log_does_not_know_is_not_promoted(site, other):
    host = site.add()
    put(host.store, host.staging, {**other, "move.json": b'{"move": "0123456789"}'})
    assert_wake_fails(host, "unknown_move", "move.json")
    (site.store / host.staging / "move.json").unlink()
    assert host.get() == ["other"]
