"""One screen of `top`."""

import time
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
from rich.cells import cell_len, set_cell_size
from rich.text import Text

from durafold import PendingEffect
from durafold.core.notices import PREFIX
from durafold.log.entry import Entry
from durafold.words.amounts import counted, whole_span
from durafold_projections.history.text import assignments, event_json
from durafold_projections.status import text as status
from durafold_projections.status.releases import label
from durafold_projections.terminal import plain, to_json
from durafold_projections.top import news
from durafold_projections.top.vitals import ProcessVitals, Vitals, urgency

ORDERS = ("name", "memory", "cpu", "restarts")

_STYLES = {
    "running": "green",
    "scheduled": "green",
    "stopped": "dim",
    "exited": "dim",
    "failed": "red",
}
_STANDING = ("Watch", "Check", "Tail", "Ship", "Outlive", "Follow", "Attend", "Hold", "AwaitIdle")
"""How the names of the effects begin that only keep watch."""
_WIDEST_COLUMN = 32
_LONGEST_CELL = 500

_Cell = str | tuple[str, str]
"""Its text, and perhaps a style."""


class Screen(NamedTuple):
    width: int
    height: int
    order: str = "name"
    scroll: int = 0
    """How many processes are above the first that is shown."""
    trouble: str = ""
    """Why the vitals are not fresh."""


class _Table(NamedTuple):
    titles: Sequence[str]
    rows: list[list[_Cell]]
    right: Sequence[int] = ()
    """The columns that are aligned to the right."""
    unlisted: int = 0


def frame(vitals: Vitals, screen: Screen) -> list[Text]:
    """No more lines than the screen has, and none wider."""
    lines, tables = _head(vitals, screen), _tables(vitals, screen)
    counts = _share(tables, screen.height - len(lines))
    start = min(screen.scroll, len(vitals.processes) - counts[0])
    *others, events = tables
    others.append(events._replace(rows=events.rows[len(events.rows) - counts[-1] :]))
    for table, count, first in zip(others, counts, (start, 0, 0, 0), strict=True):
        lines += _drawn(table, first, count, screen.width)
    for line in lines:
        line.rstrip()
        line.truncate(screen.width, overflow="ellipsis")
    return lines[: screen.height]


def scrolled(vitals: Vitals, screen: Screen) -> int:
    """The screen's `scroll`, but no further than the last process."""
    if not screen.scroll:
        return 0
    shown = _share(_tables(vitals, screen), screen.height - len(_head(vitals, screen)))[0]
    return min(screen.scroll, len(vitals.processes) - shown)


def _tables(vitals: Vitals, screen: Screen) -> list[_Table]:
    titles = ("PROCESS", "STATE", "PID", "RESTARTS", "MEMORY", "CPU", "")
    processes = _Table(titles, _process_rows(vitals, screen.order), right=(2, 3, 4, 5))
    pending = _Table(("PENDING", "EFFECT", ""), _pending_rows(vitals), unlisted=_unlisted(vitals))
    if vitals.status is None:
        rows = [*map(_event_row, vitals.recent)]
        events = _Table(("SEQ", "TIME", "INSTANCE", "EVENT", ""), rows, right=(0,))
        return [processes, _Table((), []), pending, events]
    troubles: list[list[_Cell]] = [
        [(it.who, "red" if it.is_grave else "yellow"), it.text] for it in news.troubles(vitals)
    ]
    lately: list[list[_Cell]] = [
        [(_clock(at), "dim"), (who, "cyan"), text] for at, who, text in news.lately(vitals)
    ]
    return [
        processes,
        _Table(("TROUBLE", ""), troubles),
        pending,
        _Table(("LATELY", "", ""), lately),
    ]


def _share(tables: list[_Table], height: int) -> list[int]:
    """How many rows each gets. Pending work and events get what processes and trouble leave."""
    given = [0] * len(tables)
    for turns in ((0, 1, 0), (2, 3)):
        before = None
        while given != before:
            before = list(given)
            for index in turns:
                cost = 1 if given[index] else 3  # A first row brings a gap and the titles.
                if given[index] < len(tables[index].rows) and cost <= height:
                    given[index] += 1
                    height -= cost
    return given


def _head(vitals: Vitals, screen: Screen) -> list[Text]:
    said = status.headline(vitals.status) if vitals.status else "a log without a supervisor"
    timers, parked, failing = vitals.count("timer"), vitals.count("parked"), vitals.count("failing")
    counts = [
        Text(counted(vitals.last_seq, "event")),
        Text(f"{len(_work(vitals)) + _unlisted(vitals) - timers:,} pending"),
        Text(f"{failing:,} failing", "yellow" if failing else ""),
        Text(f"{parked:,} parked", "red" if parked else ""),
        Text(counted(timers, "timer")),
        Text(counted(len(vitals.cleanups), "cleanup"), "yellow" if vitals.cleanups else ""),
    ]
    if vitals.status is not None:
        counts = [*_census(vitals), *(it for it in counts if it.style)]
    if stranded := len(vitals.rollout.stranded):
        counts.append(Text(f"{stranded:,} stranded", "red"))
    lines = [Text.assemble((_clock(vitals.at), "dim"), "  ", (plain(said), "bold"))]
    lines.append(Text(", ").join(counts))
    if (proxy := (vitals.status or {}).get("proxy")) and (proxy["pid"] or proxy["error"]):
        traffic = (counted(proxy[f"{it}s"], it) for it in ("connection", "request", "websocket"))
        said = proxy["error"] or f"{', '.join(traffic)}, {proxy['waiting']:,} waiting"
        where = f"on port {proxy['port']}" if proxy["port"] else proxy["listen"] or "not listening"
        lines.append(Text(plain(f"proxy {where}: {said}")))
    lines += (Text(plain(it)) for it in vitals.rollout.overlaps())
    if trouble := screen.trouble or (vitals.status or {}).get("error"):
        lines.append(Text(plain(trouble), "red"))
    return lines


def _census(vitals: Vitals) -> list[Text]:
    states = Counter(it.state for it in vitals.processes)
    found = [Text(f"{n:,} {it}", _STYLES.get(it, "yellow")) for it, n in states.most_common()]
    return found or [Text("no processes")]


def _clock(at: float) -> str:
    return time.strftime("%H:%M:%S", time.localtime(at))


def _process_rows(vitals: Vitals, order: str) -> list[list[_Cell]]:
    pairs = list(zip(vitals.processes, (vitals.status or {}).get("processes", ()), strict=True))
    if order != "name":
        pairs.sort(key=lambda pair: -(getattr(pair[0], order) or 0))
    return [_process_row(it, label(row), status.note(row)) for it, row in pairs]


def _process_row(it: ProcessVitals, name: str, note: str) -> list[_Cell]:
    return [
        name,
        (it.state, _STYLES.get(it.state, "yellow")),
        str(it.pid or "-"),
        (f"{it.restarts:,}", "yellow" if it.restarts else ""),
        "-" if it.memory is None else _size(it.memory),
        "-" if it.cpu is None else f"{it.cpu:.0%}",
        note,
    ]


def _size(count: float) -> str:
    for unit in ("KiB", "MiB"):
        if (count := count / 1024) < 1000:
            return f"{count:.1f} {unit}"
    return f"{count / 1024:.1f} GiB"


def _pending_rows(vitals: Vitals) -> list[list[_Cell]]:
    """What is stuck comes first."""
    rows = _held_up(vitals)
    for it in sorted(_work(vitals), key=urgency):
        name = it.data.get("command", "") if it.effect == "Timer" else it.effect
        rows.append([(f"{it.machine} {it.key}", "cyan"), str(name), _progress(it, vitals.at)])
    return rows


def _held_up(vitals: Vitals) -> list[list[_Cell]]:
    """By a change of code."""
    rows: list[list[_Cell]] = [
        [(f"{it.machine} {it.key}", "cyan"), "", (f"stranded: {it.problem}", "red")]
        for it in vitals.rollout.stranded
    ]
    for it in vitals.rollout.waiting:
        rows.append([(f"{it.machine} {it.key}", "cyan"), "", (it.words, "yellow")])
    return rows


def _work(vitals: Vitals) -> list[PendingEffect]:
    """Of a supervisor's, without what only keeps watch, and what the other tables tell."""
    if vitals.status is None:
        return vitals.pending
    return [
        it
        for it in vitals.pending
        if not (it.failures or it.parked or it.effect.startswith(_STANDING))
        if it.machine not in ("process", "schedule", "alert") and it.effect != "Timer"
    ]


def _unlisted(vitals: Vitals) -> int:
    return sum(count for (_, kind), count in vitals.unlisted.items() if kind in ("effect", "timer"))


def _progress(it: PendingEffect, now: float) -> _Cell:
    failures = counted(it.failures, "failure")
    if it.parked:
        return f"parked{f' after {failures}' if it.failures else ''}: {it.error}", "red"
    if it.retry_at is not None:
        return f"{failures}, next try {_due(it.retry_at, now)}: {it.error}", "yellow"
    if it.effect == "Timer":
        return f"a timer, {_due(it.data['at'], now)}"
    return assignments(it.data), "dim"


def _due(at: float | None, now: float) -> str:
    return "never" if at is None else f"in {whole_span(at - now)}" if at > now else "due"


def _event_row(entry: Entry) -> list[_Cell]:
    return [
        (str(entry.seq), "dim"),
        (_clock(entry.at / 1e6), "dim"),
        (f"{entry.machine} {entry.key}", "cyan"),
        (entry.type, "yellow" if entry.type.startswith(PREFIX) else "green"),
        assignments(entry.data),
    ]


def _drawn(table: _Table, start: int, count: int, columns: int) -> list[Text]:
    if not count:
        return []
    titles, rows, right, unlisted = table
    shown = [[_styled(cell) for cell in row] for row in rows[start : start + count]]
    total = len(rows) + unlisted
    part = f" {start + 1:,}-{start + count:,} of {total:,}" if count < total else ""
    shown.insert(0, [(title, "bold") for title in (titles[0] + part, *titles[1:])])
    widest = min(_WIDEST_COLUMN, max(columns * 3 // 10, cell_len(shown[0][0][0]), 10))
    widths = [
        min(widest, max(cell_len(row[column][0]) for row in shown))
        for column in range(len(titles) - 1)
    ]
    lines = [Text()]
    for row in shown:
        cells = [
            Text(_fitted(text, width, column in right), style)
            for column, ((text, style), width) in enumerate(zip(row, widths, strict=False))
        ]
        lines.append(Text("  ").join([*cells, Text(*row[-1])]))
    return lines


def _styled(cell: _Cell) -> tuple[str, str]:
    text, style = (cell, "") if isinstance(cell, str) else cell
    return plain(text[:_LONGEST_CELL]), style


def _fitted(text: str, width: int, right: bool) -> str:
    if cell_len(text) > width:
        return set_cell_size(text, width - 1) + "…"
    return text.rjust(width) if right else set_cell_size(text, width)


def frame_json(vitals: Vitals) -> str:
    said = vitals.status or {}
    events = [msgspec.Raw(event_json(it, it.data)) for it in vitals.recent]
    return to_json(
        {
            "at": vitals.at,
            "last_seq": vitals.last_seq,
            **{name: said.get(name) for name in ("supervisor", "owner", "guardian")},
            "processes": vitals.processes,
            "pending": vitals.pending,
            "cleanups": vitals.cleanups,
            **msgspec.structs.asdict(vitals.rollout),
            "events": events,
        }
    )
