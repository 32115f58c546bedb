"""What a foreground `up` owes to whatever started it: systemd, or a container's runtime.

`up` knows that it is a unit's main process from `NOTIFY_SOCKET` or `SYSTEMD_EXEC_PID`. As PID 1, a
verb goes on in a child while PID 1 reaps orphans and passes signals on, and `up -d` is refused.

A process has failed for good when it is `failed`, or has `exited` with another code than 0. An
essential process that waits for such a one ends the container too. When all have ended, a service
that is not essential decides the exit status only if there is no essential process or task. A
stopped process or a configured instance keeps the container alive.
"""

import signal
import time
from collections import defaultdict
from threading import Event, Thread
from typing import Any

from durafold import Error, UsageError
from durafold.os import init
from durafold.os.notify import Notifier
from durafold.supervisor.config.plan import Plan
from durafold.supervisor.control.client import Client
from durafold.supervisor.process.rules import family
from durafold_projections.cli.screen import say
from durafold_projections.status.text import process_line

_Row = dict[str, Any]

_BRISK_SECONDS, _CALM_SECONDS = 0.1, 1.0
_STATUS_PATIENCE = 5.0
_EXTENSION_MICROSECONDS = 60_000_000
_MOST_NAMED = 3


class Host:
    def __init__(self, client: Client, plan: Plan, detach: bool) -> None:
        """Make it before an owner is started, which would inherit systemd's socket."""
        self.exit_status = 0
        self._client = client
        self._notifier = Notifier()
        self._in_container = init.ends_container()
        self._has_instances = bool(plan.instances.hosts)
        self.is_manager = self._in_container or self._notifier.is_main_process
        """Whether it kills every process once this command has exited."""
        self._earlier_exits: dict[str, object] = {}
        self._settled: set[str] = set()
        self._ready = self._complained = False
        self._told: dict[str, object] = {}
        if detach and self._in_container:
            raise UsageError(
                "`up -d` is this container's first process, so everything would be killed when it "
                "returns: leave out -d"
            )

    def attend(self, going_down: Event) -> None:
        """`going_down` is set by a signal, or from here when a container is to end."""
        if self._notifier.wanted or self._in_container:
            Thread(target=self._watch, args=(going_down,), daemon=True).start()

    def _watch(self, going_down: Event) -> None:
        while not going_down.is_set():
            if (status := self._ask()) and status["supervisor"] == "up":
                rows = [row for row in status["processes"] if _counts(row, status)]
                deploying = status["deploy"] is not None  # It has processes yet to declare.
                self._report(rows, deploying, (status["proxy"] or {}).get("error"))
                if self._in_container and (why := self._why_to_end(status, rows, deploying)):
                    say(why)
                    going_down.set()
            going_down.wait(_CALM_SECONDS if self._ready else _BRISK_SECONDS)
        self._tell(STOPPING=1, STATUS="going down")
        while self._notifier.wanted:
            if self._ask():  # Each stop has a deadline of its own, which may be past systemd's.
                self._tell(EXTEND_TIMEOUT_USEC=_EXTENSION_MICROSECONDS)
            time.sleep(_CALM_SECONDS)

    def _ask(self) -> dict[str, Any] | None:
        """Only an owner knows whether a process that has exited is to be restarted."""
        try:
            status: dict[str, Any] = self._client.ask_once("status", timeout=_STATUS_PATIENCE)
        except (Error, OSError):
            return None
        return status

    def _report(self, rows: list[_Row], deploying: bool, proxy_error: str | None) -> None:
        news: dict[str, object] = {"STATUS": "; ".join(filter(None, (_summary(rows), proxy_error)))}
        if not self._ready and self._have_settled(rows) and not deploying:
            self._ready, news["READY"] = True, 1
        elif not self._ready:
            news["EXTEND_TIMEOUT_USEC"] = _EXTENSION_MICROSECONDS
        if not self._ready or news != self._told:
            self._tell(**news)
        self._told = {"STATUS": news["STATUS"]}

    def _have_settled(self, rows: list[_Row]) -> bool:
        """Whether each has got ready, or failed to at its first try. Holding back for one that
        fails would have systemd kill the healthy ones."""
        for row in rows:
            last = row["last_exit"]
            is_new = last != self._earlier_exits.setdefault(row["key"], last)
            # An `unknown` exit is that of a child from before a crash, found only now.
            failed = is_new and last and last["kind"] != "unknown" and _is_unasked(last)
            trying = row["state"] in ("starting", "running", "stopping") and not row["ready"]
            if not trying or failed:
                self._settled.add(row["key"])
        return all(row["key"] in self._settled or row["waiting_for"] for row in rows)

    def _why_to_end(self, status: dict[str, Any], rows: list[_Row], deploying: bool) -> str | None:
        # A release that fails on its way in or out leaves the active one serving.
        serving = {None} if deploying else {None, status["active_release"]}
        if failed := _fatal([row for row in rows if row["release"] in serving]):
            return f"the container can't go on{self._blame(failed)}"
        busy = deploying or self._has_instances or any(row["pid"] for row in status["processes"])
        if not busy and (ended := _ended(rows)) and not self._has_added_instances():
            vital = [row for row in ended if row["essential"] or row["task"]] or ended
            return f"no process is left to run{self._blame([*filter(_has_failed, vital)])}"
        return None

    def _has_added_instances(self) -> bool:
        try:
            return bool(self._client.ask_once("instance.list", _STATUS_PATIENCE)["instances"])
        except (Error, OSError):
            return True  # The next look will tell.

    def _blame(self, failed: list[_Row]) -> str:
        """Takes the exit status of the first of them, and names it."""
        if not failed:
            return ""
        first = min(failed, key=lambda row: (row["last_exit"] or {}).get("at") or 0)
        self.exit_status = _exit_status(first)
        return f" ({process_line(first)})"

    def _tell(self, **fields: object) -> None:
        try:
            self._notifier.send(**fields)
        except OSError as error:
            if not self._complained:
                say(f"NOTIFY_SOCKET can't be reached: {error.strerror or error}")
            self._complained = True


def _is_unasked(exit: dict[str, Any]) -> bool:
    return exit["kind"] != "requested" or exit["cause"] is not None


def _counts(row: _Row, status: dict[str, Any]) -> bool:
    """Jobs and instances come and go, and so do the processes of a past release."""
    past = row["release"] not in (None, status["active_release"]) and row["state"] == "stopped"
    return not family.is_managed(row["key"]) and not past and not row.get("left_out")


def _summary(rows: list[_Row]) -> str:
    late = [row for row in rows if not row["ready"] and row["state"] != "stopped"]
    text = f"{sum(row['ready'] for row in rows)} of {len(rows)} processes ready"
    named = ", ".join(f"{row['key']}: {row['state']}" for row in late[:_MOST_NAMED])
    return f"{text} ({named}{', ...' if len(late) > _MOST_NAMED else ''})" if late else text


def _fatal(rows: list[_Row]) -> list[_Row]:
    """Those that have failed for good, and are essential or hold up one that is."""
    by_name = defaultdict(list)
    for row in rows:
        by_name[family.split(row["name"])[0]].append(row)
    needed = [row for row in rows if row["essential"]]
    for row in needed:  # The list grows, by each name at most once.
        for name in row["waiting_for"]:
            needed += by_name.pop(name, [])
    return [row for row in needed if _has_failed(row)]


def _has_failed(row: _Row) -> bool:
    return row["state"] in ("exited", "failed") and _exit_status(row) != 0


def _ended(rows: list[_Row]) -> list[_Row]:
    """Those that have ended for good, if all the others only wait for them."""
    idle = (row for row in rows if row["state"] == "stopped" and not row.get("autostart", True))
    never_asked = {row["key"] for row in idle if not row["generation"]}
    own = [row for row in rows if not row["waiting_for"] and row["key"] not in never_asked]
    if any(row.get("schedule") for row in rows):
        return []
    return own if all(row["state"] in ("exited", "failed") for row in own) else []


def _exit_status(row: _Row) -> int:
    """As a shell would give it."""
    last = row["last_exit"] or {}
    if name := last.get("signal"):  # A real-time one has no name but its number: SIG36.
        return 128 + int(getattr(signal, name, None) or name.removeprefix("SIG"))
    code = last.get("code")
    return int(code or (code is None or row["state"] == "failed" or bool(row["unhealthy"])))
