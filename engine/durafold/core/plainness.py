"""Compiles, for one type, a quick test of whether `==` is enough to compare a value with its copy.

It is enough where every part is of exactly the annotated class, and that class holds nothing which
`==` overlooks. A False only leads to the slower comparison of sameness.py.
"""

from collections.abc import Callable
from datetime import UTC
from typing import Any

import msgspec
from msgspec import inspect as info

from durafold.core import shapes


def compile_test(root: Any, as_event: bool) -> Callable[[Any], bool]:
    """`root` is msgspec's description of the type. `as_event` is as for `sameness.difference`."""
    source = _Source(as_event)
    test = source.test(root, "v", 0, inline=True)
    if source.tracks_sharing:
        body = f"seen = []; return {test} and len(seen) == len(set(seen))"
    else:
        body = f"return {test}"
    exec("\n".join([*source.functions, f"def plain(v): {body}"]), source.names)
    plain: Callable[[Any], bool] = source.names["plain"]
    return plain


class _Source:
    def __init__(self, as_event: bool) -> None:
        self._as_event = as_event
        self._defined: set[int] = set()
        self.functions: list[str] = []
        self.names: dict[str, Any] = {"UTC": UTC, "seen": None}
        self.tracks_sharing = False

    def _name(self, thing: object) -> str:
        name = f"n{len(self.names)}"
        self.names[name] = thing
        return name

    def test(self, node: Any, it: str, depth: int, inline: bool = False) -> str:
        """An expression about the expression `it`."""
        members = shapes.members(node)
        if len(members) > 1:
            return "(" + " or ".join(self.test(member, it, depth) for member in members) + ")"
        node = members[0]
        if isinstance(node, info.NoneType):
            return f"{it} is None"
        if isinstance(node, info.LiteralType):
            return f"type({it}) in {self._name({type(value) for value in node.values})}"
        if isinstance(node, info.FloatType) and self._as_event:
            return f"type({it}) in {self._name((float, int))}"
        if isinstance(node, info.AnyType):
            return f"type({it}) in {self._name({str, int, float, bool, type(None)})}"
        cls = shapes.class_of(node)
        if cls is None or isinstance(node, (info.DataclassType, info.TypedDictType)):
            return "False"
        if isinstance(node, info.StructType) and not inline:
            return self._call(node, it)
        tests = [f"type({it}) is {self._name(cls)}", *self._contents(node, it, depth)]
        if not self._as_event and shapes.changeable(node):
            self.tracks_sharing = True
            tests.append(f"not seen.append(id({it}))")
        return "(" + " and ".join(tests) + ")"

    def _call(self, node: Any, it: str) -> str:
        """A function for each struct, since one may hold its own kind."""
        name = f"f{id(node)}"
        if id(node) not in self._defined:
            self._defined.add(id(node))
            self.functions.append(f"def {name}(v, seen): return {self.test(node, 'v', 0, True)}")
        return f"{name}({it}, seen)"

    def _contents(self, node: Any, it: str, depth: int) -> list[str]:
        def every(inner: Any, items: str) -> str:
            item = f"v{depth}"
            return f"all([{self.test(inner, item, depth + 1)} for {item} in {items}])"

        if isinstance(node, (info.DateTimeType, info.TimeType)):
            return [f"not {it}.fold", f"({it}.tzinfo is None or {it}.tzinfo is UTC)"]
        if isinstance(node, info.DictType):
            return [every(node.key_type, it), every(node.value_type, f"{it}.values()")]
        if isinstance(node, info.CollectionType):
            return [every(node.item_type, it)]
        if isinstance(node, info.TupleType):
            return [self.test(n, f"{it}[{i}]", depth) for i, n in enumerate(node.item_types)]
        if isinstance(node, info.StructType):
            cls: Any = shapes.class_of(node)
            rewritten = cls.__eq__ is not msgspec.Struct.__eq__ or hasattr(cls, "__post_init__")
            if rewritten or cls.__struct_config__.dict:
                return ["False"]
            return [
                self.test(field.type, f"{it}.{field.name}", depth)
                if shapes.is_plain_name(field.name)
                else "False"
                for field in node.fields
            ]
        if isinstance(node, info.NamedTupleType):
            return ["False"]
        return []
