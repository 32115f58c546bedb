"""Chooses which requests are tried next on a server, by the conflicts that they have met.

a batch meets        then
-------------------  ----------------------------------------------------------------------
no conflict          it has taken one round trip
a conflict           the instances are brought up to date, and the same requests tried again
a second conflict    the requests that need those instances go into a batch of their own, and
                     the others go on without them
a conflict there     that batch gets a place in line, and is tried until it has its turn

A place in line lasts about three times as long as its last try took, and at most a lease.
"""

import time
from collections.abc import Callable, Collection
from typing import NamedTuple

from durafold.log.table.live import LiveCache
from durafold.runtime.commit.batch import Name
from durafold.runtime.commit.request import Request
from durafold.runtime.server.batch import Id, Ids


class Setback(NamedTuple):
    """The requests that were tried in vain, and the instances and the ids that were why."""

    requests: list[Request]
    stale: frozenset[Name] = frozenset()
    stale_ids: tuple[Id, ...] = ()
    is_first: bool = False
    """No engine is ahead in line for those instances."""


Round = Callable[[LiveCache, list[Request], Ids, float | None], Setback]

_HOT_SECONDS = 1.0
"""For so long after an instance was contended, new requests for it go straight into line."""
_TRIES = 8


class Conflicts:
    def __init__(self, round: Round) -> None:
        self._round = round
        self._hot: dict[Name, float] = {}
        self._is_wary = self._has_served_the_hot = False
        """Whether memory has lately been wrong, so that it is worth asking before deciding."""
        self._in_line: tuple[float, list[Id]] | None = None
        """When the hot batch was last tried in vain, since its place must last until the next try.
        And those of its command ids that the server has."""

    def commit_some(self, cache: LiveCache, requests: list[Request]) -> None:
        now = time.monotonic()
        if self._hot:
            self._hot = {name: until for name, until in self._hot.items() if until > now}
            for it in requests:
                it.is_contended |= any((one.machine.name, one.key) in self._hot for one in it.sends)
        hot = [it for it in requests if it.is_contended]
        self._has_served_the_hot = bool(hot) and (
            len(hot) == len(requests) or not self._has_served_the_hot
        )
        if self._has_served_the_hot:
            self._commit_in_line(cache, hot, now)
        else:
            self._commit_freely(cache, [it for it in requests if not it.is_contended])

    def _commit_in_line(self, cache: LiveCache, requests: list[Request], now: float) -> None:
        ids, (tried_at, known_ids) = Ids(), self._in_line or (now, [])
        self._in_line = None
        names = [*_names(requests), *(name for it in requests for name in it.needs)]
        cache.check([it for it in names if it not in cache.clean])
        _fetch_ids(cache, known_ids, ids)
        left, _, stale_ids, is_first = self._round(cache, requests, ids, tried_at)
        if is_first and not stale_ids:  # All the others are waiting for this.
            left, _, stale_ids, _ = self._round(cache, left, ids, tried_at)
        for request in left:
            request.is_held_up = True
        if left:
            self._hot |= dict.fromkeys(_names(left), now + _HOT_SECONDS)
            self._in_line = now, [*stale_ids, *ids]

    def _commit_freely(self, cache: LiveCache, requests: list[Request]) -> None:
        ids, names = Ids(), _names(requests)
        if self._is_wary:
            self._is_wary = cache.check(names)
        elif outdated := cache.outdated(names):
            cache.check(outdated)
        for tries in range(_TRIES):
            requests, stale, stale_ids, _ = self._round(cache, requests, ids, None)
            if tries and stale:
                for it in requests:
                    it.is_contended = not stale.isdisjoint(it.needs)
                requests = [it for it in requests if not it.is_contended]
            elif stale:
                self._is_wary = True
            if not requests:
                return
            _fetch_ids(cache, [*stale_ids, *ids], ids)


def _fetch_ids(cache: LiveCache, wanted: Collection[Id], ids: Ids) -> None:
    """After their instances: if those are unchanged at the commit, none was erased since."""
    for machine in {it[0] for it in wanted}:
        some = [it for it in wanted if it[0] == machine]
        shelf, asked = cache.shelves[machine], [it[1:] for it in some]
        found = cache.reading.receipts(cache.seat(machine), shelf.saved, asked)
        ids.update({it: found.get(it[2]) for it in some})


def _names(requests: list[Request]) -> list[Name]:
    return [(it.machine.name, it.key) for request in requests for it in request.sends]
