"""`--app MODULE:ATTR`: a user's own machines."""

import importlib
import os
import sys
from typing import Any

import click

from durafold import Error, Machine, UsageError
from durafold.core.machine import AnyMachine
from durafold_projections.render.text import plain

app_option = click.option(
    "--app",
    "apps",
    metavar="MODULE:ATTR",
    multiple=True,
    help="Your machine, or list of machines, imported from the current folder.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def load_apps(names: tuple[str, ...]) -> list[AnyMachine]:
    if names:
        sys.dont_write_bytecode = True  # Verbs that only read change nothing on disk.
        sys.path.insert(0, os.getcwd())
    return list(dict.fromkeys(machine for name in names for machine in _load(name)))


def _load(name: str) -> list[AnyMachine]:
    path, _, attribute = name.rpartition(":")
    if not path or not attribute:
        raise UsageError(f"--app {name}: write MODULE:ATTR, such as volume:volume")
    try:
        module = importlib.import_module(path.removesuffix(".py").replace("/", ".").lstrip("."))
    except (Exception, SystemExit) as error:
        cause = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
        raise UsageError(f"--app {name}: importing {path} failed: {cause}") from error
    found = getattr(module, attribute, None)
    machines: list[Any] = list(found) if isinstance(found, (list, tuple)) else [found]
    if not machines or not all(isinstance(machine, Machine) for machine in machines):
        there = [key for key, value in vars(module).items() if isinstance(value, Machine)]
        problem = "is not a machine or a list of machines" if found is not None else "is missing"
        hint = f" Its machines are: {', '.join(there)}" if there else ""
        raise UsageError(f"--app {name}: {attribute} in {path} {problem}.{hint}")
    return machines


def note_unloaded(names: set[str]) -> None:
    if names:
        listed = plain(", ".join(sorted(names)))
        click.echo(f"durafold: not replayed, for want of --app MODULE:ATTR: {listed}", err=True)
