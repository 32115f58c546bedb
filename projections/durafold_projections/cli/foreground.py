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
import json
import os
import pkgutil
import signal
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from threading import Event, Thread
from typing import Any

from durafold import Error, HistoryCompacted
from durafold.log.reading import open_source
from durafold.log.store import Selection
from durafold.os.surroundings import Surroundings
from durafold.supervisor.config.plan import Plan
from durafold.supervisor.control.client import Client
from durafold.supervisor.output import streams
from durafold.supervisor.owner.up_down import Switch
from durafold.supervisor.process import problems
from durafold.supervisor.process.rules import family
from durafold_projections.cli import hold_ups, screen
from durafold_projections.cli.hosting import Host
from durafold_projections.logs.printing import Printer

_MODULES_NEEDED_LATER = ("durafold.reading", "durafold.supervisor.status")
_PACKAGES_NEEDED_LATER = (
    "durafold.core",
    "durafold.log",
    "durafold.log.file",
    "durafold.log.table",
)
_PROXY_TROUBLE = ("cannot_listen", "proxy_failed")
"""The config has been applied all the same, and the owner goes on trying."""
_LEFT_RUNNING = "the supervisor runs on: `durafold down` stops it"
_PAUSE = 0.05
_PAUSE_AFTER_ERROR = 1.0
_DELIVERY_PATIENCE = 5.0
_ECHO = 0.5
"""During the start, a second signal within so many seconds is a wrapper's copy of the first."""


def _import_ahead() -> None:
    """Imports now what reading the log may import later, when the installation may have been
    upgraded or deleted."""
    for name in _MODULES_NEEDED_LATER:
        importlib.import_module(name)
    for package in _PACKAGES_NEEDED_LATER:
        for module in pkgutil.iter_modules(importlib.import_module(package).__path__):
            if not module.ispkg:
                importlib.import_module(f"{package}.{module.name}")


class Foreground:
    def __init__(self, client: Client, plan: Plan, host: Host, only: tuple[str, ...] = ()) -> None:
        _import_ahead()
        self._client = client
        self._plan = plan
        self._host = host
        self._only = only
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
            status = self._switch.up(self._plan, given, self._id, only=self._only)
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
            statuses = self._client.statuses()
            while next(statuses)["supervisor"] == "up":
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


class Exits:
    """Each exit and restart, in words.

    They come from the log, since `status` would miss the quick ones. Events are read as plain JSON,
    because a plain `up` outlives upgrades, and so meets events that its own code does not know.
    """

    def __init__(self, data_dir: str) -> None:
        """It tells of what happens from this moment on."""
        self._data_dir = data_dir
        self._after = 0
        self._selection: Selection | None = None
        self._shown: set[tuple[str, int]] = set()
        self._ended: set[str] = set()
        with contextlib.suppress(Error, OSError):  # No log yet, or `up` will say what is wrong.
            self._after = open_source(data_dir).last_seq()

    def note_shown(self, rows: list[dict[str, Any]]) -> None:
        """The starts that `up` has reported in its table are not told again."""
        self._shown = {(it["key"], it["generation"]) for it in rows if it["pid"] or it["error"]}
        self._ended |= {it["key"] for it in rows if it["state"] == "backoff"}

    def read(self) -> list[str]:
        lines = []
        try:
            if self._selection is None:
                self._selection = open_source(self._data_dir).select(self._after, "process", None)
            for entries in self._selection.chunks():
                for it in entries:
                    self._after = it.seq
                    if not family.is_job(it.key) and (
                        words := self._words(it.key, it.type, json.loads(bytes(it.data)))
                    ):
                        lines.append(f"{it.key} {words}")
        except HistoryCompacted as compacted:
            self._after, self._selection = compacted.first_kept - 1, None
            lines.append("some exits may be missing here: their events have been compacted")
        return lines

    def _words(self, key: str, type: str, data: dict[str, Any]) -> str | None:
        shown = (key, data.get("generation")) in self._shown
        match type, data:
            case "ProcessExited", {"kind": kind, "code": code, "signal": signal}:
                self._ended.add(key)
                cause = data.get("cause")
                why = f": it {_mishap(cause['reason'], cause['detail'])}" if cause else ""
                return _ending(kind, code, signal) + why
            case "OutOfMemory", {"kills": kills, "detail": detail}:
                return problems.describe_kills(kills, detail)
            case "SpawnFailed", {"generation": generation, "error": error} if not shown:
                why = streams.why_not_started(self._data_dir, key, generation)
                return f"did not start: {why or error}"
            case "ProcessUnhealthy", {"ailment": ailment, "detail": detail}:
                return _mishap(ailment, detail)
            case "RestartScheduled", {"delay": delay}:
                self._ended.add(key)
                return f"restarts in {delay:g}s"
            case "FilesChanged", {"file": file, "others": others}:
                return f"restarts: {file}{f' and {others:,} more' if others else ''} changed"
            case "durafold.EffectFailed", {"effect": "WatchFiles", "attempt": 1, "error": error}:
                return f"is not restarted on changes: {error}"
            case "GaveUp", _:
                return "has failed, and is not restarted"
            case "ProcessStarted", {"pid": pid, "generation": generation}:
                if key in self._ended:
                    self._ended.remove(key)
                    return f"restarted: pid {pid}, generation {generation}"
                if not shown and not family.is_managed(key):
                    return f"started: pid {pid}, generation {generation}"
        return None


def _mishap(reason: str, detail: str) -> str:
    try:
        return problems.describe(reason, detail)
    except KeyError:  # A later version has recorded it.
        return f"is in trouble ({detail})"


def _ending(kind: str, code: int | None, signal: str | None) -> str:
    if kind == "requested":
        how = signal or (code is not None and f"exit code {code}")
        return f"was stopped ({how})" if how else "was stopped"
    if signal:
        return f"was killed by {signal}"
    return "exited, with an unknown status" if code is None else f"exited with code {code}"
