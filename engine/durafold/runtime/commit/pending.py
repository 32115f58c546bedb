"""Calls `pending`, and checks what it gives."""

import math
import operator
from collections.abc import Iterable
from datetime import datetime
from itertools import compress, count
from typing import NamedTuple, cast

from durafold.core.annotations import kind_of
from durafold.core.codec import encode_effect, identity_of
from durafold.core.errors import MachineFault
from durafold.core.machine import AnyMachine
from durafold.core.values import Effect, State, Timer, in_seconds

Keys = dict[Effect, str]
"""The idempotency key of each effect."""


def fault(machine: AnyMachine, key: str, function: str, error: Exception) -> MachineFault:
    return MachineFault(
        f"{function} of {machine.name} {key!r} failed: {type(error).__name__}: {error}"
    )


def pending_of(machine: AnyMachine, key: str, state: State) -> dict[Effect, None]:
    """The effects, in order, each once."""
    if machine.pending is None:
        return {}
    try:
        given = machine.pending(machine._copy(state))
        listed = given if type(given) is list else list(given)
        effects = dict.fromkeys(listed)
        if _check_kinds(machine, effects):
            effects = dict.fromkeys(map(in_seconds, listed))
        if len(effects) > 1:
            _check_identities(effects)
    except Exception as error:
        raise fault(machine, key, "pending", error) from error
    return effects


class Change(NamedTuple):
    kept: Keys
    closed: list[str]
    new: list[Effect]


def change_of(machine: AnyMachine, key: str, state: State, known: Keys) -> Change | None:
    """How `pending` differs from `known`, which it gave before. None if that takes matching.

    `pending` has to be called for each command, since any result may end any other effect, whose
    own result is then late. But only its new effects are checked, and no loop here is Python's.
    """
    assert machine.pending is not None
    try:
        given = machine.pending(machine._copy(state))
        effects = given if type(given) is list else list(given)
        change = _in_the_same_order(known, effects) or _in_any_order(known, effects)
        if _check_kinds(machine, change.new):
            effects = list(map(in_seconds, effects))
            change = _in_the_same_order(known, effects) or _in_any_order(known, effects)
    except Exception as error:
        raise fault(machine, key, "pending", error) from error
    return None if any(it.__identity__ is not None for it in change.new) else change


def _in_the_same_order(known: Keys, effects: list[Effect]) -> Change | None:
    """The usual case needs no hashing: one effect has left, and any new ones come last."""
    before = list(known)
    place = next(compress(count(), map(operator.ne, before, effects)), len(effects))
    left = before[place : place + 1]
    del before[place : place + 1]
    added = effects[len(before) :]
    before += added
    if before != effects or not known.keys().isdisjoint(added):
        return None
    kept = known.copy()
    return Change(kept, [kept.pop(it) for it in left], list(dict.fromkeys(added)))


def _in_any_order(known: Keys, effects: list[Effect]) -> Change:
    ids = list(map(known.get, effects))
    kept = cast(Keys, dict(compress(zip(effects, ids, strict=True), ids)))
    new = dict.fromkeys(compress(effects, map(operator.not_, ids)))
    closed = sorted(map(known.__getitem__, set(known).difference(kept)))
    return Change(kept, closed, list(new))


def _check_kinds(machine: AnyMachine, effects: Iterable[Effect]) -> bool:
    """True if a timer has a datetime, so that they have to go through `in_seconds`."""
    has_datetime = False
    for effect in effects:
        if type(effect) not in machine.effects:
            raise TypeError(f"it gave {kind_of(effect)}, which its annotation lacks")
        if not isinstance(effect, Timer):
            continue
        at: object = effect.at
        if type(at) not in (int, float) or not math.isfinite(effect.at):
            if not isinstance(at, datetime):
                raise TypeError(
                    f"a Timer's time must be seconds since the epoch or a datetime, not {at!r}"
                )
            has_datetime = True
        if type(effect.command) not in machine.commands:
            raise TypeError(f"a Timer has {kind_of(effect.command)}, which decide does not take")
    return has_datetime


def _check_identities(effects: Iterable[Effect]) -> None:
    seen = set()
    for effect in effects:
        if (fields := effect.__identity__) is not None:
            if (identity := identity_of(type(effect), encode_effect(effect))) in seen:
                raise ValueError(
                    f"it gave two {type(effect).__name__} effects that differ, and have the same "
                    f"identity {fields!r}"
                )
            seen.add(identity)
