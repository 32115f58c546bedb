"""Carries out the requests about instances, and waits for what they set going."""

import os
from collections.abc import Callable
from functools import partial

import trio

from durafold import Engine, Reader, Refused, Send
from durafold.kits.cleanup.model import cleanup
from durafold.supervisor.containment import model as containment
from durafold.supervisor.containment import status as containment_report
from durafold.supervisor.containment.config import Containment
from durafold.supervisor.containment.model import scope_of
from durafold.supervisor.control.protocol import Status
from durafold.supervisor.instance import requests as r
from durafold.supervisor.instance import status as instance_status
from durafold.supervisor.instance import vocabulary as v
from durafold.supervisor.instance.context import claim_of, in_thread, replica_of
from durafold.supervisor.instance.model import instance
from durafold.supervisor.instance.move_handlers import TargetSilent, ask
from durafold.supervisor.instance.plan import LONGEST_HOST, canonical
from durafold.supervisor.instance.reactions import stuck
from durafold.supervisor.instance.replicas.address import ReplicaError
from durafold.supervisor.instance.replicas.litestream import Litestream
from durafold.supervisor.instance.replicas.local import Home
from durafold.supervisor.instance.rules import moves
from durafold.supervisor.instance.state import (
    APP_PREFIX,
    LITESTREAM_PREFIX,
    Failure,
    Instance,
    Setup,
    Step,
    is_spawning,
    outcome_of,
    should_serve,
)
from durafold.supervisor.owner.model import KEEP_UP
from durafold.supervisor.process import specs
from durafold.supervisor.process.model import process
from durafold.supervisor.spelling import nearest
from durafold.supervisor.waiting import first_of

_TARGET_PATIENCE, _TARGET_POLL = 30.0, 0.1


class HostedInstance:
    """The instance that a request is about."""

    def __init__(self, engine: Engine, host: str, cause: str) -> None:
        self.engine, self.host, self.cause = engine, host, cause
        if not (host and host.isprintable() and len(host) <= LONGEST_HOST and self._is_known()):
            hosts = [name for name, state in engine.states(instance).items() if state.setup]
            longer = (name for name in hosts if name.startswith(f"{host}."))
            near = next(longer, None) or nearest(host, hosts)
            advice = f"Did you mean {near!r}?" if near else "`durafold up` applies a changed config"
            raise Refused("unknown_instance", f"there is no instance {host!r}. {advice}")

    def _is_known(self) -> bool:
        return self.engine.version(instance, self.host) > 0

    @property
    def state(self) -> Instance:
        return self.engine.state(instance, self.host)

    async def send(self, *commands: v.InstanceCommand, command_id: str | None = None) -> Instance:
        sends = [KEEP_UP, *(Send(instance, self.host, command) for command in commands)]
        receipts = await self.engine.send_all(sends, command_id=command_id, cause=self.cause)
        state: Instance = receipts[-1].state
        return state

    async def until(self, done: Callable[[Instance], object]) -> Instance:
        """Refuses rather than wait for a cgroup that has failed to close, which may be for good."""
        engine, host = self.engine, self.host
        if done(state := self.state):
            return state
        outcomes: list[Instance | Failure | None] = []

        async def reach() -> None:
            outcomes.insert(0, await engine.wait(instance, host, done))

        async def give_up_at(name: str) -> None:
            scope = await engine.wait(cleanup, name, lambda scope: stuck(host, {name: scope}))
            outcomes.append(stuck(host, {name: scope}))

        names = (scope_of(prefix + host) for prefix in (APP_PREFIX, LITESTREAM_PREFIX))
        await first_of(reach, *(partial(give_up_at, name) for name in names))
        if isinstance(outcome := outcomes[0], Failure):
            raise Refused(outcome.code, outcome.message)
        assert outcome is not None
        return outcome

    def describe(self) -> Status:
        engine, host = self.engine, self.host
        pending = engine.pending_effects(instance, host)
        keys = APP_PREFIX + host, LITESTREAM_PREFIX + host
        processes = {key: engine.state(process, key) for key in keys}
        scopes = {name: engine.state(cleanup, name) for name in map(scope_of, keys)}
        found = instance_status.describe(".", {host: self.state}, processes, scopes, pending)
        row: Status = next(iter(found["instances"]), {"host": host, "state": "removed"})
        return row


async def perform(engine: Engine, settings: Containment, request: r.Request, cause: str) -> Status:
    if isinstance(request, r.ListRequest):
        states = engine.states(instance), engine.states(process), engine.states(cleanup)
        return instance_status.describe(".", *states, engine.pending_effects())
    hosted = HostedInstance(engine, canonical(request.host), cause)
    match request:
        case r.WakeRequest():
            await _wake(hosted, request.force)
        case r.ParkRequest():
            await _park(hosted)
        case r.MoveRequest():
            id = request.id or os.urandom(16).hex()
            await _move(hosted, settings, request.to, id, request.replace)
        case r.CancelRequest():
            await hosted.send(v.CancelMove())
        case r.ExpectRequest():
            store = await _expect(hosted, settings, request.move, request.store, request.replace)
            return {"store": store}
        case r.ArriveRequest():
            await _arrive(hosted, request.move, request.txid)
            return {}
        case r.WithdrawRequest():
            state = await hosted.send(v.Withdraw(request.move))
            return {"called_off": outcome_of(state, request.move) is False}
    return hosted.describe()


async def _wake(hosted: HostedInstance, force: bool) -> None:
    if force and (setup := moves.require_setup(hosted.state, hosted.host)).store:
        try:
            await in_thread(claim_of(hosted.host, setup, hosted.engine.log_id).override)
        except ReplicaError as error:
            raise Refused(error.code, str(error)) from None
    asked = await hosted.send(*([v.Reclaim()] if force else []), v.Wake())
    state = await hosted.until(
        lambda now: (
            not now.wanted
            or now.refusals != asked.refusals
            or (now.stint and now.stint.step == "serving")
        )
    )
    if state.stint and state.stint.step == "serving":
        return
    moves.require_not_moved(state, hosted.host)
    if state.failure and (state.refusals, state.failure) != (asked.refusals, asked.failure):
        raise Refused(state.failure.code, f"{hosted.host} did not wake: {state.failure.message}")
    raise Refused("wake_cancelled", f"{hosted.host} was parked before it was awake")


async def _park(hosted: HostedInstance) -> None:
    state = await hosted.send(v.Park())
    if cycle := state.stint:

        def is_over(now: Instance) -> bool:
            return now.stint is None or now.stint.id != cycle.id

        def is_at(now: Instance, *steps: Step) -> bool:
            return now.stint is not None and now.stint.id == cycle.id and now.stint.step in steps

        state = await hosted.until(lambda now: is_over(now) or is_at(now, "launching", "serving"))
        if is_at(state, "launching", "serving"):
            # A request has had the wake go on. From these steps, none can call a park off.
            await _park(hosted)
            return
    # The next cycle may have begun. That forgets `confirmed`, but not yet the match.
    if state.local and not (state.match or state.confirmed) and state.failure:
        raise Refused(
            state.failure.code,
            f"{hosted.host} is stopped, but keeps its local copy until that can be replicated: "
            f"{state.failure.message}",
        )


# The requests of a move: the user's at the source, and the source's at the target.


async def _move(
    hosted: HostedInstance, settings: Containment, target: str, id: str, replacing: bool
) -> None:
    state = hosted.state
    if not (state.move or state.moved_to):
        _require_strict(hosted, settings, moves.require_setup(state, hosted.host))
        await _ask_patiently(target, "ping", patience=_TARGET_POLL * 20)
    while state.moved_to != target or state.expected:
        try:
            begin = v.BeginMove(id, target, replacing)
            await hosted.send(begin, command_id=f"move:{hosted.host}:{id}")
            break
        except Refused as refusal:
            if refusal.code != "starting":
                raise
        state = await hosted.until(lambda now: not is_spawning(now))
    state = await hosted.until(lambda now: now.move is None or now.suspended)
    if state.move:
        raise Refused("going_down", "the supervisor is going down: `up` goes on with the move")
    if state.moved_to != target:
        failure = state.failure or moves.CANCELLED
        raise Refused(failure.code, f"{hosted.host} stays here: {failure.message}")
    try:
        await _ask_patiently(target, "instance.wake", host=hosted.host)
    except Refused as refusal:
        raise Refused(refusal.code, f"{hosted.host} has moved, but: {refusal}") from None


async def _ask_patiently(
    target: str, command: str, patience: float = _TARGET_PATIENCE, **arguments: str
) -> None:
    deadline = trio.current_time() + patience
    while True:
        try:
            await ask(target, command, **arguments)
            return
        except TargetSilent as silence:
            if trio.current_time() > deadline:
                raise Refused("target_unreachable", str(silence)) from None
        await trio.sleep(_TARGET_POLL)


def _require_strict(hosted: HostedInstance, settings: Containment, setup: Setup) -> None:
    """By the preflight that a spawn goes through."""
    survey, defaults = containment_report.survey(settings, "."), settings.default_limits
    app_limits = spec.limits if (spec := specs.load(setup.spec)) else None
    for prefix, limits in ((APP_PREFIX, app_limits), (LITESTREAM_PREFIX, None)):
        slot = prefix + hosted.host
        run = hosted.engine.state(process, slot).run
        scope = hosted.engine.state(cleanup, scope_of(slot))
        needs = containment.Needs(True, defaults if limits is None else limits)
        verdict = survey.preflight(slot, needs, scope, run.generation.id if run else None)
        # The group of a process that is being stopped is in nobody's way, unless that fails.
        closing = verdict.code == "cleanup_pending" and not any(
            lease.failures for lease in scope.leases
        )
        if verdict.code and verdict.obstacle and not closing:
            why = f"a move requires strict containment, but {verdict.obstacle.detail}"
            raise Refused(verdict.code, why)


async def _expect(
    hosted: HostedInstance, settings: Containment, move: str, store: str, replacing: bool
) -> str | None:
    def offer(state: Instance) -> v.Expect:
        """In a store that both share, the data here is the very data that is coming."""
        return v.Expect(move, replacing or store == (state.setup and state.setup.store))

    def expect(reader: Reader) -> list[Send]:
        return [KEEP_UP, Send(instance, hosted.host, offer(reader.state(instance, hosted.host)))]

    state = await hosted.until(lambda now: now.stint is None or should_serve(now) or now.move)
    if state.expected != move:
        setup = moves.require_room(state, offer(state), hosted.host)
        _require_strict(hosted, settings, setup)
        try:
            await Litestream(setup.tools, Home(hosted.host)).require_version()
            await in_thread(lambda: replica_of(hosted.host, setup).list_staging(), abandon=True)
        except ReplicaError as error:
            raise Refused(error.code, str(error)) from None
    receipt = await hosted.engine.read_and_send(instance, hosted.host, expect, cause=hosted.cause)
    return moves.require_setup(receipt.state, hosted.host).store


async def _arrive(hosted: HostedInstance, move: str, txid: int) -> None:
    why = await _why_not_staged(hosted, move, txid) if hosted.state.expected == move else None
    if why:
        await hosted.send(v.Withdraw(move))
    try:
        await hosted.send(v.Arrive(move, txid))
    except Refused as refusal:
        raise Refused(refusal.code, why or str(refusal)) from None


async def _why_not_staged(hosted: HostedInstance, move: str, txid: int) -> str | None:
    setup = hosted.state.setup
    if setup is None or setup.store is None or setup.staging == "keep":
        return "its config changed during the move"
    try:
        staged, label = await in_thread(
            lambda: replica_of(hosted.host, setup).list_staging(), abandon=True
        )
    except ReplicaError as error:
        return str(error)
    if label != move or staged.reach < txid:
        return f"it does not find the copy in {setup.store}: both must reach that store"
    return None
