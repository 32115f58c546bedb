"""`durafold compact`."""

import click
import trio

from durafold import UsageError
from durafold.log.reading import open_source
from durafold.runtime.front_ends.engine import open_with
from durafold.runtime.front_ends.wiring import Options
from durafold.supervisor.config import values as config_values
from durafold.words.amounts import counted
from durafold_projections.cli.apps import app_option, load_apps
from durafold_projections.cli.machines import built_in_of
from durafold_projections.cli.options import json_option, location_options, resolve_data_dir
from durafold_projections.history.stored import machine_names
from durafold_projections.terminal import plain, to_json


@click.command()
@click.option("--keep", metavar="SIZE", help="Keep this much of the newest history, such as 64MiB.")
@json_option
@app_option
@location_options
def compact(
    keep: str | None,
    as_json: bool,
    apps: tuple[str, ...],
    config_file: str | None,
    data_dir: str | None,
) -> None:
    """Fold old events into a base snapshot, and delete them for good.

    States, pending effects and remembered command ids stay. Engines may keep running.
    """
    try:
        keep_bytes = 0 if keep is None else config_values.history_limit(keep)
    except config_values.Mistake as mistake:
        raise UsageError(f"--keep: {mistake}") from None
    location = resolve_data_dir(config_file, data_dir)
    machines, source = load_apps(apps), open_source(location)
    before, given = source.first_seq(), {it.name for it in machines}
    others = {name: built_in_of(source, name) for name in sorted(machine_names(source) - given)}
    machines += filter(None, others.values())
    if names := plain(", ".join(name for name, it in others.items() if it is None)):
        raise UsageError(f"compacting needs the code of every machine: give --app for {names}")

    async def run() -> int:
        if keep_bytes is None:
            return before
        async with open_with(Options(location, machines, run_effects=False, guest=True)) as engine:
            return await engine.compact(keep_bytes=keep_bytes)

    first = trio.run(run)
    if as_json:
        print(to_json({"compacted": first - before, "first_seq": first}))
    else:
        events = counted(first - before, "event")
        print(f"compacted {events}; the history now starts at {first}")
