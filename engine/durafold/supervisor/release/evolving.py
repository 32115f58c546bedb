"""What each event makes of the release machine's state. model.py has the other rules."""

from typing import Any

from durafold import replace
from durafold.supervisor.release import vocabulary as v
from durafold.supervisor.release.vocabulary import INITIAL, Release, ReleaseEvent, Releases

MOST_ANSWERED = 100


def evolve(state: Releases, event: ReleaseEvent) -> Releases:
    match event:
        case v.RulesChanged(rules):
            return replace(state, rules=rules, watch=state.watch if rules.rollback_within else None)
        case v.ConfigNamed(path):
            return replace(state, config=path)
        case v.FirstReleaseAwaited(on):
            return replace(state, awaiting_first=on)
        case v.ReleaseKept(id, request):
            return _answered(state, replace(state[id], request=request, means="none"))
        case v.ConfigFolderUsed(path, members, at):
            initial = Release(INITIAL, path, None, members, "active", "", at)
            return replace(_activated(_appended(state, initial), INITIAL), halted=False)
        case v.DeployBegun(id, path, revision, members, services, request, at, superseded, means):
            known = state.get(id)
            turn = known.turn if known else 0
            revision = known.revision if known and turn else revision
            begun = Release(id, path, revision, members, "starting", request, at, turn, means=means)
            return _superseded(_begun(state, begun, services), superseded)
        case v.RollbackBegun(id, request, at, superseded, means):
            old = state[id]
            begun = Release(
                id,
                old.path,
                old.revision,
                old.members,
                "starting",
                request,
                at,
                old.turn,
                means=means,
            )
            return _superseded(_begun(state, begun, ()), superseded)
        case v.StageBegun(_, stage):
            state = replace(state, deactivated=state.deactivated or stage == "handover")
            return _rolled_on(state, stage=stage)
        case v.ProbationBegun(_, until):
            return _rolled_on(state, probation_until=until)
        case v.ProbationEnded():
            ended = state.rollout.probation_until if state.rollout else None
            return _rolled_on(state, probation_until=None, proven_until=ended)
        case v.FailureSeen(_, failure):
            return _rolled_on(state, failure=failure)
        case v.DeployFailed(id, failure):
            # One that `down` has cut short names no process, and is taken up again after `up`.
            if state[id].means == "automatic" and failure.process:
                state = _crash_loop_ended(state, obstacle=failure)
            return _changed(replace(state, rollout=None), id, phase="retiring", failure=failure)
        case v.ReleaseActivated(id, watch, by_hand):
            if state[id].means == "automatic":
                state = _crash_loop_ended(state, rolled_back_to=id)
            state = _activated(_changed(state, state.active, phase="retiring"), id)
            state = replace(state, rollout=None, switching=True, only=())
            return replace(state, deactivated=False, watch=watch, by_hand=by_hand)
        case v.ReleaseReactivated():
            return replace(state, deactivated=False)
        case v.CrashSeen(_, failure):
            assert state.watch is not None
            crashes = (*state.watch.crashes, failure)
            return replace(state, watch=replace(state.watch, crashes=crashes))
        case v.CrashLoopSeen(id, failure, at):
            return _changed(replace(state, watch=None), id, crash_loop=v.CrashLoop(failure, at))
        case v.RollbackForgone(_, obstacle):
            return _crash_loop_ended(state, obstacle=v.Failure(obstacle))
        case v.WatchEnded():
            return replace(state, watch=None)
        case v.TrafficSwitched():
            return replace(state, switching=False)
        case v.ReleaseStaffed():
            return replace(state, staffed=True, by_hand=() if state.vacated else state.by_hand)
        case v.SingletonsVacated():
            return replace(state, vacated=True, staffed=False)
        case v.ReleaseQuieted(id, until):
            return _changed(state, id, phase="draining", drain_until=until)
        case v.ReleaseDrained(id):
            return _changed(state, id, phase="drained", drain_until=None)
        case v.ReleaseDismissed(id):
            return _changed(state, id, phase="stopping")
        case v.ReleaseServicesDismissed(id):
            return _changed(state, id, phase="closing")
        case v.ReleaseStopped(id, at):
            return _changed(state, id, phase="stopped", stopped_at=at)
        case v.ReleasePruned(id):
            kept = tuple(it for it in state.releases if it.id != id)
            state = _answered(state, state[id])
            return replace(state, releases=kept, discarding=(*state.discarding, id))
        case v.OutputDiscarded(id):
            return replace(state, discarding=tuple(it for it in state.discarding if it != id))
        case v.ReleasesHalted():
            for old in state.releases:
                if old.phase in ("retiring", "draining"):
                    state = _changed(state, old.id, phase="drained", drain_until=None)
            return replace(state, halted=True, switching=False, staffed=False, only=(), by_hand=())
        case v.ProcessesChosen(only):
            return replace(state, only=only)
        case v.ReleasesResumed():
            return replace(state, halted=False, staffed=False)


def _rolled_on(state: Releases, **fields: Any) -> Releases:
    return replace(state, rollout=state.rollout and replace(state.rollout, **fields))


def _changed(state: Releases, id: str | None, **fields: Any) -> Releases:
    releases = tuple(replace(it, **fields) if it.id == id else it for it in state.releases)
    return replace(state, releases=releases)


def _crash_loop_ended(state: Releases, **fields: Any) -> Releases:
    active = state.get(state.active)
    assert active and active.crash_loop
    return _changed(state, active.id, crash_loop=replace(active.crash_loop, **fields))


def _answered(state: Releases, release: Release | None) -> Releases:
    """Keeps what a repeat of the release's request has to be told."""
    if release is None or release.means in (None, "automatic"):
        return state
    answer = replace(release, members=(), phase="stopped", drain_until=None)
    return replace(state, answered=(*state.answered, answer)[-MOST_ANSWERED:])


def _appended(state: Releases, release: Release) -> Releases:
    state = _answered(state, state.get(release.id))
    others = (it for it in state.releases if it.id != release.id)
    discarding = tuple(it for it in state.discarding if it != release.id)
    return replace(state, releases=(*others, release), discarding=discarding)


def _begun(state: Releases, release: Release, services: tuple[str, ...]) -> Releases:
    rollout = v.Rollout(release.id, services=services)
    return replace(_appended(state, release), rollout=rollout, halted=False)


def _superseded(state: Releases, ids: tuple[str, ...]) -> Releases:
    named = set(ids)
    releases = (replace(it, superseded=True) if it.id in named else it for it in state.releases)
    return replace(state, releases=tuple(releases))


def _activated(state: Releases, id: str) -> Releases:
    state = _changed(state, id, phase="active", turn=1 + max(it.turn for it in state.releases))
    members = (member for it in state.releases if it.phase != "stopped" for member in it.members)
    has_singletons = any(member.policy.role == "singleton" for member in members)
    state = replace(state, active=id, awaiting_first=False, watch=None)
    return replace(state, staffed=False, vacated=not has_singletons)
