"""The options with which every verb is told where to work."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from durafold import UsageError
from durafold.supervisor.config import values
from durafold.supervisor.config.file import find_data_dir

F = TypeVar("F", bound=Callable[..., Any])

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def location_options(function: F) -> F:
    """Adds the parameters `config_file` and `data_dir`."""
    data_dir = click.option(
        "--data-dir", metavar="DIR_OR_URL", help="The data folder, in place of the config's."
    )
    config_file = click.option(
        "-c", "--config", "config_file", metavar="FILE", help="The config [durafold.toml]."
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
    return find_data_dir(config_file) if data_dir is None else data_dir
