"""Finds the effect whose handler kills its process, without blaming those that ran beside it.

A process can't record its own death. So the holder of a claim keeps a note with it that says what
the counts would be if it died now, and takes that back when it lets go. The next holder only has
to believe the note. Notes are not fsynced, and the usual attempt writes none:

    Deaths   An attempt
    0        is not noted. The note says only that the shard is held, and after a death the
             effects that its next holder starts at once are taken to have been running.
    1        is noted before it starts.
    2+       is a suspect's. Suspects take turns, and a death in one's turn, or with no other
             suspect running, is a strike against it. Any other death clears its strikes.

A suspect with a strike goes first, and no other handler starts during its turn, so that a newcomer
which kills the process does not add to its strikes. The third strike parks it.

A turn ends with its attempt, or after 10 s. Each turn that runs out halves the next, down to 0.5 s.
Each death that was nobody's strike doubles the first turn, up to ten minutes, which finds a handler
that kills slowly. A death is no failed attempt: it changes neither `attempt.number` nor what is
left of `Retry(attempts=)`, and `on_failure` is not called. A power cut or an export may reset the
counts.
"""

import logging
import math
from collections.abc import Callable
from typing import NamedTuple

import msgspec
import trio

from durafold.core.values import BUILT_IN_NAMES
from durafold.runtime.commit.ledger import Ledger
from durafold.runtime.commit.pipeline import Pipeline
from durafold.runtime.effects.claims import Count, Held, Note, Shard, shard_of
from durafold.runtime.effects.jobs import Job
from durafold.runtime.telemetry.fields import about

log = logging.getLogger("durafold")

SUSPECT_DEATHS = 2
PARKING_STRIKES = 3

TURN_SECONDS = 10.0
"""After this a suspect goes on running, and the next one starts beside it: it may never end."""

_SHORTEST_TURN = 0.5
"""Each turn that runs out halves the next, so that many endless suspects all get going."""

_LONGEST_TURN = 600.0
"""Each death that was nobody's strike doubles the first turn, for a handler that kills slowly."""

_INNOCENT = Count()


class _Book:
    """What is known of one shard."""

    def __init__(self) -> None:
        self.claim: Held | None = None
        self.counts: dict[str, Count] = {}
        self.flying: dict[str, Job] = {}
        """The attempts that are noted."""
        self.inherited: set[str] = set()
        """Pending when the last holder died, and not started since."""
        self.unlisted_until = -math.inf
        """Effects that were pending by this time may be inherited too, and still in the table."""


def _parting(book: _Book) -> bytes:
    return msgspec.json.encode(Note("", book.counts)) if book.counts else b""


class _Turn(NamedTuple):
    job: Job
    answerable_until: float
    """A death before this is its strike."""
    ends_at: float


class Deaths:
    def __init__(self, ledger: Ledger, pipeline: Pipeline) -> None:
        self.troubled = False
        """Whether a note has been found. Until then there is no need to call anything here."""
        self.suspects: dict[Job, None] = {}
        """Those that wait for their turn."""
        self.exclusive = False
        """Whether no handler but the next suspect's may start."""
        self.deadline = math.inf
        """When `next_suspect` may have another answer, though no attempt has ended."""
        self._ledger, self._pipeline = ledger, pipeline
        self._books: dict[Shard, _Book] = {}
        self._unsaved: set[_Book] = set()
        self._saving = trio.Lock()
        self._just_inherited: set[Shard] = set()
        self._sorted = True
        self._turn: _Turn | None = None
        self._accused: Job | None = None
        self._under_suspicion: dict[Job, None] = {}
        """The running jobs that one more death would make or keep suspects."""
        self._survivors: set[str] = set()
        """Have strikes, but have ended an attempt here."""
        self._overruns = 0

    def count(self, job: Job) -> Count:
        book = self._books.get(job.shard)
        return book.counts.get(job.id, _INNOCENT) if book and job.lane.counted else _INNOCENT

    def read(self, shard: Shard, claim: Held) -> None:
        """Take over the note that came with a claim."""
        note, claim.found = claim.found, None
        assert note is not None
        book = self._books.setdefault(shard, _Book())
        book.claim, self.troubled = claim, True
        self._unsaved.add(book)
        if note.holder == self._ledger.claims.holder:
            return  # We lost the claim for a while, and are alive.
        self._just_inherited.add(shard)
        self._overruns, self._sorted = 0, False
        machine, _, pool = shard[0].partition("+")
        if isinstance(id := shard[1], str):  # The claim is on that effect alone.
            book.counts, book.inherited = note.counts, {id} if note.holder else set()
            return
        with self._ledger.view.lock:
            runnable = {
                id
                for key, instance in self._ledger.view.fold.tables[machine].instances.items()
                if instance.owed and shard_of(machine, key, pool) == shard
                for id, owed in instance.owed.items()
                if not owed.parked and owed.effect not in BUILT_IN_NAMES
            }
            is_whole = self._ledger.view.fold.shelves[machine].is_whole
            book.counts = {
                id: it for id, it in note.counts.items() if id in runnable or not is_whole
            }
            book.inherited = runnable - self._ledger.fresh.keys() if note.holder else set()
        now = self._ledger.host.microseconds() / 1e6
        book.unlisted_until = now if note.holder and not is_whole else -math.inf

    def detain(self, job: Job) -> bool:
        """True if the job is a suspect, which then waits for its turn."""
        if self.count(job).deaths < SUSPECT_DEATHS:
            return False
        self.suspects[job] = None
        self._sorted = False
        return True

    def next_suspect(
        self, last_start: Callable[[], float], has_room: Callable[[Job], bool]
    ) -> Job | None:
        """The one to start now. `last_start` tells when the youngest running handler started."""
        self.exclusive, self.deadline = False, math.inf
        now = self._ledger.host.monotonic()
        if (turn := self._turn) is not None:
            self._accuse()
            if now < turn.answerable_until:
                self.exclusive, self.deadline = self._runs_alone(turn.job), turn.answerable_until
                return None
            if now < turn.ends_at:
                self.deadline = turn.ends_at
                return None
            self._turn = None
            self._overruns += 1
        if not self._sorted:
            self.suspects, self._sorted = dict.fromkeys(self._in_order()), True
        job = next(filter(has_room, self.suspects), None)
        needs_quiet = job is not None and self._runs_alone(job) and not self.is_guilty(job)
        if needs_quiet and now < (quiet_at := last_start() + TURN_SECONDS):
            self.exclusive, self.deadline = True, quiet_at
            return None
        return job

    def _in_order(self) -> list[Job]:
        """It moves on by one with each death, so that each gets the long first turn in its turn."""
        jobs = sorted(self.suspects, key=lambda it: it.id)
        first = max((self.count(it).deaths for it in jobs), default=0) % (len(jobs) or 1)
        return sorted(jobs[first:] + jobs[:first], key=lambda it: -self.count(it).strikes)

    def _runs_alone(self, job: Job) -> bool:
        return self.count(job).strikes > 0 and job.id not in self._survivors

    def is_guilty(self, job: Job) -> bool:
        return self.count(job).strikes >= PARKING_STRIKES

    def end_round(self) -> None:
        """All that could start at once has started."""
        if not self.exclusive:
            self._just_inherited.clear()

    def begin(self, job: Job, claim: Held) -> None:
        """Its handler may be called once `save` has returned."""
        if (book := self._books.get(job.shard)) is None:
            return
        if job.id in book.inherited:
            book.inherited.remove(job.id)
            if job.shard in self._just_inherited:
                book.counts.setdefault(job.id, Count(deaths=1))
        elif job.id not in book.counts and not self._is_unlisted(job, book):
            return
        book.claim, count = claim, self.count(job)
        if count.deaths >= SUSPECT_DEATHS:
            self._give_turn(job, count)
        if not self.is_guilty(job):
            book.flying[job.id] = job
            if count.deaths + 1 >= SUSPECT_DEATHS:
                self._under_suspicion[job] = None
            self._unsaved.add(book)
            self._accuse()

    def _is_unlisted(self, job: Job, book: _Book) -> bool:
        is_old = job.owed is not None and job.owed.since <= book.unlisted_until
        return is_old and job.id not in self._ledger.fresh

    def _give_turn(self, job: Job, count: Count) -> None:
        if self._overruns and not count.strikes:
            seconds = max(TURN_SECONDS * 0.5**self._overruns, _SHORTEST_TURN)
        else:
            unexplained = min(count.deaths - SUSPECT_DEATHS - count.strikes, 16)
            seconds = min(TURN_SECONDS * 2.0**unexplained, _LONGEST_TURN)
        self._turn = _Turn(job, job.started + min(seconds, TURN_SECONDS), job.started + seconds)
        if job.effect is not None and job.id not in self._survivors and not self.is_guilty(job):
            log.warning(
                "%s for %s %r was running at %d deaths of its process, so it is started singly",
                job.effect.__stored_name__,
                *job.name,
                count.deaths,
                extra=about(*job.name, job.effect.__stored_name__),
            )

    def _accuse(self) -> None:
        """Work out whose strike a death would be now."""
        accused = None
        if self._turn is not None and self._ledger.host.monotonic() < self._turn.answerable_until:
            accused = self._turn.job
        elif len(self._under_suspicion) == 1:
            (only,) = self._under_suspicion
            accused = only if self.count(only).deaths >= SUSPECT_DEATHS else None
        if accused is not self._accused:
            books = (self._books.get(it.shard) for it in (accused, self._accused) if it)
            self._unsaved.update(filter(None, books))  # A parked effect's book has gone.
            self._accused = accused

    def end(self, job: Job) -> None:
        """The process has outlived the attempt."""
        if self._turn is not None and self._turn.job is job:
            self._turn = None
        if (book := self._books.get(job.shard)) and book.flying.pop(job.id, None):
            if self.count(job).deaths >= SUSPECT_DEATHS:
                self._survivors.add(job.id)
            self._under_suspicion.pop(job, None)
            self._unsaved.add(book)
            self._accuse()

    def forget(self, job: Job) -> None:
        """The effect is done, unwanted or parked."""
        if (book := self._books.get(job.shard)) is not None:
            self._survivors.discard(job.id)
            book.inherited.discard(job.id)
            if book.counts.pop(job.id, None):
                self._unsaved.add(book)
            if job.shard[1] == job.id and not book.flying:
                self._unsaved.discard(self._books.pop(job.shard))

    def hand_on(self, job: Job) -> None:
        """The claim on that one effect is to be given back, and its count goes with it."""
        if job.shard[1] == job.id and (book := self._books.pop(job.shard, None)) is not None:
            self._survivors.discard(job.id)
            self._unsaved.discard(book)
            if book.claim is not None:
                book.claim.parting = _parting(book)

    @property
    def unsaved(self) -> bool:
        return bool(self._unsaved)

    @property
    def is_saving(self) -> bool:
        """Whether a handler has to wait for `save`."""
        return bool(self._unsaved) or self._saving.locked()

    @property
    def is_busy(self) -> bool:
        """Whether the end of an attempt may let another start, or changes a note."""
        return bool(self.suspects or self._unsaved or self.exclusive)

    async def save(self) -> None:
        async with self._saving:
            notes = self._take_notes()

            def write() -> None:
                for claim, note in notes:
                    claim.write(note)

            if notes:
                await self._pipeline.exclusively(write)

    def settle(self) -> None:
        """Before the claims are let go for the last time."""
        self._take_notes()

    def _take_notes(self) -> list[tuple[Held, bytes]]:
        notes = []
        for book in self._books.values():
            if book in self._unsaved and (claim := book.claim) is not None:
                claim.parting = _parting(book)
                note = Note(self._ledger.claims.holder, book.counts | self._if_we_died(book))
                notes.append((claim, msgspec.json.encode(note)))
        self._unsaved.clear()
        return notes

    def _if_we_died(self, book: _Book) -> dict[str, Count]:
        counts = {}
        for id, job in book.flying.items():
            deaths, strikes = book.counts.get(id, _INNOCENT)
            counts[id] = Count(deaths + 1, strikes + 1 if job is self._accused else 0)
        return counts
