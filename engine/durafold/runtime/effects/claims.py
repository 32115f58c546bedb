"""Which effects this process may run.

A machine's keys hash into shards, and one process at a time holds a shard. It is claimed when work
appears in it, by the process that commits the work if it can, and let go when the work is done.
"""

import math
import os
from collections.abc import Callable, Collection, Mapping, Set
from typing import TYPE_CHECKING, NamedTuple, cast

import msgspec

from durafold.core.errors import StorageError
from durafold.core.values import Effect
from durafold.log.revisions import FIRST
from durafold.log.store import Claim, LockedStore, Store
from durafold.log.table.rows import SHARDS as SHARDS
from durafold.log.table.rows import shard_number

if TYPE_CHECKING:
    from durafold.runtime.effects.jobs import Job

Shard = tuple[str, int | str]
"""A machine or a pool, and a number. On a server, a machine and an idempotency key."""

_CEDE_SECONDS, _CEDE_EVERY = 0.5, 3.0

ALONE_POOL = "=alone"
"""Its claims only keep the notes of the effects that need no claim. No user's pool has the name."""


class Count(NamedTuple):
    """Of one effect. deaths.py has the rules."""

    deaths: int = 0
    strikes: int = 0


class Note(msgspec.Struct, omit_defaults=True):
    """What is kept with a claim, for its next holder."""

    holder: str = ""
    """Empty once the claim was let go in good order."""
    counts: dict[str, Count] = {}
    """By idempotency key."""


class Held:
    """A claim of this engine's, whose note says so until it is let go."""

    def __init__(self, claim: Claim, holder: str | None) -> None:
        self.valid = claim.valid
        self.fence = 0
        """On a server, the session that a commit checks."""
        self.has_run = False
        self.found: Note | None = None
        """The last holder's note, until it has been read."""
        self._claim, self._released = claim, False
        self.parting = self._written = claim.note() if holder else b""
        """The note to leave behind."""
        if self.parting:
            try:
                self.found = msgspec.json.decode(self.parting, type=Note)
            except (ValueError, RecursionError):
                self.found = Note("one that died while writing this")
        elif holder:
            self.write(msgspec.json.encode(Note(holder)), wait=False)

    def write(self, note: bytes, wait: bool = True) -> None:
        """Needs the ledger's mutex."""
        if note != self._written and not self._released:
            self._written = note
            self._claim.leave(note, wait)

    def release(self) -> None:
        try:
            self.write(self.parting, wait=False)
        finally:
            self._released = True
            self._claim.release()


class Load(NamedTuple):
    """What the scheduler is doing, as far as handing shards over depends on it."""

    running: Mapping[Shard, float] = {}
    """For how many seconds each shard's oldest attempt has run."""
    drained: Collection[Shard] = ()
    """Nothing runs in these, and nothing will start before the next review is over."""
    wanted_elsewhere: Collection[Shard] = ()
    """These have effects that only higher code may run."""
    now: float = 0.0


def generation(revision: int) -> str:
    """Ends the pool of the effects that a revision opened, so that old code's claims don't hold up
    new code's work. The names are used again, or their lock files would pile up."""
    return "" if revision % SHARDS == FIRST else f"~{revision % SHARDS}"


def shard_of(machine: str, key: str, pool: str = "") -> Shard:
    return f"{machine}+{pool}" if pool else machine, shard_number(key)


def covers(shard: Shard, name: tuple[str, str]) -> bool:
    """Whether an instance's effects may fall in that shard, of whichever pool."""
    if isinstance(shard[1], str):
        return shard == name  # A server names the instance.
    return shard_of(*name, shard[0].partition("+")[2]) == shard


class Claims:
    """Changed only under the ledger's mutex. `held` may be read from any thread."""

    def __init__(self, store: Store, served: Collection[str]) -> None:
        self.served = served
        """The machines whose handlers this process has."""
        self.pool_of: Callable[[Effect], str | None] = lambda effect: ""
        """None for an effect that would not run here under a claim."""
        self.holder = os.urandom(8).hex()
        """This engine, as its notes name it."""
        self.counted: Collection[str] = ()
        """The machines with a handler against which deaths are counted."""
        self.held: dict[Shard, Held] = {}
        self.unusable: dict[Shard, StorageError] = {}
        self.releases = 0
        self.crowded: Set[tuple[str, str]] = frozenset()
        """The machines and classes of which effects are due that a server has not given out."""
        self.leaving: Collection[Shard] = ()
        """Held, and due to go to another engine."""
        self._store = cast(LockedStore, store)
        self._idle: set[Shard] = set()
        self._ceded: dict[Shard, float] = {}
        """When each was let go for higher code."""
        self._resting: Collection[Shard] = ()

    def for_commit(
        self, name: tuple[str, str], id: str, effect: Effect, revision: int
    ) -> Held | None:
        """The claim under which a new effect would run here, taking it if it is free."""
        if name[0] not in self.served or (pool := self.pool_of(effect)) is None:
            return None
        shard = shard_of(*name, pool + generation(revision))
        self._idle.discard(shard)
        claim = self.held.get(shard)
        if claim is None and (claim := self._take(shard)) is not None:
            self.held[shard] = claim
        return claim

    def admits(self, job: "Job") -> bool:
        """Whether a new job is for this process to keep."""
        return True

    def longest_wait(self, job: "Job") -> float:
        """The seconds after which a timer or a retry is due, whatever this host's clock says."""
        return math.inf

    def _take(self, shard: Shard) -> Held | None:
        if shard in self._resting or (claim := self._store.claim(shard[0], int(shard[1]))) is None:
            return None
        return Held(claim, self.holder if shard[0].partition("+")[0] in self.counted else None)

    def review(self, wanted: Collection[Shard], load: Load, gained: dict[Shard, Held]) -> None:
        """Let go of what is lost, idle or due to another. New claims go into `gained`, to be held
        once the log is read."""
        # Idle twice running, since a commit's claim comes a moment before its effect is wanted.
        for shard, claim in list(self.held.items()):
            idle = shard in self._idle and shard not in wanted
            if idle or (shard in self.leaving and shard in load.drained) or not claim.valid():
                self.held.pop(shard).release()
                self.releases += 1
                if shard in load.wanted_elsewhere:
                    self._ceded[shard] = load.now
        self._idle = {shard for shard in self.held if shard not in wanted}
        self.leaving = self._to_cede(load)
        unusable = {}
        for shard in wanted:
            try:
                if shard not in self.held and (taken := self._take(shard)):
                    gained[shard] = taken
            except StorageError as error:
                unusable[shard] = error
        self.unusable = unusable

    def _to_cede(self, load: Load) -> Collection[Shard]:
        """Higher code gets a moment to take each. If it does not, work goes on here for a while."""
        if not (self._ceded or load.wanted_elsewhere):
            return ()
        since = {it: load.now - at for it, at in self._ceded.items()}
        self._ceded = {it: at for it, at in self._ceded.items() if since[it] < _CEDE_EVERY}
        self._resting = {it for it in self._ceded if since[it] < _CEDE_SECONDS}
        return {it for it in load.wanted_elsewhere if it in self.held and it not in self._ceded}

    def release_all(self) -> None:
        while self.held:
            self.held.popitem()[1].release()
