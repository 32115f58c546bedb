"""Serves a `Tell` or a reaction's effect within a batch.

All of it is one commit, which has to end the effect or is taken back. So while such an effect is
pending nothing of it has happened, and any process may try it any number of times.

    the attempt meets                              then
    a reaction's "not yet"                         it waits, and nothing is written
    the target's refusal of a Tell                 `refused` is sent, or else it is parked
    commands that leave the effect pending         it is parked
    too many rounds                                it is parked
    any other error, such as a stranded target     it fails, and is tried again
"""

from typing import NamedTuple

from durafold.core import notices
from durafold.core.errors import (
    AttemptFailed,
    Error,
    LimitExceeded,
    MachineFault,
    Refused,
    Stranded,
    UnstorableEvent,
    UsageError,
    VersionConflict,
)
from durafold.core.handlers import Retry
from durafold.core.identity import copy_of
from durafold.core.machine import AnyMachine
from durafold.core.messages import Send
from durafold.core.reactions import Reaction
from durafold.core.values import Effect, Tell
from durafold.log.entry import Lap
from durafold.log.instances import Owed
from durafold.log.waits import Wait, topic
from durafold.runtime.commit import rounds
from durafold.runtime.commit.batch import Batch, Name
from durafold.runtime.commit.pending import fault, pending_of
from durafold.runtime.commit.reading import BatchReader
from durafold.runtime.effects.handlers import describe_failure
from durafold.runtime.front_ends.arguments import check_send

_FAILURES = (
    *(AttemptFailed, LimitExceeded, MachineFault, Refused),
    *(Stranded, UnstorableEvent, UsageError, VersionConflict),
)
_DEFAULT_RETRY, _PARK = Retry(), Retry(attempts=1)


class Work(NamedTuple):
    machine: AnyMachine
    key: str
    id: str
    effect: Effect
    reaction: Reaction | None
    """None for a Tell."""
    session: int

    @property
    def name(self) -> Name:
        return self.machine.name, self.key

    @property
    def cause(self) -> str:
        return f"effect:{self.id}"


class Failure(NamedTuple):
    text: str
    is_parked: bool
    error: BaseException | None


def serve(batch: Batch, work: Work) -> Failure | None:
    if (owed := _still_wanted(batch, work)) is None:
        return None
    try:
        if work.reaction is None:
            _tell(batch, work, owed)
        else:
            _react(batch, work, work.reaction, owed)
    except _FAILURES as error:
        return fail(batch, work, error)
    return None


def fail(batch: Batch, work: Work, error: Error, retry: Retry | None = None) -> Failure:
    if isinstance(error, Stranded):
        text = f"{error.machine} {error.key!r} is stranded ({error.reason})"
    elif isinstance(error, UsageError):  # It names only types.
        text = describe_failure(AttemptFailed(str(error)))
    else:
        text = describe_failure(error, work.reaction.function if work.reaction else None)
    retry = retry or (work.reaction.retry if work.reaction else _DEFAULT_RETRY)
    if isinstance(error, AttemptFailed) and error.park:
        retry = _PARK
    lap, start = batch.lap(work.name), len(batch.entries)
    is_parked = batch.fail(work.name, work.id, text, retry, 0.0)
    for entry in batch.entries[start:]:
        entry.lap = lap  # It is no news from outside.
    return Failure(text, is_parked, None if isinstance(error, AttemptFailed) else error)


def _still_wanted(batch: Batch, work: Work) -> Owed | None:
    """The log has only a part of a Tell, so the key alone does not prove which one is owed."""
    name = work.name
    owed = batch._owed(name, work.id)
    if owed is None or owed.parked or batch._is_outranked(name):
        return None
    try:
        before = batch._look_before(work.machine, name, batch.instance(name))
    except Stranded:
        return None
    return owed if before.keys.get(work.effect) == work.id else None


def _tell(batch: Batch, work: Work, owed: Owed) -> None:
    tell, fold = work.effect, batch._fold
    assert isinstance(tell, Tell)
    target = fold.tables[tell.machine].machine
    assert target is not None
    send = check_send(fold, target, tell.key, tell.command, None)
    _commit(batch, work, owed, [send], [])


def _reply(batch: Batch, work: Work, refusal: Refused | None) -> Send:
    """What a Tell sends to its own instance."""
    machine, tell = work.machine, work.effect
    assert isinstance(tell, Tell)
    command = tell.then
    if refusal is not None:
        # `refused` is no part of a Tell's equality, so the job's may be of an earlier state.
        wanted = pending_of(machine, work.key, batch.instance(work.name).state)
        refused = next(it.refused for it in wanted if isinstance(it, Tell) and it == tell)
        if refused is None:
            raise AttemptFailed(
                f"{tell.machine} {tell.key!r} refused {tell.command.__stored_name__} "
                f"({refusal.code}), and the Tell has no refused=",
                park=True,
            )
        try:
            command = refused(refusal)
        except Exception as error:
            raise fault(machine, work.key, "a Tell's refused", error) from error
    return check_send(batch._fold, machine, work.key, command, None)


def _react(batch: Batch, work: Work, reaction: Reaction, owed: Owed) -> None:
    reader = BatchReader(batch, work.machine, work.key)
    if work.effect.__identity__ is not None:
        reader.names[work.name] = None  # Its other fields may change while it waits.
    if (sends := reader.ask(reaction.function, copy_of(work.effect))) is not None:
        laps = [*map(batch.lap, reader.names), *(Lap(batch.origin(it)) for it in reader.wholes)]
        _commit(batch, work, owed, sends, laps)
        return
    if not (topics := {*reader.wholes, *(topic(*it) for it in reader.names)}):
        raise AttemptFailed(
            "its reaction returned None without reading a state, so nothing could wake it",
            park=True,
        )
    if owed.retry_at is not None:  # Or it would be shown as failing for as long as it waits.
        batch._notify(work.name, notices.EffectResumed(owed.effect, work.id), work.cause)
    batch.waits.append((Wait(work.id, work.name, tuple(topics), work.session), len(batch.entries)))


def _commit(batch: Batch, work: Work, owed: Owed, sends: list[Send], read: list[Lap]) -> None:
    name, start = work.name, len(batch.entries)
    laps = {it: batch.lap(it) for it in (name, *((it.machine.name, it.key) for it in sends))}
    cause = rounds.cause_of([laps[name], *read])
    if (complaint := rounds.complaint(work.machine, laps[name], cause)) is not None:
        raise AttemptFailed(complaint, park=True)
    with batch._one_commit():
        refusal = None
        try:
            for part, send in enumerate(sends):
                batch.decide(send, work.cause, "", part, owed.since)
        except Refused as error:
            if work.reaction is not None:
                raise
            refusal = error
        if work.reaction is None:
            sends = [_reply(batch, work, refusal)]
            batch.decide(sends[0], work.cause, "", 1, owed.since)
        if batch._owed(name, work.id) is not None:
            own = [it.command.__stored_name__ for it in sends if (it.machine.name, it.key) == name]
            raise AttemptFailed(
                f"{own[-1] if own else 'its result'} would leave the effect pending, so nothing "
                "was sent: a command to its own instance must take it out of `pending`",
                park=True,
            )
    entries = batch.entries[start:]
    opened = {(it.machine, it.key) for it in entries if it.opened}
    for entry in entries:
        its = (entry.machine, entry.key)
        entry.lap = rounds.next_lap(laps[its], cause, its == name, its in opened)
