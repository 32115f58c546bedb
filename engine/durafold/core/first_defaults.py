"""What a field that is missing from stored JSON stands for: the default that it had at first.

Every field is written, so one that is missing had not been added yet, and one that a class lacks
was added by other code. A log records each field's default when it first sees the field. That gives
both sides one meaning for good:

    the JSON has it    the class has it    it reads as
    no                 yes                 its first default, whatever the class now says
    yes                no                  nothing if it is at its first default; else unreadable

A record within a value is known by its place, such as `event Placed v1.items`. Its class
may be renamed freely.

A stored field that its class lacks is passed over only if no other field is missing, so a renamed
field never silently reads as its default.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec

from durafold.core import marks, models, shapes
from durafold.core.defaults import varies
from durafold.core.models import ModelType, TextType
from durafold.core.sameness import SCALARS

Recorded = Mapping[str, Mapping[str, tuple[int, bytes]]]
"""By place and field, the revision that first had the field, and its default as JSON."""

_MOST_PLACES = 16
"""Of one record. Types that share their parts can have very many."""

_encode = msgspec.json.Encoder(order="deterministic").encode
_MARKED = f'{{"{marks.MARKS}":'.encode()


class FirstDefaults:
    """For one type, whose nodes are given by their ids."""

    def __init__(self, name: str, root: Any, recorded: Recorded) -> None:
        self.changed: dict[int, dict[str, bytes]] = {}
        """The fields that have another default today."""
        self.foreign: dict[int, dict[str, bytes]] = {}
        """The fields that only other code has."""
        self.unrecorded: dict[str, dict[str, bytes]] = {}
        """By place, what a log has yet to record."""
        for node, places in _records(name, root):
            earliest: dict[str, tuple[int, bytes]] = {}
            for place in places:
                for field, found in recorded.get(place, {}).items():
                    earliest[field] = min(found, earliest.get(field, found))
            self._compare(node, {field: it[1] for field, it in earliest.items()}, places, recorded)

    def _compare(
        self, node: Any, first: dict[str, bytes], places: list[str], recorded: Recorded
    ) -> None:
        own = {field.encode_name: _default(field) for field in node.fields}
        for field, default in first.items():
            if field not in own:
                self.foreign.setdefault(id(node), {})[field] = default
            elif own[field] != default:
                self.changed.setdefault(id(node), {})[field] = default
        for field, present in own.items():
            if (known := first.get(field, present)) is not None:
                for place in places:
                    if field not in recorded.get(place, ()):
                        self.unrecorded.setdefault(place, {})[field] = known

    def is_spare(self, node: Any, field: str, tree: Any) -> bool:
        """Whether a field that the class lacks is at its first default, and so says nothing."""
        return self.foreign.get(id(node), {}).get(field) == _spelled(tree)


def has_marks(default: bytes) -> bool:
    return default.startswith(_MARKED)


def tree_of(default: bytes) -> Any:
    """A recorded default, with its marks on it."""
    tree = msgspec.json.decode(default)
    return marks.attach(tree[marks.VALUE], tree[marks.MARKS]) if has_marks(default) else tree


def _spelled(tree: Any) -> bytes:
    bare, found = marks.detach(tree)
    return _encode({marks.MARKS: found, marks.VALUE: bare} if found else bare)


def _records(name: str, root: Any) -> Iterator[tuple[Any, list[str]]]:
    found: dict[int, tuple[Any, list[str]]] = {}
    queue: list[tuple[Any, str, tuple[int, ...]]] = [(root, name, ())]
    for node, place, above in queue:
        if not hasattr(node, "fields"):
            inside = list(shapes.inside(node))
            others = getattr(node, "types", ())
            queue += [(it, at, above) for it in inside for at in _places(it, place, others)]
        elif id(node) not in above:
            if above and (tag := getattr(node, "tag", None)) is not None:
                place = f"{place}[{tag}]"
            if len(places := found.setdefault(id(node), (node, []))[1]) < _MOST_PLACES:
                places.append(place)
                within = (*above, id(node))
                for it in node.fields:
                    queue += [
                        (it.type, at, within)
                        for at in _places(it.type, f"{place}.{it.encode_name}", ())
                    ]
    return iter(found.values())


def _places(node: Any, place: str, union: Sequence[Any]) -> list[str]:
    """The models of a union need a place each. One that is alone has that place too, for the day
    when it gets company."""
    if type(node) is not ModelType:
        return [place]
    others = [it for it in union if type(it) is ModelType and it is not node]
    own = [
        f"{place}[{name}={value}]"
        for name, values in node.literals.items()
        for value in values[:1]
        if (others or len(values) == 1)
        and not any(value in it.literals.get(name, ()) for it in others)
    ]
    return (own or [f"{place}[{node.cls.__name__}]"]) if others else [place, *own]


def _is_beyond_msgspec(node: Any) -> bool:
    return models.in_use() and any(type(it) in (ModelType, TextType) for it in shapes.walk(node))


def _default(field: Any) -> bytes | None:
    """None unless it has one that is constant, and that JSON can hold."""
    try:
        if (value := field.default) is msgspec.NODEFAULT:
            if field.default_factory is msgspec.NODEFAULT or varies(field):
                return None
            value = field.default_factory()
        if type(value) not in SCALARS and _is_beyond_msgspec(field.type):
            return _spelled(marks.Writer(as_event=True, sorts_sets=True).write(value, field.type))
        data = _encode(value)
    except (TypeError, ValueError, msgspec.EncodeError, marks.Unwritable):
        return None
    if type(value) not in SCALARS:
        with contextlib.suppress(marks.Unwritable):
            if has_marks(marked := _spelled(marks.Writer(as_event=True).write(value, field.type))):
                return marked
    return data
