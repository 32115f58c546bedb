"""`durafold retry`."""

import os

import click
import trio

from durafold import PendingEffect, Refused
from durafold.log.reading import open_source
from durafold.runtime.front_ends.engine import open_with
from durafold.runtime.front_ends.wiring import Options
from durafold_projections.cli.options import json_option, location_options, resolve_data_dir
from durafold_projections.terminal import plain, to_json


@click.command()
@click.argument("key", required=False)
@json_option
@location_options
def retry(key: str | None, as_json: bool, config_file: str | None, data_dir: str | None) -> None:
    """Run parked and backing-off effects now: all, or those of the instance KEY.

    The request goes into the log, and whichever process has the handlers acts on it.
    """
    location = resolve_data_dir(config_file, data_dir)
    open_source(location).close()  # An engine would create a log that is missing.

    async def resume() -> list[PendingEffect]:
        async with open_with(Options(location, [], every_effect=True, guest=True)) as engine:
            names = list(engine._view.fold.tables)
            if key is not None and not any(
                engine._look(name, key, lambda _, found: found) for name in names
            ):
                raise Refused("unknown_instance", f"no instance in this log has the key {key!r}")
            return await engine.retry(
                key=key, cause=f"retry by pid {os.getpid()}, uid {os.geteuid()}"
            )

    resumed = trio.run(resume)
    if as_json:
        print(to_json({"resumed": resumed}))
        return
    for it in resumed:
        print(plain(f"retrying {it.effect} of {it.machine} {it.key}, which failed: {it.error}"))
    if not resumed:
        print("no effect is parked or waiting to be retried")
