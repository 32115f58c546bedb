"""`durafold runs`."""

import json
import sys
from collections.abc import Iterator

import click
import msgspec

from durafold import Refused
from durafold.log.reading import open_source
from durafold.reading import read
from durafold.supervisor.output import streams as output
from durafold.supervisor.schedule import model as m
from durafold.supervisor.schedule import wording
from durafold.supervisor.spelling import nearest
from durafold.words.amounts import span
from durafold_projections.cli.options import json_option, location_options, resolve_data_dir
from durafold_projections.history.selecting import latest, select
from durafold_projections.logs import text as render
from durafold_projections.terminal import plain, wants_colour

_MOST_EVENTS_A_ROW = 4
"""As a rule. It only decides how far back the first look goes."""


@click.command()
@click.argument("name")
@click.argument("number", metavar="[RUN]", type=click.IntRange(min=1), required=False)
@click.option(
    "-n",
    "count",
    type=click.IntRange(1, 1_000_000),
    default=20,
    metavar="N",
    help="The last N [20].",
)
@json_option
@location_options
def runs(
    name: str,
    number: int | None,
    count: int,
    as_json: bool,
    config_file: str | None,
    data_dir: str | None,
) -> None:
    """List a scheduled task's runs and skipped slots. With a RUN's number, print its output."""
    location = resolve_data_dir(config_file, data_dir)
    schedules = read(location, [m.schedule]).states(m.schedule)
    if (state := schedules.get(name)) is None:
        advice = f". Did you mean {near!r}?" if (near := nearest(name, schedules)) else ""
        raise Refused("unknown_process", f"there is no scheduled task {name[:200]!r}{advice}")
    if number is not None:
        _print_output(location, name, _find(location, name, state, number), as_json)
        return
    rows = _history(location, name, state, count)
    if as_json:
        for row in rows:
            skipped = {"outcome": "skipped"} if isinstance(row, m.Skip) else {}
            click.echo(json.dumps(msgspec.to_builtins(row) | skipped))
    elif rows:
        click.echo("\n".join(_table(rows, state.timing.zone if state.timing else None)))
    else:
        click.echo(plain(f"{name} has not run yet"))


def _known(state: m.Schedule) -> list[m.Run]:
    """The state has these even if their events were compacted away."""
    return [*([state.last] if state.last else []), *state.running]


def _history(location: str, name: str, state: m.Schedule, count: int) -> list[m.Run | m.Skip]:
    source, wanted = open_source(location), count * _MOST_EVENTS_A_ROW
    while True:
        entries = latest(source, wanted, m.schedule.name, name)
        found = {run.number: run for run in _known(state)}
        skips = []
        for entry in entries:
            if entry.type == "RunEnded":
                run = msgspec.json.decode(entry.data, type=m.RunEnded).run
                found[run.number] = run
            elif entry.type == "RunSkipped":
                skips.append(msgspec.json.decode(entry.data, type=m.RunSkipped).skip)
        rows: list[m.Run | m.Skip] = [*found.values(), *skips]
        if len(rows) > count or len(entries) < wanted:
            return sorted(rows, key=_time)[-count:]
        wanted *= 4


def _time(row: m.Run | m.Skip) -> float:
    return row.slot if isinstance(row, m.Skip) else row.began_at


def _table(rows: list[m.Run | m.Skip], zone: str | None) -> Iterator[str]:
    cells = [("RUN", "BEGAN", "TOOK", "RESULT")]
    for row in rows:
        at = wording.moment(_time(row), zone)
        if isinstance(row, m.Skip):
            rest = f", as was any before {wording.moment(row.before, zone)}" if row.before else ""
            why = wording.why_skipped(msgspec.to_builtins(row))
            cells.append(("-", at, "-", f"skipped{rest}: {why}"))
            continue
        took = "-" if row.ended_at is None else span(max(row.ended_at - row.began_at, 0))
        notes = [row.detail or "running"]
        notes += [f"in {row.process.partition(':')[2]}"] if ":" in row.process else []
        tries = row.generation - row.first_generation + 1
        notes += [f"at try {tries}"] if tries > 1 else []
        notes += ["started by hand"] if row.slot is None else []
        cells.append((str(row.number), at, took, ", ".join(notes)))
    widths = [max(len(line[column]) for line in cells) for column in range(3)]
    for number, at, took, result in cells:
        yield plain(f"{number:>{widths[0]}}  {at:<{widths[1]}}  {took:>{widths[2]}}  {result}")


def _find(location: str, name: str, state: m.Schedule, number: int) -> m.Run:
    if number > state.count:
        raise Refused("unknown_run", f"{name} has no run {number}: it has had {state.count}")
    found = next((run for run in _known(state) if run.number == number), None)
    for entries in () if found else select(open_source(location), m.schedule.name, name):
        for entry in (it for it in entries if it.type in ("RunBegun", "RunMoved", "RunEnded")):
            run = msgspec.json.decode(entry.data, type=m.RunEnded).run
            if run.number == number:
                found = run
            elif found and run.process == found.process and run.generation <= found.generation:
                # Its release was pruned, and the id used again.
                raise Refused("unknown_run", f"the output of run {number} has been deleted")
    if found is None:
        raise Refused("unknown_run", f"run {number} of {name} is beyond `history_limit`")
    return found


def _print_output(location: str, name: str, run: m.Run, as_json: bool) -> None:
    form = render.as_json if as_json else render.Text(None, wants_colour(), False)
    reader, joiner, is_empty = output.Reader(location, run.process), render.Joiner(), True
    reader.keep_since(run.began_at)
    for chunk in reader.read():
        if run.ended_at is not None and chunk.source.generation > run.generation:
            break
        if chunk.source.generation >= run.first_generation:
            is_empty = False
            sys.stdout.writelines(map(form, joiner.feed(chunk, following=False)))
    sys.stdout.writelines(map(form, joiner.rest()))
    if is_empty:
        what = f"run {run.number} of {name} has written nothing, or its output has been deleted"
        click.echo(plain(f"durafold: {what}"), err=True)
