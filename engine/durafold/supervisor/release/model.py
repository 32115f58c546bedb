"""The rules for releases. There is one instance, with the key `KEY`.

    starting -> active -> retiring -> draining -> drained -> stopping -> closing -> stopped
        `-- it failed -------^         a rollback makes any of these `starting` again

Invariants:

- At most one release is active, and at most one starting. Once one has been active, one always is.
- Only a release that was seen to be ready becomes active, but for the config's own folder, which
  replaces nothing.
- Nothing is done to a replaced release while requests may still be sent to it.
- A release's singletons are declared only after those of all others were seen to be gone.
- Until a release has stopped, it is active or some effect is pending that will move it on.
- After `down`, nothing is pending that would start a process.
"""

from functools import reduce
from itertools import takewhile
from typing import Any

from durafold import Context, Machine, Refused, Timer, replace
from durafold.supervisor.release import vocabulary as v
from durafold.supervisor.release.vocabulary import INITIAL, Release, ReleaseEvent, Releases

KEY = "releases"

NEXT_STAGE: dict[v.Stage, v.Stage] = {"services": "companions", "companions": "proxied"}


def decide(state: Releases, command: v.ReleaseCommand, ctx: Context) -> list[ReleaseEvent]:
    if isinstance(command, v.Report):
        events = _take_report(state, command, ctx)
    else:
        events = _take_wish(state, command, ctx)
    after = reduce(evolve, events, state)
    return events + [v.ReleasePruned(it.id) for it in _surplus(after, ctx.now)]


def _take_wish(state: Releases, command: v.Wish, ctx: Context) -> list[ReleaseEvent]:
    match command:
        case v.Deploy(request) | v.RollBack(request) if asked_by(state, request):
            pass
        case v.Deploy() | v.RollBack() if is_deploying(state):
            raise Refused("busy", "another deploy is under way")
        case v.Deploy(request, id, path, revision, members, services):
            _require_same_release(state.get(id), path, revision)
            if id != state.active:
                others = tuple(it.id for it in state.releases if it.id != id)
                begun = v.DeployBegun(id, path, revision, members, services, request, ctx.now)
                return [replace(begun, superseded=others)]
        case v.RollBack(request, id):
            if (target := rollback_target(state, id)).id != state.active:
                older = tuple(it.id for it in state.releases if is_superseded(state, it))
                return [v.RollbackBegun(target.id, request, ctx.now, older)]
        case v.UseConfigFolder(path, members) if state.active in (None, INITIAL):
            known = state.get(INITIAL)
            if not is_deploying(state) and (
                not known or (known.path, known.members) != (path, members)
            ):
                return [v.ConfigFolderUsed(path, members, ctx.now)]
        case v.SetRules(rules) if rules != state.rules:
            return [v.RulesChanged(rules)]
        case v.Resume() if state.active and (state.halted or state.staffed):
            return [v.ReleasesResumed()]
        case v.Halt() if state.releases and not state.halted:
            why = v.Failure("the supervisor was told to go down")
            failed = [v.DeployFailed(state.rollout.release, why)] if state.rollout else []
            return [*failed, v.ReleasesHalted()]
        case v.RequireActive(id) if id != state.active or not state.staffed:
            raise Refused("busy", "the active release is changing")
    return []


def is_deploying(state: Releases) -> bool:
    return state.rollout is not None or state.switching


def is_superseded(state: Releases, release: Release) -> bool:
    """Whether what its tasks prepare may have been taken further by those of another release."""
    if release.superseded or release.failure:
        return True
    # An event need not name those that it supersedes. The order of the deploys then tells.
    later = takewhile(lambda it: it.id != release.id, reversed(state.releases))
    return any(not it.superseded for it in later)


def asked_by(state: Releases, request: str) -> Release | None:
    return next((it for it in state.releases if it.request == request), None)


def _require_same_release(known: Release | None, path: str, revision: str | None) -> None:
    """The id of one that never served may be used for another try."""
    if known and known.turn and (known.path != path or revision not in (None, known.revision)):
        which = f"in {known.path}" + (f", revision {known.revision}" if known.revision else "")
        raise Refused("release_id_taken", f"{known.id} is the release {which}: give another --id")


def previous(state: Releases) -> Release | None:
    """The one that was active before the present one."""
    others = (it for it in state.releases if it.turn and it.id != state.active)
    return max(others, key=lambda it: it.turn, default=None)


def rollback_target(state: Releases, id: str | None) -> Release:
    target = previous(state) if id is None else state.get(id)
    if target and target.turn:
        return target
    if id is None:
        raise Refused("no_previous_release", "there is no earlier release to go back to")
    if target:
        raise Refused(
            "unknown_release", f"{id} never served: use `durafold deploy` to try it again"
        )
    known = ", ".join(it.id for it in state.releases if it.turn) or "none"
    raise Refused("unknown_release", f"there is no release {id[:200]!r}. On record: {known}")


def _take_report(state: Releases, command: v.Report, ctx: Context) -> list[ReleaseEvent]:
    id, owed = command.release, pending(state)
    match command:
        case v.NoteStageReady(_, stage) if v.AwaitStage(id, stage) in owed:
            last = stage not in NEXT_STAGE
            return [v.ReleaseActivated(id) if last else v.StageBegun(id, NEXT_STAGE[stage])]
        case v.NoteFailure(_, failure) if state.rollout and state.rollout.release == id:
            return [v.DeployFailed(id, failure)]
        case v.NoteSwitched() if v.Switch(id) in owed:
            return [v.TrafficSwitched(id)]
        case v.NoteStaffed() if v.Staff(id, state.vacated) in owed:
            return [v.ReleaseStaffed(id)]
        case v.NoteSingletonsGone() if v.AwaitSingletons(id) in owed:
            return [v.SingletonsVacated(id)]
        case v.NoteQuieted() if v.Quieten(id) in owed:
            timeout = state.rules.drain_timeout
            return [v.ReleaseQuieted(id, None if timeout is None else ctx.now + timeout)]
        case v.NoteDrained() | v.EndDrain() if v.AwaitDrained(id) in owed:
            return [v.ReleaseDrained(id, timed_out=isinstance(command, v.EndDrain))]
        case v.NoteDismissed() if v.Dismiss(id) in owed:
            return [v.ReleaseDismissed(id)]
        case v.NoteClientsGone() if v.AwaitClients(id) in owed:
            return [v.ReleaseServicesDismissed(id)]
        case v.NoteStopped() if v.AwaitStopped(id) in owed:
            return [v.ReleaseStopped(id, ctx.now)]
        case v.NoteDiscarded() if v.Discard(id) in owed:
            return [v.OutputDiscarded(id)]
    return []


def _surplus(state: Releases, now: float) -> list[Release]:
    """A run of failed deploys must not push out the release that `rollback` would go to."""
    stopped = [it for it in state.releases if it.phase == "stopped"]
    beyond, spared = stopped[: -state.rules.keep], previous(state)
    return [
        it
        for it in stopped
        if (it in beyond and it is not spared) or now >= (_expiry(state, it) or float("inf"))
    ]


def _expiry(state: Releases, release: Release) -> float | None:
    age = state.rules.keep_for
    return None if age is None or release.stopped_at is None else release.stopped_at + age


def evolve(state: Releases, event: ReleaseEvent) -> Releases:
    match event:
        case v.RulesChanged(rules):
            return replace(state, rules=rules)
        case v.ConfigFolderUsed(path, members, at):
            initial = Release(INITIAL, path, None, members, "active", "", at)
            return replace(_activated(_appended(state, initial), INITIAL), halted=False)
        case v.DeployBegun(id, path, revision, members, services, request, at, superseded):
            known = state.get(id)
            turn = known.turn if known else 0
            revision = known.revision if known and turn else revision
            begun = Release(id, path, revision, members, "starting", request, at, turn)
            return _superseded(_begun(state, begun, services), superseded)
        case v.RollbackBegun(id, request, at, superseded):
            old = state[id]
            begun = Release(
                id, old.path, old.revision, old.members, "starting", request, at, old.turn
            )
            return _superseded(_begun(state, begun, ()), superseded)
        case v.StageBegun(_, stage):
            return replace(state, rollout=state.rollout and replace(state.rollout, stage=stage))
        case v.DeployFailed(id, failure):
            return _changed(replace(state, rollout=None), id, phase="retiring", failure=failure)
        case v.ReleaseActivated(id):
            state = _changed(state, state.active, phase="retiring")
            return replace(_activated(state, id), rollout=None, switching=True)
        case v.TrafficSwitched():
            return replace(state, switching=False)
        case v.ReleaseStaffed():
            return replace(state, staffed=True)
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
            return replace(state, releases=kept, discarding=(*state.discarding, id))
        case v.OutputDiscarded(id):
            return replace(state, discarding=tuple(it for it in state.discarding if it != id))
        case v.ReleasesHalted():
            for it in state.releases:
                if it.phase in ("retiring", "draining"):
                    state = _changed(state, it.id, phase="drained", drain_until=None)
            return replace(state, halted=True, switching=False, staffed=False)
        case v.ReleasesResumed():
            return replace(state, halted=False, staffed=False)


def _changed(state: Releases, id: str | None, **fields: Any) -> Releases:
    releases = tuple(replace(it, **fields) if it.id == id else it for it in state.releases)
    return replace(state, releases=releases)


def _appended(state: Releases, release: Release) -> Releases:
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
    lone = any(it.policy.role == "singleton" for it in members)
    return replace(state, active=id, staffed=False, vacated=not lone)


def pending(state: Releases) -> list[v.ReleaseEffect | Timer]:
    effects: list[v.ReleaseEffect | Timer] = []
    if rollout := state.rollout:
        effects.append(v.AwaitStage(rollout.release, rollout.stage))
    if state.active and not state.halted:
        if state.switching:
            effects.append(v.Switch(state.active))
        if not state.staffed:
            effects.append(v.Staff(state.active, state.vacated))
        elif not state.vacated and not state.switching:
            effects.append(v.AwaitSingletons(state.active))
    for it in state.releases:
        effects += _way_out(state, it)
    if expiries := [at for it in state.releases if (at := _expiry(state, it)) is not None]:
        effects.append(Timer(min(expiries), v.Prune()))
    return [*effects, *map(v.Discard, state.discarding)]


def _way_out(state: Releases, release: Release) -> list[v.ReleaseEffect | Timer]:
    id, until = release.id, release.drain_until
    match release.phase:
        case "retiring" if not state.switching:
            return [v.Quieten(id)]
        case "draining":
            return [v.AwaitDrained(id), *([] if until is None else [Timer(until, v.EndDrain(id))])]
        case "drained":
            return [v.Dismiss(id)]
        case "stopping":
            return [v.AwaitClients(id)]
        case "closing":
            return [v.AwaitStopped(id)]
    return []


def is_steady(state: Releases) -> bool:
    """Whether all processes of the active release that are to be declared have been."""
    return not state.active or state.halted or (state.staffed and state.vacated)


def one_release_is_active(state: Releases) -> bool:
    active = [it.id for it in state.releases if it.phase == "active"]
    served = any(it.turn for it in state.releases)
    return active == ([state.active] if state.active or served else [])


def only_the_rollout_is_starting(state: Releases) -> bool:
    starting = [it.id for it in state.releases if it.phase == "starting"]
    return starting == ([state.rollout.release] if state.rollout else [])


def no_release_is_left_half_way(state: Releases) -> bool:
    moving = {getattr(effect, "release", None) for effect in pending(state)}
    resting = ("active", "stopped", *(["retiring"] if state.switching else []))
    return all(it.id in moving or it.phase in resting for it in state.releases)


def nothing_is_started_after_down(state: Releases) -> bool:
    starters = (v.AwaitStage, v.Staff)
    return not state.halted or not any(isinstance(it, starters) for it in pending(state))


release = Machine(
    "release",
    Releases,
    decide,
    evolve,
    pending,
    invariants=[
        one_release_is_active,
        only_the_rollout_is_starting,
        no_release_is_left_half_way,
        nothing_is_started_after_down,
    ],
)
