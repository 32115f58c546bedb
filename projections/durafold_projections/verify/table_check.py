"""Checks the table of instances, and whether a scrub is owed, for `doctor` and `verify`."""

import os
from collections.abc import Iterator, Mapping
from typing import cast

from durafold.core import notices
from durafold.core.codec import Undecodable
from durafold.core.errors import Refused
from durafold.log.file.reader import FileSource
from durafold.log.fold import Fold
from durafold.log.instances import Instance
from durafold.log.receipts import NULL
from durafold.log.store import Source
from durafold.log.table import rows
from durafold.log.table.database import TableDamaged
from durafold.log.table.opening import edition_of
from durafold.log.table.reading import PAGE, Listing, Reading, Seat, Survey
from durafold.log.table.saving import Unverified, verify
from durafold.words.amounts import whole_span
from durafold_projections.history.changes import changes
from durafold_projections.history.stored import microseconds

_GRACE_SECONDS = 120
"""An open engine looks for a scrub that is due once a minute."""

Last = Mapping[tuple[str, str], tuple[int, str]]
"""By machine and key, the `seq` and the type of the last entry that is kept."""


def checked_survey(source: Source) -> Survey:
    """Raises TableDamaged. It reads every row of instances and of states."""
    reading = Reading(source.database)
    survey = reading.survey()
    if survey.head is None:
        return survey
    source.database.check(True)
    try:
        verify(source, survey.head, source.reader)
    except Unverified:
        return Survey(None, [], {}, [])
    machines = {it.id for it in survey.machines.values()}
    for id in machines:
        for _ in reading.facts(Seat(id), -1):
            pass
    for edition in (it for it in survey.editions if it.machine in machines):
        for _ in reading.states(Seat(edition.machine, edition.id), -1):
            pass
    return survey


def compare(source: Source, survey: Survey, fold: Fold, last: Last) -> None:
    """Raises TableDamaged unless the rows agree with a replay that began after the survey."""
    origin = source.first_seq() - 1
    for listing in survey.machines.values():
        if listing.upto >= origin:  # Or else no engine uses it.
            for key, problem in _Comparison(source, survey, listing, fold, last).problems():
                raise TableDamaged(f"it has {problem} for {listing.name} {key!r}")


class _Comparison:
    """A row may be behind the replay as far as `upto`, and ahead of it while engines write."""

    def __init__(
        self, source: Source, survey: Survey, listing: Listing, fold: Fold, last: Last
    ) -> None:
        self._reading, self._listing, self._end = Reading(source.database), listing, fold.seq
        self._last, self._lineage = last, fold.lineage
        table = fold.tables.get(listing.name)
        self._instances = table.instances if table else {}
        self._machine = machine = table.machine if table else None
        digest = edition_of(machine, source.base(), fold.lineage) if machine else ""
        self._edition = survey.edition(listing.id, digest)
        self._seat = Seat(listing.id, self._edition.id if self._edition else 0)

    def problems(self) -> Iterator[tuple[str, str]]:
        for page in self._reading.facts(self._seat, self._listing.upto):
            for row in page:
                if row.key not in self._instances and self._is_comparable(row.key, row):
                    yield row.key, "a row that the log lacks"
        keys = list(self._instances)
        for start in range(0, len(keys), PAGE):
            some = keys[start : start + PAGE]
            facts, states = self._reading.lookup(self._seat, self._listing.upto, some)
            for key in some:
                if problem := self._problem(key, facts.get(key), states.get(key)):
                    yield key, problem

    def _is_comparable(self, key: str, row: rows.Facts | None) -> bool:
        seq, kind = self._last.get((self._listing.name, key), (0, ""))
        written = row.trace.seq if row else 0
        is_ahead = written > self._end or kind == notices.PLACEHOLDER
        return not is_ahead and (written == seq or seq <= self._listing.upto)

    def _problem(self, key: str, row: rows.Facts | None, folded: rows.Folded | None) -> str | None:
        instance, machine = self._instances[key], self._machine
        if not self._is_comparable(key, row):
            return None
        if row is None or (saved := row.instance()) is None:
            return "no row"
        if _gist(saved) != _gist(instance):
            return "another version or other effects than the log"
        if machine is None or self._edition is None or instance.fault is not None:
            return None
        if folded is None:
            return "no state" if row.trace.seq <= self._edition.upto else None
        if (folded.born, folded.version) != (row.trace.born, row.version) or folded.state == NULL:
            return None
        try:
            state = self._lineage.codecs[machine].decode_state(folded.v, folded.state)
        except Undecodable:  # An engine folds it anew.
            return None
        is_same = state == instance.state or not changes(state, instance.state)
        return None if is_same else "another state than this code folds"


def _gist(it: Instance) -> object:
    owed = {id: (one.effect, one.failures, one.parked) for id, one in (it.owed or {}).items()}
    return it.version, owed, it.extra.stranded if it.extra else None


def damage(source: Source, error: TableDamaged) -> Refused:
    """An engine notices damage only in what it reads, so the cure is to drop the table."""
    if isinstance(source, FileSource):
        cure = f"delete {os.fspath(source.folder.table)}"
    else:
        from durafold.log.postgres.source import PostgresSource

        cure = f"run DELETE FROM {cast(PostgresSource, source).address.schema}.table_head"
    problem = str(error).partition(": ")[2]
    return Refused(
        "table_damaged",
        f"the table of instances is damaged: {problem}. Nothing is lost: {cure}, and the next "
        "engine rebuilds it from the log",
    )


def overdue_scrub(source: Source) -> Refused | None:
    if (erasing := source.erasing()) is None:
        return None
    if (late := (microseconds() - erasing.due) / 1e6) < _GRACE_SECONDS:
        return None
    since = f" for {whole_span(late)}" if erasing.due else ""
    return Refused(
        "scrub_overdue",
        f"a scrub is overdue{since}, so erased data may still be in the log: run "
        "`durafold erase --finish`",
    )
