"""The entry point: finds the verb, loads only that, and turns errors into exit statuses."""

import atexit
import contextlib
import gc
import importlib
import io
import os
import signal
import sys
from typing import NoReturn

import click

from durafold import CorruptLog, DefinitionError, Error, UsageError
from durafold.supervisor.spelling import nearest
from durafold_projections.cli.errors import errors_as_json, wants_json, without_passwords
from durafold_projections.terminal import plain, spell_out_what_stdout_lacks

# Verb -> the module of this package that has a click command of that name, perhaps with a _ after.
VERBS = {
    "up": "up",
    "down": "up",
    "start": "lifecycle",
    "stop": "lifecycle",
    "restart": "lifecycle",
    "scale": "lifecycle",
    "signal": "lifecycle",
    "wait": "wait",
    "deploy": "deploy",
    "rollback": "deploy",
    "adopt": "adopt",
    "env": "env",
    "status": "status",
    "logs": "logs",
    "demo": "demo",
    "list": "listing",
    "tail": "tail",
    "replay": "replay",
    "diff": "diff",
    "why": "why",
    "graph": "graph",
    "retry": "retry",
    "settle": "settle",
    "reclaim": "reclaim",
    "erase": "erase",
    "verify": "verify",
    "repair": "repair",
    "compact": "compact",
    "box": "box",
    "instance": "instance",
    "job": "job",
    "doctor": "doctor",
    "check": "check",
    "top": "top",
    "metrics": "metrics",
    "send": "send",
    "worker": "worker",
    "export": "export",
    "import": "export",
    "systemd": "systemd",
    "completion": "completion",
}


class _Verbs(click.Group):
    def invoke(self, ctx: click.Context) -> object:
        try:
            with errors_as_json() if wants_json(ctx.args) else contextlib.nullcontext():
                status = super().invoke(ctx)
            sys.stdout.flush()
        except BrokenPipeError:  # Here, because click would turn it into a failure.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 0
        return status

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(VERBS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in VERBS:
            near = nearest(cmd_name, VERBS)
            if near and not ctx.resilient_parsing:
                ctx.fail(f"No such command {cmd_name!r}. Did you mean {near!r}?")
            return None
        module = importlib.import_module(f"{__package__}.{VERBS[cmd_name]}")
        command: click.Command = getattr(module, f"{cmd_name}_", None) or getattr(module, cmd_name)
        if ctx.resilient_parsing:
            from durafold_projections.cli.completion import equip

            equip(command)
        return command


@click.group(cls=_Verbs, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="durafold")
def durafold() -> None:
    """Supervise processes from an fsynced event log, and look into any durafold log."""


def _exit_status(error: Error) -> int:
    if isinstance(error, CorruptLog):
        return 3
    return 2 if isinstance(error, (UsageError, DefinitionError)) else 1


def _fail(message: str, status: int) -> NoReturn:
    message = without_passwords(message, sys.argv)
    click.echo("durafold: " + "\n".join(map(plain, message.split("\n"))), err=True)
    sys.exit(status)


def _replace_closed_streams() -> None:
    """Else the next file to be opened would take a closed one's descriptor."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
            os.set_inheritable(getattr(sys, name).fileno(), True)


def main() -> None:
    # Searching the imported modules for garbage, over and over and again at exit, is a third of
    # the time of a short verb.
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)
    _replace_closed_streams()
    spell_out_what_stdout_lacks()
    if os.getpid() == 1:
        from durafold.os import init

        init.split()
    try:
        status = durafold.main(prog_name="durafold", standalone_mode=False)
    except click.ClickException as error:
        error.show(said := io.StringIO())
        click.echo(without_passwords(said.getvalue(), sys.argv), err=True, nl=False)
        status = error.exit_code
    except (click.Abort, KeyboardInterrupt):
        status = 128 + signal.SIGINT
    except Error as error:
        _fail(str(error), _exit_status(error))
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error), 1)
    sys.exit(status if isinstance(status, int) else 0)
