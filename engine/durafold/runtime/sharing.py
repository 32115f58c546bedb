"""Spreads the shards of a log on a server over the engines that can run them.

Each engine keeps to its quota: the shards of one machine or pool, divided by the engines that
serve it, rounded up. Within that a shard goes to whoever asks first, so that a quiet log's effects
run where they were committed. An engine above its quota lets shards go between their attempts.
"""

import math
import time
from collections.abc import Collection, Mapping

from durafold.log.store import Company, Store

Shard = tuple[str, int]

_BUSY_SECONDS, _QUIET_SECONDS = 0.05, 1.0
"""Between two counts of the engines."""

_SPARE_SECONDS = 1.0
"""A shard with work that has been free for so long is taken whatever the quota: those with room
for it may have declined its effects."""

_MEMBERSHIP_SECONDS = 60.0
"""For how long after its last effect in a pool an engine counts as serving it."""


class Sharing:
    """Used only under the ledger's mutex."""

    def __init__(self, store: Store, served: Collection[str], shards: int) -> None:
        self._store, self._shards = store, shards
        self._serves = dict.fromkeys(served, math.inf)
        """Until when."""
        self._companies: dict[str, Company] = {}
        self._counted_at = -math.inf
        self._free_since: dict[Shard, float] = {}
        self._spare: set[Shard] = set()
        """Taken beyond the quota, and kept until the engines change."""

    def count(self, wanted: Collection[Shard], held: Collection[Shard]) -> None:
        now = time.monotonic()
        for name, _ in wanted:
            self._serves[name] = max(self._serves.get(name, 0), now + _MEMBERSHIP_SECONDS)
        self._spare.intersection_update(held)
        busy = wanted or held or any(it.taken for it in self._companies.values())
        if self._serves and now - self._counted_at >= (_BUSY_SECONDS if busy else _QUIET_SECONDS):
            self._serves = {name: until for name, until in self._serves.items() if until > now}
            before = {name: self._quota(name) for name, _ in self._spare}
            self._companies = self._store.census(self._serves, self._shards)
            self._counted_at = now
            self._spare = {it for it in self._spare if self._quota(it[0]) == before[it[0]]}
        self._free_since = {
            shard: self._free_since.get(shard, now)
            for shard in wanted
            if shard not in held and not self._is_taken(shard)
        }

    def may_take(self, shard: Shard, held: Collection[Shard]) -> bool:
        if self._is_taken(shard):
            return False
        if sum(name == shard[0] for name, _ in held) < self._quota(shard[0]):
            return True
        if time.monotonic() - self._free_since.get(shard, math.inf) < _SPARE_SECONDS:
            return False
        self._spare.add(shard)
        return True

    def refused(self, shard: Shard) -> None:
        """So that the next effect in that shard does not cost a round trip too."""
        self._companies.setdefault(shard[0], Company(1, set())).taken.add(shard[1])

    def surplus(self, held: Collection[Shard], running: Mapping[Shard, float]) -> set[Shard]:
        """What to let go of. `running` has how long each shard's oldest attempt has taken."""
        by_name: dict[str, list[Shard]] = {}
        for shard in sorted(set(held) - self._spare, key=lambda it: (-running.get(it, -1), it)):
            by_name.setdefault(shard[0], []).append(shard)
        return {shard for name, some in by_name.items() for shard in some[self._quota(name) :]}

    def _quota(self, name: str) -> int:
        company = self._companies.get(name)
        return math.ceil(self._shards / (company.engines if company else 1))

    def _is_taken(self, shard: Shard) -> bool:
        company = self._companies.get(shard[0])
        return company is not None and shard[1] in company.taken
