"""How a log and its supervisor are doing now: what `top` and `metrics` show."""

import contextlib
import os
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from typing import Any, Literal

from msgspec import Struct, field

from durafold.core.errors import Error, HistoryCompacted
from durafold.core.messages import PendingEffect
from durafold.core.notices import NOTICES
from durafold.kits.cleanup.model import cleanup
from durafold.log.entry import Entry
from durafold.log.fold import Fold
from durafold.log.instances import describe
from durafold.log.location import is_url
from durafold.log.reading import open_source
from durafold.log.restore import restore
from durafold.log.store import Reader
from durafold.log.table.cache import Cache
from durafold.os.processes.identity import Identity
from durafold.os.processes.usage import Gauge, Usage
from durafold.runtime.effects.hold_ups import complaint, held_up, suspended_holders
from durafold.supervisor import layout
from durafold.supervisor.builtin import MACHINES
from durafold.supervisor.control.client import Client
from durafold.supervisor.output.model import output
from durafold.supervisor.owner.model import owner
from durafold.supervisor.process.model import process
from durafold_projections.history.replay import History
from durafold_projections.history.selecting import Report, select
from durafold_projections.history.stored import UNSETTLED, Named, Present, flagged
from durafold_projections.rollout.report import Rollout, open_revisions, survey, unsettled

Kind = Literal["effect", "timer", "failing", "parked"]

MOST_PENDING = 1000

_METER_PATIENCE = 2.0
_TRIES = 5
_LOOK_BACK = 100
"""How many events are looked through for each recent one that is wanted."""


class ProcessVitals(Struct, frozen=True):
    name: str
    release: str | None
    state: str
    ready: bool
    pid: int | None
    restarts: int
    started_at: float | None
    memory: int | None
    """Resident bytes, of it and its descendants."""
    cpu: float | None
    """Cores in use since the sample before."""


class Cleanup(Struct, frozen=True):
    """A release that has begun and is not finished."""

    scope: str
    lease: str
    resources: int
    failures: int
    error: str


class Vitals(Struct, frozen=True):
    at: float
    first_seq: int
    last_seq: int
    machines: list[str]
    status: dict[str, Any] | None
    """The supervisor's; None for a log that has never had one."""
    processes: list[ProcessVitals]
    """In the order of the status's rows."""
    pending: list[PendingEffect]
    """If there are many, only the most urgent."""
    cleanups: list[Cleanup]
    recent: list[Entry]
    rollout: Rollout = Rollout()
    unlisted: Counter[tuple[str, Kind]] = field(default_factory=Counter)
    """By machine, of the effects that `pending` leaves out."""

    def counts(self) -> Counter[tuple[str, Kind]]:
        return self.unlisted + Counter(it for one in self.pending for it in _kinds(one))

    def count(self, kind: Kind) -> int:
        return sum(count for (_, its), count in self.counts().items() if its == kind)


def _kinds(it: PendingEffect) -> Iterator[tuple[str, Kind]]:
    yield it.machine, "timer" if it.effect == "Timer" else "effect"
    if it.parked or it.failures:
        yield it.machine, "parked" if it.parked else "failing"


def urgency(it: PendingEffect) -> tuple[bool, bool, float]:
    return not it.parked, not it.failures, it.data.get("at", 0) if it.effect == "Timer" else 0


def _effects(instances: Iterator[Named]) -> Iterator[PendingEffect]:
    return (
        describe(name, key, *one) for name, key, it in instances for one in (it.owed or {}).items()
    )


class _Work(Struct, frozen=True):
    pending: list[PendingEffect]
    unlisted: Counter[tuple[str, Kind]]
    rollout: Rollout


class Monitor:
    """The first sample reads the log, and each later one only what has been added since.

    A supervisor's states are all needed. A program's instances are left in the table, and of their
    effects `most` are kept, or all with None.
    """

    def __init__(self, location: str, recent: int = 0, most: int | None = MOST_PENDING) -> None:
        self._source, self._most = open_source(location), most
        self._client = None if is_url(location) else Client(location)
        self._present = Present(self._source)
        self._histories: dict[str | None, History] = {}
        self._restored: tuple[Fold, Reader] | None = None
        self._recent = deque[Entry](maxlen=recent)
        self._seen = 0
        self._gauge = Gauge()
        self._counted: tuple[object, _Work] | None = None

    def sample(self, progress: Report | None = None) -> Vitals:
        if self._is_supervisors():
            return self._of_fold(self._retrying(self._restore))
        names, seq, work = self._present.read(self._of_table, progress)
        if owner.name in names and self._replay(owner.name).tables.get(owner.name):
            return self._of_fold(self._replay(None))  # A supervisor's log that was imported.
        cleanups = _cleanups(self._replay(cleanup.name)) if cleanup.name in names else []
        first = self._source.first_seq()
        self._note_recent(first, seq, False)
        return Vitals(
            *(time.time(), first, seq, names, None, [], work.pending, cleanups),
            *(list(self._recent), work.rollout, work.unlisted),
        )

    def _of_table(self, cache: Cache) -> tuple[list[str], int, _Work]:
        moment = (cache.seq, open_revisions(self._source))
        if self._counted is None or self._counted[0] != moment:
            self._counted = moment, self._count(cache)
        return sorted(cache.shelves), cache.seq, self._counted[1]

    def _count(self, cache: Cache) -> _Work:
        """In one pass over the instances that owe anything."""
        pending, unlisted = list[PendingEffect](), Counter[tuple[str, Kind]]()

        def shorten(most: int) -> None:
            pending.sort(key=urgency)
            unlisted.update(it for one in pending[most:] for it in _kinds(one))
            del pending[most:]

        def noting() -> Iterator[Named]:
            for it in flagged(cache, UNSETTLED):
                pending.extend(_effects(iter([it])))
                if self._most is not None and len(pending) > 2 * self._most:
                    shorten(self._most)
                yield it

        rollout = survey(self._source, noting())
        if self._most is not None and len(pending) > self._most:
            shorten(self._most)
        return _Work(pending, unlisted, rollout)

    def _of_fold(self, fold: Fold) -> Vitals:
        first = self._source.first_seq()
        used = {name: table.machine for name, table in fold.tables.items() if table.instances}
        supervised = self._client is not None and used.get(owner.name) is owner
        self._note_recent(first, fold.seq, supervised)
        status = self._client.status() if self._client and supervised else None
        return Vitals(
            time.time(),
            first,
            fold.seq,
            sorted(used),
            status,
            self._processes(status["processes"], fold) if status else [],
            fold.pending_effects(),
            _cleanups(fold),
            list(self._recent),
            survey(self._source, unsettled(fold)),
        )

    def hold_ups(self, vitals: Vitals) -> list[str]:
        """A sentence for each suspended process that holds up effects which are due."""
        holders = suspended_holders(self._source) if vitals.pending else {}
        if holders and vitals.unlisted:
            counts = self._present.read(
                lambda it: held_up(holders, _effects(flagged(it, UNSETTLED)), vitals.at)
            )
        else:
            counts = held_up(holders, vitals.pending, vitals.at)
        return [complaint(*it) for it in counts.items()]

    def meter(self) -> dict[str, Any] | None:
        """What the present owner has committed; None if none answers."""
        if self._client is None or not self._is_supervisors():
            return None
        try:
            meter: dict[str, Any] = self._client.ask_once("meter", timeout=_METER_PATIENCE)
        except Error:
            return None
        return meter

    def _is_supervisors(self) -> bool:
        return self._client is not None and is_supervisors(self._client.data_dir)

    def _retrying(self, read: Callable[[], Fold]) -> Fold:
        for _ in range(_TRIES - 1):
            with contextlib.suppress(HistoryCompacted):
                return self._read_on(read)
        return self._read_on(read)

    def _read_on(self, read: Callable[[], Fold]) -> Fold:
        try:
            return read()
        except BaseException:  # The fold may have been left within a commit.
            self._histories, self._restored = {}, None
            raise

    def _restore(self) -> Fold:
        """All of a supervisor's machines are known, so the table can spare the replay."""
        fold, reader = self._restored = self._restored or restore(
            self._source, MACHINES, strands=True
        )
        for entries in reader.chunks():
            fold.apply(entries)
        return fold

    def _replay(self, machine: str | None) -> Fold:
        def read() -> Fold:
            history = self._histories[machine] = self._histories.get(machine) or History(
                self._source, [], machine, every_effect=machine is None, strands=True
            )
            history.advance()
            return history.fold

        return self._retrying(read)

    def _note_recent(self, first: int, last: int, supervised: bool) -> None:
        """The bookkeeping of captured output would drown all else, so only its failures count."""
        after = max(self._seen, first - 1, last - _LOOK_BACK * (self._recent.maxlen or 0))
        self._seen, noisy = last, output.name if supervised else None
        with contextlib.suppress(HistoryCompacted):
            for entries in select(self._source, after=after, until=last):
                self._recent += (e for e in entries if e.machine != noisy or e.type in NOTICES)

    def _processes(self, rows: list[dict[str, Any]], fold: Fold) -> list[ProcessVitals]:
        table, alive = fold.tables.get(process.name), {row["pid"] for row in rows}
        runs = (it.state.run for it in (table.instances.values() if table else ()))
        used = self._gauge.measure(
            Identity(run.child.realm, run.child.pid, run.child.start_ticks)
            for run in runs
            if run and run.child and not run.over and run.child.pid in alive
        )
        return [
            ProcessVitals(
                row["name"],
                row["release"],
                row["state"],
                row["ready"],
                row["pid"],
                max(row["generation"] - 1, 0),
                row["started_at"],
                *used.get(row["pid"], Usage(None, None)),
            )
            for row in rows
        ]


def is_supervisors(location: str) -> bool:
    """Whether an owner has ever worked in that folder."""
    return os.path.exists(os.path.join(location, layout.EPOCH))


def _cleanups(fold: Fold) -> list[Cleanup]:
    if (table := fold.tables.get(cleanup.name)) is None or table.machine is not cleanup:
        return []
    return [
        Cleanup(key, lease.name, len(lease.leftovers), lease.failures, lease.error)
        for key, scope in fold.states(cleanup).items()
        for lease in scope.leases
        if lease.releasing
    ]
