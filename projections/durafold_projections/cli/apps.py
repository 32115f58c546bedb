"""`--app MODULE:ATTR`: a user's own machines."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeGuard

import click

from durafold import Error, Handler, Machine, Reaction, UsageError
from durafold.core.machine import AnyMachine
from durafold_projections.cli.options import F
from durafold_projections.terminal import plain

if TYPE_CHECKING:
    from durafold.log.projections.projection import Projection
    from durafold.runtime.front_ends.declaration import Declared
    from durafold_projections.history.replay import History

app_option = click.option(
    "--app",
    "apps",
    metavar="MODULE:ATTR",
    multiple=True,
    help="Your machine, list of machines or declared engine, imported from the current folder.",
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
    return load_listed(names)[0]


def load_reactions(names: tuple[str, ...]) -> list[Reaction]:
    """Those that are listed beside the machines."""
    return [it for it in load_listed(names)[1] if isinstance(it, Reaction)]


def load_listed(names: tuple[str, ...]) -> tuple[list[AnyMachine], list[Any]]:
    """The machines, and the handlers and reactions."""
    listed = list({id(it): it for name in names for it in _listed(name)}.values())
    machines = list(dict.fromkeys(it for it in listed if isinstance(it, Machine)))
    return machines, [it for it in listed if not isinstance(it, Machine)]


def load_declared(names: tuple[str, ...]) -> "Declared[Any] | None":
    for name in names:
        module, _, attribute = import_named("--app", name)
        if _is_declared(found := getattr(module, attribute, None)):
            if len(names) > 1:
                raise UsageError(f"--app {name} is a declared engine: give no other --app with it")
            return found
    return None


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
        module = _import(path.removesuffix(".py").replace("/", ".").lstrip("."))
    except (Exception, SystemExit) as error:
        cause = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
        raise UsageError(f"{option} {name}: importing {path} failed: {cause}") from error
    return module, path, attribute


def _import(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except Exception as error:
        if type(error).__name__ != "AppRegistryNotReady":
            raise
    set_up_django()
    return importlib.import_module(module)


def set_up_django() -> None:
    """As manage.py would, if the environment names a project's settings."""
    if os.environ.get("DJANGO_SETTINGS_MODULE") and importlib.util.find_spec("django"):
        try:
            importlib.import_module("django").setup()
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise UsageError(f"DJANGO_SETTINGS_MODULE: Django can't be set up: {cause}") from error


def _is_declared(found: object) -> "TypeGuard[Declared[Any]]":
    """Without importing the engine, which a verb that only reads has no use for."""
    module = sys.modules.get("durafold.runtime.front_ends.declaration")
    return module is not None and isinstance(found, module.Declared)


def _is_handler(found: object) -> bool:
    return isinstance(found, (Handler, Reaction)) or (
        callable(found) and not isinstance(found, type)
    )


def _listed(name: str) -> list[Any]:
    """The machines, handlers and reactions that it names."""
    module, path, attribute = import_named("--app", name)
    if _is_declared(found := getattr(module, attribute, None)):
        return [*found.machines, *found.handlers]
    if isinstance(found, (Machine, Reaction)):
        return [found]
    listed = list(found) if isinstance(found, (list, tuple)) else []
    if not listed or not all(isinstance(it, Machine) or _is_handler(it) for it in listed):
        there = [key for key, value in vars(module).items() if isinstance(value, Machine)]
        engines = [key for key, value in vars(module).items() if _is_declared(value)]
        problem = "is not a machine or a list of machines" if found is not None else "is missing"
        hint = f" Its machines are: {', '.join(there)}" if there else ""
        hint = f" Its declared engines are: {', '.join(engines)}" if engines else hint
        raise UsageError(f"--app {name}: {attribute} in {path} {problem}.{hint}")
    return listed


def note_unloaded(names: set[str]) -> None:
    if names:
        listed = plain(", ".join(sorted(names)))
        click.echo(f"durafold: not replayed, for want of --app MODULE:ATTR: {listed}", err=True)


def note_unmatched(history: "History", machine: str | None, key: str | None) -> None:
    found = history.unloaded or any(it.instances for it in history.fold.tables.values())
    if not found and (machine, key) != (None, None):
        click.echo(f"durafold: {unmatched(history, machine, key)}", err=True)


def unmatched(history: "History", machine: str | None, key: str | None) -> str:
    named = {"--machine": machine, "--key": key}
    given = " ".join(f"{option} {it}" for option, it in named.items() if it is not None)
    erased = ": it was erased" if history.erasure else ""
    return f"no instance matches {plain(given)} by event {history.fold.seq}{erased}"
