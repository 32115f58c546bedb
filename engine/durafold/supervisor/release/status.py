"""The releases' part of `status`, and the short forms of a release's state and failure."""

from durafold import replace
from durafold.supervisor.control.protocol import Status
from durafold.supervisor.process.rules import family
from durafold.supervisor.process.rules.family import States
from durafold.supervisor.process.state import Policy, Process
from durafold.supervisor.release import model, rules
from durafold.supervisor.release.vocabulary import CrashLoop, Failure, Phase, Release, Releases

_STATES: dict[Phase, str] = {"retiring": "draining", "drained": "stopping", "closing": "stopping"}


def describe(state: Releases, states: States) -> Status:
    in_use = (it for it in state.releases if it.phase != "stopped")
    return {
        "active_release": state.active,
        "release_references": [{"id": it.id, "path": it.path} for it in in_use],
        "releases": [row(state, it, states) for it in state.releases],
        "deploy": _deploy(state),
        "awaiting_first_release": state.awaiting_first,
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
    watch = state.watch if release.id == state.active else None
    return {
        "id": release.id,
        "path": release.path,
        "revision": release.revision,
        "state": state_of(release),
        "deployed_at": release.deployed_at,
        "drain_until": release.drain_until,
        "stopped_at": release.stopped_at,
        "error": release.failure and summary(release.failure),
        "skipped_tasks": rules.skipped(state, release, states) if is_live else [],
        "watched_until": watch and watch.until,
        "crash_loop": release.crash_loop and _crash_loop(release.crash_loop),
    }


def _crash_loop(loop: CrashLoop) -> Status:
    return {
        "error": summary(loop.failure),
        "at": loop.at,
        "rolled_back_to": loop.rolled_back_to,
        "obstacle": loop.obstacle and obstacle(loop.obstacle),
    }


def obstacle(failure: Failure) -> str:
    """Why a crash loop was not rolled back."""
    id = failure.process and family.release_of(failure.process)
    return f"{id} did not come up: {summary(failure)}" if id else summary(failure)


def state_of(release: Release) -> str:
    has_failed = release.crash_loop or (release.failure and not release.turn)
    if has_failed and release.phase == "stopped":
        return "failed"
    return _STATES.get(release.phase, release.phase)


def summary(failure: Failure) -> str:
    who, exit = f"{family.plain(failure.process)} " if failure.process else "", failure.exit
    if exit is None:
        return who + failure.what
    if exit.signal:
        return f"{who}was killed by {exit.signal}"
    if exit.code is None:
        return f"{who}exited, with an unknown status"
    return f"{who}exited with code {exit.code}"


def _deploy(state: Releases) -> Status | None:
    id = state.rollout.release if state.rollout else state.active
    return {"release": id, "step": step} if (step := model.step(state)) else None
