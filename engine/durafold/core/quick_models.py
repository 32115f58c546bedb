"""Reads the usual JSON of a type that holds pydantic models, in a fraction of the tree's time.

Usual means that each record has just the fields of today's class, so that no default plays a part,
and that the only marks say which fields are unset. Anything else raises, and forms.py then reads it
the long way.
"""

from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import inspect as info

from durafold.core import models, shapes
from durafold.core.assembling import UNSET
from durafold.core.marks import MARKS, VALUE
from durafold.core.models import ModelType, TextType

Reader = Callable[[Any], Any]


class Unusual(Exception):
    pass


def compile_reader(root: Any, holds_marks: bool) -> Reader:
    read = _Compiler().reader(root)

    def read_json(data: Any) -> Any:
        tree = msgspec.json.decode(data)
        if type(tree) is dict and MARKS in tree:
            marks = tree.pop(MARKS)
            tree = tree if holds_marks else tree[VALUE]
            for path, kind, *names in marks:
                if kind != "unset":
                    raise Unusual
                part = tree
                for step in path:
                    part = part[step]
                part[UNSET] = names
            # Each has to be taken by a model, or it would be left in a dict as a key.
            taken: list[None] = []
            value = read(tree, taken)
            if len(taken) != len(marks):
                raise Unusual
            return value
        return read(tree, [])

    return read_json


_Part = Callable[[Any, list[None]], Any]


def _unusual(tree: Any, taken: list[None]) -> Any:
    raise Unusual


class _Compiler:
    def __init__(self) -> None:
        self._records: dict[int, _Part] = {}

    def reader(self, node: Any) -> _Part:
        if type(node) is info.Metadata:
            return _plain(node)
        if type(node) is info.UnionType:
            return self._union(node)
        if type(node) is TextType:
            return lambda tree, _: node.cls(_checked(tree, str))
        if type(node) is ModelType or (type(node) is info.StructType and not node.array_like):
            return self._records.get(id(node)) or self._record(node)
        if isinstance(node, info.CollectionType):
            kind: Any = shapes.class_of(node)
            item = self.reader(node.item_type)
            return lambda tree, taken: kind([item(it, taken) for it in _checked(tree, list)])
        if type(node) is info.DictType and shapes.hint_of(node.key_type) is str:
            value = self.reader(node.value_type)
            return lambda tree, taken: {key: value(it, taken) for key, it in tree.items()}
        return _unusual

    def _union(self, node: Any) -> _Part:
        readers = {id(it): self.reader(it) for it in node.types}
        rest = readers[id(node.types[-1])] if type(node.types[-1]) is info.Metadata else _unusual
        text = readers.get(id(shapes.member(node, TextType)), rest)

        def read(tree: Any, taken: list[None]) -> Any:
            if type(tree) not in (dict, list):
                return (text if type(tree) is str else rest)(tree, taken)
            member = shapes.member_for(node, tree)
            if type(member) is ModelType:
                tree.pop(models.CLASS, None)
            return readers.get(id(member), _unusual if member is shapes.ANY else rest)(tree, taken)

        return read

    def _record(self, node: Any) -> _Part:
        cls: Any = shapes.class_of(node)
        parts: list[tuple[str, str, _Part]] = []
        literals = getattr(node, "literals", {}).items()
        tag = getattr(node, "tag", None)

        def read_struct(tree: Any, taken: list[None]) -> Any:
            if (tag is not None and tree.pop(node.tag_field) != tag) or len(tree) != len(parts):
                raise Unusual
            return cls(**{name: part(tree[stored], taken) for name, stored, part in parts})

        def read_model(tree: Any, taken: list[None]) -> Any:
            if unset := tree.pop(UNSET, ()):
                taken.append(None)
            if len(tree) != len(parts) or any(tree[it] not in values for it, values in literals):
                raise Unusual
            fields = {name: part(tree[name], taken) for name, _, part in parts}
            return models.construct(cls, fields, {}, unset)

        read = self._records[id(node)] = read_model if type(node) is ModelType else read_struct
        parts += [(it.name, it.encode_name, self.reader(it.type)) for it in node.fields]
        return read


def _plain(node: Any) -> _Part:
    hint = shapes.hint_of(node)
    if not any(hasattr(it, "fields") for it in shapes.walk(node)):
        return lambda tree, _: (
            tree if type(tree) is hint else msgspec.convert(tree, hint, str_keys=True)
        )

    def read_records(tree: Any, taken: list[None]) -> Any:
        """The same JSON again shows that no field was dropped and none filled in."""
        value = msgspec.convert(tree, hint, str_keys=True)
        if msgspec.json.encode(value) != msgspec.json.encode(tree):
            raise Unusual
        return value

    return _unusual if _omits_defaults(node) else read_records


def _omits_defaults(node: Any) -> bool:
    configs = (getattr(shapes.class_of(it), "__struct_config__", None) for it in shapes.walk(node))
    return any(it.omit_defaults for it in configs if it) or any(
        isinstance(it, info.DataclassType) for it in shapes.walk(node)
    )


def _checked(tree: Any, kind: type) -> Any:
    if type(tree) is not kind:
        raise Unusual
    return tree
