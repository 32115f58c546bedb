"""The rules for one instance. The key is its host name.

A stint takes these steps, and leaves out those that it has no use for:

    surveying -> restoring | checking | vetting, promoting, dropping and surveying again
    -> attaching -> launching -> serving -> draining -> halting -> syncing -> detaching
    -> comparing [-> rebuilding -> switching -> rechecking] -> detaching again -> removing

Invariants:

- There is at most one stint, and none while the instance is another supervisor's, or may be.
- The database is made empty only if the log records no replicated transaction and the replica is
  empty. origin.py has that rule.
- The local copy is removed only after the app and Litestream have stopped, and a restore of the
  replica has been found to be the same. replica.py has those rules.
- A local copy that may be ahead of its replica is never left at that: a stint is owed for it.
- An instance that sleeps has nothing pending.
"""

from collections.abc import Callable
from functools import reduce
from typing import get_args

from durafold import Context, Machine, Timer, replace
from durafold.supervisor.instance import vocabulary as v
from durafold.supervisor.instance.rules import moves, origin, replica
from durafold.supervisor.instance.state import (
    DIFFERS,
    MOST_COUNTED_FAILURES,
    Failure,
    Instance,
    Promotion,
    RepairStep,
    Step,
    Stint,
    differs,
    is_here,
    is_leaving,
    is_outdated,
    is_strict,
    next_stint_at,
    should_serve,
)
from durafold.supervisor.instance.state import phase as phase
from durafold.supervisor.instance.vocabulary import InstanceEvent


def decide(state: Instance, command: v.InstanceCommand, ctx: Context) -> list[InstanceEvent]:
    events = _take(state, command, ctx)
    events += moves.next_step(reduce(evolve, events, state))
    return events + _next_step(reduce(evolve, events, state), ctx)


def _take(state: Instance, command: v.InstanceCommand, ctx: Context) -> list[InstanceEvent]:
    match command:
        case v.Declare(setup) if setup != state.setup:
            return [v.InstanceDeclared(setup)]
        case v.Declare() if state.suspended:
            return [v.InstanceResumed()]
        case v.Remove() if state.setup:
            return [v.InstanceRemoved()]
        case v.Suspend() if state.setup and not state.suspended:
            return [v.InstanceSuspended()]
        case v.Wake():
            moves.require_setup(state, ctx.key)
            moves.require_not_moved(state, ctx.key)
            return [] if state.wanted else [v.WakeRequested()]
        case v.Park() if state.wanted:
            return [v.ParkRequested("asked")]
        case v.Report(id) if state.stint and state.stint.id == id:
            return _take_report(state, state.stint, command, ctx)
    return moves.decide(state, command, ctx.key) if isinstance(command, v.MoveCommand) else []


def _take_report(
    state: Instance, stint: Stint, report: v.Report, ctx: Context
) -> list[InstanceEvent]:
    match stint.step, report:
        case "surveying", v.NoteSurveyed():
            chosen = origin.choose(state, stint.setup, report)
            return _fail(state, stint, chosen, ctx) if isinstance(chosen, Failure) else [chosen]
        case "attaching", v.NoteReplicated(_, txid, False, mark):
            marked = [v.DatabaseMarked(mark)] if mark and mark != state.mark else []
            return [v.TransactionReplicated(txid, last=False), *marked, *_launch(state, stint)]
        case "launching" | "halting", v.NoteWaiting(_, step, wait) if step == stint.step:
            return [] if wait == stint.wait else [v.WaitBegun(wait)]
        case "launching", v.NoteAwake(_, socket):
            return [v.InstanceAwake(socket)]
        case "serving", v.NoteIdle():
            return [v.ParkRequested("idle"), v.ParkBegun("idle")]
        case "serving", v.NoteAppEnded(_, how):
            return [v.AppEnded(how), v.ParkBegun("ended")]
        case "syncing", v.NoteReplicated(_, txid, True):
            return [v.TransactionReplicated(txid, last=True)]
        case _, v.NoteFailed(_, step, failure) if step == stint.step:
            return _fail(state, stint, failure, ctx)
        case _, v.NoteDone(_, step) if step == stint.step:
            return _done(state, stint)
        case "rechecking", v.NoteDiffered(_, "rechecking", why):
            failure = Failure(DIFFERS, f"the replica was rebuilt, and still differs: {why}")
            return _fail(state, stint, failure, ctx)
    return replica.decide(state, stint, report, ctx.now)


def _done(state: Instance, stint: Stint) -> list[InstanceEvent]:
    store = stint.setup.store
    match stint.step:
        case "vetting":
            return [v.PromotionBegun(stint.txid)]
        case "promoting":
            return [v.StagingPromoted()]
        case "dropping":
            return [v.StagingDropped()]
        case "restoring":
            return [v.DatabaseReady(stint.txid)]
        case "checking":
            return [v.DatabaseReady(), *([] if store else _launch(state, stint))]
        case "draining":
            return [v.RequestsDrained()]
        case "halting":
            return [v.AppStopped()]
        case "rebuilding":
            return [v.ReplicaRebuilt()]
        case "switching":
            return [v.ReplicaSwitched()]
        case "detaching" if store and state.confirmed == store and state.match is None:
            return [v.ComparisonBegun()]
        case "detaching":
            # A replica that has left the config is no place to leave the only copy.
            safe = store and state.confirmed == store == (state.setup or stint.setup).store
            return [v.RemovalBegun() if safe and not should_serve(state) else v.InstanceParked()]
        case "removing":
            return [v.LocalCopyRemoved(), v.InstanceParked()]
    return []


def _launch(state: Instance, stint: Stint) -> list[InstanceEvent]:
    if should_serve(state) and not is_outdated(state, stint):
        return [*replica.recovery(state), v.LaunchBegun(is_strict(state))]
    return [v.LaunchSkipped()] if stint.setup.store else [v.InstanceParked()]


def _fail(state: Instance, stint: Stint, failure: Failure, ctx: Context) -> list[InstanceEvent]:
    # Those who wait for a wake that needs a repair first would wait for as long as that fails.
    repairing = stint.step in get_args(RepairStep) and (stint.socket or not state.wanted)
    parking = repairing or stint.step in ("syncing", "comparing", "removing")
    events: list[InstanceEvent] = [(v.ParkFailed if parking else v.WakeFailed)(failure, ctx.now)]
    if stint.setup.store and state.local is not None and stint.step != "launching":
        events += replica.faltering(state, failure, ctx.now)
    if state.move and is_leaving(state):
        events.append(v.MoveAbandoned(state.move.id, failure))
    return events


def _next_step(state: Instance, ctx: Context) -> list[InstanceEvent]:
    """What brings the stint in line with what is wanted."""
    if (stint := state.stint) is None:
        at = next_stint_at(state)
        return [v.WakeBegun(ctx.new_id())] if at is not None and at <= ctx.now else []
    if stint.step not in ("launching", "serving"):
        return []
    if state.suspended:
        return [v.ParkBegun("down")]
    if is_leaving(state):
        return [v.ParkBegun("move")]
    if is_outdated(state, stint):
        return [v.ParkBegun("changed")]
    return [] if state.wanted else [v.ParkBegun("asked")]


def evolve(state: Instance, event: InstanceEvent) -> Instance:
    match event:
        case v.InstanceDeclared(setup):
            return replace(state, setup=setup, suspended=False, failures=0, failed_at=0.0)
        case v.InstanceRemoved():
            return replace(state, setup=None, wanted=False)
        case v.InstanceSuspended():
            return replace(state, suspended=True, wanted=False)
        case v.InstanceResumed():
            return replace(state, suspended=False)
        case v.WakeRequested():
            return replace(state, wanted=True)
        case v.ParkRequested():
            return replace(state, wanted=False)
        case v.WakeBegun(id) if state.setup:
            step: Step = "dropping" if state.promotion and state.promotion.restored else "surveying"
            return replace(state, stint=Stint(id, state.setup, step), confirmed=None)
    if isinstance(event, v.MoveEvent):
        return moves.evolve(state, event)
    if isinstance(event, v.ReplicaEvent):
        return replica.evolve(state, event)
    if state.stint and isinstance(event, v.StintEvent):
        return _evolve_stint(state, state.stint, event)
    return state


def _evolve_stint(state: Instance, stint: Stint, event: v.StintEvent) -> Instance:
    store = stint.setup.store

    def at(step: Step, stint: Stint = stint) -> Instance:
        return replace(state, stint=replace(stint, step=step, wait=None))

    match event:
        case v.FreshBootChosen():
            return at("checking", replace(stint, fresh=True, anew=True))
        case v.LocalCopyChosen(txid, anew):
            # A new replica counts from 1, so only a new mark tells it from the one before it.
            chosen = at("checking", replace(stint, txid=txid, anew=anew))
            return replace(chosen, mark=None if anew else state.mark)
        case v.RestoreBegun(txid):
            return replace(at("restoring", replace(stint, txid=txid)), local=None, trouble=None)
        case v.StagingFound(txid, occupied):
            return at("vetting", replace(stint, txid=txid, occupied=occupied))
        case v.PromotionBegun(txid):
            promotion = state.promotion or Promotion(txid, None)
            another = replace(at("promoting"), mark=None, match=None, trouble=None)
            return replace(another, promotion=promotion, txid=txid, local=None)
        case v.StagingPromoted() if state.promotion:
            promotion = replace(state.promotion, restored=True)
            return replace(at("dropping"), promotion=promotion, local=store)
        case v.StagingDropped():
            return replace(at("surveying"), promotion=None)
        case v.DatabaseReady(txid):
            ready = at("attaching") if store else state
            return replace(ready, local=store or "", txid=txid or state.txid)
        case v.TransactionReplicated(txid, True):
            return replace(at("detaching"), txid=txid, confirmed=store)
        case v.TransactionReplicated(txid):
            return replace(state, txid=txid, match=None)
        case v.LaunchBegun(strict):
            return at("launching", replace(stint, strict=strict))
        case v.WaitBegun(wait):
            return replace(state, stint=replace(stint, wait=wait))
        case v.InstanceAwake(socket):
            awake = at("serving", replace(stint, socket=socket))
            return replace(awake, failure=None, failures=0, failed_at=0.0, newcomer=False)
        case v.WakeFailed(failure, when):
            failed = _failed(at("halting" if stint.step == "launching" else "detaching"), when)
            return replace(failed, failure=failure, wanted=False, refusals=state.refusals + 1)
        case v.AppEnded(how):
            return replace(state, wanted=False, failure=Failure("app_ended", how))
        case v.ParkBegun():
            return at("draining")
        case v.RequestsDrained():
            return at("halting")
        case v.LaunchSkipped():  # All that this stint was for has worked.
            return replace(at("syncing"), failure=None)
        case v.AppStopped():
            return at("syncing" if store else "detaching")
        case v.ParkFailed(failure, when):
            failed = _failed(at("detaching"), when)
            return replace(failed, failure=failure, confirmed=None, match=None)
        case v.RemovalBegun():
            return at("removing")
        case v.LocalCopyRemoved():
            return replace(state, local=None, failures=state.failures if state.failure else 0)
        case v.InstanceParked():
            return replace(state, stint=None)
    return state


def _failed(state: Instance, at: float) -> Instance:
    return replace(state, failed_at=at, failures=min(state.failures + 1, MOST_COUNTED_FAILURES))


def pending(state: Instance) -> list[v.InstanceEffect | Timer]:
    effects: list[v.InstanceEffect | Timer] = [*moves.pending(state)]
    if (stint := state.stint) is None:
        at = next_stint_at(state)
        return effects if at is None else [*effects, Timer(at, v.Resume())]
    if stint.step == "serving" and state.setup and state.setup.idle_timeout is not None:
        effects.append(v.AwaitIdle(stint, state.setup.idle_timeout))
    if stint.step == "serving" and stint.setup.store and not differs(state):
        effects.append(v.WatchReplication(stint))
    if stint.step == "launching" and stint.wait:
        return [*effects, v.AwaitApp(stint)]
    if stint.step == "syncing":
        return [*effects, v.ConfirmLastWrite(stint, state.txid)]
    return [*effects, _WORK[stint.step](stint)]


_WORK: dict[Step, Callable[[Stint], v.InstanceEffect]] = {
    "surveying": v.Survey,
    "vetting": v.VetStaging,
    "promoting": v.PromoteStaging,
    "dropping": v.DropStaging,
    "restoring": v.RestoreDatabase,
    "checking": v.CheckDatabase,
    "attaching": v.StartReplication,
    "launching": v.LaunchApp,
    "serving": v.WatchApp,
    "draining": v.DrainRequests,
    "halting": v.StopApp,
    "detaching": v.StopReplication,
    "comparing": v.CompareReplica,
    "rebuilding": v.RebuildReplica,
    "switching": v.SwitchReplica,
    "rechecking": v.CompareReplica,
    "removing": v.RemoveLocalCopy,
}


def nothing_is_done_to_an_instance_that_may_be_elsewhere(state: Instance) -> bool:
    return is_here(state) or (state.stint is None and state.local is None)


def only_a_confirmed_copy_is_removed(state: Instance) -> bool:
    stint = state.stint
    return not (stint and stint.step == "removing") or state.confirmed == stint.setup.store


def it_serves_only_while_it_should(state: Instance) -> bool:
    return not (state.stint and state.stint.step in ("launching", "serving")) or should_serve(state)


def a_fresh_boot_follows_no_replicated_transaction(state: Instance) -> bool:
    stint = state.stint
    return not (stint and stint.fresh and stint.step == "checking" and state.txid)


instance = Machine(
    "instance",
    Instance,
    decide,
    evolve,
    pending,
    invariants=[
        nothing_is_done_to_an_instance_that_may_be_elsewhere,
        only_a_confirmed_copy_is_removed,
        it_serves_only_while_it_should,
        a_fresh_boot_follows_no_replicated_transaction,
    ],
)
