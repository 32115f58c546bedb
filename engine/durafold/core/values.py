"""The base classes of a machine's own types, and what the engine hands to its functions."""

import re
from collections.abc import Callable
from datetime import datetime
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar, dataclass_transform

import msgspec

from durafold.core.errors import DefinitionError, Refused

if TYPE_CHECKING:
    from durafold.core.machine import Machine

    MYPY = False  # mypy takes this name to be true.
    if MYPY:
        from dataclasses import replace as replace
    else:
        from durafold.core.replacing import replace as replace

    @dataclass_transform(frozen_default=True, field_specifiers=(msgspec.field,))
    class Value:
        __stored_name__: ClassVar[str]
        __stored_version__: ClassVar[int]
        __identity__: ClassVar[tuple[str, ...] | None]
        __struct_fields__: ClassVar[tuple[str, ...]]

        def __init_subclass__(
            cls,
            *,
            name: str | None = None,
            version: int = 1,
            identity: tuple[str, ...] | None = None,
            kw_only: bool = False,
            repr_omit_defaults: bool = False,
        ) -> None: ...

else:
    from msgspec.structs import replace as replace

    class _ValueMeta(msgspec.StructMeta):
        def __new__(
            cls, title, bases, namespace, /, *, name=None, version=1, identity=None, **options
        ):
            if name is not None and not (isinstance(name, str) and name and name.isprintable()):
                raise DefinitionError(f"{title}: name= must be printable text, not {name!r}")
            if type(version) is not int or version < 1:
                raise DefinitionError(f"{title}: version= must be 1 or more, not {version!r}")
            if not options.get("frozen", True):
                raise DefinitionError(f"{title} must stay frozen: remove frozen=False")
            namespace["__stored_name__"] = name or title
            namespace["__stored_version__"] = version
            if identity is not None or not any(isinstance(it, _ValueMeta) for it in bases):
                namespace["__identity__"] = identity
            try:
                made = super().__new__(cls, title, bases, namespace, **options)
            except TypeError as error:
                raise DefinitionError(f"{title}: {error}") from None
            if identity is not None:
                _check_identity(made, identity)
            return made

    def _check_identity(cls, identity):
        if not issubclass(cls, Effect) or cls.__struct_config__.array_like:
            raise DefinitionError(f"{cls.__name__}: identity= is for an Effect with named fields")
        if type(identity) is not tuple or not all(it in cls.__struct_fields__ for it in identity):
            raise DefinitionError(
                f"{cls.__name__}: identity= takes a tuple of its fields' names, such as "
                f"{cls.__struct_fields__[:1]!r}, not {identity!r}"
            )

    # Unknown fields are refused, or a renamed field would silently read as its default.
    class Value(msgspec.Struct, metaclass=_ValueMeta, frozen=True, forbid_unknown_fields=True):
        """A frozen struct that is stored under a stable name and a version."""


class State(Value):
    """What is known about one instance. Every field has a default: that is the initial state.

    A state is never refused. Beyond what an `Event` keeps, it is stored with any NaN or infinity,
    an `int` in any number's field, another container than the annotated one, and one object in two
    places. If it has anything else that an event would refuse or convert, compaction keeps the
    instance's last stored state and its events since. Those are folded at each load, until a
    compaction finds the state storable.
    """


class Command(Value):
    """A wish, which `decide` turns into events or refuses. Only its name is ever stored."""


class Event(Value):
    """A fact. `class New(Event, name="Old", version=2)` says how it is stored.

    It comes back from the log as it was decided, at any depth. That is more than `==`: classes,
    zones, folds, the order of a dict, the sign of a zero and the exponent of a `Decimal` are kept.

    - Converted: an `int` takes the annotated `float` or `Decimal` type, if that holds it exactly.
      Another library's fixed offset becomes a `timezone`. One list or dict in two places becomes
      two.
    - Refused: a NaN or an infinity; a tuple, list, set or deque where another is annotated, or any
      but a list in `Any`; an enum member in a `str` or `int` field; `True` in an `int` field; a
      subclass of the annotated class; a pytz or dateutil zone; a `defaultdict` of a lambda.
    - Slower to replay: about 10 times with a `ZoneInfo` in one of its own fields, and 50 times with
      other marks. A dataclass, an attrs class, a `TypedDict` or a struct that allows unknown fields
      adds up to half, since it is checked for dropped fields.
    """


class Effect(Value):
    """Something that the world still owes a state. Equal fields mean the same effect.

    With `class Charge(Effect, identity=("order",))`, only those fields need be equal.

    `1` and `1.0` are equal, and so are two datetimes of one instant, but not the two 01:30s of a
    night when clocks go back. In that hour Python takes no time for equal to one in another zone. A
    NaN is refused. A field that was added later does not count while it is at its default.

    A field may be a dict, a list, `Any` or a pydantic model. Each attempt then gets a copy. Such a
    body is hashed after each command to its instance, so keep a large one elsewhere.
    """


class Timer(Effect, repr_omit_defaults=True):
    """An effect that sends `command` to its instance at `at`.

    `at` is a datetime with a zone, or seconds since the epoch. If the clock is set back, a datetime
    waits until the clock shows it. Seconds wait no longer than they were going to, as a timeout
    should, unless `wall_clock` is set.
    """

    at: float
    command: Command
    wall_clock: bool = False

    if TYPE_CHECKING:

        def __init__(
            self, at: float | datetime, command: Command, wall_clock: bool = False
        ) -> None: ...


def in_seconds(effect: Effect) -> Effect:
    """The effect as the engine keeps it, where no timer has a datetime.

    A timer does not convert itself, since a `__post_init__` would make each one 60% dearer.
    """
    at: object = effect.at if isinstance(effect, Timer) else None
    if not (isinstance(effect, Timer) and isinstance(at, datetime)):
        return effect
    if at.utcoffset() is None:
        raise TypeError(
            f"a Timer's time, {at.isoformat()}, has no time zone, so hosts would disagree on it: "
            "give it a tzinfo, such as datetime.UTC or ZoneInfo('Europe/Berlin')"
        )
    return Timer(at.timestamp(), effect.command, True)


C = TypeVar("C", bound=Command)

MACHINE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")


class Tell(Effect, name="durafold.Tell"):
    """An effect that sends `command` to another instance, exactly once.

    `machine` is a machine or its name. `then` goes to the instance that owes this, in the same
    commit, and must take it out of `pending`. If the target refuses, `refused(error)` gives the
    command to send in place of `then`; without that, the effect is parked.

    If the reply would leave it pending, nothing is sent and it is parked. If a `decide` raises or
    the reply is refused, nothing is sent and it is tried again with the default `Retry`.
    """

    machine: str
    key: str
    command: Command
    then: Command
    refused: Callable[[Refused], Command] | None = None

    if TYPE_CHECKING:

        def __init__(
            self,
            machine: Machine[Any, C, Any] | str,
            key: str,
            command: C,
            then: Command,
            refused: Callable[[Refused], Command] | None = None,
        ) -> None: ...

    def __post_init__(self) -> None:
        target: Any = self.machine
        if not isinstance(target, str):
            if type(self.command) not in getattr(target, "commands", ()):
                raise TypeError(f"a Tell has a command that {target!r} does not take")
            msgspec.structs.force_setattr(self, "machine", target.name)  # type: ignore[arg-type]
        elif not MACHINE_NAME.fullmatch(target):
            raise TypeError(f"a Tell is for {target!r}, which can't name a machine")
        if not (isinstance(self.key, str) and self.key):
            raise TypeError("a Tell's key must be a str that is not empty")
        if not (isinstance(self.command, Command) and isinstance(self.then, Command)):
            raise TypeError("a Tell's command and its then= must be commands")
        if self.refused is not None and not callable(self.refused):
            raise TypeError("a Tell's refused= must be a function that gives a command")

    # Without `refused`, since each call of `pending` may make that function anew.
    def __eq__(self, other: Any) -> bool:
        return type(other) is Tell and (self.key, self.command, self.then, self.machine) == (
            (other.key, other.command, other.then, other.machine)
        )

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        try:
            return hash((self.key, self.command, self.then))
        except TypeError:  # A command may hold a list.
            return hash(self.key)


BUILT_IN = (Timer, Tell)
"""The effects that the engine runs itself. Nothing of one has happened while it is pending."""
BUILT_IN_NAMES = frozenset(it.__stored_name__ for it in BUILT_IN)


class Context:
    """All that `decide` may know of the world. Whatever it uses belongs in an event."""

    __slots__ = ("_new_id", "key", "now")

    def __init__(self, key: str, now: float, new_id: Callable[[], str]) -> None:
        self.key = key
        """The instance's key."""
        self.now = now
        """The time of this commit, in seconds since the epoch."""
        self._new_id = new_id

    def new_id(self) -> str:
        """A fresh UUID."""
        return self._new_id()


class Attempt:
    """One run of a handler.

    An effect that leaves `pending` and comes back gets a new key, and starts only once its earlier
    run has ended.
    """

    __slots__ = ("cancelled", "idempotency_key", "key", "machine", "number", "uncertain")

    def __init__(
        self, machine: str, key: str, idempotency_key: str, number: int, uncertain: bool
    ) -> None:
        self.machine = machine
        """The machine's name."""
        self.key = key
        """The instance's key."""
        self.idempotency_key = idempotency_key
        """A UUID that is the same in every run for as long as the effect is pending."""
        self.number = number
        """1, plus the failures that the log has recorded."""
        self.uncertain = uncertain
        """Whether an earlier run may have reached the world."""
        self.cancelled = False
        """Set when the result is no longer wanted. Blocking handlers poll it to stop early."""

    def __repr__(self) -> str:
        fields: dict[str, Any] = {name: getattr(self, name) for name in self.__slots__}
        return f"Attempt({', '.join(f'{name}={value!r}' for name, value in fields.items())})"
