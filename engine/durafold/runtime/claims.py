"""Which effects this process may run.

A machine's keys hash into shards, and one process at a time holds a shard. It is claimed when work
appears in it, by the process that commits the work if it can, and let go when the work is done.
"""

import zlib
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from durafold.core.errors import StorageError, Unreachable
from durafold.core.values import Effect
from durafold.log.store import Claim, Store
from durafold.runtime.sharing import Shard as Shard
from durafold.runtime.sharing import Sharing

SHARDS = 8
"""Part of the log's format: every process on a log must agree on it."""


class Load(NamedTuple):
    """What the scheduler is doing, as far as handing shards over depends on it."""

    running: Mapping[Shard, float] = {}
    """For how many seconds each shard's oldest attempt has run."""
    drained: Collection[Shard] = ()
    """Nothing runs in these, and nothing will start before the next review is over."""


def shard_of(machine: str, key: str, pool: str = "") -> Shard:
    return f"{machine}+{pool}" if pool else machine, zlib.crc32(key.encode()) % SHARDS


def covers(shard: Shard, name: tuple[str, str]) -> bool:
    """Whether an instance's effects may fall in that shard, of whichever pool."""
    return shard_of(*name, shard[0].partition("+")[2]) == shard


class Claims:
    """Changed only under the ledger's mutex. `held` may be read from any thread."""

    def __init__(self, store: Store, served: Collection[str]) -> None:
        self.served = served
        """The machines whose handlers this process has."""
        self.pool_of: Callable[[Effect], str | None] = lambda effect: ""
        """None for an effect that would not run here under a claim."""
        self.held: dict[Shard, Claim] = {}
        self.unusable: dict[Shard, StorageError] = {}
        self.releases = 0
        self.leaving: Collection[Shard] = ()
        """Held, and due to go to another engine."""
        self._sharing = Sharing(store, served, SHARDS) if served and store.lease else None
        self._store = store
        self._idle: set[Shard] = set()

    def for_commit(self, machine: str, key: str, effect: Effect) -> Claim | None:
        """The claim under which a new effect would run here, taking it if it is free."""
        if machine not in self.served or (pool := self.pool_of(effect)) is None:
            return None
        shard = shard_of(machine, key, pool)
        self._idle.discard(shard)
        claim = self.held.get(shard)
        if claim is None and (claim := self._take(shard, self.held)) is not None:
            self.held[shard] = claim
        return claim

    def _take(self, shard: Shard, held: Collection[Shard]) -> Claim | None:
        if self._sharing is None:
            return self._store.claim(*shard)
        if not self._sharing.may_take(shard, held):
            return None
        if (claim := self._store.claim(*shard)) is None:
            self._sharing.refused(shard)
        return claim

    def review(self, wanted: Collection[Shard], load: Load, gained: dict[Shard, Claim]) -> None:
        """Let go of what is lost, idle or due to another. New claims go into `gained`, to be held
        once the log is read."""
        # Idle twice running, since a commit's claim comes a moment before its effect is wanted.
        for shard, claim in list(self.held.items()):
            idle = shard in self._idle and shard not in wanted
            if idle or (shard in self.leaving and shard in load.drained) or not claim.valid():
                self.held.pop(shard).release()
                self.releases += 1
        self._idle = {shard for shard in self.held if shard not in wanted}
        if self._sharing is not None:
            self.leaving = ()
            self._sharing.count(wanted, self.held)
            self.leaving = self._sharing.surplus(self.held, load.running)
        unusable = {}
        for shard in wanted:
            try:
                if shard not in self.held and (taken := self._take(shard, [*self.held, *gained])):
                    gained[shard] = taken
            except Unreachable:
                raise
            except StorageError as error:
                unusable[shard] = error
        self.unusable = unusable

    def release_all(self) -> None:
        while self.held:
            self.held.popitem()[1].release()
