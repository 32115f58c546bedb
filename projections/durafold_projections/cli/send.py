"""`durafold send`."""

import os
import sys
from collections.abc import Iterable
from typing import Any, TypeVar

import click
import msgspec
import trio

from durafold import Command, LogMissing, PendingEffect, Receipt, UsageError
from durafold.core import limits, models
from durafold.core.machine import AnyMachine
from durafold.flows import Cancel, Flow, Start
from durafold.log.reading import open_source
from durafold.os.text import decode
from durafold.runtime.front_ends.arguments import check_name
from durafold.runtime.front_ends.engine import open_with
from durafold.runtime.front_ends.wiring import Options
from durafold.supervisor.builtin import MACHINES
from durafold.supervisor.spelling import nearest
from durafold_projections.cli.apps import app_option, load_apps
from durafold_projections.cli.options import json_option, location_options, resolve_data_dir
from durafold_projections.history.selecting import latest
from durafold_projections.history.text import receipt_json, receipt_lines
from durafold_projections.top.vitals import is_supervisors

T = TypeVar("T")


@click.command()
@click.argument("machine")
@click.argument("key")
@click.argument("command")
@click.argument("fields", metavar="[JSON]", default="{}")
@click.option("--command-id", metavar="ID", help="A repeat with this id does nothing new.")
@click.option(
    "--expected-version",
    type=click.IntRange(0),
    metavar="N",
    help="Refuse unless the instance has had exactly N events.",
)
@click.option("--create", is_flag=True, help="Start a new log if there is none.")
@json_option
@app_option
@location_options
def send(
    machine: str,
    key: str,
    command: str,
    fields: str,
    command_id: str | None,
    expected_version: int | None,
    create: bool,
    as_json: bool,
    apps: tuple[str, ...],
    config_file: str | None,
    data_dir: str | None,
) -> None:
    """Send a command to an instance of your machine.

    JSON has the command's fields; - reads it from standard input. The effects that it makes
    pending are run by whichever process has the handlers. A flow takes `start`, with its
    arguments as JSON, `cancel`, and its messages.

    It exits 1 on a refusal, and 2 for a wrong name or field. The built-in machines take commands
    only through their own verbs, and it adds no machine to a supervisor's log.
    """
    chosen = _machine_named(machine, load_apps(apps))
    if isinstance(chosen, Flow):
        value = _command_for_flow(chosen, command, fields)
    else:
        value = _decode(_command_named(chosen, command), fields)
    check_name("a key", key)
    location = resolve_data_dir(config_file, data_dir)
    try:
        source = open_source(location)
    except LogMissing as missing:
        if not create:
            raise LogMissing(f"{missing}: check --data-dir, or give --create") from None
    else:
        if is_supervisors(location) and not latest(source, 1, chosen.name):
            raise UsageError(  # A forgotten --data-dir, which would stop its compaction for good.
                f"{location} is the supervisor's data folder, and has no {chosen.name} in it: "
                "give --data-dir the folder that your program opens"
            )

    async def commit() -> tuple[Receipt[Any], list[PendingEffect]]:
        async with open_with(Options(location, [chosen], run_effects=False, guest=True)) as engine:
            receipt = await engine.send(
                chosen,
                key,
                value,
                command_id=command_id,
                expected_version=expected_version,
                cause=f"send by pid {os.getpid()}, uid {os.geteuid()}",
            )
            return receipt, engine.pending_effects(chosen, key)

    receipt, pending = trio.run(commit)
    if as_json:
        print(receipt_json(receipt, pending))
    else:
        print("\n".join(receipt_lines(chosen.name, key, receipt, pending)))


def _machine_named(name: str, machines: list[AnyMachine]) -> AnyMachine:
    by_name = {machine.name: machine for machine in machines if machine not in MACHINES}
    if name in by_name:
        return by_name[name]
    if any(machine.name == name for machine in MACHINES):
        raise UsageError(
            f"{name} is a built-in machine, which has verbs of its own: see `durafold --help`. "
            "For a machine of yours with that name, give --app MODULE:ATTR"
        )
    if not by_name:
        raise UsageError("send needs the machine's code: give --app MODULE:ATTR")
    raise UsageError(f"--app has no machine named {name[:200]!r}. {_advice(name, by_name)}")


def _command_named(machine: AnyMachine, name: str) -> type[Command]:
    stored = {cls.__stored_name__: cls for cls in machine.commands}
    if found := ({cls.__name__: cls for cls in machine.commands} | stored).get(name):
        return found
    raise UsageError(f"{machine.name} has no command {name[:200]!r}. {_advice(name, stored)}")


def _command_for_flow(flow: Flow[..., Any, Any], name: str, fields: str) -> Command:
    """Its other commands are the engine's, and would forge the result of a step."""
    messages = {it.__stored_name__: it for it in flow.receives}
    if cls := ({it.__name__: it for it in flow.receives} | messages).get(name):
        return _decode(cls, fields)
    if name in ("start", "Start", Start.__stored_name__):
        arguments = _decode(flow._types._struct, fields, f"start of {flow.name}")
        return Start(flow.name, flow._types.arguments.write(arguments))
    if name in ("cancel", "Cancel", Cancel.__stored_name__):
        return _decode(Cancel, fields)
    known = ["start", "cancel", *messages]
    raise UsageError(f"{flow.name} has no command {name[:200]!r}. {_advice(name, known)}")


def _advice(name: str, known: Iterable[str]) -> str:
    near = nearest(name, known)
    return f"Did you mean {near!r}?" if near else f"It has: {', '.join(known)}"


def _decode(cls: type[T], fields: str, title: str = "") -> T:
    title = title or cls.__name__
    data = sys.stdin.buffer.read(limits.EVENT_BYTES + 1) if fields == "-" else os.fsencode(fields)
    if len(data) > limits.EVENT_BYTES:
        raise UsageError(f"a command's JSON may have at most {limits.EVENT_BYTES:,} bytes")
    try:
        return msgspec.json.decode(decode(data), type=cls, dec_hook=models.parsed)
    except msgspec.ValidationError as error:
        problem = f"that JSON is not a {title}: {str(error)[:500]}"
    except ValueError as error:
        problem = f"the fields are not valid JSON: {error}. Put it in single quotes for the shell"
    except RecursionError:
        problem = "that JSON is nested too deeply"
    except (TypeError, NameError) as error:
        raise UsageError(f"a {title} can't be made from JSON: {error}") from None
    raise UsageError(f"{problem}. {title} takes {_signature(cls)}")


def _signature(cls: Any) -> str:
    def spelled(kind: object) -> str:
        return kind.__name__ if isinstance(kind, type) else str(kind).replace("typing.", "")

    parts = [
        f'"{it.encode_name}": {spelled(it.type)}{"" if it.required else " (optional)"}'
        for it in msgspec.structs.fields(cls)
    ]
    return f"{{{', '.join(parts)}}}" if parts else "no fields"
