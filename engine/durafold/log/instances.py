"""What is known of one instance beside its state, and how an entry changes that."""

import sys
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from durafold.core import limits, notices
from durafold.core.errors import (
    Stranded,
    UnreadableEvent,
)
from durafold.core.messages import PendingEffect
from durafold.core.values import Event
from durafold.log.entry import Entry, Traced, Upgrade
from durafold.log.revisions import FIRST

_UNKNOWN_BACKOFF = sys.float_info.max

MANY = 64
"""With so many pending effects, it pays to follow what changes and not go through them all."""


class Owed(Struct, frozen=True, omit_defaults=True):
    """A pending effect."""

    effect: str
    data: Raw
    failures: int = 0
    forgiven: int = 0
    """The failures before the last `retry`, which the retry policy does not count."""
    error: str = ""
    retry_at: float | None = None
    parked: bool = False
    since: float = 0.0
    """The `ctx.now` of the commit that made it pending."""
    backoff: float = _UNKNOWN_BACKOFF
    """The seconds from the last failure to `retry_at`."""
    revision: int = FIRST
    """Which opened it."""
    ended: bool = False
    """A command that lower code took has ended it, as that code sees it."""
    same_as: tuple[notices.Described, ...] = ()
    distinct: bool = False
    """An operator has said which effects of other code it is, or that it is none of them."""
    unlike: tuple[str, ...] = ()
    traced: Traced | None = None

    def forms(self) -> list[tuple[str, bytes]]:
        others = [(it.effect, it.data.encode()) for it in self.same_as]
        return [(self.effect, bytes(self.data)), *others]


class Fault(NamedTuple):
    """Why this code has no state for an instance. It holds nothing that the log does not."""

    reason: str
    problem: str


class Unsettled(Struct, frozen=True, omit_defaults=True):
    """What a change of code has left with an instance."""

    withdrawn: dict[str, Owed] = {}
    """Effects that a revision did not want, by the keys that they get back if one does."""
    drifted: bool = False
    """Lower code has taken a command since the revision in charge last looked at the effects."""
    stranded: notices.InstanceStranded | None = None
    fault: Fault | None = None
    """Never stored: other code may read what this can't."""


_SETTLED = Unsettled()


class Instance(Struct, array_like=True, gc=False):
    state: Any
    version: int = 0
    owed: dict[str, Owed] | None = None
    """By idempotency key."""
    revision: int = FIRST
    """Which has charge of it."""
    extra: Unsettled | None = None

    @property
    def fault(self) -> Fault | None:
        return self.extra.fault if self.extra else None

    def amend(self, **changes: Any) -> None:
        extra = replace(self.extra or _SETTLED, **changes)
        self.extra = None if extra == _SETTLED else extra

    def draft(self) -> "Instance":
        """A copy that can be changed, and shares the state."""
        owed = self.owed and self.owed.copy()
        return Instance(self.state, self.version, owed, self.revision, self.extra)


def unreadable(error: Exception) -> Fault:
    return Fault("unreadable", str(error)[: limits.FAILURE_CHARACTERS])


def stranding(machine: str, key: str, fault: Fault) -> Stranded:
    return Stranded(machine, key, fault.reason, fault.problem)


def decode_notice(entry: Entry) -> Event:
    try:
        return msgspec.json.decode(entry.data, type=notices.NOTICES[entry.type])
    except (KeyError, msgspec.DecodeError):
        raise UnreadableEvent(entry.seq, entry.type, "a later durafold wrote it: upgrade") from None


def describe(machine: str, key: str, idempotency_key: str, owed: Owed) -> PendingEffect:
    return PendingEffect(
        machine,
        key,
        owed.effect,
        msgspec.json.decode(owed.data),
        idempotency_key,
        owed.failures,
        owed.error,
        owed.retry_at,
        owed.parked,
    )


def changed_by(entry: Entry) -> list[str] | None:
    """The keys of the effects that it opens, closes or tells of. None if it may concern any."""
    if entry.upgrade is not None:
        return None
    ids = [*entry.closed, *(it.id for it in entry.opened)]
    if not entry.type.startswith(notices.PREFIX):
        return ids
    match notice := decode_notice(entry):
        case notices.EffectFailed() | notices.EffectParked() | notices.EffectResumed():
            return [*ids, notice.idempotency_key]
        case notices.CommandIgnored():
            return ids
    return None


def settle(instance: Instance, entry: Entry) -> None:
    """Follow the effects that left and entered `pending`, and who has charge of them."""
    owed = instance.owed or {}
    for idempotency_key in entry.closed:
        owed.pop(idempotency_key, None)
    if entry.upgrade is not None:
        _follow_upgrade(instance, owed, entry.upgrade)
    aside = instance.extra.withdrawn if instance.extra else {}
    for effect in entry.opened:
        if effect.id in aside:
            back = aside[effect.id]
            owed[effect.id] = replace(back, traced=effect.traced or back.traced)
            continue
        since = effect.since or entry.at / 1e6
        # A copy, since a Raw keeps alive the whole chunk that it was read from.
        data = effect.data.copy()
        owed[effect.id] = Owed(
            effect.effect, data, since=since, revision=instance.revision, traced=effect.traced
        )
    if aside and (entry.opened or entry.closed):
        gone = {*owed, *entry.closed}
        instance.amend(withdrawn={key: it for key, it in aside.items() if key not in gone})
    instance.owed = owed or None


def _follow_upgrade(instance: Instance, owed: dict[str, Owed], upgrade: Upgrade) -> None:
    if not upgrade.revision:
        owed.update({key: replace(owed[key], ended=True) for key in upgrade.ended if key in owed})
        aside = (instance.extra or _SETTLED).withdrawn
        kept = {key: it for key, it in aside.items() if key not in upgrade.ended}
        instance.amend(drifted=True, withdrawn=kept)
        return
    instance.revision = upgrade.revision
    if instance.extra is not None or upgrade.withdrawn:
        owed.update({key: replace(it, ended=False) for key, it in owed.items() if it.ended})
        leaving = {key: owed.pop(key) for key in upgrade.withdrawn if key in owed}
        instance.amend(drifted=False, withdrawn=(instance.extra or _SETTLED).withdrawn | leaving)


def _follow_verdict(instance: Instance, notice: notices.EffectSettled) -> None:
    def settled(owed: Owed) -> Owed:
        if notice.same_as is None:
            return replace(owed, distinct=True, unlike=(*owed.unlike, *notice.unlike))
        return replace(owed, same_as=(*owed.same_as, notice.same_as))

    key, aside = notice.idempotency_key, (instance.extra or _SETTLED).withdrawn
    if instance.owed and key in instance.owed:
        instance.owed[key] = settled(instance.owed[key])
    elif key in aside:
        instance.amend(withdrawn=aside | {key: settled(aside[key])})


def note(instance: Instance, entry: Entry) -> None:
    """Follow one of the engine's own events."""
    match notice := decode_notice(entry):
        case notices.InstanceStranded():
            instance.amend(stranded=notice)
        case notices.InstanceFreed():
            instance.amend(stranded=None)
        case notices.EffectSettled():
            _follow_verdict(instance, notice)
    idempotency_key = getattr(notice, "idempotency_key", "")
    if not instance.owed or (owed := instance.owed.get(idempotency_key)) is None:
        return
    match notice:
        case notices.EffectFailed(attempt=attempt, error=error, retry_at=retry_at):
            backoff = retry_at - entry.at / 1e6
            owed = replace(owed, failures=attempt, error=error, retry_at=retry_at, backoff=backoff)
        case notices.EffectParked(attempt=attempt, error=error):
            owed = replace(owed, failures=attempt, error=error, retry_at=None, parked=True)
        case notices.EffectResumed():
            owed = replace(owed, forgiven=owed.failures, retry_at=None, parked=False)
    instance.owed[idempotency_key] = owed
