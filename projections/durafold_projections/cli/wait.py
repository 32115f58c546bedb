"""`durafold wait`."""

import math
import time
from typing import Any

import click

from durafold import Refused, UsageError
from durafold.os.pacing import pauses
from durafold.supervisor.process.rules import family
from durafold.supervisor.spelling import nearest
from durafold_projections.cli.options import json_option, location_options, seconds
from durafold_projections.cli.supervisor import open_client, print_processes
from durafold_projections.status.releases import label
from durafold_projections.status.text import process_line

_Row = dict[str, Any]

_FIRST_POLL = 0.02
_SLOWEST_POLL = 0.25
_AT_REST = ("stopped", "exited", "failed")


@click.command()
@click.argument("names", metavar="[NAME]...", nargs=-1)
@click.option("--all", "every", is_flag=True, help="The same as giving no NAME.")
@click.option(
    "--for",
    "goal",
    type=click.Choice(["ready", "exit"]),
    default="ready",
    help="What to wait for [ready]. A task is ready once it has succeeded.",
)
@click.option("--timeout", type=seconds, metavar="DURATION", help="Fail after this long.")
@location_options
@json_option
def wait(
    names: tuple[str, ...],
    every: bool,
    goal: str,
    timeout: float | None,
    config_file: str | None,
    data_dir: str | None,
    as_json: bool,
) -> None:
    """Wait until processes are ready, or have exited. Without a NAME: all that are not stopped.

    Scheduled tasks count only if they are named: this then waits until no run is going on, and
    fails unless the last one succeeded.

    Fail once a process is stopped, exited or failed without having succeeded, or is waiting for
    such a one. With `--for exit`, return when the present generation has ended, however it did.
    """
    if every and names:
        raise UsageError("give the NAME of each process to wait for, or else --all")
    client = open_client(config_file, data_dir)
    timeout = math.inf if timeout is None else timeout
    deadline, pace = time.monotonic() + timeout, pauses(_FIRST_POLL, _SLOWEST_POLL, factor=1.5)
    first_seen: dict[str, int] = {}
    active = None
    for status in client.statuses():
        # An exit is awaited of the release that was active at the first look.
        active = (goal == "exit" and active) or status["active_release"]
        rows = _chosen(status, names, goal, active)
        if goal == "exit":
            late = [row for row in rows if not _has_exited(row, first_seen)]
        else:
            late = [row for row in rows if not row["ready"] and not row.get("schedule")]
            _require_hope(late, status["processes"])
            late += filter(_is_running_by_schedule, rows)
        if late or not rows:
            client.require_survivor()
        if not late:
            break
        if (left := deadline - time.monotonic()) <= 0:
            raise Refused("wait_timeout", f"gave up after {timeout:g} s: {process_line(late[0])}")
        time.sleep(min(next(pace), left))
    single = len(rows) == 1 and names in ((rows[0]["name"],), (label(rows[0]),))
    print_processes(rows[0] if single else {"processes": rows}, as_json)


def _is_called(row: _Row, name: str, release: str | None) -> bool:
    """A name without a release means a service, or the process of `release`."""
    names = [label(row), *([row["name"]] if row["release"] == release else [])]
    return any(name in (it, it.partition("#")[0]) for it in names)


def _chosen(
    status: dict[str, Any], names: tuple[str, ...], goal: str, active: str | None
) -> list[_Row]:
    rows = status["processes"]
    replaced = {it["id"] for it in status["releases"]} - {status["active_release"]}
    for name in names:
        left = (
            goal == "exit" and (family.release_of(name) or active) in replaced
        )  # Its rows have gone.
        if not left and not any(_is_called(row, name, active) for row in rows):
            near = nearest(name, (row["name"] for row in rows))
            advice = f"Did you mean {near!r}?" if near else "`durafold up` applies the config"
            raise Refused("unknown_process", f"there is no process named {name[:200]!r}. {advice}")
    if not names:
        ours = (it for it in rows if it["release"] in (None, active) and "@" not in it["name"])
        return [it for it in ours if it["state"] != "stopped" and not it.get("schedule")]
    return [row for row in rows if any(_is_called(row, name, active) for name in names)]


def _is_running_by_schedule(row: _Row) -> bool:
    """In whichever release. Refuses if it is not, and its last run did not succeed."""
    own = row.get("schedule")
    if own and not own["running"] and (own["last_run"] or {}).get("outcome") != "succeeded":
        raise Refused("not_ready", process_line(row) + ("" if own["last_run"] else "; no run yet"))
    return bool(own and own["running"])


def _has_exited(row: _Row, first_seen: dict[str, int]) -> bool:
    """Of the generation, or the scheduled runs, that were under way at the first look."""
    if own := row.get("schedule"):
        numbers = [run["number"] for run in own["running"]]
        latest = first_seen.setdefault(row["name"], max(numbers, default=0))
        return all(number > latest for number in numbers)
    awaited = row["generation"] + bool(row["waiting_for"])
    first = first_seen.setdefault(row["key"], awaited)
    return bool(row["state"] in (*_AT_REST, "backoff") or row["generation"] > first)


def _require_hope(late: list[_Row], rows: list[_Row]) -> None:
    """Refuses if one of them, or what it is waiting for, will not get ready by itself."""
    ahead, seen = list(late), set[str]()
    while ahead:
        row = ahead.pop()
        if row["state"] in _AT_REST and not row["ready"]:
            raise Refused("not_ready", process_line(row))
        for name in set(row["waiting_for"]) - seen:
            seen.add(name)
            ahead += [other for other in rows if _is_called(other, name, row["release"])]
