"""The rules for releases. There is one instance, with the key `KEY`.

Each release has a phase:

    starting -> active -> retiring -> draining -> drained -> stopping -> closing -> stopped
        `-- it failed -------^         a rollback makes any of these `starting` again

A deploy or rollback has a step. Its release is `starting` in the first three, and then `active`:

    services -> companions -> proxied -> switch -> singletons

Invariants:

- At most one release is active, and at most one starting. Once one has been active, one always is.
- Only a release that was seen to be ready becomes active, but for the config's own folder, which
  replaces nothing. A process that has no readiness probe is ready once it has lasted `PROBATION`.
- Nothing is done to a replaced release while requests may still be sent to it.
- A release's singletons are declared only after those of all others were seen to be gone.
- Until a release has stopped, it is active or some effect is pending that will move it on.
- After `down`, nothing is pending that would start a process.
"""

from functools import reduce
from itertools import takewhile
from typing import Any

from durafold import Context, Effect, Machine, Refused, Timer, replace
from durafold.supervisor.release import vocabulary as v
from durafold.supervisor.release.vocabulary import INITIAL, Release, ReleaseEvent, Releases

KEY = "releases"

NEXT_STAGE: dict[v.Stage, v.Stage] = {"services": "companions", "companions": "proxied"}

PROBATION = 0.5
"""In seconds."""


# What a state means.


def step(state: Releases) -> v.Step | None:
    """Of the deploy or rollback that is under way."""
    if state.rollout:
        return state.rollout.stage
    if state.switching:
        return "switch"
    return "singletons" if state.active and not state.vacated and not state.halted else None


def is_deploying(state: Releases) -> bool:
    """Whether another deploy has to wait. It need not wait for singletons."""
    return step(state) not in (None, "singletons")


def is_steady(state: Releases) -> bool:
    """Whether all processes of the active release that are to be declared have been."""
    return not state.active or state.halted or (state.staffed and state.vacated)


def is_superseded(state: Releases, release: Release) -> bool:
    """Whether what its tasks prepare may have been taken further by those of another release."""
    if release.superseded or release.failure:
        return True
    # An event need not name those that it supersedes. The order of the deploys then tells.
    later = takewhile(lambda it: it.id != release.id, reversed(state.releases))
    return any(not it.superseded for it in later)


def asked_by(state: Releases, request: str) -> Release | None:
    return next((it for it in state.releases if it.request == request), None)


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


# Decide.


def decide(state: Releases, command: v.ReleaseCommand, ctx: Context) -> list[ReleaseEvent]:
    if isinstance(command, v.Report):
        events = [] if _is_late(state, command) else [_take_report(state, command, ctx.now)]
    else:
        events = [] if isinstance(command, v.Prune) else _take_command(state, command, ctx.now)
    after = reduce(evolve, events, state)
    return events + [v.ReleasePruned(old.id) for old in _surplus(after, ctx.now)]


def _take_command(state: Releases, command: v.UserCommand, now: float) -> list[ReleaseEvent]:
    match command:
        case v.Deploy(request) | v.RollBack(request) if asked_by(state, request):
            pass
        case v.Deploy() | v.RollBack() if is_deploying(state):
            raise Refused("busy", "another deploy is under way")
        case v.Deploy(request, id, path, revision, members, services):
            _require_same_release(state.get(id), path, revision)
            if id != state.active:
                others = tuple(it.id for it in state.releases if it.id != id)
                begun = v.DeployBegun(id, path, revision, members, services, request, now)
                return [replace(begun, superseded=others)]
        case v.RollBack(request, id):
            if (target := rollback_target(state, id)).id != state.active:
                older = tuple(it.id for it in state.releases if is_superseded(state, it))
                return [v.RollbackBegun(target.id, request, now, older)]
        case v.UseConfigFolder(path, members) if state.active in (None, INITIAL):
            known = state.get(INITIAL)
            if not is_deploying(state) and (
                not known or (known.path, known.members) != (path, members)
            ):
                return [v.ConfigFolderUsed(path, members, now)]
        case v.SetRules(rules) if rules != state.rules:
            return [v.RulesChanged(rules)]
        case v.Choose(only) if only != state.only:
            return [v.ProcessesChosen(only)]
        case v.Resume() if state.active and (state.halted or state.staffed):
            return [v.ReleasesResumed()]
        case v.Halt() if state.releases and not state.halted:
            rollout, why = state.rollout, v.Failure("the supervisor was told to go down")
            failed = [v.DeployFailed(rollout.release, rollout.failure or why)] if rollout else []
            return [*failed, v.ReleasesHalted()]
        case v.RequireActive(id) if id != state.active or not state.staffed:
            raise Refused("busy", "the active release is changing")
    return []


def _require_same_release(known: Release | None, path: str, revision: str | None) -> None:
    """The id of one that never served may be used for another try."""
    if known and known.turn and (known.path != path or revision not in (None, known.revision)):
        which = f"in {known.path}" + (f", revision {known.revision}" if known.revision else "")
        raise Refused("release_id_taken", f"{known.id} is the release {which}: give another --id")


_ANSWERS: dict[type[v.Report], type[Effect]] = {
    v.EndProbation: v.AwaitProbation,
    v.NoteFailure: v.AwaitStage,
    v.NoteLastProbe: v.ReadLastProbe,
    v.NoteSwitched: v.Switch,
    v.NoteStaffed: v.Staff,
    v.NoteSingletonsGone: v.AwaitSingletons,
    v.NoteQuieted: v.Quieten,
    v.NoteDrained: v.AwaitDrained,
    v.EndDrain: v.AwaitDrained,
    v.NoteDismissed: v.Dismiss,
    v.NoteClientsGone: v.AwaitClients,
    v.NoteStopped: v.AwaitStopped,
    v.NoteDiscarded: v.Discard,
}


def _is_late(state: Releases, report: v.Report) -> bool:
    """Whether the effect that it answers is no longer pending. Such a report is dropped."""
    id = report.release
    owed = [it for it in pending(state) if not isinstance(it, Timer) and it.release == id]
    match report:
        case v.NoteStageReady(_, stage):
            return v.AwaitStage(id, stage) not in owed
    return _ANSWERS[type(report)] not in map(type, owed)


def _take_report(state: Releases, report: v.ReleaseReport, now: float) -> ReleaseEvent:
    id = report.release
    match report:
        case v.NoteStageReady(_, stage) if stage in NEXT_STAGE:
            return v.StageBegun(id, NEXT_STAGE[stage])
        case v.NoteStageReady(_, _, started):
            assert state.rollout is not None
            proven = state.rollout.proven_until
            ends = [at + PROBATION for at in started if is_on_probation(at, now)]
            ends = [end for end in ends if proven is None or end > proven]
            # However old it is by the log, it may have ended while no owner was there to see it.
            if ends or (started and proven is None):
                return v.ProbationBegun(id, max(ends, default=now))
            return v.ReleaseActivated(id)
        case v.EndProbation():
            return v.ProbationEnded(id)
        case v.NoteFailure(_, failure, probed):
            return v.FailureSeen(id, failure) if probed else v.DeployFailed(id, failure)
        case v.NoteLastProbe(_, error):
            assert state.rollout and state.rollout.failure
            return v.DeployFailed(id, replace(state.rollout.failure, probe=error))
        case v.NoteSwitched():
            return v.TrafficSwitched(id)
        case v.NoteStaffed():
            return v.ReleaseStaffed(id)
        case v.NoteSingletonsGone():
            return v.SingletonsVacated(id)
        case v.NoteQuieted():
            timeout = state.rules.drain_timeout
            return v.ReleaseQuieted(id, None if timeout is None else now + timeout)
        case v.NoteDrained() | v.EndDrain():
            return v.ReleaseDrained(id, timed_out=isinstance(report, v.EndDrain))
        case v.NoteDismissed():
            return v.ReleaseDismissed(id)
        case v.NoteClientsGone():
            return v.ReleaseServicesDismissed(id)
        case v.NoteStopped():
            return v.ReleaseStopped(id, now)
        case v.NoteDiscarded():
            return v.OutputDiscarded(id)


def is_on_probation(started_at: float, now: float) -> bool:
    """A start in the future means that the clock was set back, which must not hold up a deploy."""
    return started_at <= now < started_at + PROBATION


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


# Evolve.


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
            return _rolled_on(state, stage=stage)
        case v.ProbationBegun(_, until):
            return _rolled_on(state, probation_until=until)
        case v.ProbationEnded():
            ended = state.rollout.probation_until if state.rollout else None
            return _rolled_on(state, probation_until=None, proven_until=ended)
        case v.FailureSeen(_, failure):
            return _rolled_on(state, failure=failure)
        case v.DeployFailed(id, failure):
            return _changed(replace(state, rollout=None), id, phase="retiring", failure=failure)
        case v.ReleaseActivated(id):
            state = _changed(state, state.active, phase="retiring")
            return replace(_activated(state, id), rollout=None, switching=True, only=())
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
            for old in state.releases:
                if old.phase in ("retiring", "draining"):
                    state = _changed(state, old.id, phase="drained", drain_until=None)
            return replace(state, halted=True, switching=False, staffed=False, only=())
        case v.ProcessesChosen(only):
            return replace(state, only=only)
        case v.ReleasesResumed():
            return replace(state, halted=False, staffed=False)


def _rolled_on(state: Releases, **fields: Any) -> Releases:
    return replace(state, rollout=state.rollout and replace(state.rollout, **fields))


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
    has_singletons = any(member.policy.role == "singleton" for member in members)
    return replace(state, active=id, staffed=False, vacated=not has_singletons)


# Pending.


def pending(state: Releases) -> list[v.ReleaseEffect | Timer]:
    effects = _way_in(state.rollout) if state.rollout else []
    if state.active and not state.halted:
        if state.switching:
            effects.append(v.Switch(state.active))
        if not state.staffed:
            effects.append(v.Staff(state.active, state.vacated))
        elif not state.vacated and not state.switching:
            effects.append(v.AwaitSingletons(state.active))
    for known in state.releases:
        effects += _way_out(state, known)
    if expiries := [at for it in state.releases if (at := _expiry(state, it)) is not None]:
        effects.append(Timer(min(expiries), v.Prune()))
    return [*effects, *map(v.Discard, state.discarding)]


def _way_in(rollout: v.Rollout) -> list[v.ReleaseEffect | Timer]:
    id, until = rollout.release, rollout.probation_until
    if rollout.failure:
        return [v.ReadLastProbe(id, rollout.failure.process or "")]
    if until is None:
        return [v.AwaitStage(id, rollout.stage)]
    return [v.AwaitStage(id, rollout.stage, on_probation=True), v.AwaitProbation(id, until)]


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


# Invariants.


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
