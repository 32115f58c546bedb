"""The rules for releases. There is one instance, with the key `KEY`.

Each release has a phase:

    starting -> active -> retiring -> draining -> drained -> stopping -> closing -> stopped
        `-- it failed -------^         a rollback makes any of these `starting` again

A deploy or rollback has a step. Its release is `starting` in the first three, and then `active`:

    services -> companions -> proxied -> switch -> singletons

If a service has an `activate` hook, three more stages come before the switch. See handover.py.

    proxied -> handover -> quieting -> activating -> switch
                  `-----------`-----------`-- it failed --> reactivating

Invariants:

- At most one release is active, and at most one starting. Once one has been active, one always is.
- Only a release that was seen to be ready becomes active, but for the config's own folder, which
  replaces nothing. A process that has no readiness probe is ready once it has lasted `PROBATION`.
- Nothing is done to a replaced release while requests may still be sent to it.
- A release's singletons are declared only after those of all others were seen to be gone.
- A crash loop is rolled back only in a release that a deploy has just made active, and only once.
- Until a release has stopped, it is active or some effect is pending that will move it on.
- After `down`, nothing is pending that would start a process.
"""

from functools import reduce
from itertools import takewhile

from durafold import Context, Effect, Machine, Refused, Timer, replace
from durafold.supervisor.process.rules import activation
from durafold.supervisor.release import vocabulary as v
from durafold.supervisor.release.evolving import evolve
from durafold.supervisor.release.vocabulary import INITIAL, Release, ReleaseEvent, Releases

KEY = "releases"

NEXT_STAGE: dict[v.Stage, v.Stage] = {
    "services": "companions",
    "companions": "proxied",
    "handover": "quieting",
    "quieting": "activating",
}
HANDOVER = ("handover", "quieting", "activating")

PROBATION = 0.5
"""In seconds."""


# What a state means.


def step(state: Releases) -> v.Step | None:
    """Of the deploy or rollback that is under way."""
    if state.rollout:
        return "quieting" if state.rollout.stage == "handover" else state.rollout.stage
    if _owes_reactivation(state):
        return "reactivating"
    if state.switching:
        return "switch"
    return "singletons" if state.active and not state.vacated and not state.halted else None


def _owes_reactivation(state: Releases) -> bool:
    handing_over = state.rollout is not None and state.rollout.stage in HANDOVER
    return state.deactivated and state.active is not None and not (state.halted or handing_over)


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
    return next((it for it in (*state.releases, *state.answered) if it.request == request), None)


def failed_deploy(state: Releases) -> Release | None:
    """That of the latest request, if it never went live or got into a crash loop once it had."""
    asked = [it for it in state.releases if it.means != "automatic"]
    return asked[-1] if asked and (asked[-1].failure or asked[-1].crash_loop) else None


def previous(state: Releases) -> Release | None:
    """The one that was active before the present one."""
    others = (it for it in state.releases if it.turn and it.id != state.active)
    return max(others, key=lambda it: it.turn, default=None)


def rollback_target(state: Releases, id: str | None) -> Release:
    target = previous(state) if id is None else state.get(id)
    if target and target.crash_loop and id is None:
        why = f"the release before, {target.id}, was in a crash loop"
        raise Refused("no_previous_release", f"{why}: name the one to go to")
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
        events = [] if _is_late(state, command) else _take_report(state, command, ctx.now)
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
                return [replace(begun, superseded=others, means="deploy")]
            return [v.ReleaseKept(id, request)]
        case v.RollBack(request, id):
            if (target := rollback_target(state, id)).id != state.active:
                return [_begin_rollback(state, target, request, now)]
            return [v.ReleaseKept(target.id, request)]
        case v.UseConfigFolder(path, members) if state.active in (None, INITIAL):
            known = state.get(INITIAL)
            if not is_deploying(state) and (
                not known or (known.path, known.members) != (path, members)
            ):
                return [v.ConfigFolderUsed(path, members, now)]
        case v.SetRules(rules, config):
            named = [v.ConfigNamed(config)] if config and config != state.config else []
            return [*([v.RulesChanged(rules)] if rules != state.rules else []), *named]
        case v.AwaitFirstRelease(on) if on != state.awaiting_first and state.active is None:
            return [v.FirstReleaseAwaited(on)]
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


def _begin_rollback(state: Releases, target: Release, request: str, now: float) -> v.RollbackBegun:
    older = tuple(it.id for it in state.releases if is_superseded(state, it))
    return v.RollbackBegun(target.id, request, now, older, "rollback")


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
    v.NoteReactivated: v.Reactivate,
    v.NoteCrash: v.AwaitCrash,
    v.NoteFallback: v.CheckFallback,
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
        case v.EndWatch():
            return state.watch is None or id != state.active
    return _ANSWERS[type(report)] not in map(type, owed)


def _take_report(state: Releases, report: v.ReleaseReport, now: float) -> list[ReleaseEvent]:
    event = _news(state, report, now)
    if isinstance(event, v.CrashLoopSeen):
        assert state.watch is not None
        if obstacle := _why_no_fallback(state, state.watch.replaced_a_failing_one):
            return [event, v.RollbackForgone(event.release, obstacle)]
    return [event]


def _why_no_fallback(state: Releases, was_failing: bool = False) -> str | None:
    if (fallback := previous(state)) is None:
        return "no earlier release is on record"
    if was_failing or fallback.crash_loop:
        return f"the release before, {fallback.id}, was in a crash loop too"
    return None


def _after_stage(state: Releases, ready: v.NoteStageReady, now: float) -> ReleaseEvent:
    assert state.rollout is not None
    id, within = ready.release, state.rules.rollback_within
    if ready.stage in NEXT_STAGE:
        return v.StageBegun(id, NEXT_STAGE[ready.stage])
    if ready.stage == "proxied":
        proven = state.rollout.proven_until
        ends = [at + PROBATION for at in ready.started if is_on_probation(at, now)]
        ends = [end for end in ends if proven is None or end > proven]
        # However old it is by the log, it may have ended while no owner was there to see it.
        if ends or (ready.started and proven is None):
            return v.ProbationBegun(id, max(ends, default=now))
        live = (it for it in state.releases if it.phase != "stopped")
        if any(activation.has_hook(member.policy) for it in live for member in it.members):
            return v.StageBegun(id, "handover")
    watch = None
    if within and state[id].means == "deploy":
        watch = v.Watch(now, now + within, now < ready.failing_until)
    return v.ReleaseActivated(id, watch, ready.by_hand)


def _news(state: Releases, report: v.ReleaseReport, now: float) -> ReleaseEvent:
    id = report.release
    match report:
        case v.NoteStageReady():
            return _after_stage(state, report, now)
        case v.EndProbation():
            return v.ProbationEnded(id)
        case v.NoteFailure(_, failure, probed):
            return v.FailureSeen(id, failure) if probed else v.DeployFailed(id, failure)
        case v.NoteLastProbe(_, error):
            assert state.rollout and state.rollout.failure
            return v.DeployFailed(id, replace(state.rollout.failure, probe=error))
        case v.NoteSwitched():
            return v.TrafficSwitched(id)
        case v.NoteReactivated():
            return v.ReleaseReactivated(id)
        case v.NoteCrash(_, failure, decisive):
            assert state.watch is not None
            count = 1 + sum(it.process == failure.process for it in state.watch.crashes)
            if decisive or count >= v.CRASHES:
                return v.CrashLoopSeen(id, failure, now)
            return v.CrashSeen(id, failure)
        case v.EndWatch():
            return v.WatchEnded(id)
        case v.NoteFallback(_, obstacle):
            if obstacle := _why_no_fallback(state) or obstacle:
                return v.RollbackForgone(id, obstacle)
            begun = _begin_rollback(state, rollback_target(state, None), f"automatic {now}", now)
            return replace(begun, means="automatic")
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
        effects += _safeguards(state, state[state.active])
    for known in state.releases:
        effects += _way_out(state, known)
    if expiries := [at for it in state.releases if (at := _expiry(state, it)) is not None]:
        effects.append(Timer(min(expiries), v.Prune()))
    return [*effects, *map(v.Discard, state.discarding)]


def _safeguards(state: Releases, active: Release) -> list[v.ReleaseEffect | Timer]:
    effects: list[v.ReleaseEffect | Timer] = []
    if _owes_reactivation(state):
        effects.append(v.Reactivate(active.id))
    if watch := state.watch:
        effects.append(Timer(watch.until, v.EndWatch(active.id)))
        if state.staffed:  # Until then, its processes are not restarted.
            effects.append(v.AwaitCrash(active.id, len(watch.crashes)))
    if active.crash_loop and not active.crash_loop.obstacle and not is_deploying(state):
        effects.append(v.CheckFallback(active.id))
    return effects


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
    starters = (v.AwaitStage, v.Staff, v.CheckFallback)
    return not state.halted or not any(isinstance(it, starters) for it in pending(state))


def only_a_deploy_is_rolled_back_by_itself(state: Releases) -> bool:
    watched = [state[state.active]] if state.watch and state.active else []
    watched += (it for it in state.releases if it.crash_loop)
    return all(it.means == "deploy" for it in watched)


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
        only_a_deploy_is_rolled_back_by_itself,
    ],
)
