"""What users type: verbs and flags, config keys and control requests."""

import contextlib
import functools
import tempfile
import typing
from pathlib import Path
from unittest import mock

import click

from durafold import UsageError
from durafold.supervisor.config import loading, values
from durafold.supervisor.control import requests
from durafold_projections.cli.main import durafold
from tests.compatibility.structs import fields_of

PRIVATE_REQUESTS = {"up", "deploy", "adopt"} | {
    f"instance.{it}" for it in ("expect", "arrive", "withdraw")
}
"""They carry the config as the command has compiled it, or are steps of a move."""

_NAMED = {"process": "NAME", "tier": "NAME", "instance": "host"}


def verbs(command=durafold, name="durafold"):
    yield name, command
    if isinstance(command, click.Group):
        context = click.Context(command)
        for verb in command.list_commands(context):
            yield from verbs(command.get_command(context, verb), f"{name} {verb}")


def command_facts(command=durafold):
    facts = {}
    for name, verb in verbs(command):
        facts[name] = ""
        arguments = [it for it in verb.params if isinstance(it, click.Argument)]
        for number, argument in enumerate(arguments, 1):
            facts[f"{name} argument-{number}"] = _takes(argument)
        for option in verb.params:
            if isinstance(option, click.Option):
                for spelling in option.opts + option.secondary_opts:
                    facts[f"{name} {spelling}"] = "flag" if option.is_flag else _takes(option)
    return facts


def _takes(parameter):
    kinds = list(parameter.type.choices) if isinstance(parameter.type, click.Choice) else ["value"]
    if parameter.multiple or parameter.nargs != 1:
        kinds.append("several")
    if parameter.required:
        return " | ".join(kinds) + " required"
    stated = isinstance(parameter.default, (str, int, float))
    return " | ".join(kinds) + (f" = {parameter.default}" if stated else "")


def config_facts():
    """Loads a config with one more level of empty tables each time, and sees what is looked for."""
    tables = set(_NAMED.items())
    while True:
        offered = _keys_offered(tables)
        found = {key for key, reader in offered.items() if reader is values.table}
        if found <= tables:
            # An instance is read as a process is, also for the tables that it may not have.
            return {".".join(key): "" for key in offered if key[:-1] in {(), *tables}}
        tables |= found


def _keys_offered(tables):
    offered, read = {}, values.Checker.read

    @functools.wraps(read)
    def spy(self, key, table, readers):
        offered.update({(*key, name): reader for name, reader in readers.items()})
        return read(self, key, table, readers)

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(values.Checker, "read", spy):
        config = Path(folder, "durafold.toml")
        config.write_text("".join(f"[{'.'.join(key)}]\n" for key in sorted(tables)))
        with contextlib.suppress(UsageError):  # A process has no command.
            loading.load(str(config))
    return offered


def request_facts():
    facts = {}
    for request in typing.get_args(requests.Request):
        if (name := request.__struct_config__.tag) not in PRIVATE_REQUESTS:
            facts |= fields_of(f'"{name}"', request)
    return facts
