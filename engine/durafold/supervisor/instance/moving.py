"""The requests of a move: the user's at the source, and the source's at the target."""

import trio

from durafold import Refused
from durafold.kits.cleanup.model import cleanup
from durafold.supervisor.containment import model as containment
from durafold.supervisor.containment import status as containment_report
from durafold.supervisor.containment.config import Containment
from durafold.supervisor.instance import peer
from durafold.supervisor.instance import vocabulary as v
from durafold.supervisor.instance.move_handlers import TargetSilent
from durafold.supervisor.instance.replicas.address import ReplicaError
from durafold.supervisor.instance.replicas.litestream import Litestream
from durafold.supervisor.instance.replicas.local import Home
from durafold.supervisor.instance.rules import moves
from durafold.supervisor.instance.state import (
    APP_PREFIX,
    LITESTREAM_PREFIX,
    Setup,
    is_spawning,
    should_serve,
)
from durafold.supervisor.instance.storage import in_thread, replica_of
from durafold.supervisor.instance.subject import Subject
from durafold.supervisor.process import specs
from durafold.supervisor.process.model import process

_TARGET_PATIENCE, _TARGET_POLL = 30.0, 0.1


async def move(one: Subject, settings: Containment, target: str, id: str, replacing: bool) -> None:
    state = one.state
    if not (state.move or state.moved_to):
        _require_strict(one, settings, moves.require_setup(state, one.host))
        await _ask_patiently(target, "ping", patience=_TARGET_POLL * 20)
    while state.moved_to != target or state.expected:
        try:
            begin = v.BeginMove(id, target, replacing)
            await one.send(begin, command_id=f"move:{one.host}:{id}")
            break
        except Refused as refusal:
            if refusal.code != "starting":
                raise
        state = await one.until(lambda it: not is_spawning(it))
    state = await one.until(lambda it: it.move is None or it.suspended)
    if state.move:
        raise Refused("going_down", "the supervisor is going down: `up` goes on with the move")
    if state.moved_to != target:
        failure = state.failure or moves.CANCELLED
        raise Refused(failure.code, f"{one.host} stays here: {failure.message}")
    try:
        await _ask_patiently(target, "instance.wake", host=one.host)
    except Refused as refusal:
        raise Refused(refusal.code, f"{one.host} has moved, but: {refusal}") from None


async def _ask_patiently(
    target: str, command: str, patience: float = _TARGET_PATIENCE, **arguments: str
) -> None:
    deadline = trio.current_time() + patience
    while True:
        try:
            await peer.ask(target, command, **arguments)
            return
        except TargetSilent as silence:
            if trio.current_time() > deadline:
                raise Refused("target_unreachable", str(silence)) from None
        await trio.sleep(_TARGET_POLL)


def _require_strict(one: Subject, settings: Containment, setup: Setup) -> None:
    """By the preflight that a spawn goes through."""
    site, defaults = (
        containment_report.survey(settings, "."),
        settings.default_limits,
    )
    app_limits = spec.limits if (spec := specs.load(setup.spec)) else None
    for prefix, limits in ((APP_PREFIX, app_limits), (LITESTREAM_PREFIX, None)):
        slot = prefix + one.host
        run = one.engine.state(process, slot).run
        scope = one.engine.state(cleanup, containment.scope_of(slot))
        wish = containment.Needs(True, defaults if limits is None else limits)
        verdict = site.preflight(slot, wish, scope, run.generation.id if run else None)
        # The group of a process that is being stopped is in nobody's way, unless that fails.
        closing = verdict.code == "cleanup_pending" and not any(
            lease.failures for lease in scope.leases
        )
        if verdict.code and verdict.obstacle and not closing:
            why = f"a move requires strict containment, but {verdict.obstacle.detail}"
            raise Refused(verdict.code, why)


async def expect(
    one: Subject, settings: Containment, move: str, store: str, replacing: bool
) -> str | None:
    state = await one.until(lambda it: it.stint is None or should_serve(it) or it.move)
    # In a store that both share, the data here is the very data that is coming.
    offer = v.Expect(move, replacing or store == (state.setup and state.setup.store))
    if state.expected != move:
        setup = moves.require_room(state, offer, one.host)
        _require_strict(one, settings, setup)
        try:
            await Litestream(setup.tools, Home(one.host)).require_version()
            await in_thread(lambda: replica_of(one.host, setup).list_staging(), abandon=True)
        except ReplicaError as error:
            raise Refused(error.code, str(error)) from None
    setup = moves.require_setup(await one.send(offer), one.host)
    return setup.store


async def arrive(one: Subject, move: str, txid: int) -> None:
    why = await _why_not_staged(one, move, txid) if one.state.expected == move else None
    if why:
        await one.send(v.Withdraw(move))
    try:
        await one.send(v.Arrive(move, txid))
    except Refused as refusal:
        raise Refused(refusal.code, why or str(refusal)) from None


async def _why_not_staged(one: Subject, move: str, txid: int) -> str | None:
    setup = one.state.setup
    if setup is None or setup.store is None or setup.staging == "keep":
        return "its config changed during the move"
    try:
        staged, label = await in_thread(
            lambda: replica_of(one.host, setup).list_staging(), abandon=True
        )
    except ReplicaError as error:
        return str(error)
    if label != move or staged.reach < txid:
        return f"it does not find the copy in {setup.store}: both must reach that store"
    return None
