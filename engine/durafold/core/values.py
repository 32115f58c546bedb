"""The base classes of a machine's own types, and what the engine hands to its functions."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, dataclass_transform

import msgspec

from durafold.core.errors import DefinitionError

if TYPE_CHECKING:
    from dataclasses import replace as replace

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
    """What is known about one instance. Every field has a default: that is the initial state."""


class Command(Value):
    """A wish, which `decide` turns into events or refuses. Only its name is ever stored."""


class Event(Value):
    """A fact. `class New(Event, name="Old", version=2)` says how it is stored."""


class Effect(Value):
    """Something that the world still owes a state. Equal fields mean the same effect.

    With `class Charge(Effect, identity=("order",))`, only those fields need be equal.
    """


class Timer(Effect):
    """An effect that sends `command` to its instance at `at`, in seconds since the epoch."""

    at: float
    command: Command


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
    """One run of a handler."""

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
