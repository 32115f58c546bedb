"""`durafold status`."""

import json
import os
from typing import Any

import click
import msgspec

from durafold import Error, LogMissing
from durafold.log.location import is_url
from durafold.supervisor import layout
from durafold_projections.cli.options import json_option, location_options
from durafold_projections.cli.supervisor import note_other_version, open_client
from durafold_projections.status.text import status_lines
from durafold_projections.terminal import plain, wants_colour


@click.command()
@location_options
@json_option
def status(config_file: str | None, data_dir: str | None, as_json: bool) -> None:
    """Show the supervisor and its processes, and what a change of code holds up."""
    if data_dir and is_url(data_dir):
        from durafold.supervisor.status import from_database

        location, report = data_dir, from_database(data_dir)
    else:
        client = open_client(config_file, data_dir)
        location, report = client.data_dir, client.status()
    lines = status_lines(report, wants_colour())
    stranded = report.pop("instances_stranded", None)
    report |= {"stranded": [], "waiting": [], "revisions": []}
    if stranded != 0:  # An owner's word that there is none spares a third of this verb's time.
        try:
            _add_rollout(location, report, lines)
        except LogMissing:
            pass
        except (Error, OSError) as error:
            if not report["owner"]:
                raise
            if stranded:  # An owner also answers users who may not read its log.
                note = f"instances are stranded ({stranded:,}), and can't be named: {error}"
                click.echo(plain(f"durafold: {note}"), err=True)
    click.echo(json.dumps(report) if as_json else "\n".join(lines))
    note_other_version(report)


def _add_rollout(location: str, report: dict[str, Any], lines: list[str]) -> None:
    from durafold.log.reading import open_source
    from durafold.log.revisions import FIRST
    from durafold.log.table.schema import STRANDED
    from durafold_projections.history.stored import UNSETTLED, Present, flagged
    from durafold_projections.rollout.report import survey, unsettled
    from durafold_projections.rollout.text import rollout_lines

    source = open_source(location)
    revisions = source.read_revisions().revisions
    machines = sorted({it.machine for it in revisions})
    if not report["owner"] and os.path.exists(os.path.join(location, layout.EPOCH)):
        # A supervisor's code is at hand, and tells also what no owner has recorded.
        from durafold.log.restore import restore
        from durafold.supervisor.builtin import MACHINES

        rollout = survey(source, unsettled(restore(source, MACHINES, strands=True)[0]))
    elif machines:  # Only one that has a revision can be held up, and wait only if it has several.
        flags = UNSETTLED if any(it.number > FIRST for it in revisions) else STRANDED
        rollout = Present(source, machines).read(lambda it: survey(source, flagged(it, flags)))
    else:
        rollout = survey(source, ())
    report |= msgspec.to_builtins(rollout)
    if machines and "owner" not in machines and not (report["owner"] or report["guardian"]):
        lines[0] = plain(f"a log without a supervisor, of {', '.join(machines)}")
    if held_up := list(rollout_lines(rollout)):
        lines += ["", *held_up]
