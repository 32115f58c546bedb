"""Events that the engine writes about an instance. They never reach `evolve`."""

from msgspec import Struct

from durafold.core.values import Event

PREFIX = "durafold."

DEATHS = "its process died"
"""Begins the `error` of an effect that was parked for killing its process."""


class EffectFailed(Event, name="durafold.EffectFailed"):
    """An attempt failed; the next starts at `retry_at`, or later in an outage or under a rate."""

    effect: str
    idempotency_key: str
    attempt: int
    error: str
    retry_at: float


class EffectParked(Event, name="durafold.EffectParked"):
    """The effect waits for `retry`: its last attempt failed, or it keeps killing its process.

    `attempt` is the number of failed attempts, and a death is not one.
    """

    effect: str
    idempotency_key: str
    attempt: int
    error: str


class EffectResumed(Event, name="durafold.EffectResumed"):
    """`retry` was called: the effect runs now, and its retry policy starts over."""

    effect: str
    idempotency_key: str


class EffectsChanged(Event, name="durafold.EffectsChanged"):
    """Other code has taken charge of the instance, or wants other effects for the same state."""


class Described(Struct, frozen=True):
    """An effect that has no key."""

    effect: str
    data: str
    """Its fields, as JSON."""


class InstanceStranded(Event, name="durafold.InstanceStranded"):
    """The leading `revision` can't serve the instance.

    If the `reason` is "uncertain", it can't tell whether the effects that it wants are those with
    the keys in `suspects`.
    """

    revision: int
    reason: str
    problem: str
    suspects: tuple[str, ...] = ()
    wanted: tuple[Described, ...] = ()


class InstanceFreed(Event, name="durafold.InstanceFreed"):
    """The leading revision can serve the instance."""


class EffectSettled(Event, name="durafold.EffectSettled"):
    """An operator has said which effect of other code this one is: `same_as`, or else none."""

    effect: str
    idempotency_key: str
    same_as: Described | None = None
    unlike: tuple[str, ...] = ()
    """The classes that it was compared with. It may still be one of a class that comes later."""


class CommandIgnored(Event, name="durafold.CommandIgnored"):
    """A command with a `command_id` led to no event. A repeat must not lead to one either."""


class Erased(Event, name="durafold.Erased"):
    """The instance is no more. Its earlier events are being replaced by placeholders."""


class Placeholder(Event, name="durafold.Placeholder"):
    """Stands where an event of an erased instance was."""


ERASED, PLACEHOLDER = Erased.__stored_name__, Placeholder.__stored_name__
GONE = frozenset([ERASED, PLACEHOLDER])
"""After either, the key has no instance."""

NOTICES: dict[str, type[Event]] = {
    notice.__stored_name__: notice
    for notice in (
        *(EffectFailed, EffectParked, EffectResumed, EffectsChanged, EffectSettled),
        *(InstanceStranded, InstanceFreed, CommandIgnored, Erased, Placeholder),
    )
}
