"""`durafold top`."""

import contextlib
import os
import re
import select
import signal
import sys
import termios
import time
import tty
from collections.abc import Iterator

import click
from rich.console import Console
from rich.control import Control
from rich.text import Text

from durafold import Error
from durafold_projections.cli.apps import spare_app_option
from durafold_projections.cli.options import json_option, location_options, resolve_data_dir
from durafold_projections.terminal import Progress, wants_colour
from durafold_projections.top.screen import ORDERS, Screen, frame, frame_json, scrolled
from durafold_projections.top.vitals import MOST_PENDING, Monitor, Vitals, is_supervisors

_LIVE_EVENTS, _PRINTED_EVENTS = 100, 10
_PRINTED_WIDTH = 200
_KEY = re.compile(rb"\x1b[\[O][0-9;]*[A-Za-z~]|.", re.DOTALL)
_STEPS = {b"j": 1, b"\x1b[B": 1, b"k": -1, b"\x1b[A": -1, b"\x1b[6~": 10, b"\x1b[5~": -10}
_ENTER, _LEAVE = "\x1b[?1049h\x1b[?25l", "\x1b[?25h\x1b[?1049l"
"""The alternate screen, without a cursor."""


def _seconds(ctx: click.Context, parameter: click.Parameter, seconds: float) -> float:
    if not 0.1 <= seconds <= 3600:
        raise click.BadParameter("give from 0.1 to 3600 seconds")
    return seconds


@click.command()
@click.option(
    "--interval", default=1.0, callback=_seconds, metavar="SECONDS", help="Between updates [1]."
)
@click.option(
    "--sort", "order", type=click.Choice(ORDERS), default="name", help="The order [name]."
)
@click.option("--once", is_flag=True, help="Print one screen and exit, as it does into a pipe.")
@json_option
@spare_app_option
@location_options
def top(
    interval: float,
    order: str,
    once: bool,
    as_json: bool,
    config_file: str | None,
    data_dir: str | None,
) -> None:
    """Watch processes, trouble, pending work and what has happened lately.

    q quits, s changes the order, and the arrows scroll the processes.

    --once and --json show no CPU use, which needs two samples.
    """
    terminal = sys.stdout.isatty()
    live = terminal and os.getenv("TERM") != "dumb" and not (once or as_json)
    location = resolve_data_dir(config_file, data_dir)
    recent = _LIVE_EVENTS if live or (is_supervisors(location) and not as_json) else _PRINTED_EVENTS
    monitor = Monitor(location, recent, None if as_json else MOST_PENDING)
    with Progress("reading the log") as progress:
        vitals = monitor.sample(progress)
    if as_json:
        print(frame_json(vitals))
        return
    console = Console(color_system="standard" if wants_colour() else None, force_terminal=terminal)
    if live:
        _Watch(console, monitor, vitals, order).run(interval)
        return
    width = console.width if terminal else _PRINTED_WIDTH
    print("\n".join(_painted(console, frame(vitals, Screen(width, sys.maxsize, order)))))


def _painted(console: Console, lines: list[Text]) -> list[str]:
    with console.capture() as captured:
        console.print(Text("\n").join(lines), soft_wrap=True, end="")
    return captured.get().split("\n")


class _Watch:
    def __init__(self, console: Console, monitor: Monitor, vitals: Vitals, order: str) -> None:
        self._console, self._monitor, self._vitals = console, monitor, vitals
        self._screen = Screen(0, 0, order)
        self._keyboard = [sys.stdin.fileno()] if sys.stdin and sys.stdin.isatty() else []

    def run(self, interval: float) -> None:
        with _signals() as signals:
            while True:
                with self._terminal():
                    ending = self._loop(signals, interval)
                if ending != signal.SIGTSTP:
                    return
                os.kill(os.getpid(), signal.SIGSTOP)

    @contextlib.contextmanager
    def _terminal(self) -> Iterator[None]:
        modes = [(keyboard, termios.tcgetattr(keyboard)) for keyboard in self._keyboard]
        try:
            for keyboard in self._keyboard:
                tty.setcbreak(keyboard, termios.TCSANOW)
            click.echo(_ENTER, nl=False, color=True)
            yield
        finally:
            with contextlib.suppress(OSError, termios.error):  # The terminal may have gone.
                click.echo(_LEAVE, nl=False, color=True)
                for keyboard, mode in modes:
                    termios.tcsetattr(keyboard, termios.TCSAFLUSH, mode)

    def _loop(self, signals: int, interval: float) -> int | None:
        """Until a key or a signal says to leave the screen. Returns the signal."""
        due = time.monotonic() + interval
        while True:
            self._draw()
            patience = max(0.0, due - time.monotonic())
            for ready in select.select([signals, *self._keyboard], [], [], patience)[0]:
                data = os.read(ready, 1024)
                if ready == signals:
                    if heard := set(data) - {signal.SIGWINCH}:
                        return min(heard)
                elif not data or not all(map(self._press, _KEY.findall(data))):
                    return None
            if time.monotonic() >= due:
                self._sample()
                due = time.monotonic() + interval

    def _press(self, key: bytes) -> bool:
        """False to quit."""
        screen = self._screen
        if key == b"s":
            following = ORDERS[(ORDERS.index(screen.order) + 1) % len(ORDERS)]
            self._screen = screen._replace(order=following, scroll=0)
        elif step := _STEPS.get(key.replace(b"\x1bO", b"\x1b[")):
            moved = screen._replace(scroll=max(0, screen.scroll + step))
            self._screen = screen._replace(scroll=scrolled(self._vitals, moved))
        return key not in (b"q", b"Q", b"\x04")

    def _sample(self) -> None:
        trouble = ""
        try:
            self._vitals = self._monitor.sample()
        except (Error, OSError) as error:
            trouble = f"not up to date: {error}"
        self._screen = self._screen._replace(trouble=trouble)

    def _draw(self) -> None:
        width, height = os.get_terminal_size(sys.stdout.fileno())
        # The last column stays free: erasing to the end of a full line takes its last character.
        screen = self._screen._replace(width=max((width or 80) - 1, 1), height=(height or 24) - 1)
        self._screen = screen = screen._replace(scroll=scrolled(self._vitals, screen))
        lines = frame(self._vitals, screen)
        lines += [Text()] * (screen.height - len(lines))
        lines.append(Text(f"q quit   s sort ({screen.order})   j/k scroll"[: screen.width], "dim"))
        text = "\x1b[K\n".join(_painted(self._console, lines))
        click.echo(f"{Control.home()}{text}\x1b[K", nl=False, color=True)


@contextlib.contextmanager
def _signals() -> Iterator[int]:
    """A descriptor that gives the numbers of the signals that concern a full-screen program."""
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
    for name in ("SIGINT", "SIGQUIT", "SIGTERM", "SIGTSTP", "SIGWINCH"):
        signal.signal(signal.Signals[name], lambda number, frame: None)
    try:
        yield reading
    finally:
        signal.set_wakeup_fd(-1)
        os.close(reading)
        os.close(writing)
