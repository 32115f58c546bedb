"""`upcast=`: brings the records in a payload from the fields of older classes to today's.

A function is called only for a value that today's types can't read, and then for each record of its
class in that value, at any depth: a model, a struct, a dataclass or a message. A record that fits
no one member of a union is offered to each member's function, and goes to the one that returns it
with its own `$class`, `Literal` field or tag.
"""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from durafold import DefinitionError
from durafold.core import shapes

Upcast = Mapping[type, Callable[[dict[str, Any]], dict[str, Any]]]


def checked_upcast(given: Any, role: str) -> Upcast:
    if not isinstance(given, Mapping) or not all(
        isinstance(cls, type) and callable(convert) for cls, convert in given.items()
    ):
        raise DefinitionError(f"{role}: upcast= takes a dict such as {{Order: convert}}")
    return dict(given)


def convert_records(tree: Any, node: Any, upcast: Upcast) -> None:
    """In place, so that marks stay on their nodes. A record comes before those within it."""
    if isinstance(tree, list):
        member = shapes.member_for(node, tree)
        for index, item in enumerate(tree[getattr(member, "tag", None) is not None :]):
            convert_records(item, shapes.item_type(member, index), upcast)
    elif isinstance(tree, dict):
        if (fields := _converted(tree, node, upcast)) is not None:
            tree.clear()
            tree.update(fields)
        member = _member(node, tree)
        types = {it.encode_name: it.type for it in getattr(member, "fields", ())}
        other = getattr(member, "value_type", shapes.ANY)
        for name, item in tree.items():
            convert_records(item, types.get(name, other), upcast)


def _converted(tree: dict[str, Any], node: Any, upcast: Upcast) -> dict[str, Any] | None:
    """What fits no one member of a union goes to the member whose function claims it."""
    known = _member(node, tree)
    found = []
    for member in shapes.members(node) if known is shapes.ANY else [known]:
        if (cls := shapes.class_of(member)) is not None and cls in upcast:
            fields = upcast[cls](copy.deepcopy(dict(tree)))
            if not isinstance(fields, dict):
                raise TypeError(f"upcast= of {cls.__name__} must return a dict")
            if member is known or _member(node, fields) is member:
                found.append(copy.deepcopy(fields))  # It may have returned a constant.
    return found[0] if len(found) == 1 else None


def _member(node: Any, tree: dict[str, Any]) -> Any:
    """A struct that was stored without a tag is not taken for the first of a union."""
    member = shapes.member_for(node, tree)
    tagged = [it for it in shapes.members(node) if getattr(it, "tag", None) is not None]
    return shapes.ANY if len(tagged) > 1 and tagged[0].tag_field not in tree else member
