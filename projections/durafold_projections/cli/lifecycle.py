"""`durafold start`, `stop` and `restart`."""

import json
import os

import click

from durafold_projections.cli.options import location_options
from durafold_projections.cli.supervisor import json_option, open_client
from durafold_projections.render.status import process_line


def _verb(verb: str, summary: str) -> click.Command:
    @click.command(verb, help=summary)
    @click.argument("name")
    @location_options
    @json_option
    def command(name: str, config_file: str | None, data_dir: str | None, as_json: bool) -> None:
        # The id makes it safe to ask again when an owner dies over the request.
        row = open_client(config_file, data_dir).ask(verb, name=name, id=os.urandom(16).hex())
        click.echo(json.dumps(row) if as_json else process_line(row))

    return command


start = _verb("start", "Start a process, unless it is running.")
stop = _verb("stop", "Stop a process and all its descendants.")
restart = _verb("restart", "Stop a process, then start it again.")
