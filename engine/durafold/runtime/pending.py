"""Calls `pending`, and checks what it gives."""

import math
from collections.abc import Iterable

from durafold.core.annotations import kind_of
from durafold.core.codec import encode_effect, identity_of
from durafold.core.errors import MachineFault
from durafold.core.machine import AnyMachine
from durafold.core.values import Effect, State, Timer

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
        effects = dict.fromkeys(machine.pending(machine._copy(state)))
        for effect in effects:
            if type(effect) not in machine.effects:
                raise TypeError(f"it gave {kind_of(effect)}, which its annotation lacks")
            if isinstance(effect, Timer):
                _check_timer(machine, effect)
        if len(effects) > 1:
            _check_identities(effects)
    except Exception as error:
        raise fault(machine, key, "pending", error) from error
    return effects


def _check_timer(machine: AnyMachine, timer: Timer) -> None:
    if type(timer.at) not in (int, float) or not math.isfinite(timer.at):
        raise TypeError(f"a Timer's time must be seconds since the epoch, not {timer.at!r}")
    if type(timer.command) not in machine.commands:
        raise TypeError(f"a Timer has {kind_of(timer.command)}, which decide does not take")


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
