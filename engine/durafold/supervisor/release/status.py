"""The releases' part of `status`."""

from durafold import replace
from durafold.supervisor.control.protocol import Status
from durafold.supervisor.process.rules.family import States
from durafold.supervisor.process.state import Policy, Process
from durafold.supervisor.release import model, rules, view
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
        for key, it in rules.upcoming(state, states).items()
    }
    return {**states, **upcoming} if upcoming else states


def in_deploy_order(state: Releases, rows: list[Status]) -> list[Status]:
    """Services come first. It also tells a new singleton's row what it is waiting for."""
    if not state.vacated:
        singletons = [row for row in rows if row["policy"] == "singleton"]
        old = [row["key"] for row in singletons if row["release"] != state.active]
        for row in singletons:
            if row["release"] == state.active and row["state"] == "starting" and not row["pid"]:
                row["waiting_for"] = old or row["waiting_for"]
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
        "skipped_tasks": rules.skipped(state, release, states) if is_live else [],
    }


def _deploy(state: Releases) -> Status | None:
    id = state.rollout.release if state.rollout else state.active
    return {"release": id, "step": step} if (step := model.step(state)) else None
