"""`durafold demo`."""

import shlex
import signal
import tempfile
from pathlib import Path

import click

from durafold_projections.cli.demo import boxes, crashes, deploys, flows
from durafold_projections.cli.demo.stage import Stage, command_name
from durafold_projections.cli.supervisor import require_linux

SCENES = {
    "crashes": crashes.play,
    "deploys": deploys.play,
    "boxes": boxes.play,
    "flows": flows.play,
}


@click.command()
def demo() -> None:
    """Kill durafold in a scratch folder, and see what survives."""
    require_linux()
    for number in (signal.SIGTERM, signal.SIGHUP):  # So that these, too, leave nothing running.
        signal.signal(number, signal.default_int_handler)
    scratch = Path(tempfile.mkdtemp(prefix="durafold-demo-"))
    for name, play in SCENES.items():
        with Stage(scratch / name) as stage:
            play(stage)
    data_dir = shlex.quote(str(scratch / "crashes" / ".durafold"))
    stage.heading("Nothing is running any more, but the supervisor's log is kept. To replay it:")
    for arguments in ("tail -n 100", "why counter", "replay --at 12"):
        click.echo(f"  {command_name()} {arguments} --data-dir {data_dir}")
