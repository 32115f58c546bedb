"""One host's objects in a store: its replica, its staged copy and its receipts. It blocks.

    HOST/                     the replica, as Litestream lays it out
    moves/HOST/               a staged copy, and move.json, which names the move that made it
    _receipts/HOST/MOVE/      what was copied from here for that move
    _replaced/HOST/TXID/      the replica as it was before its last rebuild, which began at TXID
    _claims/HOST/             who has it awake: see `Claim`

Each operation may be cut short at any point, and is finished by doing it again.

A receipt has the name, size and SHA-256 of each object copied, so that an interrupted copy can
resume. Receipts are never restored from, promoted or deleted.
"""

import contextlib
import hashlib
import json
import os
import re
import socket
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import msgspec

from durafold.supervisor.instance.replicas.address import (
    CLAIMS,
    RECEIPTS,
    REPLACED,
    STAGING,
    ReplicaError,
)
from durafold.supervisor.instance.replicas.stores import Store

_LABEL = "move.json"
_MOST_LABEL_BYTES = 4096
_MOST_CLAIM_BYTES = 400
_OBJECTS_PER_RECEIPT = 32
_HEADER_BYTES = 100
_SNAPSHOTS = 9
"""The level that they are kept at."""
_SEGMENT = re.compile(r"(?:ltx/([0-9])|000([0-9]))/(([0-9a-f]{16})-([0-9a-f]{16})\.ltx)")


class Segment(NamedTuple):
    """A file of Litestream's, which has the transactions from `first` to `last`."""

    first: int
    last: int
    level: int
    file: str
    name: str
    size: int

    def name_in(self, store: Store) -> str:
        return f"{store.level(self.level)}/{self.file}"


class Listing(NamedTuple):
    sizes: dict[str, int]

    @property
    def segments(self) -> list[Segment]:
        matches = filter(None, map(_SEGMENT.fullmatch, self.sizes))
        return sorted(
            Segment(int(m[4], 16), int(m[5], 16), int(m[1] or m[2]), m[3], m[0], self.sizes[m[0]])
            for m in matches
        )

    @property
    def newest(self) -> int:
        return max((it.last for it in self.segments), default=0)

    @property
    def latest(self) -> Segment | None:
        """The last single transaction, which is where Litestream takes the replica to be."""
        return max((it for it in self.segments if it.level == 0), default=None)

    @property
    def reach(self) -> int:
        """The transaction up to which none is missing."""
        reached = 0
        for segment in self.segments:
            if segment.first <= reached + 1 and segment.size:
                reached = max(reached, segment.last)
        return reached


class _Label(msgspec.Struct):
    move: str


class _Copied(msgspec.Struct):
    name: str
    size: int
    sha256: str


class Replica:
    def __init__(self, store: Store, host: str, checkpoint: Callable[[], None]) -> None:
        """`checkpoint` is called between objects, and raises if the work is to end there."""
        self.store = store
        self.own, self.staging = host, f"{STAGING}/{host}"
        self._receipts = f"{RECEIPTS}/{host}"
        self._checkpoint = checkpoint

    def list(self) -> Listing:
        return Listing(self.store.list(self.own))

    def list_staging(self) -> tuple[Listing, str | None]:
        """The staged objects, and the move that put them there."""
        sizes = self.store.list(self.staging)
        sizes.pop(f"{_LABEL}.tmp", None)
        if (size := sizes.pop(_LABEL, None)) is None:
            return Listing(sizes), None
        try:
            fits = size <= _MOST_LABEL_BYTES
            data = b"".join(self.store.read(f"{self.staging}/{_LABEL}", size)) if fits else b""
            return Listing(sizes), msgspec.json.decode(data, type=_Label).move
        except (msgspec.DecodeError, UnicodeError):
            return Listing(sizes), "unreadable"

    def confirm(self, txid: int) -> Listing:
        """Litestream's word is not taken for it."""
        # A compaction may move transactions between two levels as they are being listed.
        for _ in range(3):
            if (listing := self.list()).reach >= txid:
                self.store.flush(self.own)
                return listing
        raise ReplicaError(
            "replica_damaged",
            f"the replica should reach transaction {txid}, but lacks {listing.reach + 1}",
        )

    def begins_alike(self, segment: Segment, path: str) -> bool:
        """A header has the time and the WAL's random salts, so two histories share none."""
        chunks = self.store.read(f"{self.own}/{segment.name}", min(segment.size, _HEADER_BYTES))
        with open(path, "rb") as file:
            return next(chunks, b"")[:_HEADER_BYTES] == file.read(_HEADER_BYTES)

    def switch_to(self, new: "Replica") -> None:
        """`new` has a snapshot that is newer than anything here.

        A restore begins at the newest snapshot, so that one object makes the switch, and at no
        moment does the replica look empty. Its transaction ids go on rising.
        """
        fresh = new.list().segments
        if not (snapshots := [it.last for it in fresh if it.level == _SNAPSHOTS]):
            raise ReplicaError("replica_error", "the new replica is gone")
        txid, replaced = max(snapshots), f"{REPLACED}/{self.own}"
        old = [it for it in self.list().segments if it.last < txid]
        for segment in old:
            self._copy(segment, self.own, self.store, f"{replaced}/{txid}")
        # The snapshot comes last: Litestream would number on from a transaction before it.
        for segment in sorted((it for it in fresh if it.last >= txid), key=lambda it: it.level):
            new._copy(segment, new.own, self.store, self.own)
        if old:
            earlier = [it for it in self.store.list(replaced) if not it.startswith(f"{txid}/")]
            self.store.delete(replaced, earlier)
            self.store.delete(self.own, [it.name for it in old])

    def expire(self) -> None:
        """Deletes what comes before the last two of the daily snapshots.

        Litestream does so too, but only if it runs for long enough, and only by bulk deletes.
        """
        segments = self.list().segments
        snapshots = sorted(it.last for it in segments if it.level == _SNAPSHOTS)
        if len(snapshots) > 1 and (old := [it.name for it in segments if it.last < snapshots[-2]]):
            self.store.delete(self.own, old)

    def stage(self, target: "Replica", move: str, txid: int) -> int:
        """Copies the replica to the target's staging. Returns how many objects that has."""
        segments = self.confirm(txid).segments
        present, label = target.list_staging()
        if label != move:
            # First, so that a part of a copy is never taken for one that was staged by hand.
            data = msgspec.json.encode(_Label(move))
            target.store.write(f"{target.staging}/{_LABEL}", [data], len(data))
        # A name alone proves nothing: another lineage has the same names.
        receipted = self._receipted(move) if label == move else set()
        done = {name for name, size in present.sizes.items() if (name, size) in receipted}
        target.store.delete(target.staging, present.sizes.keys() - done)
        owed = [it for it in segments if it.name_in(target.store) not in done]
        for start in range(0, len(owed), _OBJECTS_PER_RECEIPT):
            batch = owed[start : start + _OBJECTS_PER_RECEIPT]
            copied = [self._copy(it, self.own, target.store, target.staging) for it in batch]
            data = json.dumps(msgspec.to_builtins(copied)).encode()
            name = f"{self._receipts}/{move}/{hashlib.sha256(data).hexdigest()[:16]}.json"
            self.store.write(name, [data], len(data))
        _require_all(segments, target.store, target.list_staging()[0])
        return len(segments)

    def _receipted(self, move: str) -> set[tuple[str, int]]:
        prefix, found = f"{self._receipts}/{move}", set()
        for name, size in self.store.list(prefix).items():
            data = b"".join(self.store.read(f"{prefix}/{name}", size))
            try:
                found |= {(it.name, it.size) for it in msgspec.json.decode(data, type=_Receipt)}
            except (msgspec.DecodeError, UnicodeError):
                continue  # What it was about is copied again.
        return found

    def promote(self) -> None:
        """Makes the replica a copy of what is staged, which stays as it is."""
        segments = self.list_staging()[0].segments
        if not segments:
            raise ReplicaError("staging_damaged", "the staged copy is gone")
        self.store.delete(self.own, self.list().sizes)
        for segment in segments:
            self._copy(segment, self.staging, self.store, self.own)
        _require_all(segments, self.store, self.list())

    def drop_staging(self) -> None:
        self.store.delete(self.staging, self.list_staging()[0].sizes)
        self.store.delete(self.staging, self.store.list(self.staging))  # The label goes last.

    def _copy(self, segment: Segment, prefix: str, store: Store, to: str) -> _Copied:
        self._checkpoint()
        digest, name = hashlib.sha256(), segment.name_in(store)

        def chunks() -> Iterator[bytes]:
            for chunk in self.store.read(f"{prefix}/{segment.name}", segment.size):
                digest.update(chunk)
                yield chunk

        store.write(f"{to}/{name}", chunks(), segment.size)
        return _Copied(name, segment.size, digest.hexdigest())


_Receipt = list[_Copied]


def _require_all(segments: Iterable[Segment], store: Store, copy: Listing) -> None:
    if copy.sizes != {it.name_in(store): it.size for it in segments}:
        raise ReplicaError("replica_error", "the copy differs from its original: who else writes?")


class Claim:
    """Keeps supervisors that share a store from running one host at once.

    Each writes its claim, `_claims/HOST/LOG_PLACE`, and then lists the claims. Of two that do so
    at the same time at least one sees the other, and gives way. No claim expires: its holder may
    be writing.
    """

    def __init__(self, store: Store, host: str, log_id: str, data_dir: str = ".") -> None:
        self._store, self._prefix = store, f"{CLAIMS}/{host}"
        self._whereabouts = os.fsencode(f"{socket.gethostname()}:{os.path.realpath(data_dir)}")
        place = hashlib.sha256(_machine_id() + self._whereabouts).hexdigest()[:16]
        self._marks = (log_id, place)

    def take(self) -> str | None:
        """Returns where the supervisor is that has the host, or None if that is now this one."""
        claims = self._list()
        if not claims:
            data = self._whereabouts[:_MOST_CLAIM_BYTES]
            self._store.write(f"{self._prefix}/{'_'.join(self._marks)}", [data], len(data))
            if not (claims := self._list()):
                raise ReplicaError("replica_error", "the store does not list what it was given")
        for name, size in claims.items():
            if not self._is_ours(name):
                chunks = self._store.read(f"{self._prefix}/{name}", min(size, _MOST_CLAIM_BYTES))
                return next(chunks, b"")[:_MOST_CLAIM_BYTES].decode(errors="replace") or name
        return None

    def release(self) -> None:
        self._store.delete(self._prefix, filter(self._is_ours, self._list()))

    def override(self) -> None:
        """Removes those of other supervisors."""
        self._store.delete(self._prefix, [it for it in self._list() if not self._is_ours(it)])

    def _list(self) -> dict[str, int]:
        found = self._store.list(self._prefix)
        return {name: size for name, size in found.items() if not name.endswith(".tmp")}

    def _is_ours(self, name: str) -> bool:
        """A container comes back under a new host name, and a lost data folder with a new log."""
        return not set(self._marks).isdisjoint(name.split("_"))


def _machine_id() -> bytes:
    with contextlib.suppress(OSError), open("/etc/machine-id", "rb") as file:
        return file.read(64)
    return b""
