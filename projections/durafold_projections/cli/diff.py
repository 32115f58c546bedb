"""`durafold diff`."""

import click

from durafold import UsageError
from durafold.log.projections.projecting import Run
from durafold.log.reading import open_source
from durafold_projections.cli.apps import (
    app_option,
    load_apps,
    load_projection,
    note_unloaded,
    note_unmatched,
    projection_option,
)
from durafold_projections.cli.options import json_option, location_options, resolve_data_dir
from durafold_projections.cli.points import POINT, instance_options
from durafold_projections.cli.post_mortem import PostMortem, pdb_option
from durafold_projections.history.changes import as_data, change_text, compare
from durafold_projections.history.diff import difference_lines, difference_object, differences
from durafold_projections.history.replay import History
from durafold_projections.history.selecting import Point, resolve
from durafold_projections.terminal import Progress, painter, to_json, wants_colour


@click.command()
@click.argument("a", type=POINT)
@click.argument("b", type=POINT, required=False)
@instance_options
@pdb_option
@projection_option("Compare the results of")
@json_option
@app_option
@location_options
def diff(
    a: Point,
    b: Point | None,
    machine: str | None,
    key: str | None,
    debug: bool,
    projection_name: str | None,
    as_json: bool,
    apps: tuple[str, ...],
    config_file: str | None,
    data_dir: str | None,
) -> None:
    """Compare the states and the pending effects at two points of the log.

    A and B are sequence numbers, or times such as 14:05, 2026-03-01T14:05:30Z, or 10m for ten
    minutes ago. B defaults to the end.

    B may be the earlier point. It exits 0 whether or not anything differs.
    """
    if projection_name is not None and (machine, key) != (None, None):
        raise UsageError("--projection takes neither --machine nor --key")
    machines = load_apps(apps)
    projection = None if projection_name is None else load_projection(projection_name)
    source = open_source(resolve_data_dir(config_file, data_dir))
    paint, history = painter(wants_colour()), None
    with PostMortem(source, machines, as_json, debug), Progress("replaying") as progress:
        start = resolve(source, a, machine, key, progress)
        end = source.last_seq() if b is None else resolve(source, b, machine, key, progress)
        if projection is not None:
            run = Run(projection, source, None, progress)
            at = {seq: as_data(run.advance(seq)) for seq in sorted((start, end))}
            changes = list(compare(at[start], at[end]))
            found: dict[str, object] = {"changes": changes}
            lines = [change_text(change, paint) for change in changes]
        else:
            history = History(source, machines, machine, key, flows=True, progress=progress)
            every = differences(history, start, end)
            found = {"instances": [difference_object(it) for it in every]}
            lines = [line for it in every for line in difference_lines(it, paint)]
    if as_json:
        print(to_json({"from": start, "to": end, **found}))
    else:
        print(f"from event {start} to event {end}{'' if lines else ': no difference'}")
        for line in lines:
            print(line)
    if history is not None:
        note_unloaded(history.unloaded)
        note_unmatched(history, machine, key)
