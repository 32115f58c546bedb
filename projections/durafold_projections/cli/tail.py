"""`durafold tail`."""

import errno
import select
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click
import msgspec
from msgspec import Struct

from durafold import HistoryCompacted
from durafold.log.entry import Entry
from durafold.log.fold import Fold
from durafold.log.following import stretches
from durafold.log.reading import open_source
from durafold.log.store import Source
from durafold_projections.cli.apps import (
    app_option,
    json_option,
    load_apps,
    load_projection,
    projection_option,
)
from durafold_projections.cli.options import location_options, resolve_data_dir
from durafold_projections.cli.points import POINT, name
from durafold_projections.render.events import EventLines, event_json, event_object, to_json
from durafold_projections.render.progress import Progress
from durafold_projections.render.text import wants_colour
from durafold_projections.views.changes import as_data
from durafold_projections.views.points import Point, Time
from durafold_projections.views.selecting import end_of, latest, start_of_latest

if TYPE_CHECKING:
    from durafold.log.projection import Projection
    from durafold_projections.views.changes import Change

_MEASURED_AHEAD = 200
"""A follower takes its columns' widths from this many of the latest events."""

_COMMIT_MICROSECONDS = 1_000_000
"""An event gets its time before it is durable, so a follower outstays `--until` by this much."""


class _Filter(Struct, frozen=True):
    machines: tuple[str, ...]
    keys: tuple[str, ...]
    types: tuple[str, ...]
    since: Point | None
    until: Point | None

    @property
    def narrowing(self) -> tuple[str | None, str | None]:
        """The machine and the key that the store can select by."""
        machines, keys = self.machines, self.keys
        return machines[0] if len(machines) == 1 else None, keys[0] if len(keys) == 1 else None

    @property
    def takes_all(self) -> bool:
        return self == _Filter((), (), (), None, None)

    def wants(self, entry: Entry) -> bool:
        since, until = self.since, self.until
        return (
            (not self.machines or entry.machine in self.machines)
            and (not self.keys or entry.key in self.keys)
            and (not self.types or entry.type in self.types)
            and (entry.at >= since.start if isinstance(since, Time) else entry.seq >= (since or 0))
            and (
                until is None
                or (entry.at <= until.end if isinstance(until, Time) else entry.seq <= until)
            )
        )


class _Events:
    """Makes a line of each wanted event."""

    def __init__(self, wanted: _Filter, fold: Fold, lines: EventLines, as_json: bool) -> None:
        self._wanted, self._fold, self._lines, self._as_json = wanted, fold, lines, as_json

    def render(self, entries: list[Entry], write: Callable[[str], None]) -> None:
        entries = entries if self._wanted.takes_all else list(filter(self._wanted.wants, entries))
        self._lines.measure(entries)
        line = event_json if self._as_json else self._lines.line
        for entry in entries:
            write(line(entry, self._fields(entry)))

    def leap(self, seq: int, write: Callable[[str], None]) -> None:
        pass

    def _fields(self, entry: Entry) -> Any:
        if entry.machine in self._fold.tables:
            return as_data(self._fold.record(entry).event)
        return msgspec.json.decode(entry.data)


class _Changes(_Events):
    """Makes a line of each wanted event that changes a projection."""

    def start(
        self, projection: "Projection[Any]", source: Source, after: int, progress: Progress
    ) -> None:
        from durafold_projections.views.tracing import Trace

        self._trace = Trace(projection, source, after, progress)

    def render(self, entries: list[Entry], write: Callable[[str], None]) -> None:
        self._lines.measure(entries)
        for entry in entries:
            if (changes := self._trace.take(entry)) and self._wanted.wants(entry):
                write(self._line(entry, changes))

    def leap(self, seq: int, write: Callable[[str], None]) -> None:
        entry, changes = self._trace.leap(seq)
        if changes:
            write(self._line(entry, changes))

    def _line(self, entry: Entry, changes: "list[Change]") -> str:
        from durafold_projections.render.changes import traced_line

        if self._as_json:
            return to_json(event_object(entry, self._fields(entry)) | {"changes": changes})
        return traced_line(entry, changes, self._lines)


def _repeated(option: str, what: str) -> Callable[..., Any]:
    return click.option(
        f"--{option}",
        option,
        metavar=what,
        multiple=True,
        callback=name,
        help=f"Only events of this {option}. May be repeated.",
    )


@click.command()
@click.option("-n", "count", type=click.IntRange(0), metavar="N", help="Only the last N lines.")
@click.option("-f", "--follow", is_flag=True, help="Go on as events are committed.")
@_repeated("machine", "NAME")
@_repeated("key", "KEY")
@_repeated("type", "NAME")
@click.option("--since", type=POINT, help="From this sequence number or time on.")
@click.option("--until", type=POINT, help="Up to this sequence number or time.")
@projection_option("Print the changes of")
@json_option
@app_option
@location_options
def tail(
    count: int | None,
    follow: bool,
    machine: tuple[str, ...],
    key: tuple[str, ...],
    type: tuple[str, ...],
    since: Point | None,
    until: Point | None,
    projection_name: str | None,
    as_json: bool,
    apps: tuple[str, ...],
    config_file: str | None,
    data_dir: str | None,
) -> None:
    """Print the log's events, oldest first.

    They are shown as stored; those of an --app machine as its classes read them today. A POINT is
    a sequence number, or a time such as 14:05, 2026-03-01T14:05:30Z, or 10m for ten minutes ago.
    """
    wanted = _Filter(machine, key, type, since, until)
    fold = Fold(load_apps(apps))
    projection = None if projection_name is None else load_projection(projection_name)
    source = open_source(resolve_data_dir(config_file, data_dir))
    with Progress("reading") as progress:
        while True:
            first, last = source.first_seq(), end_of(source)
            lines = EventLines(wants_colour(), last)
            try:
                if follow and not as_json and not (machine or key or type):
                    lines.measure(latest(source, _MEASURED_AHEAD))
                after = _start(source, wanted, count, projection, first, last, progress)
                view = _Events(wanted, fold, lines, as_json)
                if projection is not None:
                    view = _Changes(wanted, fold, lines, as_json)
                    view.start(projection, source, after, progress)
                break
            except HistoryCompacted:
                if source.first_seq() == first:
                    raise
        if isinstance(since, int) and max(since, 1) < first and after == first - 1:
            _note(f"the events before {first} were compacted away")
        narrowing = wanted.narrowing if projection is None else (None, None)
        printed = _print(source, view, narrowing, after, last, until, follow, progress)
    if not printed and count != 0 and not wanted.takes_all:
        _note("no event matches")


def _start(
    source: Source,
    wanted: _Filter,
    count: int | None,
    projection: "Projection[Any] | None",
    first: int,
    last: int,
    progress: Progress,
) -> int:
    """The `seq` to read on from."""
    after = first - 1
    end = max(min(last, wanted.until), after) if isinstance(wanted.until, int) else last
    if isinstance(wanted.since, int):
        after = max(after, min(wanted.since - 1, end))
    if count is None or count >= end - after:
        return after
    if projection is not None:
        from durafold_projections.views.tracing import start_of_latest_changes

        return start_of_latest_changes(
            projection,
            source,
            count,
            wanted=wanted.wants,
            after=after,
            until=end,
            progress=progress,
        )
    if wanted.takes_all:
        return end - count
    return start_of_latest(
        source,
        count,
        *wanted.narrowing,
        wanted=wanted.wants,
        after=after,
        until=end,
        progress=progress,
    )


def _print(
    source: Source,
    view: _Events,
    narrowing: tuple[str | None, str | None],
    after: int,
    last: int,
    until: Point | None,
    follow: bool,
    progress: Progress,
) -> int:
    """How many lines it printed."""
    printed = 0
    end = until if isinstance(until, int) else sys.maxsize
    end = end if follow else min(end, last)

    def write(line: str) -> None:
        nonlocal printed
        printed += 1
        progress.make_way()
        sys.stdout.write(line + "\n")

    def on_gap(first: int, last: int) -> None:
        progress.clear()
        _note(f"events {first} to {last} were compacted away unread")
        view.leap(last, write)

    for entries, seq in stretches(source, after, follow, on_gap, *narrowing):
        view.render(entries if seq <= end else [it for it in entries if it.seq <= end], write)
        sys.stdout.flush()
        if seq >= end:
            break
        if seq < last:
            progress(seq - after, last - after)
        elif not entries:
            progress.clear()
            _check_for_a_reader()
        if end == sys.maxsize and isinstance(until, Time) and _has_passed(until):
            end = source.last_seq()
    return printed


def _has_passed(until: Time) -> bool:
    return time.time_ns() // 1000 > until.end + _COMMIT_MICROSECONDS


def _check_for_a_reader() -> None:
    """So that `tail -f | head` ends without waiting for another event."""
    poll = select.poll()
    poll.register(sys.stdout, 0)
    if any(events & (select.POLLERR | select.POLLHUP) for _, events in poll.poll(0)):
        raise BrokenPipeError(errno.EPIPE, "the reader has gone")


def _note(text: str) -> None:
    click.echo(f"durafold: {text}", err=True)
