"""The rules for both ends of a move. Each end has a log of its own.

    source                                   target
    MoveBegun        -- Expect -->           ArrivalExpected    it wakes for nobody now
    MoveAccepted     parks, and compares
    CopyBegun        stages its replica
    CopyStaged       -- Arrive -->           InstanceArrived    promotes the copy, and wakes
    InstanceMoved

Up to `CopyStaged` the source may abandon the move. From then on the target's log alone says who has
the instance: it records either `InstanceArrived` or `ArrivalCalledOff`, and the source waits to
hear which.

A wake promotes a staged copy: it tests it by a restore, empties the replica, puts the copy in its
place, restores from there, and only then drops the staging. The copy of a move that was called off
is ignored, and that of a move which the log does not know fails the wake.
"""

from durafold import Refused, replace
from durafold.supervisor.instance import vocabulary as v
from durafold.supervisor.instance.state import (
    ANOTHER_DATABASE,
    Arrival,
    Failure,
    Instance,
    Move,
    Promotion,
    Setup,
    is_put_away,
    is_spawning,
    outcome_of,
)

REMEMBERED_ARRIVALS = 32
MOST_WITHDRAWALS = 8
CALLED_OFF = "move_called_off"

CANCELLED = Failure("move_cancelled", "the move was cancelled")


def require_setup(state: Instance, host: str) -> Setup:
    if state.setup is None:
        raise Refused("unknown_instance", f"there is no instance {host}")
    if state.removing:
        raise Refused("unknown_instance", f"{host} is being removed: `instance add` calls that off")
    if state.suspended:
        raise Refused("going_down", "the supervisor is going down: `durafold up` starts it anew")
    return state.setup


def require_not_moved(state: Instance, host: str) -> None:
    if state.moved_to and not state.expected:
        raise Refused("moved", f"{host} has moved to {state.moved_to}")


def decide(state: Instance, command: v.MoveCommand, host: str) -> list[v.InstanceEvent]:
    move = state.move
    match command:
        case v.BeginMove(id, target, replacing):
            if move and move.target == target:
                return []
            _require_movable(state, host)
            return [v.MoveBegun(id, target, replacing)]
        case v.CancelMove() if state.expected:
            return [v.ArrivalCalledOff(state.expected)]
        case v.CancelMove() if move and move.step == "handing_over":
            raise Refused(
                "handing_over",
                f"{move.target} may have {host} already: only it can cancel the move now",
            )
        case v.CancelMove():
            return [v.MoveAbandoned(move.id, CANCELLED)] if move else []
        case v.Reclaim():
            require_setup(state, host)
            events = decide(state, v.CancelMove(), host) if state.expected else []
            events += [v.MoveAbandoned(move.id, CANCELLED)] if move else []
            if state.failure and state.failure.code == ANOTHER_DATABASE:
                events.append(v.DatabaseForgotten())
            return events + ([v.InstanceReclaimed()] if state.moved_to or state.newcomer else [])
        case v.Expect(id) if id != state.expected:
            require_room(state, command, host)
            return [v.ArrivalExpected(id)]
        case v.Arrive(id, txid) if id == state.expected:
            return [v.InstanceArrived(id, txid)]
        case v.Arrive(id) if outcome_of(state, id) is False:
            raise Refused(CALLED_OFF, "it has called the move off")
        case v.Arrive(id) if outcome_of(state, id) is None:
            raise Refused("unknown_move", f"it has no record of this move of {host}")
        # Also one that was never expected: its offer may still be on the way.
        case v.Withdraw(id) if outcome_of(state, id) is None and (state.setup or state.expected):
            return [v.ArrivalCalledOff(id)]
        case v.NoteWithdrawn(id) if any(old.id == id for old in state.withdrawals):
            return [v.MoveWithdrawn(id)]
        case v.MoveReport(id) if move and move.id == id:
            return _take_report(state, move, command)
    return []  # A repeat, or a late report.


def _take_report(state: Instance, move: Move, report: v.MoveReport) -> list[v.InstanceEvent]:
    match move.step, report:
        case "offering", v.NoteOfferAccepted(_, store):
            return [
                v.MoveAccepted(store),
                *([v.ConfirmationLapsed()] if is_put_away(state) else []),
            ]
        case "copying", v.NoteStaged(_, objects):
            return [v.CopyStaged(objects)]
        case "handing_over", v.NoteHandedOver():
            return [v.InstanceMoved(move.id, state.txid)]
        case _, v.NoteMoveFailed(_, step, failure) if step == move.step:
            return [v.MoveAbandoned(move.id, failure)]
    return []


def _require_movable(state: Instance, host: str) -> None:
    setup = require_setup(state, host)
    require_not_moved(state, host)
    if state.move or state.expected:
        raise Refused("moving", f"{host} is in another move: wait for that, or cancel it")
    if setup.store is None:
        raise Refused("no_replica", f"{host} has no `replica`, and a move copies that")
    if is_spawning(state):
        raise Refused("starting", f"{host} is starting")


def require_room(state: Instance, offer: v.Expect, host: str) -> Setup:
    setup, move = require_setup(state, host), offer.move
    if state.move and state.move.id == move:
        raise Refused("same_supervisor", "it is the supervisor that has the instance now")
    if outcome_of(state, move) is not None:
        raise Refused(CALLED_OFF, "it has called the move off")
    if setup.store is None:
        raise Refused("no_replica", f"{host} has no `replica` there")
    if setup.staging == "keep":
        raise Refused("staging_kept", f'{host} has staging = "keep" there')
    if state.move or state.expected:
        raise Refused("moving", f"{host} is in another move there")
    if state.stint or state.wanted or state.local is not None or state.promotion:
        raise Refused("target_in_use", f"{host} is in use there: park it first")
    # What it left behind when it moved away has gone along, and is the one thing safe to replace.
    if state.txid and not (state.moved_to or offer.replacing):
        raise Refused(
            "target_has_data", f"{host} has data of its own there, which --replace would discard"
        )
    return setup


def next_step(state: Instance) -> list[v.InstanceEvent]:
    move = state.move
    if move is None or move.step not in ("offering", "leaving"):
        return []
    if state.setup is None or state.setup.store != move.setup.store:
        changed = Failure("config_changed", "the config changed during the move")
        return [v.MoveAbandoned(move.id, changed)]
    return [v.CopyBegun(state.txid)] if move.step == "leaving" and is_put_away(state) else []


def evolve(state: Instance, event: v.MoveEvent) -> Instance:
    move = state.move
    match event:
        case v.MoveBegun(id, target, replacing) if state.setup:
            return replace(state, move=Move(id, target, state.setup, replacing=replacing))
        case v.MoveAccepted(store) if move:
            return replace(state, move=replace(move, step="leaving", store=store))
        case v.ConfirmationLapsed():
            return replace(state, confirmed=None)
        case v.CopyBegun() if move:
            return replace(state, move=replace(move, step="copying"))
        case v.CopyStaged() if move:
            return replace(state, move=replace(move, step="handing_over"))
        case v.InstanceMoved() if move:
            gone = replace(state, move=None, moved_to=move.target, wanted=False, newcomer=False)
            return replace(gone, failure=None, failures=0, failed_at=0.0)
        case v.MoveAbandoned(_, failure) if move:
            owed = (*state.withdrawals, move)[-MOST_WITHDRAWALS:]
            return replace(state, move=None, withdrawals=owed, failure=failure)
        case v.MoveWithdrawn(id):
            return replace(
                state, withdrawals=tuple(old for old in state.withdrawals if old.id != id)
            )
        case v.InstanceReclaimed():
            return replace(state, moved_to=None, newcomer=False)
        case v.ArrivalExpected(id):
            return replace(state, expected=id)
        case v.InstanceArrived(id, txid):
            ended = replace(_ended(state, id, True), expected=None, moved_to=None, confirmed=None)
            ended = replace(ended, failure=None, failures=0, failed_at=0.0)
            promotion = Promotion(txid, id)
            return replace(ended, wanted=True, newcomer=True, txid=txid, promotion=promotion)
        case v.ArrivalCalledOff(id) if id == state.expected:
            # Those who waited did so for the data that is now staying where it was.
            ended = replace(_ended(state, id, False), expected=None, wanted=False)
            return replace(ended, refusals=state.refusals + state.wanted)
        case v.ArrivalCalledOff(id):
            return _ended(state, id, False)
    return state


def _ended(state: Instance, move: str, accepted: bool) -> Instance:
    arrivals = (*state.arrivals, Arrival(move, accepted))
    return replace(state, arrivals=arrivals[-REMEMBERED_ARRIVALS:])


def pending(state: Instance) -> list[v.MoveEffect]:
    effects: list[v.MoveEffect] = [v.WithdrawMove(abandoned) for abandoned in state.withdrawals]
    if move := state.move:
        if move.step == "offering":
            effects.append(v.OfferMove(move))
        elif move.step == "copying":
            effects.append(v.StageCopy(move, state.txid))
        elif move.step == "handing_over":
            effects.append(v.HandOver(move, state.txid))
    return effects
