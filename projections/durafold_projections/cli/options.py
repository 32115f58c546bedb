"""The options with which every verb is told where to work."""

import os
import shlex
from collections.abc import Callable
from typing import Any, TypeVar

import click

from durafold import UsageError
from durafold.supervisor.config import values
from durafold.supervisor.config.file import NAME, find_data_dir, locate

F = TypeVar("F", bound=Callable[..., Any])

_CHANGE_ANY_LOG = ("send", "worker", "settle", "reclaim", "erase", "repair", "compact", "import")

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def location_options(function: F) -> F:
    """Adds the parameters `config_file` and `data_dir`."""
    data_dir = click.option(
        "--data-dir", metavar="DIR_OR_URL", help="The data folder, in place of the config's."
    )
    config_file = click.option(
        "-c",
        "--config",
        "config_file",
        metavar="FILE",
        help="The config [the nearest durafold.toml].",
    )
    return config_file(data_dir(function))


def seconds(text: str) -> float:
    """The `type` of an option that takes a duration as the config does, or a bare number."""
    try:
        value = values.duration(f"{text}s" if text[-1:].isdecimal() else text)
    except values.Mistake as mistake:
        raise click.BadParameter(str(mistake)) from None
    return int(value) if value.is_integer() else value


def resolve_data_dir(config_file: str | None, data_dir: str | None) -> str:
    """Mistakes in the rest of the config don't matter here."""
    if data_dir == "" or config_file == "":
        raise UsageError(f"{'--data-dir' if data_dir == '' else '--config'} is empty: give a path")
    if data_dir is not None:
        return data_dir
    found = find_data_dir(config_file)
    if config_file is None and os.path.dirname(file := locate()) and _may_mean_another_log(found):
        raise UsageError(
            f"there is no {NAME} here: name the log with --data-dir DIR, "
            f"or give -c {shlex.quote(file)} for that of the config above"
        )
    return found


def _may_mean_another_log(data_dir: str) -> bool:
    """Than that of a config further up: a program's own log is often kept below a supervisor's."""
    if (ctx := click.get_current_context(silent=True)) is None:
        return False
    if ctx.params.get("apps") or ctx.find_root().invoked_subcommand in _CHANGE_ANY_LOG:
        return True
    is_in_a_log = os.path.exists("log/watermark")
    return is_in_a_log and os.path.realpath(data_dir) != os.getcwd()
