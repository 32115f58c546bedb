"""The supervisor's status as text."""

import time
from typing import Any

from durafold.supervisor.process import problems
from durafold.supervisor.process.problems import AILMENTS
from durafold.words.amounts import counted, whole_span
from durafold_projections.status import alerts, releases, schedules, sites
from durafold_projections.status.instances import replication_warnings
from durafold_projections.terminal import paint, plain

_COLOURS = {
    "running": "green",
    "scheduled": "green",
    "stopped": "dim",
    "exited": "dim",
    "failed": "red",
}
_NOT_FOUND = 127
_PATH_ADVICE = (
    "a command was not found. The supervisor keeps the PATH that it was started with: "
    "to change that, run `durafold up -d --update-env`"
)
_STOP_STEPS = {
    "dependents": "waiting for those that come after it",
    "requests": "finishing its requests",
    **{hook: f"running its {hook} hook" for hook in ("quiet", "drain", "stop")},
    "exit": "waiting for it to exit",
    "kill": "waiting for SIGKILL to take effect",
}


def status_lines(status: dict[str, Any], colour: bool) -> list[str]:
    lines = [headline(status)]
    if status["error"]:
        lines.append(plain(status["error"]))
    if (transition := status.get("owner_transition")) and transition["disruptive"]:
        lines.append(plain(f"the last owner transition was disruptive: {transition['reason']}"))
    lines += _proxy_lines(status.get("proxy"))
    lines += releases.lines(status)
    if rows := status["processes"]:
        table = [("NAME", "STATE", "PID", "GEN", "")] + [
            (
                plain(releases.label(r)),
                schedules.state(r),
                str(r["pid"] or "-"),
                str(r["generation"]),
                note(r),
            )
            for r in rows
        ]
        widths = [max(len(cells[column]) for cells in table) for column in range(4)]
        lines.append("")
        for index, (name, state, pid, generation, said) in enumerate(table):
            shown = state.ljust(widths[1])
            if colour and index:
                shown = paint(shown, _COLOURS.get(state, "yellow"))
            cells = name.ljust(widths[0]), shown, pid.rjust(widths[2]), generation.rjust(widths[3])
            lines.append("  ".join((*cells, said)).rstrip())
    lines += schedules.warnings(rows)
    for row in rows:
        if dropped := row.get("output_dropped"):
            what = f"the output of {row['name']} is being dropped: {dropped:,} bytes so far"
            lines.append(plain(f"warning: the disk is full or can't be written, so {what}"))
        for what in ("output", "cleanup"):
            if error := row.get(f"{what}_error"):
                lines.append(plain(f"warning: the {what} of {row['name']} is held up: {error}"))
    wanted = (row for row in rows if row["state"] != "stopped" and "@" not in row["name"])
    if lost := [releases.label(row) for row in wanted if row["exit_code"] == _NOT_FOUND]:
        lines.append(plain(f"warning: {', '.join(lost)} exited with {_NOT_FOUND}: {_PATH_ADVICE}"))
    lines += map(plain, replication_warnings(status))
    lines += map(plain, alerts.lines(status))
    return lines


def process_line(row: dict[str, Any]) -> str:
    line = f"{plain(releases.label(row))}: {schedules.state(row)}"
    if row["pid"]:
        port = f", port {row['port']}" if row["port"] else ""
        probe = f", probe: {plain(row['probe_error'])}" if row["probe_error"] else ""
        return f"{line}, pid {row['pid']}, generation {row['generation']}{port}{probe}"
    return f"{line}, {said}" if (said := note(row)) else line


def hold_up(row: dict[str, Any]) -> str | None:
    """What a stop of it is waiting for. It changes only when that does."""
    why = row["cleanup_error"]
    if (
        not why
        and row["state"] == "stopping"
        and (row["stop_step"] or row["error"] or not row.get("schedule"))
    ):
        why = row["error"] or _STOP_STEPS.get(row["stop_step"], _STOP_STEPS["kill"])
    pid = f" (pid {row['pid']})" if row["pid"] else ""
    return plain(f"{releases.label(row)}{pid} is not gone yet: {why}") if why else None


def headline(status: dict[str, Any]) -> str:
    owner, guardian = status["owner"], status["guardian"]
    if not owner and not guardian:
        if status["supervisor"] == "down":
            return "durafold is down"
        return "durafold has no owner and no guardian: run `durafold up` or `durafold down`"
    who = ", ".join(
        f"{role} {holder['pid']}" if holder else f"no {role}"
        for role, holder in (("owner", owner), ("guardian", guardian))
    )
    return f"durafold is {'up' if status['supervisor'] == 'up' else 'going down'}: {who}"


def note(row: dict[str, Any]) -> str:
    notes, scheduled = [], schedules.notes(row)
    if row["started_at"] is not None:
        notes.append(f"up {whole_span(time.time() - row['started_at'])}")
        if row["last_exit"] and _is_bare_failure(row["last_exit"]):
            notes.append(f"last time: {_ending(row['last_exit'])}")
    elif row["last_exit"] and row["state"] != "starting" and not (row["error"] or scheduled):
        notes.append(_ending(row["last_exit"]))
    notes += _problems(row)
    if row.get("left_out"):
        notes.append("`up` named others")
    if row.get("activation") and row["state"] == "running":
        notes.append(row["activation"])
    if row["port"]:
        notes.append(f"port {row['port']}")
    if row.get("task") and row["state"] == "running" and not scheduled:
        notes.append("a task, ready once it exits with 0")
    if row["waiting_for"]:
        notes.append(f"waiting for {plain(', '.join(row['waiting_for']))}")
    if row["probe_error"]:
        notes.append(f"probe: {plain(row['probe_error'])}")
    if fault := row["unhealthy"]:
        notes.append(f"{AILMENTS[fault['reason']]}: {plain(fault['detail'])}")
    notes.append(_STOP_STEPS.get(row["stop_step"], ""))
    if row["error"]:
        notes.append(plain(row["error"]))
    if row["restart_at"] is not None:
        notes.append(f"next try in {whole_span(row['restart_at'] - time.time())}")
    return "; ".join(filter(None, [*notes, *scheduled]))


def _ending(last: dict[str, Any]) -> str:
    if last["kind"] == "requested" and last["signal"] != "SIGKILL":
        return ""
    if last["signal"]:
        return f"killed by {last['signal']}"
    return "exit status unknown" if last["code"] is None else f"exit code {last['code']}"


def _is_bare_failure(last_exit: dict[str, Any]) -> bool:
    """Whether its exit status is all that is known of it. Otherwise `_problems` tells."""
    return last_exit["kind"] in ("error", "signal") and not last_exit.get("cause")


def _problems(row: dict[str, Any]) -> list[str]:
    """A failed probe, the memory limit and the OOM killer. An older owner's row lacks those."""
    said = []
    cause = (row["last_exit"] or {}).get("cause")
    # Until the next generation has started, `unhealthy` tells the same.
    if cause and not row["unhealthy"]:
        is_past = row["started_at"] is not None or row["state"] == "starting" or row["error"]
        when = "last time: " if is_past else ""
        said.append(when + problems.describe(cause["reason"], cause["detail"]))
    if kills := row.get("oom_kills"):
        who = "" if kills["generation"] == row["generation"] else "the one before "
        lost = problems.describe_kills(kills["count"], kills["detail"])
        said.append(f"{who}{lost} {whole_span(time.time() - kills['at'])} ago")
    return [plain(it) for it in said]


def _proxy_lines(proxy: dict[str, Any] | None) -> list[str]:
    if proxy is None:
        return []
    where = proxy["listen"]
    if proxy["port"]:
        where = f"http://{where.rpartition(':')[0]}:{proxy['port']}"
    parts = [
        plain(where or "not listening"),
        f"pid {proxy['pid']}" if proxy["pid"] else "no process",
    ]
    parts.append(counted(proxy["connections"], "connection"))
    if proxy["requests"]:
        parts.append(f"{counted(proxy['requests'], 'request')} in flight")
    if proxy["websockets"]:
        parts.append(counted(proxy["websockets"], "WebSocket"))
    if proxy["waiting"]:
        parts.append(f"{proxy['waiting']} waiting for a backend")
    if draining := sum(it["state"] == "draining" for it in proxy["generations"]):
        parts.append(f"{counted(draining, 'older generation')} draining")
    errors = [plain(proxy["error"])] if proxy["error"] else []
    return [f"proxy: {', '.join(parts)}", *errors, *sites.lines(proxy)]
