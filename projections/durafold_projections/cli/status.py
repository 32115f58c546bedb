"""`durafold status`."""

import json
from typing import Any

import click
import msgspec

from durafold import Error, LogMissing
from durafold.log.location import is_url
from durafold.log.reading import open_source
from durafold_projections.cli.options import json_option, location_options
from durafold_projections.cli.supervisor import note_other_version, open_client
from durafold_projections.render.rollout import rollout_lines
from durafold_projections.render.status import status_lines
from durafold_projections.render.text import plain, wants_colour
from durafold_projections.views.rollout import Rollout, survey
from durafold_projections.views.stored import fold_without_states


@click.command()
@location_options
@json_option
def status(config_file: str | None, data_dir: str | None, as_json: bool) -> None:
    """Show the supervisor and its processes, and what a change of code holds up."""
    if data_dir and is_url(data_dir):
        from durafold.daemon.status import database as database_status

        location, report = data_dir, database_status.describe(data_dir)
    else:
        client = open_client(config_file, data_dir)
        location, report = client.data_dir, client.status()
    machines, rollout = _survey(location, report)
    if as_json:
        click.echo(json.dumps(report | msgspec.to_builtins(rollout)))
    else:
        lines = status_lines(report, wants_colour())
        if machines and "owner" not in machines and not (report["owner"] or report["guardian"]):
            lines[0] = plain(f"a log without a supervisor, of {', '.join(machines)}")
        held_up = list(rollout_lines(rollout))
        click.echo("\n".join([*lines, *[""] * bool(held_up), *held_up]))
    note_other_version(report)


def _survey(location: str, report: dict[str, Any]) -> tuple[list[str], Rollout]:
    """Of the machines that have a revision: only their instances can be held up."""
    try:
        source = open_source(location)
        machines = sorted({it.machine for it in source.read_revisions().revisions})
        return machines, survey(source, fold_without_states(source, machines))
    except LogMissing:
        return [], Rollout()
    except (Error, OSError):
        if not report["owner"]:
            raise
        # An owner also answers users who may not read its log, and commands older than that log.
        return [], Rollout()
