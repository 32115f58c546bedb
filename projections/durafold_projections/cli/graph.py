"""`durafold graph`."""

import click

from durafold import Command, UsageError
from durafold.core.machine import AnyMachine
from durafold.supervisor.builtin import MACHINES
from durafold.testing.survey import MOST_DECISIONS
from durafold_projections.cli.apps import app_option, import_named, load_apps
from durafold_projections.cli.options import json_option, location_options
from durafold_projections.graph import diagram, mermaid_lines
from durafold_projections.terminal import Progress, plain, to_json


@click.command()
@click.argument("machine", required=False)
@click.option(
    "--by",
    metavar="FIELD",
    multiple=True,
    help="Tell stages apart by this field of the state, or by `pending` effects [its phase].",
)
@click.option(
    "--loops/--no-loops",
    default=None,
    help="Draw the events that leave the stage as it is [if there are few].",
)
@click.option(
    "--commands",
    metavar="MODULE:ATTR",
    help="A list of commands to send, in place of guesses at their classes' fields.",
)
@json_option
@app_option
@location_options
def graph(
    machine: str | None,
    by: tuple[str, ...],
    loops: bool | None,
    commands: str | None,
    as_json: bool,
    apps: tuple[str, ...],
    config_file: str | None,
    data_dir: str | None,
) -> None:
    """Print a Mermaid diagram of a machine, found by exploring its code. No log is read.

    MACHINE may be left out if --app gives just one.
    """
    found = _find(machine, load_apps(apps))
    examples = _load_commands(commands, found) if commands else []
    with Progress("exploring", "decisions at most") as progress:
        drawn = diagram(found, by, examples, lambda done: progress(done, MOST_DECISIONS))
    print(to_json(drawn) if as_json else "\n".join(mermaid_lines(drawn, loops)))
    if drawn.unreached:
        names = plain(", ".join(drawn.unreached))
        click.echo(
            f"durafold: no command that was tried led to {names}: give some with --commands",
            err=True,
        )


def _find(name: str | None, apps: list[AnyMachine]) -> AnyMachine:
    if name is None and len(apps) == 1:
        return apps[0]
    known = {it.name: it for it in (*MACHINES, *apps)}
    if name is None or name not in known:
        problem = "name a machine" if name is None else f"there is no machine named {name[:80]!r}"
        raise UsageError(
            f"{problem}: choose from {', '.join(known)}, or give yours with --app MODULE:ATTR"
        )
    return known[name]


def _load_commands(name: str, machine: AnyMachine) -> list[Command]:
    module, path, attribute = import_named("--commands", name)
    commands = getattr(module, attribute, None)
    if not isinstance(commands, (list, tuple)):
        raise UsageError(f"--commands {name}: {attribute} in {path} is not a list of commands")
    for it in commands:
        if type(it) not in machine.commands:
            raise UsageError(f"--commands {name}: {it!r:.200} is not a command of {machine.name}")
    return list(commands)
