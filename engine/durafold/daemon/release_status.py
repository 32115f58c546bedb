"""The releases' part of `status`."""

from durafold.daemon import release_failures
from durafold.daemon.protocol import Status
from durafold.machines.process.state import Policy
from durafold.machines.release.vocabulary import Phase, Release, Releases

_STATES: dict[Phase, str] = {"retiring": "draining", "drained": "stopping", "closing": "stopping"}


def describe(state: Releases) -> Status:
    in_use = (it for it in state.releases if it.phase != "stopped")
    return {
        "active_release": state.active,
        "release_references": [{"id": it.id, "path": it.path} for it in in_use],
        "releases": [row(it) for it in state.releases],
        "deploy": _deploy(state),
    }


def in_deploy_order(state: Releases, rows: list[Status]) -> list[Status]:
    """Services come first."""
    places = {it.id: number for number, it in enumerate(state.releases)}
    return sorted(rows, key=lambda row: places.get(row["release"], -1))


def policy_name(policy: Policy) -> str:
    """As in the config."""
    return "service" if policy.role == "per_release" else policy.role


def row(release: Release) -> Status:
    failed = release.failure and not release.turn and release.phase == "stopped"
    return {
        "id": release.id,
        "path": release.path,
        "revision": release.revision,
        "state": "failed" if failed else _STATES.get(release.phase, release.phase),
        "deployed_at": release.deployed_at,
        "drain_until": release.drain_until,
        "stopped_at": release.stopped_at,
        "error": release.failure and release_failures.summary(release.failure),
    }


def _deploy(state: Releases) -> Status | None:
    if state.rollout:
        return {"release": state.rollout.release, "step": state.rollout.stage}
    if state.switching:
        return {"release": state.active, "step": "switch"}
    if state.active and not state.vacated and not state.halted:
        return {"release": state.active, "step": "singletons"}
    return None
