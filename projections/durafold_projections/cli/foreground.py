"""A plain `up`: it follows the supervisor, and stops it only when that is its to do.

                          it began it     it joined it    systemd or a container runs it
    Ctrl-C, SIGTERM       stops it        leaves it       stops it
    hangup                stops it        leaves it       carries on
    its output is closed  carries on      leaves it       carries on
    an error              leaves it       leaves it       carries on

The last column never just leaves, since its manager would then kill every process.
"""

import contextlib
import importlib
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from threading import Event, Thread
from typing import Any

from durafold import Error
from durafold.os.surroundings import Surroundings
from durafold.supervisor.config.plan import Plan
from durafold.supervisor.control.client import Client
from durafold.supervisor.owner.up_down import Switch
from durafold_projections.cli import hold_ups, screen
from durafold_projections.cli.exits import Exits
from durafold_projections.cli.hosting import Host
from durafold_projections.cli.output_printer import Printer

_NEEDED_LATER = ("durafold.supervisor.status",)
"""What would be imported only when the installation may have been upgraded or deleted."""
_PROXY_TROUBLE = ("cannot_listen", "proxy_failed")
"""The config has been applied all the same, and the owner goes on trying."""
_LEFT_RUNNING = "the supervisor runs on: `durafold down` stops it"
_PAUSE = 0.05
_PAUSE_AFTER_ERROR = 1.0
_DELIVERY_PATIENCE = 5.0
_ECHO = 0.5
"""During the start, a second signal within so many seconds is a wrapper's copy of the first."""


class Foreground:
    def __init__(self, client: Client, plan: Plan, host: Host) -> None:
        for module in _NEEDED_LATER:
            importlib.import_module(module)
        self._client = client
        self._plan = plan
        self._host = host
        self._switch = Switch(client)
        self._id = os.urandom(16).hex()
        self._began = False
        self._signals = _Signals(host.is_manager)
        self._down: Future[bool] = Future()
        self._going_down = Event()
        self._output_closed = False
        self._complaint: str | None = None
        self._exits = Exits(client.data_dir)
        self._printer = Printer(client.data_dir, None, list(plan.services))
        self._printer.skip_to_end()

    def run(self, given: Surroundings | None, report: Callable[[dict[str, Any]], None]) -> int:
        try:
            status = self._start(given)
            if not self._began:
                end = "SIGTERM stops it" if self._host.is_manager else "Ctrl-C leaves it running"
                screen.say(f"joined a supervisor that was already up: {end}")
            Thread(target=self._obey, daemon=True).start()
            self._signals.starting = False
            self._host.attend(self._signals.asked)
            with self._showing():
                report(status)
            self._exits.note_shown(status["processes"])
            return self._follow()
        except KeyboardInterrupt:
            self._await_delivery()
            raise
        finally:
            screen.finish()

    def _start(self, given: Surroundings | None) -> dict[str, Any]:
        try:
            status = self._switch.up(self._plan, given, self._id)
        except Error as error:
            if not self._client.has_survivor():
                raise
            ours = self._has_begun_it()
            stays = self._host.is_manager and (ours or error.code in _PROXY_TROUBLE)
            if not stays and not (ours and self._signals.asked.is_set()):
                if ours:
                    screen.say(_LEFT_RUNNING)
                raise
            screen.say(str(error))
            status = self._client.status()
        self._began = status.get("begun_by") == self._id
        return status

    def _has_begun_it(self) -> bool:
        """Asked anew, since others may have run `down` and `up` while this was suspended."""
        with contextlib.suppress(Error, OSError):
            if (status := self._client.status())["supervisor"] != "down":
                return bool(status.get("begun_by") == self._id)
        return self._began

    def _obey(self) -> None:
        """It has a thread of its own, since the main one prints, and may be stuck on a pipe."""
        self._signals.asked.wait()
        if not self._host.is_manager and not self._has_begun_it():
            screen.say(_LEFT_RUNNING)
            os._exit(0)
        self._going_down.set()
        try:
            # Only Ctrl-C is surely a person's word. The others also come when the machine halts.
            self._down.set_result(Switch(self._client).down(keep=not self._signals.interrupted))
        except Exception as error:
            self._down.set_exception(error)

    def _follow(self) -> int:
        while not self._going_down.is_set() and self._keep_up():
            self._show()
            if self._output_closed and not (self._began or self._host.is_manager):
                screen.say(_LEFT_RUNNING)
                return 0
        if self._going_down.is_set():
            again = "; Ctrl-C again stops waiting for it" if self._signals.interrupted else ""
            screen.echo(f"durafold is going down{again}")
            with hold_ups.told(self._client):
                while not self._down.done():
                    self._show()
            self._down.result()
        self._show(last=True)
        screen.echo("durafold is down")
        return self._host.exit_status

    def _keep_up(self) -> bool:
        try:
            return self._switch.keep_up()
        except (Error, OSError) as error:
            if not self._host.is_manager:
                raise
            self._complain(f"no owner can be brought back yet: {error}")
            return True

    def _show(self, last: bool = False) -> None:
        exits = []
        with self._showing():
            exits = self._exits.read()  # First, so that each is told after its last output.
        with self._showing():
            if self._output_closed:
                time.sleep(_PAUSE)
            elif last or exits:
                self._printer.print_new(last)
            else:
                self._printer.follow_briefly()
        for line in exits:
            screen.say(line)

    @contextlib.contextmanager
    def _showing(self) -> Iterator[None]:
        """No failure to show something ends the command."""
        try:
            yield
        except (Error, OSError) as error:
            if not isinstance(error, OSError) or error.filename or not screen.is_closed(error):
                self._complain(f"not everything can be shown: {error}")
                return
            self._output_closed = True
            screen.mute(sys.stdout)
            if (self._began or self._host.is_manager) and not self._signals.asked.is_set():
                screen.say("nobody reads the output, and all runs on: `durafold logs` has it")

    def _complain(self, complaint: str) -> None:
        # An owner's failure names its pid, which differs at each try.
        if (gist := complaint.partition("\n")[0].partition(", pid ")[0]) != self._complaint:
            self._complaint = gist
            screen.say(complaint)
        time.sleep(_PAUSE_AFTER_ERROR)

    def _await_delivery(self) -> None:
        """A wrapper such as `sudo` or `npm` can make two signals of one Ctrl-C. The second only
        ends the wait, so it must not come between the first and its `down`."""
        deadline = time.monotonic() + _DELIVERY_PATIENCE
        with contextlib.suppress(Error, OSError):
            while self._client.status()["supervisor"] == "up":
                if not self._began or self._down.done() or time.monotonic() > deadline:
                    screen.say(_LEFT_RUNNING)
                    return
                time.sleep(_PAUSE)


class _Signals:
    """The first one asks `up` to end, and a second stops waiting for that."""

    def __init__(self, managed: bool) -> None:
        self.asked = Event()
        self.interrupted = False
        """It was Ctrl-C that asked, so somebody is there to press it again."""
        self._impatient = {signal.SIGINT} if managed else {signal.SIGINT, signal.SIGTERM}
        self.starting = True
        self._heard_at: float | None = None
        ending = {signal.SIGINT, signal.SIGTERM}
        if managed:
            ending.add(signal.SIGQUIT)  # Some images have it as their stop signal.
            for number in (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
                signal.signal(number, lambda *_: None)  # SIG_IGN would be handed down.
        elif signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As under `nohup`.
            ending.add(signal.SIGHUP)
        for number in ending:
            signal.signal(number, self._on_signal)

    def _on_signal(self, number: int, frame: object) -> None:
        if self._heard_at is None:
            self._heard_at = time.monotonic()
            self.interrupted = number == signal.SIGINT
            self.asked.set()
        elif number in self._impatient:
            is_copy = self.starting and time.monotonic() < self._heard_at + _ECHO
            if not is_copy:
                raise KeyboardInterrupt
