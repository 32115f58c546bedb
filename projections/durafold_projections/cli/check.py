"""`durafold check`."""

import click

from durafold import Refused
from durafold.supervisor.config import obstacles
from durafold.supervisor.config.file import ConfigError
from durafold.supervisor.config.plan import Config
from durafold.supervisor.instance import added
from durafold.words.amounts import counted
from durafold_projections.cli.options import json_option, location_options
from durafold_projections.cli.supervisor import load_config
from durafold_projections.terminal import painter, plain, to_json, wants_colour


@click.command()
@click.option("--strict", is_flag=True, help="Exit with 1 if there is a warning.")
@location_options
@json_option
def check(strict: bool, config_file: str | None, data_dir: str | None, as_json: bool) -> int:
    """Check the config as `up` would, and start nothing; exit 2 on a mistake.

    Programs, folders and users that this machine lacks are warnings.

    The program of a shell command is checked only if the command is a single program with its
    arguments.
    """
    try:
        checked = load_config(config_file, data_dir, strict="all")
        whole = _with_added(checked)
    except ConfigError as error:
        if as_json:
            print(to_json({"ok": False, "mistakes": mistakes(error), "warnings": []}))
        raise
    services, hosts = checked.plan.services, list(checked.plan.instances.hosts)
    warnings = [*whole.warnings, *obstacles.obstacles(whole.plan)]
    ok = not (strict and warnings)
    if as_json:
        found = {"data_dir": checked.data_dir, "processes": list(services), "instances": hosts}
        print(to_json({"ok": ok, "mistakes": [], "warnings": warnings, **found}))
        return int(not ok)
    paint = painter(wants_colour())
    for warning in warnings:
        print(f"{paint('warning', 'yellow')}: {plain(warning)}")
    count = checked.plan.process_count
    also = f", {counted(len(hosts), 'instance')}" if hosts else ""
    print(f"the config is valid: {counted(count, 'process', 'processes')}{also}")
    return int(not ok)


def _with_added(checked: Config) -> Config:
    try:
        return added.included(checked)
    except Refused as refusal:
        raise ConfigError(str(refusal)) from None


def mistakes(error: ConfigError) -> list[str]:
    """Without the line that counts them."""
    lines = str(error).split("\n")
    return lines[1:] if lines[0].startswith("the config has ") else lines
