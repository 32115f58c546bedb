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

# Heading -> verb -> its module and its summary. The module is one of this package, and has a click
# command of the verb's name, perhaps with a _ after. The summaries are here so that `--help` loads
# no verb. One of at most 64 characters fits an 80-column terminal.
_GROUPS = {
    "Run processes": {
        "up": ("up", "Start the config's processes, or some, or apply its changes."),
        "down": ("up", "Stop every process, then the supervisor."),
        "start": ("lifecycle", "Start processes that are not running."),
        "stop": ("lifecycle", "Stop processes and all their descendants."),
        "restart": ("lifecycle", "Stop processes, then start them again."),
        "scale": ("lifecycle", "Run N replicas of a process."),
        "signal": ("lifecycle", "Send a signal, such as HUP, to a process."),
        "wait": ("wait", "Wait until processes are ready, or have exited."),
        "run": ("run", "Run a command here, in a process's environment and release."),
        "adopt": ("adopt", "Supervise a live process without restarting it."),
    },
    "See what is going on": {
        "status": ("status", "Show the supervisor and its processes."),
        "logs": ("logs", "Print or follow the processes' output."),
        "runs": ("runs", "List a scheduled task's runs, or print one's output."),
        "top": ("top", "Watch processes, trouble and pending work."),
        "why": ("why", "Say how something came to be as it is."),
        "doctor": ("doctor", "Examine the system, the config, the log and the supervisor."),
        "alert": ("alert", "Send a test message through the config's alerts."),
        "metrics": ("metrics", "Print metrics in Prometheus's format, or serve them."),
    },
    "Deploy and host": {
        "deploy": ("deploy", "Start a release, and switch to it once it is ready."),
        "rollback": ("deploy", "Go back to an earlier release."),
        "maintenance": ("maintenance", "Answer requests with a 503 page, or stop doing so."),
        "instance": ("instance", "Manage instances, which sleep while they are idle."),
        "job": ("job", "Run a typed job: files and processes in a workspace."),
        "box": ("box", "Keep one Boat sandbox for each owner."),
    },
    "Set up": {
        "init": ("init", "Write a config from a supervisord.conf or a Procfile."),
        "check": ("check", "Check the config, and start nothing."),
        "env": ("env", "List the variables that a process's env file overrides."),
        "systemd": ("systemd", "Print a systemd unit that runs this config."),
        "completion": ("completion", "Print a shell's completion script."),
        "demo": ("demo", "Kill durafold in a scratch folder, and see what survives."),
    },
    "Look into any log": {
        "tail": ("tail", "Print or follow the log's events."),
        "list": ("listing", "List a page of a machine's instances."),
        "replay": ("replay", "Rebuild states from the events, and print them."),
        "diff": ("diff", "Compare the states at two points of the log."),
        "graph": ("graph", "Print a Mermaid diagram of a machine or a flow."),
    },
    "Run your own machines": {
        "worker": ("worker", "Run your handlers, timers and reactions."),
        "send": ("send", "Send a command to an instance of your machine."),
        "retry": ("retry", "Run parked and backing-off effects now."),
        "settle": ("settle", "Decide on effects that a change of code left in doubt."),
    },
    "Look after a log": {
        "verify": ("verify", "Check every checksum, and try new code on the log."),
        "repair": ("repair", "Drop everything from the first damage on, keeping a copy."),
        "compact": ("compact", "Fold old events into a snapshot, and delete them for good."),
        "erase": ("erase", "Take instances out of the log for good."),
        "reclaim": ("reclaim", "Release what a vanished host holds in PostgreSQL."),
        "export": ("export", "Write the whole log as JSON lines."),
        "import": ("export", "Fill an empty log from what `export` wrote."),
    },
}
VERBS = {verb: module for verbs in _GROUPS.values() for verb, (module, _) in verbs.items()}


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

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, VERBS))
        for heading, verbs in _GROUPS.items():
            with formatter.section(heading):
                formatter.write_dl([(verb.ljust(width), it[1]) for verb, it in verbs.items()])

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
    """Supervise processes from an fsynced event log, and look into any durafold log.

    `durafold COMMAND --help` has a command's arguments and options.
    """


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
