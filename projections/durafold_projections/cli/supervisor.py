"""What the supervisor's verbs share."""

import json
import os
import sys
from typing import TYPE_CHECKING, Any

import click

from durafold import LogMissing, Refused
from durafold.daemon.config_file import find_control_path
from durafold_projections.cli.options import resolve_data_dir
from durafold_projections.render.status import status_lines
from durafold_projections.render.text import wants_colour

if TYPE_CHECKING:
    from durafold.daemon.client import Client

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def require_linux() -> None:
    if not sys.platform.startswith("linux"):
        raise Refused("unsupported_system", "the supervisor runs only on Linux")


def open_client(config_file: str | None, data_dir: str | None) -> "Client":
    require_linux()
    from durafold.daemon.client import Client

    client = Client(resolve_data_dir(config_file, data_dir))
    if data_dir is not None and not os.path.isdir(client.data_dir):
        raise LogMissing(f"there is no data folder at {data_dir}")
    if (
        data_dir is None
        and os.path.isdir(client.data_dir)
        and not os.access(client.data_dir, os.X_OK)
    ):
        return Client(client.data_dir, find_control_path(config_file))
    return client


def print_status(status: dict[str, Any], as_json: bool) -> None:
    if as_json:
        click.echo(json.dumps(status))
    else:
        click.echo("\n".join(status_lines(status, wants_colour())))
