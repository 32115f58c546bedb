"""What the supervisor's verbs share."""

import json
import os
import sys
from typing import TYPE_CHECKING, Any

import click

from durafold import LogMissing, Refused
from durafold.supervisor.config.file import find_control_path
from durafold_projections.cli.options import resolve_data_dir
from durafold_projections.status.text import process_line, status_lines
from durafold_projections.terminal import plain, wants_colour

if TYPE_CHECKING:
    from durafold.supervisor.config.loading import Strictness
    from durafold.supervisor.config.plan import Config, Service
    from durafold.supervisor.control.client import Client


def require_linux() -> None:
    if not sys.platform.startswith("linux"):
        raise Refused("unsupported_platform", "the supervisor runs only on Linux")


def open_client(config_file: str | None, data_dir: str | None) -> "Client":
    require_linux()
    from durafold.supervisor.control.client import Client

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


def load_config(
    config_file: str | None, data_dir: str | None, strict: "Strictness" = "none"
) -> "Config":
    require_linux()
    from durafold.supervisor.config import loading as config
    from durafold.supervisor.control.client import Client

    given = None if data_dir is None else Client(resolve_data_dir(config_file, data_dir)).data_dir
    return config.load(config_file, given, strict)


def service_named(config: "Config", name: str) -> "Service":
    """`name` may be that of a replica, or the host of an instance."""
    from durafold.supervisor.config.plan import Service
    from durafold.supervisor.instance import added
    from durafold.supervisor.instance.plan import canonical
    from durafold.supervisor.process.rules import family
    from durafold.supervisor.spelling import nearest

    services = config.plan.services
    if service := services.get(family.split(family.plain(name))[0]):
        return service
    host, instances = canonical(name.removeprefix("instance@")), config.plan.instances
    if it := instances.hosts.get(host) or added.from_log(instances, config.data_dir).get(host):
        return Service(it.spec, it.policy, it.errands)
    advice = f". Did you mean {near!r}?" if (near := nearest(name, services)) else ""
    raise Refused("unknown_process", f"the config has no process named {name[:200]!r}{advice}")


def print_status(status: dict[str, Any], as_json: bool) -> None:
    if as_json:
        click.echo(json.dumps(status))
    else:
        click.echo("\n".join(status_lines(status, wants_colour())))


def note_other_version(status: dict[str, Any]) -> None:
    """Installing a version does not yet make the supervisor run it."""
    from durafold.supervisor.owner.runtimes.files import version

    running = status["owner"] and (status.get("runtime") or {}).get("version")
    if running and (own := version()) not in (None, running):
        note = f"the supervisor runs version {running}: `durafold up -d` moves it to {own}"
        click.echo(plain(f"durafold: {note}"), err=True)


def print_processes(result: dict[str, Any], as_json: bool) -> None:
    """One process, or several under `processes`."""
    rows = result.get("processes", [result])
    click.echo(json.dumps(result) if as_json else "\n".join(map(process_line, rows)))
