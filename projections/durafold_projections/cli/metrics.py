"""`durafold metrics`."""

import contextlib
import re
import signal
import sys

import click

from durafold import UsageError
from durafold_projections.cli.apps import spare_app_option
from durafold_projections.cli.options import json_option, location_options, resolve_data_dir
from durafold_projections.terminal import Progress, to_json
from durafold_projections.top.metrics import collect, exposition
from durafold_projections.top.vitals import Monitor

_ADDRESS = re.compile(r"(?:(?:\[([0-9A-Fa-f:.]+)\]|([A-Za-z0-9.-]{1,253})):)?([0-9]{1,5})")


@click.command()
@click.option(
    "--listen", metavar="[HOST:]PORT", help="Serve them at /metrics. HOST is 127.0.0.1 by default."
)
@json_option
@spare_app_option
@location_options
def metrics(
    listen: str | None, as_json: bool, config_file: str | None, data_dir: str | None
) -> None:
    """Print metrics in Prometheus's format, or serve them.

    The server drops a connection that is silent for 10 s, and answers 503 while the log can't be
    read. A service has no `release` label.
    """
    address = None if listen is None else _address(listen)
    if address and as_json:
        raise UsageError("--listen serves Prometheus's format: leave out --json")
    monitor = Monitor(resolve_data_dir(config_file, data_dir))
    with Progress("reading the log") as progress:
        vitals = monitor.sample(progress)
    if address is None:
        found = collect(vitals, monitor.meter())
        sys.stdout.write(to_json({"metrics": found}) + "\n" if as_json else exposition(found))
        return

    from durafold_projections.cli.metrics_server import Server

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        contextlib.suppress(KeyboardInterrupt),
        Server(*address, lambda: exposition(collect(monitor.sample(), monitor.meter()))) as server,
    ):
        click.echo(f"serving {server.url}")
        server.serve_forever()


def _address(text: str) -> tuple[str, int]:
    found = _ADDRESS.fullmatch(text)
    if found is None or int(found[3]) > 65535:
        raise UsageError(
            f"--listen {text[:300]}: give a port or HOST:PORT, such as 9464 or 0.0.0.0:9464"
        )
    return found[1] or found[2] or "127.0.0.1", int(found[3])
