"""The reactions that have said "not yet" on a folder, by what they read.

Each engine there reads every entry, so it can tell by itself when to call one again. Nothing of
this is durable: a new engine calls them all. The newest waits are in memory, and the others in a
temporary SQLite file, so any number of them takes bounded memory.
"""

import logging
import sqlite3
from collections.abc import Collection
from typing import Any

import msgspec

from durafold.core import notices
from durafold.log.entry import Entry
from durafold.log.waits import Wait, topic

log = logging.getLogger("durafold")

Name = tuple[str, str]

_TABLE = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE waits (topic TEXT, id TEXT, name TEXT, PRIMARY KEY (topic, id)) WITHOUT ROWID;
    CREATE INDEX waits_by_id ON waits (id);
"""
# One statement a batch, since each takes the GIL anew.
_GIVEN = "(SELECT value FROM json_each(?))"
_INSERT = """
    INSERT OR REPLACE INTO waits SELECT json_extract(value, '$[0]'), json_extract(value, '$[1]'),
        json_extract(value, '$[2]') FROM json_each(?)
"""
_FIND = f"""
    SELECT json_group_array(json_array(id, name))
    FROM (SELECT DISTINCT id, name FROM waits WHERE topic IN {_GIVEN})
"""
_DELETE = f"DELETE FROM waits WHERE id IN {_GIVEN}"
_HAS = f"SELECT 1 FROM waits WHERE id IN {_GIVEN} LIMIT 1"


class Waits:
    """Every method needs the view's lock."""

    def __init__(self) -> None:
        self.most = 0
        """Of the reads that are kept in memory."""
        self.machines: set[str] = set()
        """Those that have waited, or been waited for."""
        self.origins: dict[str, int] = {}
        """For each machine that is read whole, the newest origin among its entries."""
        self.is_lost = False
        """The file has failed, so every reaction has to be called again."""
        self._by_id: dict[str, Wait] = {}
        self._by_topic: dict[str, set[str]] = {}
        self._reads = 0
        self._file: sqlite3.Connection | None = None
        self._can_spill = True

    def __contains__(self, id: str) -> bool:
        return id in self._by_id or bool(self._ask(_HAS, [id]))

    def add(self, waits: Collection[Wait]) -> None:
        self._remove([it.id for it in waits])
        for wait in waits:
            self._by_id[wait.id] = wait
            self._reads += len(wait.topics)
            self.machines.add(wait.name[0])
            for it in wait.topics:
                self.machines.add(it.partition(" ")[0])
                self._by_topic.setdefault(it, set()).add(wait.id)
        if self._reads > self.most and self._can_spill:
            self._spill()

    def follow(self, entries: list[Entry]) -> dict[str, Name]:
        """The waits that these end: by each effect's key, its instance."""
        topics, closed = set[str](), list[str]()
        for entry in entries:
            if entry.machine in self.origins:
                self.origins[entry.machine] = max(self.origins[entry.machine], entry.origin)
            if entry.machine in self.machines:
                closed += entry.closed + (entry.upgrade.withdrawn if entry.upgrade else ())
                if not entry.type.startswith(notices.PREFIX) or entry.type in notices.GONE:
                    topics |= {entry.machine, topic(entry.machine, entry.key)}
        ids = sorted(id for it in topics for id in self._by_topic.get(it, ()))
        woken = {id: self._by_id[id].name for id in ids}
        for (found,) in self._ask(_FIND, topics):
            for id, name in msgspec.json.decode(found):
                woken[id] = msgspec.json.decode(name, type=Name)
        self._remove([*woken, *closed])
        return woken

    def clear(self) -> None:
        self._by_id, self._by_topic, self._reads = {}, {}, 0
        if self._file is not None:
            self._file.close()
            self._file = None

    def _remove(self, ids: list[str]) -> None:
        self._ask(_DELETE, ids)
        for wait in filter(None, (self._by_id.pop(id, None) for id in ids)):
            self._reads -= len(wait.topics)
            for it in wait.topics:
                self._by_topic[it].remove(wait.id)
                if not self._by_topic[it]:
                    del self._by_topic[it]

    def _spill(self) -> None:
        if self._file is None:
            self._file = sqlite3.connect("", isolation_level=None, check_same_thread=False)
            self._file.executescript(_TABLE)
        rows = [
            (it, wait.id, msgspec.json.encode(wait.name).decode())
            for wait in self._by_id.values()
            for it in wait.topics
        ]
        self._by_id, self._by_topic, self._reads = {}, {}, 0
        self._ask(_INSERT, rows)

    def _ask(self, sql: str, given: Collection[object]) -> list[Any]:
        if self._file is None or not given:
            return []
        try:
            return self._file.execute(sql, (msgspec.json.encode(given).decode(),)).fetchall()
        except sqlite3.Error as error:
            log.warning("waiting reactions stay in memory, since a temporary file fails: %s", error)
            self._file.close()
            self._file, self._can_spill, self.is_lost = None, False, True
            return []
