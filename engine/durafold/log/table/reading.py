"""Every query of the table. Each is one statement, so it sees one moment."""

from collections.abc import Collection, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from durafold.core.indexing import spell_text
from durafold.core.queries import Query
from durafold.log.receipts import Remembered
from durafold.log.spans import Spans
from durafold.log.table import rows, schema
from durafold.log.table.database import Columns, Database, TableDamaged, TableLost
from durafold.log.table.rows import Facts, Folded, Trace
from durafold.log.table.search import Search

PAGE = 500

Due = tuple[int, str]
"""A time in microseconds, and a spelled key."""

Found = tuple[dict[str, Facts], dict[str, Folded]]


class Seat(NamedTuple):
    """The rows of one machine, and of one edition of it."""

    machine: int
    edition: int = 0


class Head(Struct, array_like=True):
    log: str
    seq: int
    """No row knows of a later event."""
    anchor: int
    checked: int


class Listing(Struct, array_like=True):
    """Of a machine."""

    id: int
    name: str
    origin: int
    """The `seq` from which it was first filled."""
    upto: int
    """Every row is at least as new as this. -1 until it has all of the base."""
    proof: int
    revision: int
    """The highest that has had charge of an instance."""
    is_marked: int
    writer: int
    since: int
    last: int
    end: int
    """Of the log, on a server."""
    is_live: bool = False


class Edition(Struct, array_like=True):
    id: int
    machine: int
    digest: str
    upto: int
    """Every instance has a state that is at least as new as this."""
    proof: int
    used: int
    is_marked: int


class Survey(Struct):
    head: Head | None
    names: list[str]
    """Of all the machines that have events up to the highest `upto`."""
    machines: dict[str, Listing]
    editions: list[Edition]

    def edition(self, machine: int, digest: str) -> Edition | None:
        return next(
            (it for it in self.editions if (it.machine, it.digest) == (machine, digest)), None
        )


def as_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def marked(table: str, owner: str, id: str, key: str = "key") -> str:
    """Each owner has an empty row in each table, so that emptying one does not go unnoticed."""
    return f"(SELECT count(*) FROM {table} WHERE {owner} = {id} AND {key} = '')"


UPTO = (
    "(SELECT upto FROM table_machines WHERE id = $1 AND name IS NOT NULL "
    f"AND {marked('table_instances', 'machine', '$1')} = 1)"
)
EDITION_UPTO = (
    "(SELECT upto FROM table_editions WHERE id = $2 AND digest IS NOT NULL "
    f"AND {marked('table_states', 'edition', '$2')} = 1)"
)
_KEYS: Columns = {"key": str}


def _array(*columns: str) -> str:
    return "'[' || " + " || ',' || ".join(columns) + " || ']'"


def _decode_lines(lines: bytes, shape: Any) -> list[Any]:
    try:
        return msgspec.json.Decoder(shape).decode_lines(lines)
    except ValueError:
        raise TableDamaged("its own records are malformed") from None


def _number(text: bytes) -> int:
    if not text.removeprefix(b"-").isdigit():
        raise TableDamaged("one of its numbers is malformed")
    return int(text)


class Reading:
    """`known` is the `upto` that the caller relies on. With a lower one the table is lost."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self._lines, self._rows = database.dialect.lines.format, database.dialect.rows
        self._facts = database.dialect.facts
        self._by = database.dialect.by_index.format

    def survey(self) -> Survey:
        if not self.database.exists():
            return Survey(None, [], {}, [])
        marks = " * ".join(
            marked(table, "machine", "m.id", key)
            for table, key in [
                ("table_instances", "key"),
                ("table_due", "key"),
                ("table_receipts", "name"),
            ]
        )
        live = ("writer", "since", "last", self.database.dialect.end or "0")
        machine = _array("id", "name", "origin", "upto", "proof", "revision", f"({marks})", *live)
        has_states = marked("table_states", "edition", "e.id")
        edition = _array("id", "machine", "digest", "upto", "proof", "used", has_states)
        head, names, machines, editions = self.database.read(
            (
                f"SELECT (SELECT {_array('log', 'seq', 'anchor', 'checked')} FROM table_head), "
                f"(SELECT {self._lines('name')} FROM table_names), "
                f"(SELECT {self._lines(machine)} FROM table_machines m WHERE name IS NOT NULL), "
                f"(SELECT {self._lines(edition)} FROM table_editions e WHERE digest IS NOT NULL)",
            )
        )
        found = Survey(
            next(iter(_decode_lines(head, Head)), None),
            _decode_lines(names, str),
            {it.name: it for it in _decode_lines(machines, Listing)},
            _decode_lines(editions, Edition),
        )
        every: list[Listing | Edition] = [*found.machines.values(), *found.editions]
        for it in every:
            if not (found.head and it.is_marked and it.proof == it.id + it.upto):
                raise TableDamaged("rows of it were deleted or changed")
        if not found.machines.keys() <= set(found.names):
            raise TableDamaged("its list of machines is not whole")
        for listing in found.machines.values():
            if listing.upto == schema.LIVE:
                listing.is_live, listing.upto = True, listing.end
                for edition_ in (it for it in found.editions if it.machine == listing.id):
                    if edition_.upto >= (
                        listing.since if edition_.id == listing.writer else listing.last
                    ):
                        edition_.upto = listing.end
        return found

    def _ask(self, seat: Seat, known: int, columns: str, *values: int | str) -> list[bytes]:
        """$1 and $2 are the seat."""
        sql = f"SELECT CAST({UPTO} AS text), CAST({EDITION_UPTO} AS text), {columns}"
        given = [seat.machine, seat.edition, *values]
        upto, edition, *answer = self.database.read((sql, *given))
        if not upto or _number(upto) < known or (seat.edition and not edition):
            raise TableLost("the table of instances was deleted or replaced")
        return answer

    def _each(self, table: str, owner: str, column: str = "data") -> str:
        lookup = f"(SELECT {column} FROM {table} WHERE {owner} AND key = g.key)"
        return f"(SELECT {self._lines(lookup)} FROM {self._rows('$3', _KEYS)} g)"

    @cached_property
    def _of_keys(self) -> str:
        columns = [
            self._each("table_instances", "machine = $1", self._facts),
            self._each("table_states", "edition = $2"),
            self._each("table_states", "edition = $2", "nullif(kept, '')"),
        ]
        return ", ".join(columns)

    def lookup(self, seat: Seat, known: int, keys: Collection[str]) -> Found:
        spelled = as_json([[spell_text(it)] for it in keys])
        lines = self._ask(seat, known, self._of_keys, spelled)
        facts = {it.key: it for it in rows.unseal_facts(lines[0])}
        states = {it.key: it for it in rows.unseal_folded(lines[1])}
        for earlier in rows.unseal_folded(lines[2]):
            if earlier.key in states:
                states[earlier.key].earlier = earlier
        if not states.keys() <= facts.keys() <= set(keys):
            raise TableDamaged("an instance is missing, or under another's key")
        return facts, states

    def _page(self, select: str, order: str, limit: int, column: str = "data") -> str:
        page = f"SELECT {column} AS it {select} ORDER BY {order} LIMIT {limit}"
        return f"(SELECT {self._lines('it')} FROM ({page}) page)"

    def pages(self, seat: Seat, known: int) -> Iterator[Found]:
        """Of all rows, those of erased keys included."""
        columns = ", ".join(
            self._page(f"FROM {it} AND key > $3", "key", PAGE, column)
            for it, column in [
                ("table_instances WHERE machine = $1", self._facts),
                ("table_states WHERE edition = $2", "data"),
            ]
        )
        after: str | None = ""
        while after is not None:
            lines = self._ask(seat, known, columns, after)
            facts = {it.key: it for it in rows.unseal_facts(lines[0])}
            states = {it.key: it for it in rows.unseal_folded(lines[1])}
            is_full = lines[0].count(b"\n") == PAGE - 1
            after = max(map(spell_text, facts)) if is_full else None
            if any(after is None or spell_text(it) < after for it in states.keys() - facts.keys()):
                raise TableDamaged("an instance is missing")
            yield facts, states

    def facts(
        self, seat: Seat, known: int, flags: int = 0, after: str = "", descending: bool = False
    ) -> Iterator[list[Facts]]:
        """Of the instances that have any of `flags`, or of all, in the order of spelled keys."""
        wanted, table = f"flags != {schema.GONE}", "table_instances"
        if flags:
            table += self._by("owing" if flags & schema.OWES else "trouble")
            wanted = (
                f"flags > {int(not flags & schema.OWES)} AND flags < 16 AND flags & {flags} != 0"
            )
        while True:
            ahead = "key > '' AND key < $3" if descending and after else "key > $3"
            select = f"FROM {table} WHERE machine = $1 AND {ahead} AND {wanted}"
            page = self._page(select, "key DESC" if descending else "key", PAGE, self._facts)
            found = rows.unseal_facts(self._ask(seat, known, page, after)[0])
            found.sort(key=lambda it: spell_text(it.key), reverse=descending)
            if found:
                yield found
                after = spell_text(found[-1].key)
            if len(found) < PAGE:
                return

    def states(self, seat: Seat, known: int, review: int = 0) -> Iterator[list[Folded]]:
        """Those whose `review` is at least that."""
        wanted = f" AND review > 0 AND review >= {review}" if review else ""
        table = "table_states" + (self._by("review") if review else "")
        select, after = f"FROM {table} WHERE edition = $2 AND key > $3{wanted}", ""
        while True:
            (lines,) = self._ask(seat, known, self._page(select, "key", PAGE), after)
            if found := rows.unseal_folded(lines):
                yield found
                after = max(spell_text(it.key) for it in found)
            if len(found) < PAGE:
                return

    def has_at_most(self, seat: Seat, count: int, size: int) -> bool:
        """So many instances, whose rows take so many bytes."""
        columns = [
            f"(SELECT CAST({total} AS text) FROM (SELECT length(data) AS size FROM {table} "
            f"AND key > '' ORDER BY key LIMIT {count + 1}) page)"
            for total, table in [
                ("count(*)", "table_instances WHERE machine = $1"),
                ("sum(size)", "table_states WHERE edition = $2"),
            ]
        ]
        found, total = self._ask(seat, 0, ", ".join(columns))
        return int(found) <= count and int(total or 0) <= size

    def spans(self, seat: Seat, key: str, trace: Trace, after: int) -> Spans:
        """All that may have events after `after`."""
        if trace.spilled <= after:
            return list(trace.spans)
        select = "FROM table_spans WHERE machine = $1 AND key = $3 AND seq + 0 > $4"
        column = f"(SELECT {self._lines('data')} {select})"
        (lines,) = self._ask(seat, 0, column, spell_text(key), after)
        stretches = {it.spans[-1]: it for it in rows.unseal_stretches(lines)}
        chain, end = [trace.spans], trace.spilled
        while end > after:
            if (stretch := stretches.get(end)) is None:
                raise TableLost("the table does not say where all of an instance's events are")
            chain.append(stretch.spans)
            end = stretch.after
        return [seq for spans in reversed(chain) for seq in spans]

    def receipts(
        self, seat: Seat, known: int, wanted: Collection[tuple[str, str]]
    ) -> dict[str, Remembered]:
        """By digest, for some keys and digests. An id that is not found is decided again, so the
        names on both sides of its place are checked too."""
        names = {rows.receipt_name(*it): it for it in wanted}
        select = "FROM table_receipts WHERE machine = $1 AND name"
        parts = [
            f"coalesce((SELECT {columns} {select} {place} LIMIT 1), '')"
            for columns, place in [
                ("name", "< g.key ORDER BY name DESC"),
                (
                    "name || CASE WHEN name = g.key THEN ' ' || seq || ' ' || at || ' ' || "
                    "coalesce(data, '') ELSE '' END",
                    ">= g.key ORDER BY name",
                ),
            ]
        ]
        line = self._lines(f"{parts[0]} || ' ' || {parts[1]}")
        column = f"(SELECT {line} FROM {self._rows('$3', _KEYS)} g)"
        (lines,) = self._ask(seat, known, column, as_json([[it] for it in names]))
        found = {}
        for line_ in lines.split(b"\n"):
            before, _, rest_ = line_.partition(b" ")
            name, *rest = rest_.split(b" ", 3)
            if not (rows.is_receipt_name(before) and rows.is_receipt_name(name)):
                raise TableDamaged("the name of a receipt fails its checksum")
            if len(rest) == 3:
                key, id = names[name.decode()]
                erased = Remembered(key, id, _number(rest[0]), _number(rest[1]), [])
                found[id] = next(iter(rows.unseal_receipts(rest[2])), erased)
        return found

    def ids_between(self, seat: Seat, after: int, until: int, most: int) -> int:
        select = f"FROM table_receipts{self._by('age')} WHERE machine = $1 AND seq > $3 "
        select += "AND seq <= $4 AND seq > 0"
        column = f"(SELECT CAST(count(*) AS text) FROM (SELECT 1 {select} LIMIT {most}) page)"
        return int(self._ask(seat, 0, column, after, until)[0])

    def due(
        self, seat: Seat, known: int, effect: str, shard: int, start: Due, limit: int
    ) -> list[tuple[int, str]]:
        """The times and the keys, from `start` on, of one class of effects in one shard."""
        select = (
            f"FROM table_due{self._by('due')} WHERE machine = $1 AND effect = $3 AND shard >= 0 "
            "AND shard = $4 AND (due, key) >= ($5, $6)"
        )
        page = self._page(select, "due, key", limit, "name")
        return rows.unseal_names(self._ask(seat, known, page, spell_text(effect), shard, *start)[0])

    def ended(self, seat: Seat, known: int, start: Due, until: int) -> list[tuple[int, Folded]]:
        select = (
            f"FROM table_states{self._by('ended')} WHERE edition = $2 AND ended IS NOT NULL "
            "AND (ended, key) >= ($3, $4) AND ended <= $5"
        )
        page = self._page(select, "ended, key", PAGE, "ended || ' ' || data")
        (lines,) = self._ask(seat, known, page, *start, until)
        parts = (it.partition(b" ") for it in lines.split(b"\n") if it)
        return [(_number(at), it) for at, _, data in parts for it in rows.unseal_folded(data)]

    def find(
        self, seat: Seat, known: int, query: Query, but: Collection[str]
    ) -> tuple[list[Folded], int]:
        """The first that match, in no order and perhaps with more, and how many match."""
        search, narrowest = Search(self.database.dialect, query), None
        if search.needs_a_probe:
            columns, values = search.probe()
            narrowest = search.narrowest([int(it) for it in self._ask(seat, 0, columns, *values)])
        search = Search(self.database.dialect, query)
        counts, selects = search.selects(narrowest, as_json([[spell_text(it)] for it in but]))
        pages = [self._page(it, search.order, query.limit + 1) for it in selects]
        columns = ", ".join([f"CAST({counts} AS text)", *pages])
        count, *lines = self._ask(seat, known, columns, *search.values)
        return [row for some in lines for row in rows.unseal_folded(some)], int(count)
