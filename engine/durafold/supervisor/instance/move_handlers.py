"""The handlers of a move, which run at its source."""

import contextlib
import os
from collections import defaultdict
from typing import Any

import trio

from durafold import Attempt, AttemptFailed, Engine, Error, Handler, Refused, Retry
from durafold.supervisor.control.client import Client
from durafold.supervisor.instance import vocabulary as v
from durafold.supervisor.instance.context import (
    InstanceProcess,
    claim_of,
    failure_of,
    in_thread,
    replica_of,
)
from durafold.supervisor.instance.model import instance
from durafold.supervisor.instance.replicas.address import ReplicaError
from durafold.supervisor.instance.rules.moves import CALLED_OFF
from durafold.supervisor.instance.state import LITESTREAM_PREFIX, Failure, Move, is_replicating

_OFFER_ATTEMPTS = 12
_PATIENCE = 150.0
# The target's owner could not decide, or its successor will.
_NO_VERDICT = ("fenced", "going_down", "internal", "storage_error")


class TargetSilent(Exception):
    """The target gave no verdict, and may or may not have acted."""


async def ask(target: str, command: str, **arguments: Any) -> Any:
    """Asks the other supervisor. It raises `Refused` or `TargetSilent`.

    `target` is a data folder, or a control socket, which ssh may have forwarded.
    """

    def converse() -> Any:
        client = Client(target) if os.path.isdir(target) else Client(".", target)
        return client.ask_once(command, timeout=_PATIENCE, **arguments)

    try:
        return await in_thread(converse, abandon=True)
    except (Error, OSError) as error:
        if isinstance(error, Refused) and error.code not in _NO_VERDICT:
            raise
        raise TargetSilent(f"{target} does not answer: {error}") from None


def handlers() -> list[Handler]:
    # A cancelled copy goes on to the end of its object, and must not meet its own cleaning up.
    staging: defaultdict[str, trio.Lock] = defaultdict(trio.Lock)

    def failed(move: Move, code: str, message: str) -> v.NoteMoveFailed:
        return v.NoteMoveFailed(move.id, move.step, Failure(code, message))

    async def offer(effect: v.OfferMove, attempt: Attempt, engine: Engine) -> v.MoveReport:
        move = effect.move
        if is_replicating(engine.state(instance, attempt.key)):
            await InstanceProcess(engine, attempt, LITESTREAM_PREFIX).make_strict()
        arguments: dict[str, Any] = {"host": attempt.key, "move": move.id}
        arguments |= {"store": move.setup.store, "replace": move.replacing}
        try:
            answer = await ask(move.target, "instance.expect", **arguments)
        except Refused as refusal:
            return failed(move, refusal.code, f"the target refuses: {refusal}")
        except TargetSilent as silence:
            if attempt.number < _OFFER_ATTEMPTS:
                raise AttemptFailed(str(silence)) from None
            return failed(move, "target_unreachable", str(silence))
        return v.NoteOfferAccepted(move.id, answer["store"])

    async def stage(effect: v.StageCopy, attempt: Attempt, engine: Engine) -> v.MoveReport:
        move, host, log_id = effect.move, attempt.key, engine.log_id

        def copy() -> int:
            claim_of(host, move.setup, log_id).release()  # The target may share the store.
            target = replica_of(host, move.setup, move.store)
            return replica_of(host, move.setup).stage(target, move.id, effect.txid)

        try:
            async with staging[host]:
                return v.NoteStaged(move.id, await in_thread(copy))
        except ReplicaError as error:
            return v.NoteMoveFailed(move.id, move.step, failure_of(error))

    async def hand_over(effect: v.HandOver, attempt: Attempt) -> v.MoveReport:
        move = effect.move
        arguments = {"host": attempt.key, "move": move.id, "txid": effect.txid}
        try:
            await ask(move.target, "instance.arrive", **arguments)
        except (Refused, TargetSilent) as problem:
            if isinstance(problem, Refused) and problem.code == CALLED_OFF:
                return failed(move, CALLED_OFF, f"the target refuses: {problem}")
            raise AttemptFailed(f"the target has yet to confirm the move: {problem}") from None
        return v.NoteHandedOver(move.id)

    async def withdraw(effect: v.WithdrawMove, attempt: Attempt) -> v.NoteWithdrawn:
        move, host = effect.move, attempt.key

        def drop() -> None:
            target = replica_of(host, move.setup, move.store)
            if target.list_staging()[1] == move.id:
                target.drop_staging()

        async def unstage() -> None:
            with contextlib.suppress(ReplicaError):  # The target knows to ignore what is left.
                async with staging[host]:
                    await in_thread(drop)

        if move.step == "copying":
            await unstage()
        try:
            answer = await ask(move.target, "instance.withdraw", host=host, move=move.id)
        except Refused:
            return v.NoteWithdrawn(move.id)  # It is in no position to have expected anything.
        except TargetSilent as silence:
            raise AttemptFailed(str(silence)) from None
        # After a handover that was forced back, the copy may be all that the target has.
        if move.step == "handing_over" and answer["called_off"]:
            await unstage()
        return v.NoteWithdrawn(move.id)

    return [
        *(Handler(it, retry=Retry(max_delay=2.0)) for it in (offer, stage, hand_over)),
        Handler(withdraw, retry=Retry(max_delay=30.0)),
    ]
