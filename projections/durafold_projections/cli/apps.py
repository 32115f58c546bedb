"""`--app MODULE:ATTR`: a user's own machines."""

import importlib
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

import click

from durafold import Error, Machine, Reaction, UsageError
from durafold.core.machine import AnyMachine
from durafold_projections.cli.options import F
from durafold_projections.terminal import plain

if TYPE_CHECKING:
    from durafold.log.projections.projection import Projection
    from durafold_projections.history.replay import History

app_option = click.option(
    "--app",
    "apps",
    metavar="MODULE:ATTR",
    multiple=True,
    help="Your machine, or list of machines, imported from the current folder.",
)
spare_app_option = click.option("--app", multiple=True, hidden=True, expose_value=False)
"""For a verb that needs no machine's code, so that one set of options serves for a whole log."""


def projection_option(does: str) -> Callable[[F], F]:
    return click.option(
        "--projection",
        "projection_name",
        metavar="NAME",
        help=f"{does}: processes, boxes, releases, owners, cleanups, effects, timers, or "
        "MODULE:ATTR for your own.",
    )


def load_apps(names: tuple[str, ...]) -> list[AnyMachine]:
    return list(dict.fromkeys(machine for name in names for machine in _load(name)))


def load_reactions(names: tuple[str, ...]) -> list[Reaction]:
    """Those that are listed beside the machines."""
    named = (import_named("--app", name) for name in names)
    listed = (it for module, _, name in named for it in _as_list(getattr(module, name, None)))
    return [it for it in listed if isinstance(it, Reaction)]


def load_projection(name: str) -> "Projection[Any]":
    from durafold.log.projections.projection import Projection

    if ":" not in name:
        from durafold.projections.built_in import BUILT_IN

        if name not in BUILT_IN:
            raise UsageError(
                f"--projection {name}: give MODULE:ATTR, or one of {', '.join(BUILT_IN)}"
            )
        return BUILT_IN[name]
    module, path, attribute = import_named("--projection", name)
    found = getattr(module, attribute, None)
    if not isinstance(found, Projection):
        there = [key for key, value in vars(module).items() if isinstance(value, Projection)]
        problem = "is not a projection" if found is not None else "is missing"
        hint = f" Its projections are: {', '.join(there)}" if there else ""
        raise UsageError(f"--projection {name}: {attribute} in {path} {problem}.{hint}")
    return found


def import_named(option: str, name: str) -> tuple[ModuleType, str, str]:
    path, _, attribute = name.rpartition(":")
    if not path or not attribute:
        raise UsageError(f"{option} {name}: write MODULE:ATTR, such as volume:volume")
    sys.dont_write_bytecode = True  # Verbs that only read change nothing on disk.
    if sys.path[:1] != [os.getcwd()]:
        sys.path.insert(0, os.getcwd())
    try:
        module = importlib.import_module(path.removesuffix(".py").replace("/", ".").lstrip("."))
    except (Exception, SystemExit) as error:
        cause = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
        raise UsageError(f"{option} {name}: importing {path} failed: {cause}") from error
    return module, path, attribute


def _as_list(found: object) -> list[Any]:
    return list(found) if isinstance(found, (list, tuple)) else [found]


def _load(name: str) -> list[AnyMachine]:
    module, path, attribute = import_named("--app", name)
    listed = _as_list(found := getattr(module, attribute, None))
    if not listed or not all(isinstance(it, (Machine, Reaction)) for it in listed):
        there = [key for key, value in vars(module).items() if isinstance(value, Machine)]
        problem = "is not a machine or a list of machines" if found is not None else "is missing"
        hint = f" Its machines are: {', '.join(there)}" if there else ""
        raise UsageError(f"--app {name}: {attribute} in {path} {problem}.{hint}")
    return [it for it in listed if isinstance(it, Machine)]


def note_unloaded(names: set[str]) -> None:
    if names:
        listed = plain(", ".join(sorted(names)))
        click.echo(f"durafold: not replayed, for want of --app MODULE:ATTR: {listed}", err=True)


def note_unmatched(history: "History", machine: str | None, key: str | None) -> None:
    found = history.unloaded or any(it.instances for it in history.fold.tables.values())
    if not found and (machine, key) != (None, None):
        named = {"--machine": machine, "--key": key}
        given = " ".join(f"{option} {it}" for option, it in named.items() if it is not None)
        note = f"no instance matches {plain(given)} by event {history.fold.seq}"
        erased = ": it was erased" if history.erasure else ""
        click.echo(f"durafold: {note}{erased}", err=True)
