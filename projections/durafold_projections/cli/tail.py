"""`durafold tail`."""

import sys
from typing import Any

import click
import msgspec

from durafold.log.entry import Entry
from durafold.log.fold import Fold
from durafold.log.following import entries_after
from durafold.log.reading import open_source
from durafold_projections.cli.apps import app_option, json_option, load_apps
from durafold_projections.cli.options import location_options, resolve_data_dir
from durafold_projections.render.events import EventLines, event_json
from durafold_projections.render.text import wants_colour


@click.command()
@click.option("-n", "count", type=click.IntRange(0), metavar="N", help="Only the last N events.")
@click.option("-f", "--follow", is_flag=True, help="Go on as events are committed.")
@json_option
@app_option
@location_options
def tail(
    count: int | None,
    follow: bool,
    as_json: bool,
    apps: tuple[str, ...],
    config_file: str | None,
    data_dir: str | None,
) -> None:
    """Print the log's events, oldest first.

    They are shown as stored; those of an --app machine as its classes read them today.
    """
    fold = Fold(load_apps(apps))
    source = open_source(resolve_data_dir(config_file, data_dir))
    after = source.first_seq() - 1
    if count is not None:
        after = max(after, source.last_seq() - count)
    lines = EventLines(wants_colour())

    def fields(entry: Entry) -> Any:
        if entry.machine in fold.tables:
            return msgspec.json.decode(msgspec.json.encode(fold.record(entry).event))
        return msgspec.json.decode(entry.data)

    for entries in entries_after(source, after, follow, _note_gap):
        lines.measure(entries)
        for entry in entries:
            render = event_json if as_json else lines.line
            sys.stdout.write(render(entry, fields(entry)) + "\n")
        sys.stdout.flush()


def _note_gap(first: int, last: int) -> None:
    click.echo(f"durafold: events {first} to {last} were compacted away unread", err=True)
