"""Listing, staging and promotion in folders and on S3, cut short at every step."""

import hashlib
import itertools
import json
import os

import pytest

from durafold.supervisor.instance.replicas import address, objects
from durafold.supervisor.instance.replicas.address import ReplicaError
from durafold.supervisor.instance.replicas.objects import Claim, Listing, Replica
from tests.supervisor.instance.site import contents, put, replica_in, wipe

HOST, MOVE = "notes.test", "0123abcd"


class Crash(Exception):
    pass


class Mortal:
    """A store that dies at its `fuse`th change, each deleted object counting as one."""

    def __init__(self, store, fuse):
        self._store, self._fuse = store, fuse

    def __getattr__(self, name):
        return getattr(self._store, name)

    def write(self, name, chunks, size):
        def cut():
            yield from chunks
            if not next(self._fuse):
                raise Crash

        self._store.write(name, cut(), size)

    def delete(self, prefix, names):
        for name in sorted(names):
            if not next(self._fuse):
                raise Crash
            self._store.delete(prefix, [name])


def mortal(store, fuse):
    return Replica(Mortal(replica_in(store, HOST).store, fuse), HOST, lambda: None)


def lineage(store, tag, count):
    level = replica_in(store, HOST).store.level
    return {f"{level(0)}/{n:016x}-{n:016x}.ltx": f"{tag}{n}".encode() for n in range(1, count + 1)}


def until_it_survives():
    """Fuses that are ever longer."""
    return (itertools.count(length, -1) for length in itertools.count())


def test_a_copy_cut_short_at_any_step_converges_and_is_never_taken_for_one_staged_by_hand(
    tmp_path, store, monkeypatch
):
    monkeypatch.setattr(objects, "_OBJECTS_PER_RECEIPT", 2)
    for number, fuse in enumerate(until_it_survives()):
        source, move = tmp_path / str(number), f"{MOVE}{number}"
        put(source, HOST, lineage(source, "new", 3))
        replica_in(store, HOST).drop_staging()
        stale = lineage(store, "old", 4)  # The same names, and the same sizes.
        put(store, f"moves/{HOST}", stale)
        try:
            mortal(source, fuse).stage(mortal(store, fuse), move, 3)
            break
        except Crash:
            found = {k: v for k, v in contents(store, f"moves/{HOST}").items() if ".tmp" not in k}
            assert found == stale or replica_in(store, HOST).list_staging()[1] == move
        assert replica_in(source, HOST).stage(replica_in(store, HOST), move, 3) == 3
        staged = contents(store, f"moves/{HOST}")
        assert json.loads(staged.pop("move.json")) == {"move": move}
        assert staged == lineage(store, "new", 3)
    assert number == 10


def test_a_promotion_or_a_drop_cut_short_at_any_step_converges(store):
    staged, replica = lineage(store, "new", 2), replica_in(store, HOST)
    for number, fuse in enumerate(until_it_survives()):  # noqa: B007
        put(store, HOST, lineage(store, "old", 3))
        put(store, f"moves/{HOST}", {**staged, "move.json": b'{"move": "m"}'})
        promoted = False
        try:
            mortal(store, fuse).promote()
            promoted = True
            mortal(store, fuse).drop_staging()
            break
        except Crash:
            assert replica.list_staging()[1] == "m", "the label goes last"
        if not promoted:
            replica.promote()
        replica.drop_staging()
        assert (contents(store, HOST), contents(store, f"moves/{HOST}")) == (staged, {})
    assert number == 8


def test_receipts_name_what_was_copied_and_spare_a_second_copy(store, tmp_path):
    put(store, HOST, lineage(store, "new", 3))
    target = tmp_path / "target"
    replica_in(store, HOST).stage(replica_in(target, HOST), MOVE, 3)
    (receipt,) = contents(store, f"_receipts/{HOST}/{MOVE}").values()
    assert json.loads(receipt) == [
        {"name": name, "size": len(data), "sha256": hashlib.sha256(data).hexdigest()}
        for name, data in lineage(target, "new", 3).items()
    ]
    assert contents(store, HOST) == lineage(store, "new", 3)
    assert [it.name for it in target.iterdir()] == ["moves"]
    no_change = itertools.repeat(0)
    assert mortal(store, no_change).stage(mortal(target, no_change), MOVE, 3) == 3


def test_a_large_object_is_copied_in_pieces_both_ways(s3, tmp_path):
    name, data, bucket = f"{1:016x}-{1:016x}.ltx", os.urandom(9 << 20), s3.url()
    put(tmp_path, HOST, {f"ltx/9/{name}": data})
    replica_in(tmp_path, HOST).stage(replica_in(bucket, HOST), MOVE, 1)
    replica_in(bucket, HOST).promote()
    replica_in(bucket, HOST).stage(replica_in(tmp_path, HOST), MOVE, 1)
    assert (tmp_path / "moves" / HOST / "ltx/9" / name).read_bytes() == data


def test_a_claim_is_its_holders_under_a_new_log_or_in_a_new_place_and_nobody_elses(store):
    def claim(log, folder):
        return Claim(replica_in(store, HOST).store, HOST, log, folder)

    assert claim("a", "/a").take() is claim("new", "/a").take() is claim("a", "/b").take() is None
    claim("b", "/b").release()
    assert claim("b", "/b").take().endswith(":/a")
    claim("a", "/a").release()
    assert claim("b", "/b").take() is None


def test_of_two_that_claim_at_once_the_one_that_lists_last_gives_way(tmp_path):
    opened = replica_in(tmp_path, HOST).store

    class Overtaken(Mortal):
        def write(self, *arguments):
            assert Claim(opened, HOST, "b", "/b").take() is None
            opened.write(*arguments)

    assert Claim(Overtaken(opened, None), HOST, "a", "/a").take().endswith(":/b")


def test_a_host_does_not_see_the_objects_of_one_whose_name_begins_alike(store):
    put(store, f"{HOST}.other", lineage(store, "other", 1))
    assert replica_in(store, HOST).list().sizes == {}


def test_a_replica_with_a_gap_is_neither_confirmed_nor_staged(tmp_path):
    def reach(*spans):
        return Listing({f"000{n}/{a:016x}-{b:016x}.ltx": 1 for n, a, b in spans}).reach

    assert (reach((9, 1, 4), (1, 3, 6), (0, 7, 7), (0, 9, 9)), reach((0, 2, 2))) == (7, 0)
    put(tmp_path, HOST, dict(list(lineage(tmp_path, "x", 3).items())[::2]))
    with pytest.raises(ReplicaError, match="lacks 2"):
        replica_in(tmp_path, HOST).stage(replica_in(tmp_path / "target", HOST), MOVE, 3)
    assert not (tmp_path / "target").exists()


def test_a_switch_cut_short_at_any_step_leaves_the_old_replica_or_the_new_and_converges(
    store, tmp_path
):
    replica, new = replica_in(store, HOST), replica_in(tmp_path / "new", HOST)
    old, level = lineage(store, "old", 2), replica.store.level
    single, snapshot = f"{3:016x}-{3:016x}.ltx", f"{1:016x}-{3:016x}.ltx"
    put(tmp_path / "new", HOST, {f"ltx/0/{single}": b"one", f"ltx/9/{snapshot}": b"all"})
    fresh = {f"{level(0)}/{single}": b"one", f"{level(9)}/{snapshot}": b"all"}
    for number, fuse in enumerate(until_it_survives()):  # noqa: B007
        for prefix, held in ((HOST, old), (f"_replaced/{HOST}", {"1/earlier": b"x"})):
            wipe(store, prefix)
            put(store, prefix, held)
        try:
            mortal(store, fuse).switch_to(new)
            break
        except Crash:
            found = contents(store, HOST).items()
            assert found >= old.items() or found >= fresh.items()
        replica.switch_to(new)
        assert contents(store, f"_replaced/{HOST}") == {f"3/{k}": v for k, v in old.items()}
        assert {k: v for k, v in contents(store, HOST).items() if ".tmp" not in k} == fresh
    assert number == 7


def test_half_a_pair_of_its_own_keys_does_not_lead_to_the_apps_keys():
    apps = {"AWS_ACCESS_KEY_ID": "AKID", "AWS_SECRET_ACCESS_KEY": "hush"}
    assert address.keys_in({**apps, "LITESTREAM_ACCESS_KEY_ID": "own"}) == {}


def test_keys_are_taken_out_of_what_other_programs_say():
    keys = address.keys_in({"AWS_ACCESS_KEY_ID": "AKID", "AWS_SECRET_ACCESS_KEY": "hush"})
    assert address.without(keys, "AKID is\n not hush") == "[key] is not [key]"
