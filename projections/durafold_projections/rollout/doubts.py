"""The effects that code could not match for certain, and an operator's verdict on them."""

from collections.abc import Collection, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from durafold.core.errors import Refused
from durafold.core.notices import Described, EffectSettled
from durafold.log.instances import Instance


class Doubt(Struct, frozen=True):
    machine: str
    key: str
    revision: int
    """Which wants the new effects."""
    in_flight: dict[str, Described]
    """By idempotency key."""
    wanted: tuple[Described, ...]


def doubt_of(
    machine: str, key: str, instance: Instance, only: Collection[str] = ()
) -> Doubt | None:
    """What is left of the recorded doubt, which stands until the leading code looks again.

    With `only`, just of the effects that have those idempotency keys.
    """
    extra = instance.extra
    if extra is None or (notice := extra.stranded) is None:
        return None
    known = extra.withdrawn | (instance.owed or {})
    paired = {other for it in known.values() for other in it.same_as}
    wanted = [it for it in notice.wanted if it not in paired]
    in_flight = {
        id: Described(it.effect, bytes(it.data).decode())
        for id in notice.suspects
        if (it := known.get(id)) and (not only or id in only)
        if not it.distinct or (it.unlike and any(new.effect not in it.unlike for new in wanted))
        if not any(other in notice.wanted for other in it.same_as)
    }
    # An effect whose class the code still has can only be one of that class.
    classes = {it.effect for it in in_flight.values()}
    if classes <= {it.effect for it in notice.wanted}:
        wanted = [it for it in wanted if it.effect in classes]
    if not in_flight or not wanted:
        return None
    return Doubt(machine, key, notice.revision, in_flight, tuple(wanted))


def fields_of(effect: Described) -> dict[str, Any]:
    data = msgspec.json.decode(effect.data)
    return data if isinstance(data, dict) else {"value": data}


def as_different(doubt: Doubt) -> list[EffectSettled]:
    unlike = tuple(sorted({it.effect for it in doubt.wanted}))
    return [EffectSettled(it.effect, id, unlike=unlike) for id, it in doubt.in_flight.items()]


def require_one_kind(doubts: Sequence[Doubt]) -> None:
    """One verdict can't be for a corrected Charge here and for a Screen against a Charge there."""
    kinds = {
        (old.effect, new.effect): doubt.key
        for doubt in doubts
        if len(doubt.in_flight) == len(doubt.wanted) == 1
        for old in doubt.in_flight.values()
        for new in doubt.wanted
    }
    if len(kinds) > 1 and any(old != new for old, new in kinds):
        named = ", ".join(f"{old} against {new} in {key!r}" for (old, new), key in kinds.items())
        message = f"the doubts are of several kinds: {named}. Give a KEY or --effect"
        raise Refused("cannot_pair", f"{message}. Nothing was settled")


def as_same(doubt: Doubt, by: Sequence[str]) -> list[EffectSettled]:
    """Each of `by` is FIELD, or OLD=NEW for one that was renamed. It never guesses.

    Effects of one side may be left over, since nothing is left on the other that they could be.
    """

    def refusal(problem: str) -> Refused:
        message = f"{doubt.machine} {doubt.key!r} {problem}. Nothing was settled"
        return Refused("cannot_pair", message)

    if not by and (len(doubt.in_flight), len(doubt.wanted)) != (1, 1):
        raise refusal(
            f"has {len(doubt.in_flight):,} in flight and {len(doubt.wanted):,} wanted: say which "
            "is which with --by FIELD, a field that has not changed and tells them apart"
        )
    shared = {it.effect for it in doubt.in_flight.values()} & {it.effect for it in doubt.wanted}

    def mark(effect: Described, names: list[str]) -> tuple[str, bytes]:
        fields = fields_of(effect)
        if lacking := [name for name in names if name not in fields]:
            raise refusal(f"has a {effect.effect} without a field {lacking[0]!r}")
        values = msgspec.json.encode([fields[name] for name in names], order="sorted")
        return effect.effect if effect.effect in shared else "", values

    old_names, new_names = [it.partition("=")[0] for it in by], [it.split("=")[-1] for it in by]
    old = {mark(it, old_names): id for id, it in doubt.in_flight.items()}
    new = {mark(it, new_names): it for it in doubt.wanted}
    named = " and ".join(by)
    if len(old) < len(doubt.in_flight) or len(new) < len(doubt.wanted):
        raise refusal(f"has two effects with the same {named}: give another --by, or one more")
    if old.keys() - new.keys() and new.keys() - old.keys():
        raise refusal(
            f"has an effect in flight and a wanted one that each have no partner with the same "
            f"{named}: give another --by, or settle one at a time with --effect"
        )
    return [
        EffectSettled(doubt.in_flight[id].effect, id, new[it])
        for it, id in old.items()
        if it in new
    ]
