"""Every change of the table, as statements.

Any process may write at any time, however far behind it is. So each statement carries its own
guard: a row only ever gets newer, nothing is written that `upto` has passed, and nothing is
written for a machine or an edition that has been dropped.
"""

from collections.abc import Collection, Iterable, Mapping

from durafold.core.codec import Codec
from durafold.core.indexing import spell_text
from durafold.core.machine import AnyMachine
from durafold.log.instances import Instance
from durafold.log.receipts import Remembered
from durafold.log.table import rows, schema
from durafold.log.table.database import Columns, Database, Statement
from durafold.log.table.reading import EDITION_UPTO, UPTO, Seat, as_json
from durafold.log.table.rows import Facts, Folded, Stretch, Trace, seal

_MOST_EDITIONS = 4
_UNUSED = 86_400 * 10**6
"""An edition goes when it has not been used for this long, or so many others have been since."""
_DELETED_AT_ONCE = 2000

_M, _E = "CAST($1 AS bigint)", "CAST($2 AS bigint)"
_FACT = "(SELECT {} FROM table_instances WHERE machine = $1 AND key = g.key)"

OWNED = {
    "table_instances": ("machine", "key"),
    "table_due": ("machine", "key"),
    "table_receipts": ("machine", "name"),
    "table_spans": ("machine", "key"),
    "table_states": ("edition", "key"),
}

Row = list[object]
REVIEW = 4
"""Where that is in the row of a state."""


def state_row(
    machine: AnyMachine, codec: Codec, key: str, trace: Trace, instance: Instance, is_last: bool
) -> tuple[Row, int]:
    """With the state's size. Unless it `is_last`, the instance has nothing but its state."""
    state, fields = rows.encode_state(codec, instance), rows.fields_of(machine, instance)
    v = machine.state.__stored_version__
    folded = Folded(key, trace.seq, trace.born, instance.version, v, state, instance.fault, fields)
    review = rows.review_of(machine, instance) if is_last else 0
    ended = rows.ended_at(machine, trace, instance) if is_last else None
    row: Row = [spell_text(key), trace.seq, trace.born, int(fields is not None), review, ended]
    row.append(seal(folded))
    row += fields if fields is not None else (None,) * len(machine.index)
    return row, len(state)


class Writing:
    def __init__(self, database: Database) -> None:
        self.database = database
        self._rows, self._among = database.dialect.rows, database.dialect.among.format
        self._by = database.dialect.by_index.format

    def _upsert(
        self, table: str, columns: Columns, where: str, newer: str, skip: Collection[str] = ()
    ) -> str:
        """Of the rows in $3."""
        owner, key = OWNED[table]
        names = [it for it in columns if it not in skip]
        changes = ", ".join(f"{it} = excluded.{it}" for it in names if it != key)
        return (
            f"INSERT INTO {table} ({owner}, {', '.join(names)}) "
            f"SELECT {_M if owner == 'machine' else _E}, {', '.join(names)} "
            f"FROM {self._rows('$3', columns)} g WHERE {_E} IS NOT NULL AND {where} "
            f"ON CONFLICT ({owner}, {key}) DO UPDATE SET {changes} "
            f"WHERE excluded.seq {newer} {table}.seq"
        )

    def head(self, log: str, seq: int, anchor: int, now: int) -> Statement:
        return (
            "INSERT INTO table_head VALUES (1, $1, $2, $3, $4) ON CONFLICT (only_row) DO UPDATE "
            "SET seq = excluded.seq, anchor = excluded.anchor WHERE excluded.seq > table_head.seq",
            *(as_json(log), seq, anchor, now),
        )

    def checked(self, now: int) -> Statement:
        return "UPDATE table_head SET checked = $1", now

    def names(self, names: Iterable[str]) -> Statement:
        given = self._rows("$1", {"name": str})
        sql = (
            f"INSERT INTO table_names SELECT name FROM {given} g WHERE true ON CONFLICT DO NOTHING"
        )
        return sql, as_json([[as_json(it)] for it in names])

    def enter(self, name: str, start: int) -> list[Statement]:
        """For one who has all that there is of a machine, from `start` on."""
        id, name = self.database.new_id(), as_json(name)
        is_ours = "WHERE EXISTS (SELECT 1 FROM table_machines WHERE id = $1)"
        return [
            (
                "UPDATE table_machines SET name = NULL "
                "WHERE name = $1 AND upto < $2 AND origin != $2",
                *(name, start),
            ),
            (
                f"INSERT INTO table_machines SELECT {_M}, CAST($2 AS text), CAST($3 AS bigint), "
                f"-1, {_M} - 1, 0, 0, 0, 0 "
                "WHERE NOT EXISTS (SELECT 1 FROM table_machines WHERE name = $2)",
                *(id, name, start),
            ),
            (f"INSERT INTO table_instances SELECT {_M}, '', 0, 0, 0, '' {is_ours}", id),
            (f"INSERT INTO table_due SELECT {_M}, '', '', -1, 0, '' {is_ours}", id),
            (f"INSERT INTO table_receipts SELECT {_M}, '', 0, 0, '' {is_ours}", id),
        ]

    def enter_edition(self, machine: int, digest: str, now: int) -> list[Statement]:
        id, its = self.database.new_id(), "machine = $1 AND digest IS NOT NULL"
        return [
            (
                f"INSERT INTO table_editions SELECT {_E}, {_M}, CAST($3 AS text), -1, {_E} - 1, "
                "0, 0, 0, 0 WHERE NOT EXISTS "
                "(SELECT 1 FROM table_editions WHERE machine = $1 AND digest = $3)",
                *(machine, id, as_json(digest)),
            ),
            (
                f"INSERT INTO table_states (edition, key, seq, listed, review) SELECT {_M}, '', 0, "
                "0, 0 WHERE EXISTS (SELECT 1 FROM table_editions WHERE id = $1)",
                id,
            ),
            (
                "UPDATE table_editions SET used = $3 WHERE machine = $1 AND digest = $2",
                *(machine, as_json(digest), now),
            ),
            (
                f"UPDATE table_editions SET digest = NULL WHERE {its} AND digest != $2 AND id NOT "
                f"IN (SELECT id FROM table_editions WHERE {its} AND digest != $2 "
                f"ORDER BY used DESC LIMIT {_MOST_EDITIONS - 1})",
                *(machine, as_json(digest)),
            ),
        ]

    def receipts(self, seat: Seat, some: Iterable[Remembered]) -> Statement:
        columns: Columns = {"name": str, "seq": int, "at": int, "data": str}
        given = {
            it.id: [
                rows.receipt_name(it.key, it.id),
                it.commit,
                it.at,
                seal(it) if it.outcomes else None,
            ]
            for it in some
        }
        # All that a base has are written while `upto` is -1.
        sql = self._upsert("table_receipts", columns, f"g.seq > {UPTO}", ">")
        return sql, *seat, as_json(sorted(given.values()))

    def stretches(self, seat: Seat, some: Iterable[tuple[str, Stretch]]) -> Statement:
        given = self._rows("$2", {"key": str, "seq": int, "data": str})
        return (
            f"INSERT INTO table_spans SELECT {_M}, key, seq, data FROM {given} g "
            f"WHERE {UPTO} IS NOT NULL ON CONFLICT DO NOTHING",
            seat.machine,
            as_json([[spell_text(key), it.spans[-1], seal(it)] for key, it in some]),
        )

    def facts(self, seat: Seat, some: list[Facts], may_owe: bool) -> list[Statement]:
        columns: Columns = {"key": str, "seq": int, "born": int, "flags": int, "data": str}
        given, keys, due = [], [], []
        for it in some:
            key, seq = spell_text(it.key), it.trace.seq
            given.append([key, seq, it.trace.born, rows.flags_of(it.instance()), seal(it)])
            keys.append([key, seq])
            for effect, at in rows.first_due(it.owed.values()).items() if it.owed else ():
                name = seal((at, it.key))
                due.append([key, seq, spell_text(effect), rows.shard_number(it.key), at, name])
        sql = self._upsert("table_instances", columns, f"g.seq > {UPTO}", ">")
        highest = "UPDATE table_machines SET revision = $2 WHERE id = $1 AND revision < $2"
        statements: list[Statement] = [
            (sql, *seat, as_json(given)),
            (highest, seat.machine, max(it.revision for it in some)),
        ]
        is_newest = f"g.seq = {_FACT.format('seq')}"
        if self.database.dialect.end:  # A server lists each effect, once its machine is live.
            return statements
        if may_owe or due:
            newest = (
                f"SELECT key FROM {self._rows('$2', {'key': str, 'seq': int})} g WHERE {is_newest}"
            )
            sql = f"DELETE FROM table_due WHERE machine = $1 AND key {self._among(newest)}"
            statements.append((sql, seat.machine, as_json(keys)))
        if due:
            columns = {"key": str, "seq": int, "effect": str, "shard": int, "due": int, "name": str}
            sql = (
                f"INSERT INTO table_due SELECT {_M}, key, effect, shard, due, name "
                f"FROM {self._rows('$2', columns)} g WHERE {is_newest}"
            )
            statements.append((sql, seat.machine, as_json(due)))
        return statements

    def states(self, seat: Seat, fields: int, some: list[Row]) -> Statement:
        """The instances' facts come first. One that has been erased since gets no state."""
        columns: Columns = {"key": str, "seq": int, "born": int, "listed": int, "review": int}
        columns |= {"ended": int, "data": str} | dict.fromkeys(schema.FIELDS[:fields], str)
        where = f"{EDITION_UPTO} IS NOT NULL AND g.born = {_FACT.format('born')}"
        return self._upsert("table_states", columns, where, ">=", ["born"]), *seat, as_json(some)

    def erasures(self, seat: Seat, erased: Mapping[str, int]) -> list[Statement]:
        """Takes out all that was known of these keys before those events, in every edition."""
        given = self._rows("$2", {"key": str, "seq": int})
        editions = "SELECT id FROM table_editions WHERE machine = $1"
        newer = f"SELECT key FROM {given} g"
        stale = "seq < (SELECT CASE WHEN born = 0 THEN seq ELSE born END FROM table_instances i "
        stale += "WHERE machine = $1 AND i.key = table_states.key)"
        keys = as_json([[spell_text(key), seq] for key, seq in erased.items()])
        delete = (
            f"DELETE FROM table_states WHERE edition {self._among(editions)} "
            f"AND key {self._among(newer)} AND {stale}"
        )
        told = self.database.dialect.for_each.format(
            each=f"{given} g",
            table="table_receipts",
            where="machine = $1 AND name > g.key AND name < g.key || 'z' AND r.seq + 0 < g.seq",
        )
        prefixes = as_json([[rows.receipts_of(key), seq] for key, seq in erased.items()])
        names = self._among(f"SELECT name FROM {told}")
        blank = f"UPDATE table_receipts SET data = NULL WHERE machine = $1 AND name {names}"
        return [(delete, seat.machine, keys), (blank, seat.machine, prefixes)]

    def advance(self, table: str, id: int, start: int, upto: int) -> Statement:
        """By one who has written all that changed after `start`."""
        return (
            f"UPDATE {table} SET upto = $3, proof = id + $3 "
            "WHERE id = $1 AND upto >= $2 AND upto < $3",
            *(id, start, upto),
        )

    def end_turn(self, edition: int, sweeper: int) -> Statement:
        sql = "UPDATE table_editions SET swept = 0 WHERE id = $1 AND sweeper = $2"
        return sql, edition, sweeper

    def ask_for_review(self, edition: int) -> Statement:
        return "UPDATE table_editions SET reviews = reviews + 1 WHERE id = $1", edition

    def used(self, edition: int, now: int) -> Statement:
        return "UPDATE table_editions SET used = $2 WHERE id = $1", edition, now

    def take_turn(self, edition: int, sweeper: int, now: int, patience: int) -> list[Statement]:
        """Answers with whose turn it is to sweep, and with `upto`."""
        return [
            (
                "UPDATE table_editions SET sweeper = $2, swept = $3 "
                "WHERE id = $1 AND (sweeper = $2 OR abs(swept - $3) >= $4)",
                *(edition, sweeper, now, patience),
            ),
            (
                "SELECT CAST(sweeper AS text), CAST(upto AS text) FROM table_editions "
                "WHERE id = $1 AND digest IS NOT NULL",
                edition,
            ),
        ]

    def drop_unused(self, now: int) -> Statement:
        """Each machine keeps the edition that was used last, however seldom its program runs."""
        return (
            "UPDATE table_editions SET digest = NULL WHERE (used < $1 AND used < "
            "(SELECT max(used) FROM table_editions e WHERE e.machine = table_editions.machine)) "
            "OR machine NOT IN (SELECT id FROM table_machines WHERE name IS NOT NULL)",
            now - _UNUSED,
        )

    def delete_some(self, table: str, id: int, where: str = "true", index: str = "") -> bool:
        """Of one owner's rows, perhaps by an index of their `seq`. False if there were none."""
        owner, key = OWNED[table]
        some = (
            f"SELECT {key} FROM {table}{index and self._by(index)} WHERE {owner} = $1 AND {where} "
            f"ORDER BY {'seq' if index else key} LIMIT {_DELETED_AT_ONCE}"
        )
        if not self.database.read((f"SELECT (SELECT 'any' FROM ({some}) page LIMIT 1)", id))[0]:
            return False
        delete = f"DELETE FROM {table} WHERE {owner} = $1 AND {key} {self._among(some)}"
        self.database.write([(delete + (f" AND {where}" if table == "table_spans" else ""), id)])
        return True

    def delete_dropped(self) -> bool:
        """Some rows of a machine or an edition that was dropped. False if there is none."""
        found = self.database.read(
            (
                "SELECT (SELECT CAST(min(id) AS text) FROM table_editions WHERE digest IS NULL), "
                "(SELECT CAST(min(id) AS text) FROM table_machines WHERE name IS NULL)",
            )
        )
        for id, kind in zip(found, ("edition", "machine"), strict=True):
            if id:
                tables = (table for table, (owner, _) in OWNED.items() if owner == kind)
                if not any(self.delete_some(it, int(id)) for it in tables):
                    self.database.write([(f"DELETE FROM table_{kind}s WHERE id = $1", int(id))])
                return True
        return False

    def delete_old_receipts(self, machine: int, window: int, before: int) -> bool:
        """Some that are older than that time, and than the last `window`."""
        ours = f"FROM table_receipts{self._by('age')} WHERE machine = $1 AND seq > 0"
        first = f"(SELECT seq, at {ours} ORDER BY seq LIMIT {_DELETED_AT_ONCE}) page"
        old, recent = self.database.read(
            (
                f"SELECT (SELECT CAST(max(seq) AS text) FROM {first} WHERE at < $2), "
                f"(SELECT CAST(seq AS text) {ours} ORDER BY seq DESC LIMIT 1 OFFSET $3)",
                *(machine, before, window),
            )
        )
        if not (old and recent):
            return False
        # The one at that offset is outside the window, unless it shares its commit with one in it.
        where = f"seq > 0 AND seq <= {min(int(old), int(recent) - 1)} AND at < {before}"
        return self.delete_some("table_receipts", machine, where, "age")

    def delete_compacted(self, machine: int, seq: int) -> bool:
        """Some of what only says where events were, which are no longer there."""
        return self.delete_some(
            "table_instances", machine, f"flags = 16 AND seq <= {seq}", "gone"
        ) or self.delete_some("table_spans", machine, f"seq > 0 AND seq <= {seq}", "stretch")
