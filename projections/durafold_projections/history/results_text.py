"""A projection's result, as a table if it has the shape of one."""

import json
from collections.abc import Iterator
from typing import Any

from durafold_projections.history.events_text import to_json
from durafold_projections.text.terminal import local_time, padded, painter, plain, width

_TIMES = ("at", "retry_at", "deployed_at")
_LONG = {"error": 1, "data": 2}
"""These columns come last, in this order."""
_LATEST = 2**37
"""Seconds since the epoch. A timer may be set for later than a calendar can show."""


def result_lines(data: Any, colour: bool, built_in: bool) -> Iterator[str]:
    if not isinstance(data, dict) or not data:
        empty = data == {} or data == []
        text = "(empty)" if empty else json.dumps(data, indent=2, ensure_ascii=False)
        yield from map(plain, text.split("\n"))
        return
    rows = {name: row if isinstance(row, dict) else {"value": row} for name, row in data.items()}
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    if built_in:  # A column that only repeats the names is left out.
        columns = [it for it in columns if any(row[it] != name for name, row in rows.items())]
        columns.sort(key=lambda column: _LONG.get(column, 0))
    table = [["NAME", *(plain(column).upper() for column in columns)]] + [
        [plain(name), *(_cell(row.get(it), built_in and it in _TIMES) for it in columns)]
        for name, row in rows.items()
    ]
    widths = [max(map(width, cells)) for cells in zip(*table, strict=True)]
    for number, cells in enumerate(table):
        line = "  ".join(map(padded, cells, widths)).rstrip()
        yield line if number else painter(colour)(line, "dim")


def _cell(value: Any, is_time: bool) -> str:
    if value is None or value == "":
        return "-"
    if is_time and 0 <= value < _LATEST:
        return local_time(value)
    return plain(value) if isinstance(value, str) else to_json(value)
