"""How a log and its supervisor are doing now: what `top` and `metrics` show."""

import contextlib
import os
import time
from collections import deque
from typing import Any

from msgspec import Struct

from durafold.core.errors import Error, HistoryCompacted
from durafold.core.messages import PendingEffect
from durafold.core.notices import NOTICES
from durafold.daemon.control.client import Client
from durafold.log.entry import Entry
from durafold.log.fold import Fold
from durafold.log.location import is_url
from durafold.log.reading import open_source
from durafold.log.restore import restore
from durafold.log.store import Reader
from durafold.machines.builtin import MACHINES
from durafold.machines.cleanup.model import cleanup
from durafold.machines.output.model import output
from durafold.machines.owner.model import owner
from durafold.machines.process.model import process
from durafold.runtime.hold_ups import complaint, held_up, suspended_holders
from durafold.system import layout
from durafold.system.processes.identity import Identity
from durafold.system.processes.usage import Gauge, Usage
from durafold_projections.views.history import History
from durafold_projections.views.rollout import Rollout, survey
from durafold_projections.views.selecting import Report, select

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
    cleanups: list[Cleanup]
    recent: list[Entry]
    rollout: Rollout = Rollout()


class Monitor:
    """The first sample reads the log, and each later one only what has been added since."""

    def __init__(self, location: str, recent: int = 0) -> None:
        self._source = open_source(location)
        self._client = None if is_url(location) else Client(location)
        self._history: History | None = None
        self._restored: tuple[Fold, Reader] | None = None
        self._recent = deque[Entry](maxlen=recent)
        self._progress: Report | None = None
        self._seen = 0
        self._gauge = Gauge()

    def sample(self, progress: Report | None = None) -> Vitals:
        fold = self._catch_up(progress)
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
            _cleanups(fold) if used.get(cleanup.name) is cleanup else [],
            list(self._recent),
            survey(self._source, fold),
        )

    def hold_ups(self, vitals: Vitals) -> list[str]:
        """A sentence for each suspended process that holds up effects which are due."""
        holders = suspended_holders(self._source) if vitals.pending else {}
        return [complaint(*it) for it in held_up(holders, vitals.pending, vitals.at).items()]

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

    def _catch_up(self, progress: Report | None) -> Fold:
        self._progress = progress
        for _ in range(_TRIES - 1):
            with contextlib.suppress(HistoryCompacted):
                return self._read_on()
        return self._read_on()

    def _read_on(self) -> Fold:
        try:
            return self._restore() if self._is_supervisors() else self._replay()
        except BaseException:  # The fold may have been left within a commit.
            self._history = self._restored = None
            raise

    def _restore(self) -> Fold:
        """All of a supervisor's machines are known, so its snapshots can spare the replay."""
        fold, reader = self._restored = self._restored or restore(
            self._source, MACHINES, strands=True
        )
        for entries in reader.chunks():
            fold.apply(entries)
        return fold

    def _report(self, done: int, total: int) -> None:
        """The history outlives the sample that wanted to hear of progress."""
        if self._progress is not None:
            self._progress(done, total)

    def _replay(self) -> Fold:
        self._history = self._history or History(
            self._source, [], every_effect=True, strands=True, progress=self._report
        )
        self._history.advance()
        return self._history.fold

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
    return [
        Cleanup(key, lease.name, len(lease.leftovers), lease.failures, lease.error)
        for key, scope in fold.states(cleanup).items()
        for lease in scope.leases
        if lease.releasing
    ]
