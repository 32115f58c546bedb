"""`durafold up` and `down`."""

import os
from functools import partial
from typing import Any

import click

from durafold.supervisor.config import procfile
from durafold.supervisor.config.plan import Plan
from durafold.supervisor.control.client import Client
from durafold.supervisor.instance import added
from durafold.supervisor.output import streams
from durafold.supervisor.owner import data_folder, inheriting
from durafold.supervisor.owner.up_down import Switch
from durafold.supervisor.process import colours
from durafold.supervisor.release import choosing
from durafold_projections.cli import hold_ups
from durafold_projections.cli.hosting import Host
from durafold_projections.cli.options import json_option, location_options
from durafold_projections.cli.screen import say
from durafold_projections.cli.supervisor import load_config, open_client, print_status
from durafold_projections.doctor.containment import unenforced_lines
from durafold_projections.terminal import wants_colour


@click.command()
@click.argument("names", metavar="[NAME]...", nargs=-1)
@click.option("-d", "--detach", is_flag=True, help="Return once it is up.")
@click.option(
    "--update-env",
    is_flag=True,
    help="Give processes this shell's variables, umask and limits, from their next start.",
)
@location_options
@json_option
def up(
    names: tuple[str, ...],
    detach: bool,
    update_env: bool,
    config_file: str | None,
    data_dir: str | None,
    as_json: bool,
) -> int:
    """Start the config's processes, or apply its changes.

    With NAMEs, start only those and what they come after.

    Without -d, follow their output and exits. Ctrl-C then stops the supervisor, if this began it.

    SIGTERM and a hangup stop it too, but it then remembers `stop` and `scale`. A second Ctrl-C ends
    the wait, and the supervisor goes down by itself. If this is killed, the supervisor runs on. To
    watch one without applying the config, use `logs -f`.

    With -d, wait up to 10 s for the processes to be executed, but not for probes or tasks. One that
    can't start is only a warning.

    A NAME starts even if you had stopped it or it has `autostart = false`. A task that has
    succeeded is not run again, and a scheduled one only gets its schedule. The others that are not
    running stay stopped until `start`, a deploy, or an `up` without names.
    """
    checked = load_config(config_file, data_dir)
    if config_file is None and os.path.dirname(file := procfile.chosen(None)):
        say(f"using {file}")
    choosing.require_known(checked.plan, names)
    for warning in added.included(checked).warnings:
        say(warning)
    client = Client(checked.data_dir)
    host = Host(client, checked.plan, detach)
    # Only a supervisor that ends with this terminal. One that runs keeps what it hands down.
    if not (detach or host.is_manager or client.has_survivor()) and wants_colour():
        os.environ.setdefault(colours.SWITCH, "1")
    notice = inheriting.Notice(client.data_dir, update_env)
    report = partial(_report, client, checked.plan, notice, as_json=as_json)
    if detach:
        report(Switch(client).up(checked.plan, notice.given, only=names))
        return 0
    from durafold_projections.cli.foreground import Foreground

    return Foreground(client, checked.plan, host, names).run(notice.given, report)


def _report(
    client: Client, plan: Plan, notice: inheriting.Notice, status: dict[str, Any], as_json: bool
) -> None:
    print_status(status, as_json)
    for line in notice.lines():
        say(line)
    if exposure := data_folder.exposure(client.data_dir):
        say(exposure)
    for row in status["processes"]:
        if row["error"] and not row["name"].startswith("job@"):
            why = streams.why_not_started(client.data_dir, row["key"], row["generation"])
            say(f"{row['name']} did not start: {why or row['error']}")
    if any(service.spec.limits for service in plan.services.values()):
        for line in unenforced_lines(client.ask("preflight")):
            say(line)


@click.command()
@location_options
def down(config_file: str | None, data_dir: str | None) -> None:
    """Stop every process, then the supervisor.

    Return when all are gone, even if the owner and the guardian were dead. If the supervisor was
    up, what `stop` and `scale` set is forgotten.
    """
    client = open_client(config_file, data_dir)
    with hold_ups.told(client):
        was_up = Switch(client).down()
    click.echo("durafold is down" if was_up else "durafold was down already")
