"""`durafold doctor`."""

import json
import os
from typing import Any

import click

from durafold.daemon import config_file as files
from durafold.daemon import procfile
from durafold.daemon.client import Client
from durafold_projections.cli.options import location_options
from durafold_projections.cli.supervisor import json_option, open_client, require_linux
from durafold_projections.render.containment import doctor_lines


@click.command()
@click.argument("name", required=False)
@location_options
@json_option
def doctor(name: str | None, config_file: str | None, data_dir: str | None, as_json: bool) -> int:
    """Say how processes are contained, and what stands in the way of strict containment.

    The exit status is 1 if the next spawn of any process, or of NAME, would be refused.
    """
    require_linux()
    configured = config_file is not None or os.path.lexists(files.NAME) or bool(procfile.find())
    if configured or data_dir is not None:
        client = open_client(config_file, data_dir)
    else:
        client = Client(files.DEFAULT_DATA_DIR)
    if running := client.has_survivor():
        report = client.ask("preflight", name=name)
    else:
        report = _foresee(client.data_dir, config_file, configured, name)
    report = {"running": running, "kernel": os.uname().release, **report}
    click.echo(json.dumps(report) if as_json else "\n".join(doctor_lines(report)))
    return int(any(row["code"] for row in report["processes"]))


def _foresee(data_dir: str, file: str | None, configured: bool, name: str | None) -> dict[str, Any]:
    from durafold.daemon import config, containment_report
    from durafold.daemon.plan import Plan, Settings

    plan = config.load(file, data_dir).plan if configured else Plan(Settings(), {})
    return containment_report.from_log(plan, data_dir, name)
