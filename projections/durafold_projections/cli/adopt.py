"""`durafold adopt`."""

import os

import click

from durafold import Refused, UsageError
from durafold.supervisor.control.client import Client
from durafold.supervisor.owner.up_down import Switch
from durafold.supervisor.process import foreign
from durafold.supervisor.process.rules import family, scaling
from durafold.supervisor.process.state import Child, Foreigner
from durafold_projections.cli.options import json_option, location_options
from durafold_projections.cli.outdated import current_status
from durafold_projections.cli.supervisor import load_config, print_processes, service_named

_FILE = click.Path(exists=True, dir_okay=False, resolve_path=True)
_UPGRADE_FIRST = (
    "upgrade it with `durafold up -d` first. Until then, leave the processes that are yet to be "
    "adopted out of the config, or `up` starts them a second time"
)


@click.command()
@click.argument("name")
@click.option("--pid", type=click.IntRange(1, foreign.MOST_PID), help="The live process.")
@click.option("--pid-file", type=_FILE, help="A file that has its pid.")
@click.option("--stdout", type=_FILE, help="The file that it writes to [the one it has open].")
@click.option("--stderr", type=_FILE, help="The same for its errors.")
@click.option(
    "--port", type=click.IntRange(1, 65535), help="Its port, if the config leaves it open."
)
@location_options
@json_option
def adopt(
    name: str,
    pid: int | None,
    pid_file: str | None,
    stdout: str | None,
    stderr: str | None,
    port: int | None,
    config_file: str | None,
    data_dir: str | None,
    as_json: bool,
) -> None:
    """Supervise a live process as the config's NAME, without restarting it.

    It is probed, stopped and restarted like any other, and its successor runs the config's command.
    The supervisor is started if need be, but no other process.

    Its output files are captured from their start. Output to a pipe or a terminal is not, and
    neither is that of its hooks. A pid file that is older than the process is refused, and so is a
    process with strict containment.
    """
    if pid is None and pid_file is not None:
        pid = foreign.read_pid_file(pid_file)
    elif pid is None or pid_file is not None:
        raise UsageError("give either --pid or --pid-file")
    config = load_config(config_file, data_dir)
    service, number = service_named(config, name), family.split(name)[1]
    replicas = service.policy.replicas or 1
    if number >= replicas or (replicas > 1 and "#" not in name):
        base = family.split(name)[0]
        raise UsageError(f"name one replica, from {base}#0 to {base}#{replicas - 1}")
    if service.spec.strict:
        raise Refused("strict_required", f"{name} is strict, so only durafold can start it")
    child = Child("", pid, foreign.inspect(pid).start_ticks)
    files = stdout or foreign.output_file(pid, 1), stderr or foreign.output_file(pid, 2)
    for file in filter(None, files):
        if not os.path.isfile(file) or not file.isprintable():
            raise UsageError(f"{file} can't be followed: give a regular file with a plain name")
    if (ports := scaling.policy_of(service.policy, number).ports) and port is None:
        port = ports.low if ports.low == ports.high else foreign.port(pid)
        if port is None:
            raise UsageError(f"pid {pid} has no PORT in its environment: give --port")
    client = Client(config.data_dir)
    current_status(client, _UPGRADE_FIRST)
    switch = Switch(client)
    print_processes(switch.adopt(config.plan, name, Foreigner(child, *files, port)), as_json)
    for stream, path in zip(("stdout", "stderr"), files, strict=True):
        if path is None:
            click.echo(f"durafold: its {stream} is not a file, and so is not captured", err=True)
