"""`durafold logs`."""

import sys
from collections.abc import Iterable

import click

from durafold import Refused, UsageError
from durafold.supervisor import layout
from durafold.supervisor.output import streams as output
from durafold.supervisor.process.rules import family
from durafold.supervisor.proxy.model import PREFIX as PROXY
from durafold.supervisor.spelling import nearest
from durafold_projections.cli.options import json_option, location_options
from durafold_projections.cli.points import microseconds
from durafold_projections.cli.supervisor import open_client
from durafold_projections.logs import text as render
from durafold_projections.logs.printing import Printer, Raw, RawReader, covers, pause
from durafold_projections.status.releases import label
from durafold_projections.terminal import plain, wants_colour

_MOST_LINES = 10_000_000


def _print_raw(reader: RawReader, items: Iterable[Raw], follow: bool) -> None:
    while True:
        item = None
        for item in items:
            if isinstance(item, output.Gap):
                click.echo(f"durafold: {render.describe(item)}", err=True)
            else:
                sys.stdout.buffer.write(item.data)
        sys.stdout.buffer.flush()
        if not follow:
            return
        if item is None:
            pause()
        items = reader.read()


def _moment(text: str) -> float:
    try:
        return microseconds(text.strip()) / 1e6
    except (ValueError, OverflowError, OSError):
        raise UsageError(
            f"--since {plain(text[:80])}: give an age such as 10m or 1h30m, "
            "or a time such as 14:05, 2025-03-01 or 2025-03-01T14:05:00Z"
        ) from None


@click.command()
@click.argument("name", required=False)
@click.option("-f", "--follow", is_flag=True, help="Go on printing what is written.")
@click.option(
    "-n", "--lines", type=click.IntRange(0, _MOST_LINES), metavar="N", help="Only the last N lines."
)
@click.option("--since", metavar="AGE_OR_TIME", help="Only from then on: 10m, 14:05, 2025-03-01.")
@click.option(
    "-t",
    "--timestamps/--no-timestamps",
    default=None,
    help="Show when each line was written [without a NAME].",
)
@click.option("--raw", is_flag=True, help="The bytes as written: of stdout, or of --stream.")
@click.option("--stream", type=click.Choice(layout.STREAMS), help="Only this stream.")
@json_option
@location_options
def logs(
    name: str | None,
    follow: bool,
    lines: int | None,
    since: str | None,
    timestamps: bool | None,
    raw: bool,
    stream: str | None,
    as_json: bool,
    config_file: str | None,
    data_dir: str | None,
) -> None:
    """Print the output of a process, or of all, in the order it was written."""
    if raw and name is None:
        raise UsageError("--raw prints one process's bytes: give its NAME")
    if raw and (as_json or timestamps):
        raise UsageError("--raw adds nothing to the bytes: leave out --json and --timestamps")
    moment = None if since is None else _moment(since)
    client = open_client(config_file, data_dir)
    known = output.names(client.data_dir)
    if name == "proxy" and not any(covers(name, key) for key in known):
        name = PROXY if any(covers(PROXY, key) for key in known) else name
    if name is not None and not any(covers(name, key) for key in known):
        known += map(label, client.status()["processes"])
    keys = [key for key in known if covers(name, key)]
    if name is not None and not keys:
        near = nearest(name, (family.plain(key).partition("#")[0] for key in known))
        advice = f". Did you mean {near!r}?" if near else ""
        raise Refused("unknown_process", f"no process named {name!r} has run here{advice}")
    if raw and name is not None:
        reader = RawReader(client.data_dir, name, keys, stream or "stdout")
        _print_raw(reader, reader.first(lines, moment), follow)
        return
    labels = keys if name is None or len(keys) > 1 else None
    text = render.Text(labels, wants_colour(), name is None if timestamps is None else timestamps)
    streams = [stream] if stream else layout.STREAMS
    printer = Printer(client.data_dir, name, keys, streams, render.as_json if as_json else text)
    printer.narrow(lines, moment)
    printer.print_new(last=not follow)
    while follow:
        printer.follow_briefly()
