"""`durafold tail`."""

import contextlib
import errno
import os
import select
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import click

from durafold import HistoryCompacted
from durafold.log.entry import Entry
from durafold.log.fold import Fold
from durafold.log.following import stretches
from durafold.log.reading import open_source
from durafold.log.store import Source
from durafold.supervisor import layout
from durafold.words.base import Words
from durafold_projections.cli.apps import app_option, load_apps, load_projection, projection_option
from durafold_projections.cli.options import json_option, location_options, resolve_data_dir
from durafold_projections.cli.points import POINT, name
from durafold_projections.history import selecting
from durafold_projections.history.changes import Change
from durafold_projections.history.narrow import NarrowEventLines
from durafold_projections.history.replay import event_data
from durafold_projections.history.selecting import Point, Time, end_of, latest
from durafold_projections.history.tail import Filter, Trace
from durafold_projections.history.text import EventLines, event_json, event_object, traced_line
from durafold_projections.terminal import Progress, to_json, wants_colour

_ROOMY = 160
"""A terminal with so many columns gets the same lines as a pipe."""

_MEASURED_AHEAD = 200
"""A follower takes its columns' widths from this many of the latest events."""

_COMMIT_MICROSECONDS = 1_000_000
"""An event gets its time before it is durable, so a follower outstays `--until` by this much."""


class _View:
    """Makes a line of each wanted event or, with a trace, of each that changes the result."""

    def __init__(
        self, wanted: Filter, apps: Fold, lines: EventLines, as_json: bool, trace: Trace | None
    ) -> None:
        self.wanted = wanted
        self.narrowing = wanted.narrowing if trace is None else (None, None)
        self._machines = {name: table.machine for name, table in apps.tables.items()}
        self._lineage = apps.lineage
        self._lines, self._as_json, self._trace = lines, as_json, trace

    def of(self, entries: list[Entry]) -> Iterator[str]:
        wanted = entries if self.wanted.takes_all else list(filter(self.wanted.wants, entries))
        self._lines.measure(wanted)
        if self._trace is None:
            line = event_json if self._as_json else self._lines.line
            yield from (line(entry, self._data(entry)) for entry in wanted)
            return
        for entry in entries:
            if (changes := self._trace.take(entry)) and self.wanted.wants(entry):
                yield self._traced(entry, changes)

    def of_gap(self, seq: int) -> Iterator[str]:
        if self._trace is not None:
            entry, changes = self._trace.leap(seq)
            if changes:
                yield self._traced(entry, changes)

    def _data(self, entry: Entry) -> Any:
        return event_data(self._machines.get(entry.machine), entry, self._lineage)

    def _traced(self, entry: Entry, changes: list[Change]) -> str:
        if self._as_json:
            return to_json(event_object(entry, self._data(entry)) | {"changes": changes})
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
@click.option("-w", "--wide", is_flag=True, help="One line of stored fields each, as in a pipe.")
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
    wide: bool,
    as_json: bool,
    apps: tuple[str, ...],
    config_file: str | None,
    data_dir: str | None,
) -> None:
    """Print the log's events, oldest first.

    They are shown as stored; those of an --app machine as its classes read them today. A terminal
    of under 160 columns gets them wrapped, and a supervisor's in words. A POINT is a sequence
    number, or a time such as 14:05, 2026-03-01T14:05:30Z, or 10m for ten minutes ago.
    """
    wanted = Filter(machine, key, type, since, until)
    fold = Fold(load_apps(apps))
    projection = None if projection_name is None else load_projection(projection_name)
    source = open_source(location := resolve_data_dir(config_file, data_dir))
    fold.lineage = source.lineage
    with Progress("reading") as progress:
        while True:
            first, last = source.first_seq(), end_of(source)
            lines = _lines_for(location, last, is_wide=wide or as_json)
            try:
                if follow and not as_json and not (machine or key or type):
                    lines.measure(latest(source, _MEASURED_AHEAD))
                after = wanted.start(source, count, projection, first, last, progress)
                trace = None if projection is None else Trace(projection, source, after, progress)
                break
            except HistoryCompacted:
                if source.first_seq() == first:
                    raise
        asks_for_more = isinstance(since, int) and max(since, 1) < first and after == first - 1
        if asks_for_more or 0 < last < first:
            _note(f"the events before {first} were compacted away")
        view = _View(wanted, fold, lines, as_json, trace)
        printed = _print(source, view, after, last, follow, progress)
    if not printed and count != 0 and not wanted.takes_all:
        _note("no event matches")


def _lines_for(location: str, last: int, is_wide: bool) -> EventLines:
    columns = os.get_terminal_size(sys.stdout.fileno()).columns if sys.stdout.isatty() else 0
    if is_wide or not 0 < columns < _ROOMY:
        return EventLines(wants_colour(), last)
    words: dict[str, Words] = {}
    if os.path.exists(os.path.join(location, layout.EPOCH)):  # It is a supervisor's.
        from durafold.supervisor.words import WORDS

        words = {machine.name: its for machine, its in WORDS.items()}
    return NarrowEventLines(wants_colour(), last, columns, words)


def _print(
    source: Source, view: _View, after: int, last: int, follow: bool, progress: Progress
) -> bool:
    """Whether there was anything to print."""
    printed, until = False, view.wanted.until
    end = min(until if isinstance(until, int) else sys.maxsize, sys.maxsize if follow else last)

    def write(lines: Iterator[str]) -> None:
        nonlocal printed
        for line in lines:
            printed = True
            progress.make_way()
            sys.stdout.write(line + "\n")
        sys.stdout.flush()

    def on_gap(first: int, last: int) -> None:
        progress.clear()
        _note(f"events {first} to {last} were compacted away unread")
        write(view.of_gap(last))

    machine, key = view.narrowing
    if machine is None and key is not None:  # This finds a key by the table, and a store does not.
        with contextlib.suppress(HistoryCompacted):  # What follows says so.
            stop = min(end, last)
            for entries in selecting.select(source, None, key, after=after, until=stop):
                write(view.of(entries))
                after = entries[-1].seq
            after = max(after, stop)
    for entries, seq in stretches(source, after, follow, on_gap, *view.narrowing):
        write(view.of(entries if seq <= end else [it for it in entries if it.seq <= end]))
        if end == sys.maxsize and isinstance(until, Time) and _has_passed(until):
            end = source.last_seq()
        if seq >= end:
            break
        if seq < last:
            progress(seq - after, last - after)
        elif not entries:
            progress.clear()
            _check_for_a_reader()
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
