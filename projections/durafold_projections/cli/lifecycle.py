"""`durafold start`, `stop`, `restart`, `scale` and `signal`."""

import os

import click

from durafold.supervisor.config.values import Mistake, stop_signal
from durafold_projections.cli import hold_ups
from durafold_projections.cli.options import json_option, location_options
from durafold_projections.cli.supervisor import open_client, print_processes


def _verb(verb: str, summary: str) -> click.Command:
    @click.command(verb, help=summary)
    @click.argument("name")
    @location_options
    @json_option
    def command(name: str, config_file: str | None, data_dir: str | None, as_json: bool) -> None:
        # The id makes it safe to ask again when an owner dies over the request.
        client = open_client(config_file, data_dir)
        with hold_ups.told(client, name):
            result = client.ask(verb, name=name, id=os.urandom(16).hex())
        print_processes(result, as_json)

    return command


start = _verb("start", "Start a process, unless it is running.")
stop = _verb("stop", "Stop a process and all its descendants.")
restart = _verb("restart", "Stop a process, then start it again.")


@click.command()
@click.argument("name")
@click.argument("count", metavar="N", type=click.IntRange(min=0))
@location_options
@json_option
def scale(
    name: str, count: int, config_file: str | None, data_dir: str | None, as_json: bool
) -> None:
    """Run N replicas of a process. Those that stay are left alone."""
    client = open_client(config_file, data_dir)
    print_processes(client.ask("scale", name=name, replicas=count), as_json)


@click.command()
@click.argument("name")
@click.argument("which", metavar="SIGNAL")
@location_options
@json_option
def signal(
    name: str, which: str, config_file: str | None, data_dir: str | None, as_json: bool
) -> None:
    """Send a signal, such as HUP, to a process but not to its descendants."""
    try:
        which = stop_signal(which)
    except Mistake as mistake:
        raise click.BadParameter(str(mistake), param_hint="SIGNAL") from None
    client = open_client(config_file, data_dir)
    print_processes(client.ask("signal", name=name, signal=which, id=os.urandom(16).hex()), as_json)
