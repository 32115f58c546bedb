"""The rules for one instance. The key is its host name.

A wake cycle, which the log calls a `stint`, lasts from the start of a wake to the end of its park.
It takes these steps, and leaves out those that it has no use for:

    surveying -> restoring | checking | vetting, promoting, dropping and surveying again
    -> attaching -> launching -> serving -> draining -> halting -> syncing -> detaching
    -> comparing [-> rebuilding -> switching -> rechecking] -> detaching again -> removing

state.py has the state, and vocabulary.py the commands, events and effects. rules/replica.py says
which database a wake uses and when a replica is trusted, rules/moves.py has the moves, and
rules/membership.py the adding and removing at run time.

Invariants:

- There is at most one wake cycle, and none while the instance is another supervisor's, or may be.
- The database is made empty only if the log records no replicated transaction and the replica is
  empty.
- The local copy is removed only after the app and Litestream have stopped, and a restore of the
  replica has been found to be the same.
- A local copy that may be ahead of its replica is never left at that: a cycle is owed for it.
- An instance that is being removed serves nobody, and keeps its setup while a cycle is owed.
- An instance that sleeps has nothing pending.

While a cgroup of the app or of Litestream has failed to close, something in it may still write, so
the instance takes no further step. A request that comes during a park waits for the comparison and
wakes the instance again, with the local copy kept.
"""

from collections.abc import Callable
from functools import reduce
from typing import get_args

from durafold import Context, Machine, Timer, replace
from durafold.supervisor.instance import vocabulary as v
from durafold.supervisor.instance.rules import membership, moves, replica
from durafold.supervisor.instance.state import (
    DIFFERS,
    MOST_COUNTED_FAILURES,
    Failure,
    Instance,
    Promotion,
    RepairStep,
    Step,
    WakeCycle,
    differs,
    is_here,
    is_leaving,
    is_outdated,
    is_strict,
    next_cycle_at,
    should_serve,
)
from durafold.supervisor.instance.vocabulary import InstanceEvent


def decide(state: Instance, command: v.InstanceCommand, ctx: Context) -> list[InstanceEvent]:
    if isinstance(command, v.MoveCommand):
        events = moves.decide(state, command, ctx.key)
    elif not isinstance(command, v.Report):
        events = _take_request(state, command, ctx.key)
    elif state.stint and (command.stint, _step_of(command)) == (state.stint.id, state.stint.step):
        events = _take_report(state, state.stint, command, ctx)
    else:
        events = []  # A late report: its step is over.
    events += moves.next_step(reduce(evolve, events, state))
    events += membership.next_step(reduce(evolve, events, state))
    return events + _next_step(reduce(evolve, events, state), ctx)


def _take_request(state: Instance, command: v.InstanceCommand, host: str) -> list[InstanceEvent]:
    match command:
        case v.Add():
            return membership.add(state, command, host)
        case v.BeginRemoval(force):
            return membership.remove(state, force, host)
        case v.Declare(setup) if setup != state.setup:
            membership.require_same_origin(state, setup, host)
            return [v.InstanceDeclared(setup)]
        case v.Declare() if state.suspended:
            return [v.InstanceResumed()]
        case v.Remove() if state.setup:
            return [v.InstanceRemoved()]
        case v.Suspend() if state.setup and not state.suspended:
            return [v.InstanceSuspended()]
        case v.Wake():
            moves.require_setup(state, host)
            moves.require_not_moved(state, host)
            return [] if state.wanted else [v.WakeRequested()]
        case v.Park() if state.wanted:
            return [v.ParkRequested("asked")]
    return []


def _step_of(report: v.StepReport) -> str:
    """The step that it is about."""
    match report:
        case v.NoteSurveyed():
            return "surveying"
        case v.NoteReplicated():
            return "syncing" if report.last else "attaching"
        case v.NoteAwake() | v.NoteRebooted():
            return "launching"
        case v.NoteIdle() | v.NoteAppEnded() | v.NoteFaltering() | v.NoteKeepingUp():
            return "serving"
    return report.step


def _take_report(
    state: Instance, cycle: WakeCycle, report: v.StepReport, ctx: Context
) -> list[InstanceEvent]:
    match report:
        case v.NoteSurveyed():
            chosen = replica.choose_origin(state, cycle.setup, report)
            return _fail(state, cycle, chosen, ctx) if isinstance(chosen, Failure) else [chosen]
        case v.NoteReplicated(_, txid, False, mark):
            marked = [v.DatabaseMarked(mark)] if mark and mark != state.mark else []
            return [v.TransactionReplicated(txid, last=False), *marked, *_launch(state, cycle)]
        case v.NoteWaiting(_, "launching" | "halting", wait) if wait != cycle.wait:
            return [v.WaitBegun(wait)]
        case v.NoteAwake(_, socket):
            return [v.InstanceAwake(socket)]
        case v.NoteRebooted():  # It is still wanted, so the next cycle follows this park.
            return [v.ParkBegun("reboot")]
        case v.NoteIdle():
            return [v.ParkRequested("idle"), v.ParkBegun("idle")]
        case v.NoteAppEnded(_, how):
            return [v.AppEnded(how), v.ParkBegun("ended")]
        case v.NoteReplicated(_, txid, True):
            return [v.TransactionReplicated(txid, last=True)]
        case v.NoteFailed(_, _, failure):
            return _fail(state, cycle, failure, ctx)
        case v.NoteDone():
            return _done(state, cycle)
        case v.NoteDiffered(_, "rechecking", why):
            failure = Failure(DIFFERS, f"the replica was rebuilt, and still differs: {why}")
            return _fail(state, cycle, failure, ctx)
    return replica.decide(state, report, ctx.now)


def _done(state: Instance, cycle: WakeCycle) -> list[InstanceEvent]:
    store = cycle.setup.store
    match cycle.step:
        case "vetting":
            return [v.PromotionBegun(cycle.txid)]
        case "promoting":
            return [v.StagingPromoted()]
        case "dropping":
            return [v.StagingDropped()]
        case "restoring":
            return [v.DatabaseReady(cycle.txid)]
        case "checking":
            return [v.DatabaseReady(), *([] if store else _launch(state, cycle))]
        case "draining":
            return [v.RequestsDrained()]
        case "halting":
            return [v.AppStopped()] if store else [v.AppStopped(), v.DetachBegun()]
        case "rebuilding":
            return [v.ReplicaRebuilt()]
        case "switching":
            return [v.ReplicaSwitched()]
        case "detaching" if store and state.confirmed == store and state.match is None:
            return [v.ComparisonBegun()]
        case "detaching":
            # A replica that has left the config is no place to leave the only copy.
            safe = store and state.confirmed == store == (state.setup or cycle.setup).store
            return [v.RemovalBegun() if safe and not should_serve(state) else v.InstanceParked()]
        case "removing":
            return [v.LocalCopyRemoved(), v.InstanceParked()]
    return []


def _launch(state: Instance, cycle: WakeCycle) -> list[InstanceEvent]:
    if should_serve(state) and not is_outdated(state, cycle):
        return [*replica.recovery(state), v.LaunchBegun(is_strict(state))]
    return [v.LaunchSkipped()] if cycle.setup.store else [v.InstanceParked()]


def _fail(state: Instance, cycle: WakeCycle, failure: Failure, ctx: Context) -> list[InstanceEvent]:
    # Those who wait for a wake that needs a repair first would wait for as long as that fails.
    repairing = cycle.step in get_args(RepairStep) and (cycle.socket or not state.wanted)
    parking = repairing or cycle.step in ("syncing", "comparing", "removing")
    events: list[InstanceEvent] = [(v.ParkFailed if parking else v.WakeFailed)(failure, ctx.now)]
    if cycle.setup.store and state.local is not None and cycle.step != "launching":
        events += replica.faltering(state, failure, ctx.now)
    if state.move and is_leaving(state):
        events.append(v.MoveAbandoned(state.move.id, failure))
    return events


def _next_step(state: Instance, ctx: Context) -> list[InstanceEvent]:
    """What brings the cycle in line with what is wanted."""
    if (cycle := state.stint) is None:
        at = next_cycle_at(state)
        return [v.WakeBegun(ctx.new_id())] if at is not None and at <= ctx.now else []
    if cycle.step not in ("launching", "serving"):
        return []
    if state.suspended:
        return [v.ParkBegun("down")]
    if is_leaving(state):
        return [v.ParkBegun("move")]
    if is_outdated(state, cycle):
        return [v.ParkBegun("changed")]
    return [] if state.wanted else [v.ParkBegun("asked")]


def evolve(state: Instance, event: InstanceEvent) -> Instance:
    match event:
        case v.InstanceDeclared(setup):
            return replace(state, setup=setup, suspended=False, failures=0, failed_at=0.0)
        case v.InstanceAdded(setup):
            return replace(evolve(state, v.InstanceDeclared(setup)), removing=False)
        case v.InstanceRetired():
            return replace(state, removing=True, wanted=False, failures=0)
        case v.InstanceRemoved():
            return replace(state, setup=None, wanted=False, removing=False)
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
            return replace(state, stint=WakeCycle(id, state.setup, step), confirmed=None)
    if isinstance(event, v.MoveEvent):
        return moves.evolve(state, event)
    if isinstance(event, v.ReplicaEvent):
        return replica.evolve(state, event)
    if state.stint and isinstance(event, v.CycleEvent):
        return _evolve_cycle(state, state.stint, event)
    return state


def _evolve_cycle(state: Instance, cycle: WakeCycle, event: v.CycleEvent) -> Instance:
    store = cycle.setup.store

    def at(step: Step, cycle: WakeCycle = cycle) -> Instance:
        return replace(state, stint=replace(cycle, step=step, wait=None))

    match event:
        case v.FreshBootChosen():
            return at("checking", replace(cycle, fresh=True, anew=True))
        case v.LocalCopyChosen(txid, anew):
            # A new replica counts from 1, so only a new mark tells it from the one before it.
            chosen = at("checking", replace(cycle, txid=txid, anew=anew))
            return replace(chosen, mark=None if anew else state.mark)
        case v.RestoreBegun(txid):
            return replace(at("restoring", replace(cycle, txid=txid)), local=None, trouble=None)
        case v.StagingFound(txid, occupied):
            return at("vetting", replace(cycle, txid=txid, occupied=occupied))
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
            return at("launching", replace(cycle, strict=strict))
        case v.WaitBegun(wait):
            return replace(state, stint=replace(cycle, wait=wait))
        case v.InstanceAwake(socket):
            awake = at("serving", replace(cycle, socket=socket))
            return replace(awake, failure=None, failures=0, failed_at=0.0, newcomer=False)
        case v.WakeFailed(failure, when):
            failed = _failed(at("halting" if cycle.step == "launching" else "detaching"), when)
            return replace(failed, failure=failure, wanted=False, refusals=state.refusals + 1)
        case v.AppEnded(how):
            return replace(state, wanted=False, failure=Failure("app_ended", how))
        case v.ParkBegun():
            return at("draining")
        case v.RequestsDrained():
            return at("halting")
        case v.LaunchSkipped():  # All that this cycle was for has worked.
            return replace(at("syncing"), failure=None)
        case v.AppStopped():
            return at("syncing") if store else state
        case v.DetachBegun():
            return at("detaching")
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
    if (cycle := state.stint) is None:
        at = next_cycle_at(state)
        return effects if at is None else [*effects, Timer(at, v.Resume())]
    if cycle.step == "serving" and state.setup and state.setup.idle_timeout is not None:
        effects.append(v.AwaitIdle(cycle, state.setup.idle_timeout))
    if cycle.step == "serving" and cycle.setup.store and not differs(state):
        effects.append(v.WatchReplication(cycle))
    if cycle.step == "launching" and cycle.wait:
        return [*effects, v.AwaitApp(cycle)]
    if cycle.step == "syncing":
        return [*effects, v.ConfirmLastWrite(cycle, state.txid)]
    return [*effects, _WORK[cycle.step](cycle)]


_WORK: dict[Step, Callable[[WakeCycle], v.InstanceEffect]] = {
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
    cycle = state.stint
    return not (cycle and cycle.step == "removing") or state.confirmed == cycle.setup.store


def it_serves_only_while_it_should(state: Instance) -> bool:
    return not (state.stint and state.stint.step in ("launching", "serving")) or should_serve(state)


def one_that_is_being_removed_serves_nobody_and_stays_here(state: Instance) -> bool:
    return not (state.removing and (state.wanted or state.move or state.expected))


def a_fresh_boot_follows_no_replicated_transaction(state: Instance) -> bool:
    cycle = state.stint
    return not (cycle and cycle.fresh and cycle.step == "checking" and state.txid)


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
        one_that_is_being_removed_serves_nobody_and_stays_here,
        a_fresh_boot_follows_no_replicated_transaction,
    ],
)
