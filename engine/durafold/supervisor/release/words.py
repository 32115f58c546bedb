"""Words for the release machine."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import msgspec

from durafold import Command, Reaction
from durafold.supervisor.process.model import process
from durafold.supervisor.process.rules import family
from durafold.supervisor.process.vocabulary import Hook, Policy
from durafold.supervisor.process.words import exit_of, has_failed
from durafold.supervisor.release import handover, status
from durafold.supervisor.release import vocabulary as v
from durafold.supervisor.release.model import asked_by
from durafold.supervisor.release.vocabulary import Failure, Releases
from durafold.words.base import Case, Data, Named, Phrase, Run, Subject, Words, hold_up

_STAGES = {"services": "services", "companions": "companions", "proxied": "proxied processes"}
_HANDOVER = {
    "handover": ("all of it was ready", "the services of other releases to be told to be quiet"),
    "quieting": (
        "the services of other releases were to be quiet",
        "no service of another release to be active",
    ),
    "activating": ("its own services were to be activated", "its activate hooks to end"),
}
_PHASES = {
    "starting": "is being deployed",
    "active": "is active",
    "retiring": "is on its way out",
    "draining": "is draining",
    "stopped": "has stopped",
}


def _failed(data: Data) -> str:
    return f"the deploy of {data['release']} failed: {_failure(data)}"


def _failure(data: Data) -> str:
    return status.summary(msgspec.convert(data["failure"], Failure))


def _stage_begun(data: Data) -> str:
    stage = data["stage"]
    return _HANDOVER[stage][0] if stage in _HANDOVER else f"it was the turn of its {_STAGES[stage]}"


def _stage_awaited(data: Data) -> str:
    if data["stage"] in _HANDOVER:
        return _HANDOVER[data["stage"]][1]
    return f"the {_STAGES[data['stage']]} of {data['release']} to be ready"


def _crash_loop(loop: v.CrashLoop) -> str:
    what = f"got into a crash loop ({status.summary(loop.failure)})"
    if loop.obstacle:
        return f"{what}, and was not rolled back: {status.obstacle(loop.obstacle)}"
    return f"{what}, and was rolled back to {loop.rolled_back_to}" if loop.rolled_back_to else what


def _rescued(state: Releases, id: str | None) -> v.Release | None:
    """The release whose crash loop this one was started for."""
    if (it := state.get(id)) is None or it.means != "automatic":
        return None
    earlier = (other for other in state.releases if other.deployed_at <= it.deployed_at)
    return next((other for other in reversed([*earlier]) if other.crash_loop), None)


class ReleaseWords(Words):
    """Speaks of one release, which is the subject's part."""

    needs_owner = True
    example_part: ClassVar[str] = "one"
    events: ClassVar[Mapping[str, Phrase]] = {
        "RulesChanged": "the rules for draining and keeping were set",
        "ConfigFolderUsed": "the config's folder, {path}, became the release",
        "DeployBegun": "the deploy of {release} from {path} began",
        "ConfigNamed": "the config was {path}",
        "FirstReleaseAwaited": lambda data: (
            "nothing was to run before the first release"
            if data["on"]
            else "the config had nothing left to deploy"
        ),
        "ReleaseKept": "{release} was asked for, and was active already",
        "RollbackBegun": lambda data: (
            f"the {'automatic ' * (data.get('means') == 'automatic')}rollback "
            f"to {data['release']} began"
        ),
        "StageBegun": _stage_begun,
        "ProbationBegun": "its processes without a probe had to stay up for half a second",
        "ProbationEnded": "that half second was over",
        "FailureSeen": "a process of {release} had failed",
        "DeployFailed": _failed,
        "ReleaseActivated": "{release} was ready, and became the active release",
        "ReleaseReactivated": "the services of {release} were to be activated again",
        "CrashSeen": _failure,
        "CrashLoopSeen": lambda data: f"{data['release']} was in a crash loop: {_failure(data)}",
        "RollbackForgone": "it could not be rolled back: {obstacle}",
        "WatchEnded": "{release} had lasted for `rollback_within`",
        "TrafficSwitched": "all new requests went to {release}",
        "ReleaseStaffed": "its processes were to be restarted from now on, if they ended",
        "SingletonsVacated": "the singletons of other releases were gone",
        "ReleaseQuieted": "{release} began to drain",
        "ReleaseDrained": lambda data: (
            "its drain timed out" if data["timed_out"] else "it had no connection left"
        ),
        "ReleaseDismissed": "its processes were told to stop",
        "ReleaseServicesDismissed": "its per-release services, if any, were told to stop",
        "ReleaseStopped": "nothing of {release} was left running",
        "ReleasePruned": "the record of {release} was pruned",
        "OutputDiscarded": "the output of {release} was deleted",
        "ReleasesHalted": "the supervisor was going down",
        "ProcessesChosen": lambda data: f"`up` was to start {', '.join(data['only']) or 'all'}",
        "ReleasesResumed": "the active release was to start again",
    }
    effects: ClassVar[Mapping[str, Phrase]] = {
        "AwaitStage": _stage_awaited,
        "Reactivate": "the services of the failed release to be inactive",
        "AwaitCrash": "a crash loop in {release}, should one come",
        "CheckFallback": "word of whether the release before {release} can still run",
        "ReadLastProbe": "the last probe of {process} to be recorded",
        "Switch": "the proxy to send requests to {release}",
        "Staff": "the processes of {release} to be declared",
        "AwaitSingletons": "the singletons of other releases to be gone",
        "AwaitProbation": "the processes of {release} to last their first half second",
        "Quieten": "{release} to be quieted",
        "AwaitDrained": "the last connection to {release} to close",
        "Dismiss": "the processes of {release} to be told to stop",
        "AwaitClients": "the processes of {release} to stop, before its services do",
        "AwaitStopped": "the last process of {release} to be gone",
        "Discard": "the output of {release} to be deleted",
    }
    timers: ClassVar[Mapping[str, str]] = {
        "EndDrain": "the drain's deadline",
        "EndWatch": "the end of `rollback_within`",
        "Prune": "the oldest record to expire",
    }

    def stage(self, state: Releases) -> str:
        return f"deploying {state.rollout.release}" if state.rollout else state.active or "idle"

    def stage_of_part(self, state: Releases, part: str) -> str:
        return found.phase if (found := state.get(part)) else "absent"

    def concerns(self, named: Named, part: str) -> bool:
        return named.data.get("release") == part

    def awaits(self, effect: Named, part: str, state: Any) -> bool:
        if effect.name == "Timer":
            watch = state.watch if part == state.active else None
            return effect.data["at"] in (state[part].drain_until, watch and watch.until)
        return self.concerns(effect, part)

    def reactions(self) -> list[Reaction]:
        from durafold.supervisor.release.reactions import REACTIONS

        return REACTIONS

    def title(self, subject: Subject) -> str:
        return f"release {subject.part}" if subject.part else "the release machine"

    def actor(self, subject: Subject, effect: Named) -> str:
        id = effect.data.get("release")
        return f"release {id}" if id else super().actor(subject, effect)

    def summary(self, case: Case) -> str:
        state: Releases = case.state
        if (it := state.get(case.subject.part)) is None:
            if state.awaiting_first:
                return f"waits for the first release, and nothing runs before it{hold_up(case)}"
            return f"has {state.active or 'none'} as the active one{hold_up(case)}"
        phase = _PHASES.get(it.phase, "is stopping")
        if it.crash_loop:
            return f"{phase}: it {_crash_loop(it.crash_loop)}"
        rescued = _rescued(state, it.id)
        if it.failure:
            rest = f". The active release is {state.active}" if state.active else ""
            what = (
                f"as the way back from the crash loop of {rescued.id}" if rescued else "to deploy"
            )
            return f"failed {what}: {status.summary(it.failure)}{rest}"
        if rescued and rescued.crash_loop and it.phase in ("starting", "active"):
            return f"{phase} again, since {rescued.id} {_crash_loop(rescued.crash_loop)}"
        if it.phase in ("starting", "active"):
            return phase + hold_up(case)
        return f"{phase}: it was replaced, and {state.active} is active{hold_up(case)}"

    def run(self, case: Case) -> Run | None:
        it = case.state.get(case.subject.part)
        failure: Failure | None = it and (it.crash_loop.failure if it.crash_loop else it.failure)
        if failure is None or failure.process is None or not failure.generation:
            return None
        exit = exit_of(failure.exit) if failure.exit else None
        return Run(failure.process, failure.generation, exit=exit, probe=failure.probe)

    def related(self, case: Case) -> Iterator[Subject]:
        awaited, states = {it.effect for it in case.awaiting}, case.log.states(process)
        members = family.of_release(states, case.subject.part) if case.subject.part else {}
        if rescued := _rescued(case.state, case.subject.part):
            yield Subject(case.subject.machine, case.subject.key, rescued.id)
        stage = case.state.rollout.stage if "AwaitStage" in awaited else None
        if "Reactivate" in awaited or stage == "quieting":
            keys = handover.rivals(states, case.subject.part or "")
        elif stage == "activating":
            keys = [key for key, it in members.items() if handover.is_awaiting_activation(it)]
        elif stage:
            started = case.state.rollout.services
            members |= {key: it for key, it in states.items() if family.split(key)[0] in started}
            keys = [key for key, it in members.items() if not family.is_met(it)]
        elif "AwaitSingletons" in awaited:
            others = (it for it in states.items() if it[0] not in members)
            keys = [key for key, it in others if it.run and it.policy.role == "singleton"]
        elif case.subject.part == case.state.active:
            keys = [key for key, it in members.items() if has_failed(it)]
        else:
            stopping = awaited & {"AwaitClients", "AwaitStopped"}
            keys = [key for key, it in members.items() if stopping and family.is_leaving(it)]
        yield from (Subject(process.name, key) for key in keys)

    def examples(self, state: Releases) -> list[Command]:
        """The config's folder is the other release. The two take turns, and it never stops."""
        followed, hooks = self.example_part, (Hook("activate", "", None),)
        members = (v.Member("a", "spec", Policy(role="singleton", hooks=hooks)),)
        if state.only or state.awaiting_first:
            return []  # Neither changes a release's way, and each would double the search.
        if not state.config:
            rules = v.SetRules(v.Rules(keep=1, rollback_within=300.0), "config")
            return [rules, v.Choose(("a",)), v.AwaitFirstRelease(True)]
        request = next(it for it in map(str, itertools.count()) if not asked_by(state, it))
        rollout = state.rollout or v.Rollout(followed)
        if rollout.release == v.INITIAL:
            ready = v.NoteStageReady(v.INITIAL, rollout.stage)
            return [ready, v.NoteFailure(v.INITIAL, Failure("exited"))]
        plain = [it for it in v.Report.__subclasses__() if it.__struct_fields__ == ("release",)]
        begun = (known.deployed_at,) if (known := state.get(followed)) else ()
        asking = v.Deploy(request, followed, "path", None, members), v.RollBack(request)
        return [
            *(() if state.releases else [v.UseConfigFolder("folder", ())]),
            *(() if state.answered else asking),
            v.RequireActive(followed),
            v.NoteStageReady(rollout.release, rollout.stage),
            v.NoteStageReady(followed, "proxied", started=begun),
            v.NoteFailure(followed, Failure("exited")),
            v.NoteFailure(followed, Failure("exited", "a"), probed=True),
            v.NoteLastProbe(followed, None),
            v.NoteCrash(followed, Failure("exited"), bool(state.watch and state.watch.crashes)),
            v.NoteFallback(followed, "gone"),
            v.Resume() if state.halted else v.Halt(),
            v.NoteReactivated(v.INITIAL),
            v.NoteSwitched(v.INITIAL),
            *(report(followed) for report in plain),
        ]
