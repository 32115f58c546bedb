"""Carries out the requests about instances, and waits for what they set going."""

import os

from durafold import Engine, Refused
from durafold.kits.cleanup.model import cleanup
from durafold.supervisor.containment.config import Containment
from durafold.supervisor.control.protocol import Status
from durafold.supervisor.instance import moving
from durafold.supervisor.instance import requests as r
from durafold.supervisor.instance import status as instance_status
from durafold.supervisor.instance import vocabulary as v
from durafold.supervisor.instance.model import instance
from durafold.supervisor.instance.plan import canonical
from durafold.supervisor.instance.replicas.address import ReplicaError
from durafold.supervisor.instance.rules import moves
from durafold.supervisor.instance.state import Instance, Step, outcome_of
from durafold.supervisor.instance.storage import claim_of, in_thread
from durafold.supervisor.instance.subject import Subject
from durafold.supervisor.process.model import process


async def perform(engine: Engine, settings: Containment, request: r.Request, cause: str) -> Status:
    if isinstance(request, r.ListRequest):
        states = engine.states(instance), engine.states(process), engine.states(cleanup)
        return instance_status.describe(".", *states, engine.pending_effects())
    one = Subject(engine, canonical(request.host), cause)
    match request:
        case r.WakeRequest():
            await _wake(one, request.force)
        case r.ParkRequest():
            await _park(one)
        case r.MoveRequest():
            id = request.id or os.urandom(16).hex()
            await moving.move(one, settings, request.to, id, request.replace)
        case r.CancelRequest():
            await one.send(v.CancelMove())
        case r.ExpectRequest():
            store = await moving.expect(one, settings, request.move, request.store, request.replace)
            return {"store": store}
        case r.ArriveRequest():
            await moving.arrive(one, request.move, request.txid)
            return {}
        case r.WithdrawRequest():
            state = await one.send(v.Withdraw(request.move))
            return {"called_off": outcome_of(state, request.move) is False}
    return one.describe()


async def _wake(one: Subject, force: bool) -> None:
    if force and (setup := moves.require_setup(one.state, one.host)).store:
        try:
            await in_thread(claim_of(one.host, setup, one.engine.log_id).override)
        except ReplicaError as error:
            raise Refused(error.code, str(error)) from None
    asked = await one.send(*([v.Reclaim()] if force else []), v.Wake())
    state = await one.until(
        lambda it: (
            not it.wanted
            or it.refusals != asked.refusals
            or (it.stint and it.stint.step == "serving")
        )
    )
    if state.stint and state.stint.step == "serving":
        return
    moves.require_not_moved(state, one.host)
    if state.failure and (state.refusals, state.failure) != (asked.refusals, asked.failure):
        raise Refused(state.failure.code, f"{one.host} did not wake: {state.failure.message}")
    raise Refused("wake_cancelled", f"{one.host} was parked before it was awake")


async def _park(one: Subject) -> None:
    state = await one.send(v.Park())
    if stint := state.stint:

        def is_over(it: Instance) -> bool:
            return it.stint is None or it.stint.id != stint.id

        def is_at(it: Instance, *steps: Step) -> bool:
            return it.stint is not None and it.stint.id == stint.id and it.stint.step in steps

        state = await one.until(lambda it: is_over(it) or is_at(it, "launching", "serving"))
        if is_at(state, "launching", "serving"):
            # A request has had the wake go on. From these steps, none can call a park off.
            await _park(one)
            return
    # The next stint may have begun. That forgets `confirmed`, but not yet the match.
    if state.local and not (state.match or state.confirmed) and state.failure:
        raise Refused(
            state.failure.code,
            f"{one.host} is stopped, but keeps its local copy until that can be replicated: "
            f"{state.failure.message}",
        )
