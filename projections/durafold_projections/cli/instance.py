"""`durafold instance list`, `add`, `remove`, `wake`, `park` and `move`."""

import json
import os
import stat
import sys
from typing import Any

import click

from durafold import UsageError
from durafold.os.text import decode
from durafold.supervisor.config import file as configs
from durafold_projections.cli.options import json_option, location_options
from durafold_projections.cli.supervisor import open_client
from durafold_projections.status.instances import instance_line
from durafold_projections.terminal import plain


@click.group()
def instance() -> None:
    """Add, remove, wake, park and move instances."""


@instance.command("list")
@location_options
@json_option
def list_(config_file: str | None, data_dir: str | None, as_json: bool) -> None:
    """Show each instance and its state. It needs no running supervisor."""
    from durafold.supervisor.instance.status import from_log

    client = open_client(config_file, data_dir)
    readable = not os.path.isdir(client.data_dir) or os.access(client.data_dir, os.X_OK)
    found = from_log(client.data_dir) if readable else client.ask("instance.list")
    if as_json:
        click.echo(json.dumps(found))
    elif rows := found["instances"]:
        width = max(len(row["host"]) for row in rows)
        click.echo("\n".join(instance_line(row, width) for row in rows))
    else:
        click.echo(
            "no instances: `durafold up` applies the config's, and `instance add` adds one",
            err=True,
        )


@instance.command()
@click.argument("host")
@click.argument("command", nargs=-1)
@click.option(
    "--settings",
    "file",
    metavar="FILE",
    help="The keys of an [instance] table, in TOML or JSON. With -, from standard input.",
)
@click.option("--cwd", metavar="DIR", help="Its working folder.  [default: the config's]")
@click.option("--env-file", metavar="FILE", help="A file of variables.")
@click.option("--replica", metavar="STORE", help="A folder, or s3://bucket/prefix.")
@click.option("--idle-timeout", metavar="DURATION", help="Park it after this long.  [default: 5m]")
@click.option("--tier", metavar="NAME", help="A tier of the config.")
@click.option("--replace", is_flag=True, help="Change the settings of one that was added.")
@location_options
@json_option
def add(
    host: str,
    command: tuple[str, ...],
    file: str | None,
    replace: bool,
    config_file: str | None,
    data_dir: str | None,
    as_json: bool,
    **options: str | None,
) -> None:
    """Add an instance to the running supervisor, until `instance remove`.

    A COMMAND of one word is a line for /bin/sh. It and the options override the settings.
    Paths in the settings start at the config's folder, and those of options at the shell's.

    \b
      durafold instance add notes.example.com --replica replicas -- python3 notes.py
    """
    settings = {} if file is None else _read_settings(file)
    if command:
        settings["command"] = list(command) if command[1:] else command[0]
    elif file is None:
        raise click.UsageError("give a COMMAND after --, or --settings FILE")
    for key, value in options.items():
        if value is not None:
            settings[key] = _as_in_a_config(key, value)
    arguments = {"host": host, "settings": settings, "id": os.urandom(16).hex()}
    row = open_client(config_file, data_dir).ask("instance.add", **arguments, replace=replace)
    for warning in [] if as_json else row["warnings"]:
        click.echo(plain(f"durafold: warning: {warning}"), err=True)
    _print(row, as_json)


def _as_in_a_config(key: str, value: str) -> object:
    """A path on the command line starts at the shell's folder."""
    is_url = key == "replica" and (":/" in value or value.lower().startswith("s3:"))
    if key in ("cwd", "env_file", "replica") and value and not is_url:
        return value if configs.is_mistyped_url(value) else os.path.abspath(value)
    return int(value) if key == "idle_timeout" and value.isdecimal() and len(value) < 10 else value


def _read_settings(file: str) -> dict[str, Any]:
    try:
        if file == "-":
            file, text = "standard input", decode(sys.stdin.buffer.read(configs.MOST_BYTES))
        elif os.path.exists(file):
            text = configs.read_text(file)
        else:
            raise UsageError(f"--settings {file}: there is no such file")
        is_json = text.lstrip().startswith("{")
        settings: dict[str, Any] = json.loads(text) if is_json else configs.parse(file, text)
        json.dumps(settings, allow_nan=False)
    except json.JSONDecodeError as error:
        raise UsageError(f"{file}: this is not valid JSON: {error}") from None
    except UsageError:
        raise
    except (ValueError, TypeError, RecursionError):
        raise UsageError(f"{file}: give UTF-8 text, with each value in quotes") from None
    if "instance" in settings:
        raise UsageError(f"{file}: give only the table's keys, without its [instance] line")
    return settings


@instance.command()
@click.argument("host")
@click.option(
    "--force",
    is_flag=True,
    help="Do not wait for its replica to have its last writes. The local copy then stays.",
)
@location_options
@json_option
def remove(
    host: str, force: bool, config_file: str | None, data_dir: str | None, as_json: bool
) -> None:
    """Park an instance that was added, and take its route away. Its data stays.

    If the replica can't be written, it fails with not_replicated and durafold keeps trying, until
    `instance add` calls that off. --force leaves the local copy, and the claim in the store.
    """
    client = open_client(config_file, data_dir)
    _print(client.ask("instance.remove", host=host, force=force, id=os.urandom(16).hex()), as_json)


@instance.command()
@click.argument("host")
@click.option(
    "--force",
    is_flag=True,
    help="Take it from a supervisor that it has moved to, or that has claimed its replica. "
    "Only if that one is gone for good. After a move, it has the data that it left with.",
)
@location_options
@json_option
def wake(
    host: str, force: bool, config_file: str | None, data_dir: str | None, as_json: bool
) -> None:
    """Wake an instance, as a request would, and wait until it is ready."""
    client = open_client(config_file, data_dir)
    _print(client.ask("instance.wake", host=host, force=force), as_json)


@instance.command()
@click.argument("host")
@location_options
@json_option
def park(host: str, config_file: str | None, data_dir: str | None, as_json: bool) -> None:
    """Stop an instance, replicate its last write, and remove its local copy."""
    _print(open_client(config_file, data_dir).ask("instance.park", host=host), as_json)


@instance.command()
@click.argument("host")
@click.option(
    "--to",
    metavar="TARGET",
    help="The other supervisor: its config, its project or data folder, or its control socket.",
)
@click.option("--replace", is_flag=True, help="Discard data of its own that it has at the target.")
@click.option("--cancel", is_flag=True, help="Call off the move that is under way, at either end.")
@location_options
@json_option
def move(
    host: str,
    to: str | None,
    replace: bool,
    cancel: bool,
    config_file: str | None,
    data_dir: str | None,
    as_json: bool,
) -> None:
    """Move an instance and its data to another supervisor, and wait until it is awake there.

    Until it is first awake there, the app and Litestream run only under strict containment. The
    source keeps its old replica, which a move back replaces.
    """
    if cancel == (to is not None):
        raise click.UsageError("give either --to TARGET or --cancel")
    client = open_client(config_file, data_dir)
    if to is None:
        _print(client.ask("instance.cancel", host=host), as_json)
    else:
        # The id makes it safe to ask again when an owner dies over the request.
        arguments = {"host": host, "to": _locate(to), "id": os.urandom(16).hex()}
        _print(client.ask("instance.move", **arguments, replace=replace), as_json)


def _locate(target: str) -> str:
    """The data folder or the socket."""
    if not os.path.exists(target) or not target.isprintable():
        raise UsageError(
            f"--to {target}: there is nothing there. Give the other supervisor's config, folder "
            "or control socket; ssh -L can forward that from another machine"
        )
    if stat.S_ISSOCK(os.stat(target).st_mode):
        return os.path.abspath(target)
    config = os.path.join(target, configs.NAME) if os.path.isdir(target) else target
    return os.path.realpath(configs.find_data_dir(config) if os.path.exists(config) else target)


def _print(row: dict[str, Any], as_json: bool) -> None:
    click.echo(json.dumps(row) if as_json else instance_line(row))
