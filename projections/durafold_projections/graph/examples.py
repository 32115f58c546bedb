"""Commands for the survey of a built-in machine, where guesses would be too many or too poor."""

from durafold.core.machine import AnyMachine
from durafold.core.values import Command
from durafold.kits.cleanup import model as cleanup
from durafold.supervisor.instance import state as instances
from durafold.supervisor.instance import vocabulary as i
from durafold.supervisor.instance.model import instance
from durafold.supervisor.output import vocabulary as o
from durafold.supervisor.output.model import output
from durafold.supervisor.process import vocabulary as p
from durafold.supervisor.process.model import process
from durafold.supervisor.release import vocabulary as r
from durafold.supervisor.release.model import release
from durafold.testing.survey import Examples

FOLLOWED_RELEASE = "one"
"""The release machine holds them all, and its diagram is the life of one."""

_PROBE = p.Probe("tcp", "", 1.0, 1.0)
_POLICIES = (
    p.Policy("never", ports=p.Ports(1, 2)),
    p.Policy("on-failure", backoff=p.Backoff(attempts=2)),
    p.Policy(
        hooks=(p.Hook("quiet", "", None),),
        ready=_PROBE,
        live=_PROBE,
        memory=1,
        after=("other",),
        has_dependents=True,
    ),
)


def _of_process(state: p.Process) -> list[Command]:
    child, number = p.Child("realm", 1, 1), state.generation
    policies = [state.policy] if state.spec else _POLICIES
    return [
        *(p.Declare("spec", policy, "realm") for policy in policies),
        p.Adopt("spec", policies[0], p.Foreigner(child, None, None, None)),
        p.Signal("SIGHUP"),
        p.NotePort(number, 1),
        p.NoteStarted(number, child, 0.0, p.Watcher(1, 1)),
        p.NoteSeen(number, p.Watcher(2, 1)),
        *(p.NoteNotStarted(number, error) for error in (None, "error")),
        p.NoteUnhealthy(number, "not_live", ""),
        p.NoteHookEnded(number, "quiet", None),
        *(p.NoteSignalled(number, signal, 1) for signal in ("SIGTERM", "SIGKILL")),
        *(p.NoteExited(number, code, at=1.0) for code in (0, 1)),
        p.NoteCleared(number),
    ]


def _of_output(state: o.Output) -> list[Command]:
    streams = [(it.id, stream) for it in state.sessions[:1] for stream in it.streams]
    return [
        o.Reroute(o.Route("http")),
        o.Open(min(state.generation + 1, 2)),
        *(o.CommitOffset(id, it.name, 1, 1, drained=True) for id, it in streams),
        *(o.NoteDelivered(id, it.name, 1) for id, it in streams),
    ]


def _of_scope(state: cleanup.Scope) -> list[Command]:
    holds = (("a", "a", ""), ("a", "b", ""), ("b", "a", "1@1@realm"))
    return [cleanup.Hold(lease, (cleanup.Resource(kind, lease),), by) for lease, kind, by in holds]


def _of_releases(state: r.Releases) -> list[Command]:
    """The config's folder is the other release. It takes turns with this one, and never stops."""
    followed, members = FOLLOWED_RELEASE, (r.Member("a", "spec", p.Policy(role="singleton")),)
    request = next(it for it in "abc" if it not in [known.request for known in state.releases])
    rollout = state.rollout or r.Rollout(followed)
    plain = [it for it in r.Report.__subclasses__() if it.__struct_fields__ == ("release",)]
    first = [r.UseConfigFolder("folder", ()), r.SetRules(r.Rules(keep=1))]
    return [
        *(first if state == r.Releases() else ()),
        r.Deploy(request, followed, "path", None, members),
        r.RollBack(request),
        r.RequireActive(followed),
        r.NoteStageReady(rollout.release, rollout.stage),
        r.NoteFailure(followed, r.Failure("exited")),
        r.NoteSwitched(r.INITIAL),
        *(report(followed) for report in plain),
    ]


def _of_instance(state: instances.Instance) -> list[Command]:
    """One move and one failure at a time, and no change of config during a move."""
    stint, step = (state.stint.id, state.stint.step) if state.stint else ("", "")
    failure, some = instances.Failure("code", "message"), i.Holdings(1, max(state.txid, 1))
    foreign = instances.Failure(instances.ANOTHER_DATABASE, "message")
    settled = not (state.move or state.expected or state.withdrawals or state.arrivals)
    moving = [i.BeginMove("move", "target"), i.Expect("move")]
    configuring = [
        i.Declare(instances.Setup("spec", idle_timeout=1, store="store")),
        i.Suspend(),
        i.Remove(),
    ]
    return [
        *(configuring + moving if settled else ()),
        *(i.NoteSurveyed(stint, local, some) for local in (False, True)),
        i.NoteSurveyed(stint, False),
        i.NoteSurveyed(stint, False, staged=some, staged_by="move" if state.newcomer else None),
        i.NoteDone(stint, step),
        i.NoteReplicated(stint, 1, step == "syncing", "mark"),
        i.NoteMatched(stint, step, instances.Match(1, "digest")),
        i.NoteDiffered(stint if not (state.rebuilds or state.failures) else "", step, "why"),
        i.NoteAwake(stint, "socket"),
        i.NoteFaltering(stint if settled else "", failure, 0.0),
        i.NoteKeepingUp(stint),
        i.NoteIdle(stint),
        i.NoteAppEnded(stint, "how"),
        i.NoteFailed(
            stint if not state.failures else "", step, foreign if step == "restoring" else failure
        ),
        *([i.Reclaim()] if state.failure == foreign and state.mark else ()),
        i.NoteOfferAccepted("move", "store"),
        i.NoteStaged("move", 1),
        i.NoteHandedOver("move"),
        i.NoteMoveFailed("move", state.move.step if state.move else "", failure),
        i.NoteWithdrawn("move"),
        i.Arrive("move", 1),
        *([i.Withdraw("move")] if state.expected or not state.setup else ()),
    ]


EXAMPLES: dict[AnyMachine, Examples] = {
    process: _of_process,
    output: _of_output,
    cleanup.cleanup: _of_scope,
    release: _of_releases,
    instance: _of_instance,
}
