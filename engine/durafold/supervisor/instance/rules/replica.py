"""The rules for what is believed of a replica: only what a restore of it has shown.

Litestream can report a transaction as replicated that no restore gives back. So each park ends with
a comparison, and a replica that differs is made anew from the local copy:

    comparing --the same--> detaching, and on to the removal
        | differs                ^
    rebuilding -> switching -> rechecking

A step that fails keeps the local copy, and a later stint begins again.
"""

from durafold import replace
from durafold.supervisor.instance import vocabulary as v
from durafold.supervisor.instance.state import (
    DIFFERS,
    Failure,
    Instance,
    Step,
    Stint,
    Trouble,
    differs,
)


def decide(state: Instance, stint: Stint, report: v.Report, now: float) -> list[v.InstanceEvent]:
    match stint.step, report:
        case "comparing" | "rechecking", v.NoteMatched(_, step, match) if step == stint.step:
            return [v.ReplicaMatched(match)]
        case "attaching" | "syncing" | "comparing", v.NoteDiffered(_, step, why) if (
            step == stint.step
        ):
            return [*faltering(state, _differing(why), now), v.RebuildBegun(why)]
        case "serving", v.NoteDiffered(_, "serving", why):
            return faltering(state, _differing(why), now)
        case "serving", v.NoteFaltering(_, failure, seconds):
            return faltering(state, failure, now - seconds)
        case "serving", v.NoteKeepingUp():
            return recovery(state)
    return []


def _differing(why: str) -> Failure:
    return Failure(DIFFERS, f"{why}. A park rebuilds the replica")


def faltering(state: Instance, failure: Failure, since: float) -> list[v.InstanceEvent]:
    """An outage is one event, however long it lasts and however its messages vary."""
    if (known := state.trouble) is None:
        return [v.ReplicationFaltered(failure, since)]
    if differs(state) or known.failure.code == failure.code:
        return []
    return [v.ReplicationFaltered(failure, known.since)]


def recovery(state: Instance) -> list[v.InstanceEvent]:
    return [v.ReplicationRecovered()] if state.trouble and not differs(state) else []


def evolve(state: Instance, event: v.ReplicaEvent) -> Instance:
    def at(step: Step) -> Instance:
        return replace(state, stint=state.stint and replace(state.stint, step=step))

    match event:
        case v.ComparisonBegun():
            return replace(at("comparing"), confirmed=None)
        case v.ReplicaMatched(match):
            store = state.stint.setup.store if state.stint else None
            return replace(
                at("detaching"), txid=match.txid, match=match, confirmed=store, trouble=None
            )
        case v.RebuildBegun():
            return replace(at("rebuilding"), match=None)
        case v.ReplicaRebuilt():
            return at("switching")
        case v.ReplicaSwitched():
            return replace(at("rechecking"), rebuilds=state.rebuilds + 1)
        case v.ReplicationFaltered(failure, since):
            return replace(state, trouble=Trouble(failure, since))
        case v.ReplicationRecovered():
            return replace(state, trouble=None)
        case v.DatabaseMarked(mark):
            return replace(state, mark=mark)
        case v.DatabaseForgotten():
            return replace(state, mark=None, match=None, txid=0)
