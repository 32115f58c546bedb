"""What a field that is missing from stored JSON stands for: the default that it had at first.

Every field is written, so one that is missing had not been added yet, and one that a class lacks
was added by other code. A log records each field's default when it first sees the field. That gives
both sides one meaning for good:

    the JSON has it    the class has it    it reads as
    no                 yes                 its first default, whatever the class now says
    yes                no                  nothing if it is at its first default; else unreadable

A record within a value is known by its place, such as `event Placed v1.items`. Its class
may be renamed freely.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from durafold.core import marks, shapes
from durafold.core.defaults import varies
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
            queue += [(it, place, above) for it in shapes.inside(node)]
        elif id(node) not in above:
            if above and (tag := getattr(node, "tag", None)) is not None:
                place = f"{place}[{tag}]"
            if len(places := found.setdefault(id(node), (node, []))[1]) < _MOST_PLACES:
                places.append(place)
                within = (*above, id(node))
                queue += [(it.type, f"{place}.{it.encode_name}", within) for it in node.fields]
    return iter(found.values())


def _default(field: Any) -> bytes | None:
    """None unless it has one that is constant, and that JSON can hold."""
    try:
        if (value := field.default) is msgspec.NODEFAULT:
            if field.default_factory is msgspec.NODEFAULT or varies(field):
                return None
            value = field.default_factory()
        data = _encode(value)
    except (TypeError, ValueError, msgspec.EncodeError):
        return None
    if type(value) not in SCALARS:
        with contextlib.suppress(marks.Unwritable):
            if has_marks(marked := _spelled(marks.Writer(as_event=True).write(value, field.type))):
                return marked
    return data
