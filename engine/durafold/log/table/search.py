"""The SQL for one `find`, with the index that serves it. $1 and $2 are the seat.

the conditions, but for a range of the order's one  are served by
--------------------------------------------------  -----------------------------------------------
none                                                the order's index
a few values of one field that precedes the order   an index of both, once for each value
others, of which one leaves few instances           that one's index, and a sort
others                                              the best index in that order, and a filter
"""

import msgspec

from durafold.core.queries import Between, Query
from durafold.log.table.database import Dialect
from durafold.log.table.schema import FIELDS

_MOST_MERGED = 16
_MOST_SORTED = 2000


class Search:
    """For one statement, whose parameters it gathers in `values`."""

    def __init__(self, dialect: Dialect, query: Query) -> None:
        self._dialect, self._query = dialect, query
        self.values: list[str] = []
        self._order = [] if query.order is None else [FIELDS[query.order]]
        self.order = ", ".join(it + " DESC" * query.descending for it in [*self._order, "key"])
        few = (
            n
            for n, it in sorted(query.conditions.items())
            if isinstance(it, frozenset) and 0 < len(it) <= _MOST_MERGED
            if query.order is None or n <= query.order
        )
        self._merged = next(few, None)
        """An index has each value's instances in order, but not those of several."""
        self.needs_a_probe = any(
            n != self._merged and not (n == query.order and isinstance(it, Between))
            for n, it in query.conditions.items()
        )

    def probe(self) -> tuple[str, list[str]]:
        """Columns that count, up to a limit, what each condition leaves."""
        pages = (
            f"SELECT 1 {self._matching(n)} LIMIT {_MOST_SORTED}" for n in self._query.conditions
        )
        columns = ", ".join(f"(SELECT CAST(count(*) AS text) FROM ({it}) few)" for it in pages)
        return columns, self.values

    def narrowest(self, counts: list[int]) -> int | None:
        count, n = min(zip(counts, self._query.conditions, strict=True))
        return n if count < _MOST_SORTED else None

    def selects(self, narrowest: int | None, but: str) -> tuple[str, list[str]]:
        """The count of all matches, and for the page some clauses whose first rows make it up."""
        query, merged = self._query, self._merged if narrowest is None else None
        others = self._dialect.rows(self._given(but), {"key": str})
        where = ["edition = $2", f"key NOT IN (SELECT key FROM {others} g)"]
        # An index is only used if the query says that its fields are there.
        named = sorted({FIELDS[n] for n in query.conditions} | {*self._order})
        where += [f"{it} IS NOT NULL" for it in named] or ["listed = 1"]
        where += [self._test(n) for n in query.conditions.keys() - {narrowest, merged, query.order}]
        if narrowest is not None:
            source = f"(SELECT * {self._matching(narrowest)} LIMIT {1 << 62}) few"
        else:
            source = self._table(
                sorted({*self._order, *([] if merged is None else [FIELDS[merged]])})
            )
        choices = {"": "true"}
        if merged is not None:
            values = sorted(query.conditions[merged])
            choices = {it: f"{FIELDS[merged]} = {self._given(it)}" for it in values}
        # Left to choose, a planner may read all of a broad range for one page, and sort it by key.
        paged = source + self._dialect.by_key * (source == "table_states")
        select, page = (f"FROM {it} WHERE {' AND '.join(where)}" for it in (source, paged))
        counts, pages = ["0"], []
        for value, choice in choices.items():
            fixed = value if merged is not None and merged == query.order else None
            if query.counts:
                counts.append(
                    f"(SELECT count(*) {select} AND {choice} AND {self._in_order(fixed, False)})"
                )
            pages.append(f"{page} AND {choice} AND {self._in_order(fixed, True)}")
        return " + ".join(counts), pages

    def _in_order(self, fixed: str | None, from_cursor: bool) -> str:
        """The condition on the order's field, unless that is `fixed`, and the cursor's. A planner
        starts from one bound, so it is given only the nearer one."""
        query, after = self._query, self._query.after if from_cursor else None
        beyond = "<" if query.descending else ">"
        if query.order is None or fixed is not None:
            if after is not None and fixed in (None, after[0]):
                return f"key {beyond} {self._given(after[1])}"
            return (
                "true" if fixed is None or after is None or query.is_ahead((fixed, "")) else "false"
            )
        field, condition = FIELDS[query.order], query.conditions.get(query.order)
        if after is None:
            return "true" if condition is None else self._test(query.order)
        ahead = f"({field}, key) {beyond} ({', '.join(map(self._given, after))})"
        if isinstance(condition, Between) and condition.low <= after[0] < condition.high:
            sign, end = (">=", condition.low) if query.descending else ("<", condition.high)
            return f"{ahead} AND {field} {sign} {self._given(end)}"
        return ahead if condition is None else f"{ahead} AND {self._test(query.order)}"

    def _given(self, value: str) -> str:
        self.values.append(value)
        return f"${len(self.values) + 2}"

    def _table(self, fields: list[str]) -> str:
        return "table_states" + (self._dialect.by_index.format("_".join(fields)) if fields else "")

    def _test(self, n: int) -> str:
        field, condition = FIELDS[n], self._query.conditions[n]
        if isinstance(condition, Between):
            low, high = map(self._given, condition)
            return f"{field} >= {low} AND {field} < {high}"
        return f"{field} IN ({', '.join(map(self._given, sorted(condition) or ['']))})"

    def _matching(self, n: int) -> str:
        field, condition = FIELDS[n], self._query.conditions[n]
        select = f"{self._table([field])} WHERE edition = $2 AND {field} IS NOT NULL"
        if isinstance(condition, Between) or not self._dialect.by_index:
            return f"FROM {select} AND {self._test(n)}"
        # Such a planner takes an edition for a few rows, and would rather read them all.
        values = self._given(msgspec.json.encode([[it] for it in sorted(condition)]).decode())
        given = self._dialect.rows(values, {"wanted": str})
        return f"FROM {given} w CROSS JOIN {select} AND {field} = w.wanted"
