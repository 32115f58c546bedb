"""`durafold job`: a subcommand for each capability, and `run` for a job in JSON."""

import json
import os
import sys
from collections.abc import Callable
from typing import IO, Any

import click
import msgspec

from durafold import Error, Refused, UsageError
from durafold.supervisor.control import protocol
from durafold.supervisor.job.client import Connection
from durafold.supervisor.job.job import MOST_FILE_BYTES, OPTIONS, Result
from durafold_projections.cli.errors import print_as_json
from durafold_projections.cli.options import json_option, location_options
from durafold_projections.cli.supervisor import open_client
from durafold_projections.terminal import plain

_SUMMARIES = {
    "process.start": "Start the process that the action file TARGET describes.",
    "process.stop": "Stop the process of the action file TARGET.",
    "process.status": "Show the process of the action file TARGET.",
    "config.write": "Write text to a file, which is private if it is new.",
    "files.read": "Print a file.",
    "files.write": "Write standard input to a file.",
    "files.list": "List a folder. `.` is the scope's own.",
}
_OPTIONS: dict[str, Callable[[Any], Any]] = {
    "content": click.option("--content", help="Write this text in place of standard input."),
    "expected_version": click.option(
        "--expected-version", type=int, metavar="N", help="Only if the file is at this version."
    ),
    "expected_checksum": click.option(
        "--expected-checksum", metavar="sha256:HEX", help="Only if the file has this checksum."
    ),
    "timeout": click.option(
        "--timeout", type=float, metavar="SECONDS", help="Cancel it if it is not accepted by then."
    ),
    "executable": click.option(
        "--executable/--no-executable", default=None, help="Set or clear its execute bits."
    ),
    "max_bytes": click.option("--max-bytes", type=int, metavar="N", help="Refuse a larger file."),
    "recursive": click.option("-r", "--recursive", is_flag=True, help="List subfolders too."),
    "filter": click.option("--filter", metavar="GLOB", help="Only names that match."),
    "limit": click.option("--limit", type=int, metavar="N", help="At most so many [1000]."),
    "after": click.option("--after", metavar="PATH", help="Only paths that sort after this."),
}


@click.group()
def job() -> None:
    """Run a typed job on the supervisor: files and processes in a workspace."""


def _add_capability(capability: str) -> None:
    @click.argument("target")
    @click.option("--server", metavar="NAME", help="With --workspace: the scope.")
    @click.option("--workspace", metavar="NAME")
    @click.option("--server-root", metavar="NAME", help="The scope: a folder of the config's.")
    @click.option("--id", metavar="LABEL", help="A label, for the log and for `job cancel`.")
    @click.option("--command-id", metavar="ID", help="A repeat with this id changes nothing.")
    @location_options
    @json_option
    def command(config_file: str | None, data_dir: str | None, as_json: bool, **given: Any) -> None:
        fields = {name: value for name, value in given.items() if value is not None}
        scope = {
            it: fields.pop(it) for it in ("server", "workspace", "server_root") if it in fields
        }
        if set(scope) not in ({"server", "workspace"}, {"server_root"}):
            raise click.UsageError("Give --server and --workspace, or else --server-root.")
        connection = Connection(open_client(config_file, data_dir))
        if capability.endswith(".write") and "content" not in fields:
            fields |= _standard_input(capability)
        fields = {"id": f"cli-{os.urandom(4).hex()}", **fields}
        _run(connection, {**fields, "scope": scope, "capability": capability}, as_json)

    for option in reversed(OPTIONS[capability]):
        if option in _OPTIONS:
            _OPTIONS[option](command)
    job.command(capability, help=_SUMMARIES[capability])(command)


for _capability in OPTIONS:
    _add_capability(_capability)


@job.command()
@click.argument("file", type=click.File("rb"), default="-")
@location_options
@json_option
def run(file: IO[bytes], config_file: str | None, data_dir: str | None, as_json: bool) -> None:
    """Run the job in a JSON file, or on standard input."""
    text = file.read(protocol.MOST_REQUEST_BYTES + 1)
    if len(text) > protocol.MOST_REQUEST_BYTES:
        raise UsageError(f"a job may have {protocol.MOST_REQUEST_BYTES:,} bytes at most")
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        where = f": {error}" if isinstance(error, json.JSONDecodeError) else ""
        raise UsageError(f"{file.name} is not valid JSON{where}") from None
    _run(Connection(open_client(config_file, data_dir)), fields, as_json)


@job.command()
@click.argument("id")
@location_options
@json_option
def cancel(id: str, config_file: str | None, data_dir: str | None, as_json: bool) -> None:
    """Cancel the writes with this id that are not accepted yet."""
    count = Connection(open_client(config_file, data_dir)).cancel(id)
    click.echo(json.dumps({"writes": count}) if as_json else f"writes told to cancel: {count}")


@job.command()
@location_options
@json_option
def capabilities(config_file: str | None, data_dir: str | None, as_json: bool) -> None:
    """Show the capabilities and the server roots on offer."""
    offer = Connection(open_client(config_file, data_dir)).capabilities()
    lines = (f"{name}: {' '.join(values) or 'none'}" for name, values in offer.items())
    click.echo(json.dumps(offer) if as_json else "\n".join(lines))


def _standard_input(capability: str) -> dict[str, Any]:
    if sys.stdin is None or sys.stdin.isatty():
        raise click.UsageError("Give --content, or redirect standard input from a file.")
    data = sys.stdin.buffer.read(MOST_FILE_BYTES + 1)
    if capability == "files.write":
        return {"data": data}
    try:
        # What is too long is refused as that, even if it was cut within a character.
        return {
            "content": data.decode(errors="replace" if len(data) > MOST_FILE_BYTES else "strict")
        }
    except UnicodeDecodeError:
        raise UsageError("config.write takes UTF-8 text: use files.write for bytes") from None


def _run(connection: Connection, fields: Any, as_json: bool) -> None:
    try:
        result = connection.run(fields)
    except Error as error:
        if as_json:
            print_as_json(error)  # With its own code, which the exit status 2 below replaces.
        if not isinstance(error, Refused):
            raise
        message = f"{error} ({error.code})"
        misused = error.code in ("bad_job", "bad_scope")
        raise UsageError(message) if misused else Refused(error.code, message) from None
    if as_json:
        click.echo(json.dumps(msgspec.to_builtins(result)))
    elif result.capability == "files.read":
        _print_file(result.data or (result.content or "").encode())
    elif result.entries is not None:
        for entry in result.entries:
            click.echo(f"{entry.kind:9}  {plain(entry.path)}")
        for path in result.unreadable or ():
            click.echo(f"{plain(path)} may not be read, so what is in it is missing", err=True)
        if result.truncated:
            click.echo("there are more: give the last path as --after", err=True)
    else:
        click.echo(plain(_summary(result)))


def _print_file(data: bytes) -> None:
    if sys.stdout.isatty():
        lines = data.decode(errors="backslashreplace").split("\n")
        data = "\n".join("\t".join(map(plain, line.split("\t"))) for line in lines).encode()
    sys.stdout.buffer.write(data)


def _summary(result: Result) -> str:
    if result.process is None:
        facts = [f"version {result.version}", f"{result.size:,} bytes", str(result.checksum)]
    else:
        facts = [result.state]
        if exit := result.exit:
            how = exit.signal or (None if exit.code is None else f"code {exit.code}")
            facts.append(f"{exit.kind} ({how})" if how else exit.kind)
        facts += filter(None, [result.error, f"generation {result.generation}", result.process])
    return f"{result.target}: {', '.join(facts)}{' (a repeat)' if result.duplicate else ''}"
