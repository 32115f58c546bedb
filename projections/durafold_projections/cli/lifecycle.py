"""`durafold start`, `stop`, `restart`, `scale` and `signal`."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import click

from durafold import Refused, UsageError
from durafold.supervisor.config.values import Mistake, stop_signal
from durafold_projections.cli import hold_ups
from durafold_projections.cli.options import json_option, location_options
from durafold_projections.cli.supervisor import open_client, print_processes

_F = TypeVar("_F", bound=Callable[..., Any])

_names = click.argument("names", metavar="[NAME]...", nargs=-1)


def _all(which: str) -> Callable[[_F], _F]:
    return click.option("--all", "every", is_flag=True, help=f"In place of names: {which}.")


def _ask(
    verb: str,
    names: tuple[str, ...],
    every: bool,
    config_file: str | None,
    data_dir: str | None,
    as_json: bool,
    **arguments: object,
) -> None:
    if bool(names) == every or "" in names:
        raise UsageError(f"give the NAME of each process to {verb}, or else --all")
    name = names[0] if len(names) == 1 else None
    arguments |= {"all": True} if every else {"name": name} if name else {"names": names}
    client = open_client(config_file, data_dir)
    with hold_ups.told(client, *names):
        try:
            # The id makes it safe to ask again when an owner dies over the request.
            result = client.ask(verb, id=os.urandom(16).hex(), **arguments)
        except Refused as refusal:
            if refusal.code != "bad_request" or "unknown field" not in str(refusal):
                raise
            why = f"the running supervisor is too old for this form of `{verb}`"
            raise Refused(refusal.code, f"{why}: `durafold up -d` upgrades it") from None
    if as_json or result.get("processes") != []:
        print_processes(result, as_json)
    else:
        click.echo(f"durafold: there is no process to {verb}", err=True)


@click.command()
@_names
@_all("all that `up` would start or `stop` has stopped. No scheduled task is run now")
@click.option("--later", is_flag=True, help="Resume a task's schedule, and don't run it now.")
@location_options
@json_option
def start(later: bool, **given: Any) -> None:
    """Start processes that are not running. A scheduled task is run now.

    Return when they are ready or, for a task, when it has been executed; `wait` gives its outcome.
    A backoff is cut short.

    Exit with 1 if one can't be executed, does not get ready, or comes after a process that is not
    on its way up. The others still start.
    """
    _ask("start", **(given | {"later": True} if later else given))  # An older owner has no `later`.


@click.command()
@_names
@_all("every process of the config")
@location_options
@json_option
def stop(**given: Any) -> None:
    """Stop processes and all their descendants. A task's schedule is paused.

    They stop in the reverse of their `after` order, and stay stopped until `start` or `down`.
    Return when all are gone, even if one outlives SIGKILL, as it can on a dead network file system.
    Ctrl-C ends the wait, but not the stop.
    """
    _ask("stop", **given)


@click.command()
@_names
@_all("all but the tasks and what is stopped")
@location_options
@json_option
def restart(**given: Any) -> None:
    """Stop processes, then start them again. Replicas take turns.

    They get the config of the last `up`. A scheduled task's runs are stopped, and another begins.
    To restart all replicas at once, use `stop` and then `start`.
    """
    _ask("restart", **given)


@click.command()
@click.argument("name")
@click.argument("count", metavar="N", type=click.IntRange(min=0))
@location_options
@json_option
def scale(
    name: str, count: int, config_file: str | None, data_dir: str | None, as_json: bool
) -> None:
    """Run N replicas of a process. Those that stay are left alone.

    Those with the highest numbers are stopped first. N holds until the config's `replicas` changes,
    or until `down`. It works without `replicas` too. It is refused if a fixed port would run into
    another process's.
    """
    client = open_client(config_file, data_dir)
    print_processes(client.ask("scale", name=name, replicas=count), as_json)


@click.command()
@_names
@click.argument("which", metavar="SIGNAL")
@_all("all that are running")
@location_options
@json_option
def signal(which: str, **given: Any) -> None:
    """Send a signal, such as HUP, to processes but not to their descendants.

    If one of them is not running, none is signalled. A task's schedule stays on.
    """
    try:
        which = stop_signal(which)
    except Mistake as mistake:
        raise click.BadParameter(str(mistake), param_hint="SIGNAL") from None
    _ask("signal", **given, signal=which)
