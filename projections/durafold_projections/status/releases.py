"""Releases and deploys as text."""

from collections.abc import Iterator
from typing import Any

from durafold_projections.terminal import plain

_STEPS = {
    "services": "starting the missing services",
    "companions": "starting its companions",
    "proxied": "waiting until it is ready",
    "quieting": "waiting until no other release's service is active",
    "activating": "activating its services",
    "reactivating": "activating its services again, once those of the failed release are inactive",
    "switch": "switching the traffic",
    "singletons": "replacing the singletons",
}


def lines(status: dict[str, Any]) -> list[str]:
    """Those in use, the latest one if it failed, and the one that it rolled back from."""
    releases = status.get("releases", [])
    shown = [it for it in releases if it["stopped_at"] is None or _is_news(it, releases)]
    found = [
        f"release {_title(it)} {'' if it['state'] == 'failed' else 'is '}{it['state']}"
        + (f": {trouble}" if (trouble := it["error"] or crash_loop(it)) else "")
        for it in shown
    ]
    if status.get("awaiting_first_release") and not status["deploy"]:
        found.append("nothing runs before the first release: `durafold deploy PATH` starts one")
    found += filter(None, map(skipped, shown))
    if names := status.get("awaiting_deploy"):
        found.append(f"the config of {', '.join(names)} has changed: the next deploy applies that")
    if stale := awaiting_restart(status):
        found.append(stale)
    return [plain(line) for line in found]


def awaiting_restart(result: dict[str, Any]) -> str | None:
    if not (names := result.get("awaiting_restart")):
        return None
    what = f"an env file of {', '.join(names)} has changed"
    return f"{what}: `durafold restart {' '.join(names)}` applies that, as does the next deploy"


def _is_news(release: dict[str, Any], releases: list[dict[str, Any]]) -> bool:
    if release is releases[-1]:
        return bool(release["error"])
    loop = release.get("crash_loop")
    return bool(loop and release is releases[-2] and loop["rolled_back_to"] == releases[-1]["id"])


def crash_loop(release: dict[str, Any]) -> str | None:
    if not (loop := release.get("crash_loop")):
        return None
    what = f"it got into a crash loop ({loop['error']})"
    if loop["obstacle"]:
        return f"{what}, and was not rolled back: {loop['obstacle']}"
    to = loop["rolled_back_to"]
    return f"{what}, and was rolled back to {to}" if to else what


def skipped(release: dict[str, Any]) -> str | None:
    names = ", ".join(release.get("skipped_tasks", ()))
    return f"{release['id']} starts without {names}, since a later deploy began" if names else None


def label(row: dict[str, Any]) -> str:
    """A process's name with its release, in the form that the verbs take."""
    name, mark, number = row["name"].partition("#")
    return f"{name}:{row['release']}{mark}{number}" if row["release"] else str(row["name"])


def outcome(result: dict[str, Any]) -> str:
    release = result["release"]
    if trouble := crash_loop(release):
        return plain(f"{_title(release)} became active, but {trouble}")
    if release["state"] != "active":
        return plain(f"{_title(release)} became active, and a later deploy has replaced it")
    return plain(f"{_title(release)} is active{'' if result['changed'] else ' already'}")


def progress(status: dict[str, Any]) -> Iterator[str]:
    """What the deploy under way is doing, and waiting for."""
    if not (deploy := status["deploy"]):
        return
    id, step = deploy["release"], deploy["step"]
    yield f"{id}: {_STEPS[step]}"
    for row in status["processes"]:
        if row["state"] == "starting" and row["release"] in (id, None) and "@" not in row["key"]:
            if row["waiting_for"]:
                yield f"{id}: {row['name']} is waiting for {', '.join(row['waiting_for'])}"
            elif row["probe_error"]:
                is_deaf = row["port"] and "refused" in row["probe_error"]
                port = f" (its $PORT is {row['port']})" if is_deaf else ""
                yield f"{id}: {row['name']} is not ready yet: {row['probe_error']}{port}"
        elif row["state"] == "running" and row["task"] and row["release"] == id:
            if row.get("autostart", True):  # No other task is waited for.
                yield f"{id}: {row['name']} is running, and has to succeed"
        elif row["stop_step"] and (
            row["release"] == id
            or (step == "singletons" and row["policy"] == "singleton")
            or (step in ("quieting", "reactivating") and row.get("activation"))
        ):
            yield f"{id}: waiting for {row['key']} to stop"


def _title(release: dict[str, Any]) -> str:
    revision = f", revision {release['revision']}" if release["revision"] else ""
    return f"{release['id']} ({release['path']}{revision})"
