"""The `proxy` of `status`. Counts are asked of the generations themselves: no log has them."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from durafold.os import json_lines
from durafold.os.processes import identity
from durafold.reading import Snapshot
from durafold.supervisor.control.protocol import Status
from durafold.supervisor.process.model import process
from durafold.supervisor.process.state import Process
from durafold.supervisor.proxy.model import ALL, KEY, Proxy, proxy
from durafold.supervisor.proxy.program import socket_path
from durafold.supervisor.proxy.program.routes import EVERYTHING
from durafold.supervisor.release.model import KEY as RELEASES
from durafold.supervisor.release.model import release
from durafold.supervisor.release.vocabulary import Releases

_COUNTS = ("connections", "requests", "websockets", "waiting")
_PATIENCE = 0.5


def from_log(data_dir: str, log: Snapshot) -> Status | None:
    return describe(
        data_dir, log.state(proxy, KEY), log.states(process), log.state(release, RELEASES)
    )


def describe(
    data_dir: str, state: Proxy, processes: Mapping[str, Process], releases: Releases
) -> Status | None:
    """Blocks for half a second on each generation that is stuck, whose counts are then null."""
    if state.current is None:
        return None
    generations: list[Status] = []
    groups: dict[str, Counter[str]] = defaultdict(Counter)
    for key in state.keys:
        pid = _pid(data_dir, processes.get(key, Process()))
        counts = _ask(f"{data_dir}/{socket_path(key)}") if pid else {}
        for name, numbers in counts.get("groups", {}).items():
            groups[name].update(numbers)
        if key != state.current.key and state.serving:
            word = "draining"
        else:
            word = "serving" if counts.get("accepting") else "starting"
        generations.append(
            {"key": key, "pid": pid, "state": word, **{it: counts.get(it) for it in _COUNTS}}
        )
    error, key = state.error, state.current.key
    if error is None and generations[-1]["state"] != "serving":
        error = trouble(key, processes.get(key, Process()))
    return {
        "listen": state.address if state.listening else None,
        "port": state.port if state.listening else None,
        "pid": generations[-1]["pid"],
        **{name: sum(it[name] or 0 for it in generations) for name in _COUNTS},
        "groups": {name: dict(numbers) for name, numbers in groups.items()},
        "generations": generations,
        "error": error,
        "routes": routes(releases),
        "maintenance": maintenance(state),
    }


def routes(releases: Releases) -> dict[str, list[str]]:
    """Of each proxied process of the active release, as a config would have them."""
    return {
        name: [route.removesuffix("/") or EVERYTHING for route in own]
        for name, own in stored_routes(releases).items()
    }


def stored_routes(releases: Releases) -> dict[str, tuple[str, ...]]:
    """The same, as the proxy has them."""
    members = active.members if (active := releases.get(releases.active)) else ()
    proxied = (it for it in members if it.policy.role == "proxied")
    return {it.name: it.policy.routes or (EVERYTHING,) for it in proxied}


def maintenance(state: Proxy) -> list[Status]:
    return [
        {
            "name": None if name == ALL else name,
            "since": it.since,
            "retry_after": it.retry_after,
            "has_page": it.page is not None,
        }
        for name, it in sorted(state.maintenance.items())
    ]


def trouble(key: str, state: Process) -> str | None:
    """Why a generation that is not serving has failed, also while it is being tried again."""
    if state.spawn_error:
        return f"the proxy did not start: {state.spawn_error}"
    if not state.short_runs or (exit := state.last_exit) is None:
        return None
    if exit.signal:
        return f"the proxy was killed by {exit.signal}"
    how = "exited" if exit.code is None else f"exited with code {exit.code}"
    return f"the proxy {how}: see `durafold logs {key}`"


def _pid(data_dir: str, state: Process) -> int | None:
    if state.run is None or (child := state.run.child) is None:
        return None
    known = identity.Identity(child.realm, child.pid, child.start_ticks)
    return child.pid if identity.is_running(known, identity.realm(data_dir)) else None


def _ask(path: str) -> dict[str, Any]:
    try:
        return dict(json_lines.ask(path, {"op": "counts"}, _PATIENCE)["result"])
    except (OSError, KeyError):
        return {}
