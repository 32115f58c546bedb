"""What JSON holds without its name: the fields of a record that is an array, and enum members.

A field put into the middle of a NamedTuple, or a member into an enum of `auto()` values, shifts the
others, and what is stored would then be read as its neighbour. So a log records what stands for
each name, beside its first defaults, and code in which two names have one's place is refused.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import inspect as info

from durafold.core import shapes
from durafold.core.first_defaults import Recorded

_encode = msgspec.json.Encoder().encode


class Positions:
    """For one type, which has the name `place` in the log."""

    def __init__(self, place: str, root: Any, recorded: Recorded) -> None:
        self.clash = ""
        """Why stored JSON would be misread, if it would."""
        self.unrecorded: dict[str, dict[str, bytes]] = {}
        for title, present in _unnamed(root):
            first = {name: it[1] for name, it in recorded.get(f"{place} <{title}>", {}).items()}
            if names := _clash(first, present):
                self.clash = f"{title}.{names[0]} would be stored as {title}.{names[1]} was"
                self.unrecorded = {}  # It stores nothing, and must not bind the code that mends it.
                return
            if new := {name: it for name, it in present.items() if name not in first}:
                self.unrecorded[f"{place} <{title}>"] = new


def _clash(first: dict[str, bytes], present: dict[str, bytes]) -> tuple[str, str] | None:
    """A new name in an old one's place is a rename, unless one of the two has moved."""
    moved = {name for name in first.keys() & present.keys() if first[name] != present[name]}
    holders = {it: name for name, it in present.items()}
    for former, it in first.items():
        if (name := holders.get(it, former)) != former and moved & {name, former}:
            return name, former
    return None


def _unnamed(root: Any) -> Iterator[tuple[str, dict[str, bytes]]]:
    found: dict[Any, dict[str, bytes]] = {}
    for node in shapes.walk(root):
        cls: Any = shapes.class_of(node)
        if isinstance(node, info.EnumType):
            found[cls] = {it.name: _encode(it.value) for it in cls}
        elif isinstance(node, info.NamedTupleType) or getattr(node, "array_like", False):
            found[cls] = {it.encode_name: _encode(index) for index, it in enumerate(node.fields)}
    titles = Counter(cls.__name__ for cls in found)  # Namesakes can't be told apart.
    return ((cls.__name__, it) for cls, it in found.items() if titles[cls.__name__] == 1)
