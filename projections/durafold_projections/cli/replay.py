"""`durafold replay`."""

import click

from durafold import Refused
from durafold.log.reading import open_source
from durafold_projections.cli.apps import app_option, json_option, load_apps, note_unloaded
from durafold_projections.cli.options import location_options, resolve_data_dir
from durafold_projections.render.events import state_lines, states_json
from durafold_projections.views import history


@click.command()
@click.option("--at", type=click.IntRange(0), metavar="SEQ", help="Stop after this event.")
@json_option
@app_option
@location_options
def replay(
    at: int | None,
    as_json: bool,
    apps: tuple[str, ...],
    config_file: str | None,
    data_dir: str | None,
) -> None:
    """Rebuild every instance's state from the events, and print it."""
    machines = load_apps(apps)
    replayed = history.replay(open_source(resolve_data_dir(config_file, data_dir)), machines, at)
    fold = replayed.fold
    if at is not None and fold.seq < at:
        raise Refused("no_such_event", f"there is no event {at}: the log ends at {fold.seq}")
    if as_json:
        print(states_json(fold))
    else:
        print(f"after event {fold.seq}")
        for line in state_lines(fold):
            print(line)
    note_unloaded(replayed.unloaded)
