"""The revisions that a log's events and base name, all of which its list of revisions must have."""

from collections.abc import Iterable
from typing import cast

import msgspec

from durafold.core.errors import CorruptLog
from durafold.core.notices import InstanceStranded
from durafold.log.base import Base
from durafold.log.entry import Entry
from durafold.log.file.reader import FileSource
from durafold.log.fold import Table
from durafold.log.revisions import FIRST, Lineage
from durafold.log.store import Source
from durafold.log.stored_states import decode_table

_STRANDED = InstanceStranded.__stored_name__


class NamedRevisions:
    def __init__(self, base: Base | None = None) -> None:
        self.highest: dict[str, int] = {}
        """Of every machine that has been seen."""
        if base is not None:
            for machine in base.machines:
                for part in base.tables(machine):
                    self.take_table(machine, decode_table(None, [part], base.seq))

    def take(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            if entry.type == _STRANDED:
                notice = msgspec.json.decode(entry.data, type=InstanceStranded)
                self._note(entry.machine, notice.revision)
            elif entry.upgrade is not None:
                self._note(entry.machine, entry.upgrade.revision)
            elif entry.machine not in self.highest:
                self._note(entry.machine, FIRST)

    def take_table(self, machine: str, table: Table) -> None:
        for instance in table.instances.values():
            effects = list((instance.owed or {}).values())
            if (extra := instance.extra) is not None:
                effects += extra.withdrawn.values()
                self._note(machine, extra.stranded.revision if extra.stranded else FIRST)
            self._note(machine, max([instance.revision, *(it.revision for it in effects)]))

    def _note(self, machine: str, revision: int) -> None:
        self.highest[machine] = max(revision, self.highest.get(machine, FIRST))

    def problem(self, lineage: Lineage) -> str | None:
        """The first revision may be missing: a sound log can have events and no revision."""
        for machine, named in self.highest.items():
            if named > max((it.number for it in lineage.of(machine)), default=FIRST):
                return f"events name revision {named} of {machine}, which is not on record"
        return None

    def check(self, source: Source) -> None:
        """Call it after reading the events, since a revision is recorded before it writes any."""
        if (problem := self.problem(source.read_revisions())) is None:
            return
        if isinstance(source, FileSource):
            raise CorruptLog(source.folder.revisions_path, 0, problem)
        from durafold.log.postgres.schema import Damage
        from durafold.log.postgres.source import PostgresSource

        raise Damage(cast(PostgresSource, source).address, 0, problem)
