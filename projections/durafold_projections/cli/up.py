"""`durafold up` and `down`."""

import signal
from concurrent.futures import Future
from threading import Thread
from typing import Any

import click

from durafold.daemon import config
from durafold.daemon.client import Client
from durafold.daemon.power import Switch
from durafold.system import output
from durafold_projections.cli.logs import Printer
from durafold_projections.cli.options import location_options, resolve_data_dir
from durafold_projections.cli.supervisor import (
    json_option,
    open_client,
    print_status,
    require_linux,
)
from durafold_projections.render.text import plain


@click.command()
@click.option("-d", "--detach", is_flag=True, help="Return once it is up.")
@location_options
@json_option
def up(detach: bool, config_file: str | None, data_dir: str | None, as_json: bool) -> None:
    """Start the config's processes, or apply its changes.

    Without -d, follow their output, and go down on Ctrl-C or SIGTERM.
    """
    require_linux()
    given = None if data_dir is None else Client(resolve_data_dir(config_file, data_dir)).data_dir
    checked = config.load(config_file, given)
    client = Client(checked.data_dir)
    switch = Switch(client, checked.plan.settings)
    if detach:
        _report(client, switch.up(checked.plan), as_json)
        return
    interrupts = _Interrupts()
    printer = Printer(client.data_dir, None, list(checked.plan.services))
    printer.skip_to_end()
    status = switch.up(checked.plan)
    try:
        _report(client, status, as_json)
        while not interrupts.seen and switch.keep_up():
            printer.follow_briefly()
    except BrokenPipeError:  # `durafold up | tee` loses its reader to the same Ctrl-C.
        switch.down()
        raise
    if interrupts.seen:
        _go_down(switch, printer)
    printer.print_new(last=True)
    _say("durafold is down")


class _Interrupts:
    """The first asks for `down`. The second stops waiting for it."""

    def __init__(self) -> None:
        self.seen = False
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._note)

    def _note(self, number: int, frame: object) -> None:
        if self.seen:
            raise KeyboardInterrupt
        self.seen = True


def _go_down(switch: Switch, printer: Printer) -> None:
    """Goes on printing meanwhile: last words matter."""
    done: Future[bool] = Future()

    def work() -> None:
        try:
            done.set_result(switch.down())
        except Exception as error:
            done.set_exception(error)

    Thread(target=work, daemon=True).start()
    try:
        _say("durafold is going down; Ctrl-C again stops waiting for it")
        while not done.done():
            printer.follow_briefly()
    except BrokenPipeError:
        done.result()
        raise
    done.result()


def _report(client: Client, status: dict[str, Any], as_json: bool) -> None:
    print_status(status, as_json)
    for row in status["processes"]:
        if row["error"]:
            why = output.why_not_started(client.data_dir, row["name"], row["generation"])
            _say(f"durafold: {row['name']} did not start: {why or row['error']}")


def _say(line: str) -> None:
    click.echo(plain(line), err=True)


@click.command()
@location_options
def down(config_file: str | None, data_dir: str | None) -> None:
    """Stop every process, then the supervisor."""
    was_up = Switch(open_client(config_file, data_dir)).down()
    click.echo("durafold is down" if was_up else "durafold was down already")
