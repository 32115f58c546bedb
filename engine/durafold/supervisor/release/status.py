"""The releases' part of `status`."""

from durafold import replace
from durafold.supervisor.control.protocol import Status
from durafold.supervisor.process.rules.family import States
from durafold.supervisor.process.state import Policy, Process
from durafold.supervisor.release import view
from durafold.supervisor.release.rules import steps, tasks
from durafold.supervisor.release.vocabulary import Release, Releases


def describe(state: Releases, states: States | None = None) -> Status:
    in_use = (it for it in state.releases if it.phase != "stopped")
    return {
        "active_release": state.active,
        "release_references": [{"id": it.id, "path": it.path} for it in in_use],
        "releases": [row(state, it, states or {}) for it in state.releases],
        "deploy": _deploy(state),
    }


def with_upcoming(state: Releases, states: States) -> States:
    """A singleton that waits for the old one to stop is shown as starting."""
    upcoming = {
        key: replace(
            Process(it.spec, it.policy, wanted="up", start_owed=True),
            generation=(known := states.get(key, Process())).generation,
            run=known.run,
        )
        for key, it in steps.upcoming(state, states).items()
    }
    return {**states, **upcoming} if upcoming else states


def in_deploy_order(state: Releases, rows: list[Status]) -> list[Status]:
    """Services come first. It also tells a new singleton's row what it is waiting for."""
    if not state.vacated:
        lone = [it for it in rows if it["policy"] == "singleton"]
        old = [it["key"] for it in lone if it["release"] != state.active]
        for it in lone:
            if it["release"] == state.active and it["state"] == "starting" and not it["pid"]:
                it["waiting_for"] = old or it["waiting_for"]
    places = {it.id: number for number, it in enumerate(state.releases)}
    return sorted(rows, key=lambda row: places.get(row["release"], -1))


def policy_name(policy: Policy) -> str:
    """As in the config."""
    return "service" if policy.role == "per_release" else policy.role


def row(state: Releases, release: Release, states: States) -> Status:
    is_live = release.phase in ("starting", "active")
    return {
        "id": release.id,
        "path": release.path,
        "revision": release.revision,
        "state": view.state_of(release),
        "deployed_at": release.deployed_at,
        "drain_until": release.drain_until,
        "stopped_at": release.stopped_at,
        "error": release.failure and view.summary(release.failure),
        "skipped_tasks": tasks.skipped(state, release, states) if is_live else [],
    }


def _deploy(state: Releases) -> Status | None:
    if state.rollout:
        return {"release": state.rollout.release, "step": state.rollout.stage}
    if state.switching:
        return {"release": state.active, "step": "switch"}
    if state.active and not state.vacated and not state.halted:
        return {"release": state.active, "step": "singletons"}
    return None
