"""`durafold instance list`, `wake`, `park` and `move`."""

import json
import os
import stat
from typing import Any

import click

from durafold import UsageError
from durafold.supervisor.config import file as configs
from durafold_projections.cli.options import json_option, location_options
from durafold_projections.cli.supervisor import open_client
from durafold_projections.status.instances import instance_line


@click.group()
def instance() -> None:
    """Wake, park and move the instances of the config."""


@instance.command("list")
@location_options
@json_option
def list_(config_file: str | None, data_dir: str | None, as_json: bool) -> None:
    """Show each instance and its state. It needs no running supervisor."""
    from durafold.supervisor.instance.status import from_log

    client = open_client(config_file, data_dir)
    readable = not os.path.isdir(client.data_dir) or os.access(client.data_dir, os.X_OK)
    found = from_log(client.data_dir) if readable else client.ask("instance.list")
    if as_json:
        click.echo(json.dumps(found))
    elif rows := found["instances"]:
        width = max(len(row["host"]) for row in rows)
        click.echo("\n".join(instance_line(row, width) for row in rows))
    else:
        click.echo("no instances: `durafold up` applies those of the config", err=True)


@instance.command()
@click.argument("host")
@click.option(
    "--force",
    is_flag=True,
    help="Take it from a supervisor that it has moved to, or that has claimed its replica. "
    "Only if that one is gone for good.",
)
@location_options
@json_option
def wake(
    host: str, force: bool, config_file: str | None, data_dir: str | None, as_json: bool
) -> None:
    """Wake an instance, as a request would, and wait until it is ready."""
    client = open_client(config_file, data_dir)
    _print(client.ask("instance.wake", host=host, force=force), as_json)


@instance.command()
@click.argument("host")
@location_options
@json_option
def park(host: str, config_file: str | None, data_dir: str | None, as_json: bool) -> None:
    """Stop an instance, replicate its last write, and remove its local copy."""
    _print(open_client(config_file, data_dir).ask("instance.park", host=host), as_json)


@instance.command()
@click.argument("host")
@click.option(
    "--to",
    metavar="TARGET",
    help="The other supervisor: its config, its project or data folder, or its control socket.",
)
@click.option("--replace", is_flag=True, help="Discard data of its own that it has at the target.")
@click.option("--cancel", is_flag=True, help="Call off the move that is under way, at either end.")
@location_options
@json_option
def move(
    host: str,
    to: str | None,
    replace: bool,
    cancel: bool,
    config_file: str | None,
    data_dir: str | None,
    as_json: bool,
) -> None:
    """Move an instance and its data to another supervisor, and wait until it is awake there."""
    if cancel == (to is not None):
        raise click.UsageError("give either --to TARGET or --cancel")
    client = open_client(config_file, data_dir)
    if to is None:
        _print(client.ask("instance.cancel", host=host), as_json)
    else:
        # The id makes it safe to ask again when an owner dies over the request.
        arguments = {"host": host, "to": _locate(to), "id": os.urandom(16).hex()}
        _print(client.ask("instance.move", **arguments, replace=replace), as_json)


def _locate(target: str) -> str:
    """The data folder or the socket."""
    if not os.path.exists(target) or not target.isprintable():
        raise UsageError(
            f"--to {target}: there is nothing there. Give the other supervisor's config, folder "
            "or control socket; ssh -L can forward that from another machine"
        )
    if stat.S_ISSOCK(os.stat(target).st_mode):
        return os.path.abspath(target)
    config = os.path.join(target, configs.NAME) if os.path.isdir(target) else target
    return os.path.realpath(configs.find_data_dir(config) if os.path.exists(config) else target)


def _print(row: dict[str, Any], as_json: bool) -> None:
    click.echo(json.dumps(row) if as_json else instance_line(row))
