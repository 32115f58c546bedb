"""Turns a machine's values into JSON and back, upcasting old versions."""

import contextlib
import re
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from itertools import accumulate
from typing import Any

import msgspec

from durafold.core import first_defaults, limits, marks, shapes
from durafold.core.errors import DefinitionError, LimitExceeded, UnstorableEvent
from durafold.core.first_defaults import Recorded
from durafold.core.forms import Form, Inexact, Misfit, has_marks
from durafold.core.sameness import leaves, spell_path
from durafold.core.values import BUILT_IN, Effect, Event, State, Tell, Timer, Value

_encode = msgspec.json.Encoder().encode
_encode_canonically = msgspec.json.Encoder(order="deterministic").encode
_NEWLINE = ord("\n")
"""Looking for a number in bytes takes a tenth of the time of looking for bytes."""
_STRINGS_AND_SCALARS = re.compile(rb'"(?>(?:[^"\\]++|\\.)*)"|[^\[\]{}"]++')


@dataclass(frozen=True)
class Upcaster:
    """`convert` turns the stored fields of `type` at `from_version` into those of the next.

    A value that it moves keeps its zone or its class. One that it works out anew has only what it
    is given, so return a zoned `datetime` rather than text.
    """

    type: type[Event] | type[State]
    from_version: int
    convert: Callable[[dict[str, Any]], dict[str, Any]]


class Undecodable(Exception):
    """The caller knows which stored value it was, and says so."""


class Codec:
    """`recorded` are the first defaults of the log that it reads."""

    def __init__(
        self,
        state: type[State],
        events: Iterable[type[Event]],
        effects: Iterable[type[Effect]],
        upcasters: Iterable[Upcaster],
        recorded: Recorded | None = None,
    ) -> None:
        self._events = {event.__stored_name__: event for event in events}
        self._effects = {it.__stored_name__: it for it in effects if it not in BUILT_IN}
        self._state, self._recorded = state, recorded or {}
        self._last_given: tuple[bytes, Codec] | None = None
        classes: list[type[Value]] = [state, *self._events.values()]
        self._forms = {cls: self._form(cls) for cls in classes}
        self._upcast_forms: dict[tuple[type[Value], int], Form] = {}
        self._upcasters: dict[tuple[type[Value], int], Upcaster] = {}
        for upcaster in upcasters:
            self._add(upcaster)
        for cls in classes:
            for version in range(1, cls.__stored_version__):
                if (cls, version) not in self._upcasters:
                    raise DefinitionError(
                        f"{cls.__name__} is at version {cls.__stored_version__}, but nothing reads "
                        f"version {version}: add Upcaster({cls.__name__}, {version}, convert)"
                    )

    def _form(self, cls: type[Value]) -> Form:
        place = _place(cls, cls.__stored_version__)
        return Form(cls, cls is not self._state, place, self._recorded)

    @cached_property
    def _effect_forms(self) -> dict[str, Form]:
        return {name: self._form(cls) for name, cls in self._effects.items()}

    def given(self, recorded: Recorded) -> "Codec":
        if not recorded:
            return self
        key, last = _encode_canonically(recorded), self._last_given
        if last is None or last[0] != key:  # A large machine's takes milliseconds to make.
            events, effects = self._events.values(), self._effects.values()
            codec = Codec(self._state, events, effects, self._upcasters.values(), recorded)
            last = self._last_given = key, codec
        return last[1]

    def unrecorded_defaults(self) -> dict[str, dict[str, bytes]]:
        forms = (*self._forms.values(), *self._effect_forms.values())
        return {place: it for form in forms for place, it in form.unrecorded.items()}

    @cached_property
    def edition(self) -> str:
        """Differs between two codecs of the same classes if they could read a value differently."""
        forms = self._forms.values() if self._recorded else ()
        changed = [list(it.first.changed.values()) for it in forms if it.first.changed]
        earlier = [self._recorded.get(_place(cls, version)) for cls, version in self._upcasters]
        return f"{zlib.crc32(repr([*changed, *filter(None, earlier)]).encode()):08x}"

    @cached_property
    def current(self) -> dict[str, tuple[int, Callable[[Any], Any]]]:
        """By stored name, the present version and its decoder: the fast path of replay.

        Where a decoder raises, `decode_event` has the last word.
        """
        return {
            name: (cls.__stored_version__, self._forms[cls].read_quickly)
            for name, cls in self._events.items()
        }

    def _add(self, upcaster: Upcaster) -> None:
        if not isinstance(upcaster, Upcaster) or not callable(upcaster.convert):
            raise DefinitionError(f"{upcaster!r} is not an Upcaster(type, from_version, convert)")
        cls, version = upcaster.type, upcaster.from_version
        name = getattr(cls, "__name__", repr(cls))
        if cls not in self._forms:
            raise DefinitionError(f"an upcaster is for {name}, not for its state or an event of it")
        if version not in range(1, cls.__stored_version__):
            raise DefinitionError(
                f"an upcaster reads version {version} of {name}, which is at version "
                f"{cls.__stored_version__}: give the class a higher version="
            )
        if self._upcasters.setdefault((cls, version), upcaster) is not upcaster:
            raise DefinitionError(f"two upcasters read version {version} of {name}")

    def encode_event(self, event: Event) -> tuple[bytes, Event]:
        """The event's JSON, and the event as every replay will see it."""
        name, form = (cls := type(event)).__name__, self._forms[cls]
        try:
            again: Event = form.decode(data := _checked(name, event, _encode))
            if again == event and form.is_plain(event) and not form.needs_tree:
                return data, again
        except LimitExceeded:
            raise
        except Exception:
            pass  # `dump` mends it, or names the field.
        try:
            data, again = form.dump(event)
        except Inexact as error:
            raise UnstorableEvent(str(error)) from None
        if not cls.__struct_config__.eq:  # type: ignore[attr-defined]
            raise UnstorableEvent(f"{name} is not equal to a copy of itself: remove eq=False")
        return _checked(name, data, bytes), again

    def encode_state(self, state: State) -> bytes:
        """Raises Inexact if no JSON gives this state back."""
        return self._forms[self._state].dump(state)[0]

    def decode_event(self, name: str, version: int, data: Any) -> Event:
        cls = self._events.get(name)
        if cls is None:
            raise Undecodable(
                f"the machine has no event of that name. If its class was renamed, "
                f'keep the stored name: class NewName(Event, name="{name}")'
            )
        event: Event = self._decode(cls, version, data)
        return event

    def decode_state(self, version: int, data: Any) -> Any:
        return self._decode(self._state, version, data)

    def decode_effect(self, name: str, data: Any) -> Effect | None:
        """None if today's classes can't read it."""
        try:
            effect: Effect = self._effect_forms[name].read(data)
            hash(effect)
        except Exception:
            return None
        return effect

    def _decode(self, cls: type[Value], version: int, data: Any) -> Any:
        present = cls.__stored_version__
        if not 1 <= version <= present:
            raise Undecodable(
                f"it was stored at version {version}, and this program knows {cls.__name__} "
                f"up to version {present}: upgrade the program"
            )
        form = self._forms[cls]
        if version < present:
            if (cls, version) not in self._upcast_forms:
                self._upcast_forms[cls, version] = form.upcast_from(_place(cls, version))
            form = self._upcast_forms[cls, version]
            try:
                fields, marked = form.parse(data)
                for step in range(version, present):
                    if type(fields) is dict:
                        fields = dict(fields)  # The last upcaster may have returned a constant.
                        marked |= self._add_first_defaults(fields, _place(cls, step))
                    fields = self._upcasters[cls, step].convert(fields)
                    if not isinstance(fields, dict):
                        raise TypeError(f"it returned {type(fields).__name__}, not a dict")
                # An upcaster may give more than JSON holds, such as a datetime with a zone.
                marked = marked or msgspec.json.decode(data := _encode(fields)) != fields
                if marked:
                    fields = marks.mark_moments(fields)
            except Exception as error:
                raise Undecodable(
                    f"upcasting it from version {version} failed: {type(error).__name__}: {error}"
                ) from error
        try:
            if version < present and marked:
                return form.build(fields, marked)
            if form.read_quickly is form.decode and not has_marks(data):
                with contextlib.suppress(msgspec.ValidationError):  # It may have a spare field.
                    return form.decode(data)
            return form.read(data)
        except marks.Unusable as error:
            raise Undecodable(str(error)) from error
        except Exception as error:
            if version < present:
                advice = "Correct its upcaster"
            else:
                first = (
                    "Give" if isinstance(error, Misfit) else "Give a new field a default, or give"
                )
                advice = f"{first} {cls.__name__} version={present + 1} and an Upcaster"
            raise Undecodable(f"{error}. {advice}") from error

    def _add_first_defaults(self, fields: dict[str, Any], place: str) -> bool:
        """An upcaster is given the fields that were added to its version after an event, too.

        True if they have marks.
        """
        recorded = self._recorded.get(place, {})
        missing = {name: it[1] for name, it in recorded.items() if name not in fields}
        fields.update({name: first_defaults.tree_of(it) for name, it in missing.items()})
        return any(map(first_defaults.has_marks, missing.values()))


def _place(cls: type[Value], version: int) -> str:
    if issubclass(cls, Effect):
        return f"effect {cls.__stored_name__}"
    return (
        f"state v{version}" if issubclass(cls, State) else f"event {cls.__stored_name__} v{version}"
    )


def encode_effect(effect: Effect) -> bytes:
    """An effect's fields. Of a timer's or a Tell's command only the name is kept."""
    if isinstance(effect, Timer):
        fields = {"at": effect.at, "command": effect.command.__stored_name__}
        return _encode(fields)
    if isinstance(effect, Tell):
        command = effect.command.__stored_name__
        fields = {"machine": effect.machine, "key": effect.key, "command": command}
        return _checked("Tell", fields, _encode)
    return _checked(type(effect).__name__, effect, _encode_fields)


def _encode_fields(effect: Effect) -> bytes:
    try:
        return _encode_canonically(effect)
    except TypeError:  # It holds a model, keys that are not text, or what can't be stored.
        writer = marks.Writer(as_event=True, sorts_sets=True)
        tree = writer.write(effect, shapes.type_of(type(effect)))
        return _encode_canonically(marks.detach(tree)[0])


def identity_of(cls: type[Effect], data: bytes) -> tuple[object, ...]:
    """Equal for two encoded effects of that class if they are the same one."""
    if cls.__identity__ is None:
        return cls, data
    names = dict(zip(cls.__struct_fields__, cls.__struct_encode_fields__, strict=True))  # type: ignore[attr-defined]
    try:
        fields = msgspec.json.decode(data, type=dict[str, msgspec.Raw])
    except msgspec.ValidationError:
        return cls, data
    return cls, *(bytes(fields.get(names[it], b"")) for it in cls.__identity__)


def encode_new_effect(effect: Effect) -> bytes:
    """Refuses one that holds a NaN. It is equal to no other, so each commit would open it anew."""
    data = encode_effect(effect)
    if b"null" in data or b"NaN" in data:
        for path, it in leaves(effect):
            if isinstance(it, (float, Decimal)) and it != it:
                raise UnstorableEvent(
                    f"{spell_path(type(effect).__name__, path)} holds nan, which is not equal to "
                    "itself, so the effect could not be recognised: use None in its place"
                )
    return data


def _checked(name: str, value: object, encode: Callable[[Any], bytes]) -> bytes:
    try:
        data = encode(value)
    except RecursionError:
        raise _too_deep(name) from None
    except marks.Unwritable as error:
        raise UnstorableEvent(f"{spell_path(name, error.path)} {error.problem}") from None
    except Exception as error:
        raise UnstorableEvent(f"{name} can't be stored as JSON: {error}") from None
    if len(data) > 2 * limits.NESTING:
        if len(data) > limits.EVENT_BYTES:
            raise LimitExceeded(
                f"{name} takes {len(data):,} bytes, and the limit is {limits.EVENT_BYTES:,}: "
                "keep the content elsewhere and store its name or digest"
            )
        if data.count(b"[") + data.count(b"{") > limits.NESTING:
            brackets = _STRINGS_AND_SCALARS.sub(b"", data)
            if max(accumulate(1 if c in b"[{" else -1 for c in brackets)) > limits.NESTING:
                raise _too_deep(name)
    if _NEWLINE in data:  # Only msgspec.Raw can do this, and a frame is one line.
        raise UnstorableEvent(f"{name} holds raw JSON with a line break")
    return data


def _too_deep(name: str) -> LimitExceeded:
    return LimitExceeded(f"{name} is nested more than {limits.NESTING} levels deep: flatten it")
