"""A scratch project in which a scene runs the real command and checks what it claims."""

import contextlib
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self, TypeVar

import click

from durafold import Error
from durafold_projections.terminal import painter, plain, wants_colour

T = TypeVar("T")

_COMMAND = [sys.executable, "-P", "-c", "from durafold_projections.cli.main import main; main()"]
_SECONDS = 25.0
"""For one step. The whole demo takes less, but a busy machine is no failure."""


class DemoFailed(Error):
    code = "demo_failed"


def command_name() -> str:
    """How to run this installation's command, whether or not its venv is active."""
    script = os.path.join(sysconfig.get_path("scripts"), "durafold")
    if shutil.which("durafold") == script or not os.path.exists(script):
        return "durafold"
    return shlex.quote(script)


class Stage:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._paint = painter(wants_colour())
        self._frozen: set[int] = set()

    def __enter__(self) -> Self:
        self.folder.mkdir()
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure is not None:
            self.kill(*self._frozen, aloud=False)
            subprocess.run([*_COMMAND, "down"], cwd=self.folder, capture_output=True)

    def heading(self, text: str) -> None:
        click.echo("\n" + self._paint(text, "cyan"))

    def show(self, text: str) -> None:
        for line in text.splitlines():
            click.echo(f"    {plain(line)}".rstrip())

    def check(self, holds: bool, claim: str) -> None:
        if not holds:
            raise DemoFailed(f"this should hold, and does not: {claim}. See {self.folder}")
        click.echo(f"  {self._paint('ok', 'green')}  {claim}")

    def read(self, *arguments: str, status: int = 0) -> str:
        """What the command prints: its error, if it is meant to fail with `status`."""
        try:
            done = subprocess.run(
                [*_COMMAND, *arguments],
                cwd=self.folder,
                capture_output=True,
                text=True,
                timeout=_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise DemoFailed(f"`durafold {arguments[0]}` ran out of time") from None
        if done.returncode != status:
            raise DemoFailed(
                f"`durafold {arguments[0]}` exited with {done.returncode}: {done.stderr.strip()}"
            )
        return done.stderr if status else done.stdout

    def run(self, *arguments: str, status: int = 0) -> None:
        click.echo(f"  $ durafold {shlex.join(arguments)}")
        self.show(self.read(*arguments, status=status))

    @contextlib.contextmanager
    def start(
        self, *arguments: str, is_script: bool = False
    ) -> Iterator["subprocess.Popen[bytes]"]:
        """Run the command, or a Python script, in the background, for no longer than the block."""
        name, program = ("python", [sys.executable]) if is_script else ("durafold", _COMMAND)
        click.echo(f"  $ {name} {shlex.join(arguments)} &")
        with subprocess.Popen([*program, *arguments], cwd=self.folder) as process:
            try:
                yield process
            finally:
                process.kill()

    def status(self) -> dict[str, Any]:
        """With the processes by name, and the owner and the guardian as pids."""
        status = json.loads(self.read("status", "--json"))
        pids = {role: status[role] and status[role]["pid"] for role in ("owner", "guardian")}
        return {**pids, **{row["name"]: row for row in status["processes"]}}

    def until(self, what: str, look: Callable[[], T], holds: Callable[[T], object] = bool) -> T:
        deadline = time.monotonic() + _SECONDS
        while not holds(seen := look()):
            if time.monotonic() > deadline:
                raise DemoFailed(f"ran out of time waiting for {what}. See {self.folder}")
            time.sleep(0.01)
        return seen

    def freeze(self, *pids: int) -> None:
        """Until they are killed, so that none can react to what happens first."""
        for pid in pids:
            self._frozen.add(pid)
            os.kill(pid, signal.SIGSTOP)

    def kill(self, *pids: int, aloud: bool = True) -> None:
        if aloud:
            click.echo(f"  $ kill -9 {' '.join(map(str, pids))}")
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
            self._frozen.discard(pid)
