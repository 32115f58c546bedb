"""Builds a value that holds pydantic models from its JSON, where msgspec would build any other."""

import copy
from typing import Any

import msgspec
from msgspec import inspect as info

from durafold.core import models, shapes
from durafold.core.models import ModelType, TextType
from durafold.core.sameness import Path, spell_path

UNSET = "$unset"
"""In the tree that is given, the names that are not in a model's `model_fields_set`."""


class _Wrong(Exception):
    def __init__(self, problem: str) -> None:
        self.problem = problem
        self.path: Path = ()


def assemble(tree: Any, root: Any, name: str) -> Any:
    """`tree` has no marks and no unknown fields. Raises msgspec's ValidationError with the path."""
    try:
        return _value(tree, root)
    except _Wrong as wrong:
        raise msgspec.ValidationError(f"{spell_path(name, wrong.path)}: {wrong.problem}") from None


def _part(tree: Any, node: Any, step: Any) -> Any:
    try:
        return _value(tree, node)
    except _Wrong as wrong:
        wrong.path = (step, *wrong.path)
        raise


def _value(tree: Any, node: Any) -> Any:
    if type(node) is info.Metadata:
        hint = shapes.hint_of(node)
        return tree if type(tree) is hint else _convert(tree, hint)
    options = getattr(node, "types", (node,))
    if isinstance(tree, (dict, list)):
        member = shapes.member_for(node, tree)
        if any(member is it for it in options):
            return _record(tree, member) if hasattr(member, "fields") else _container(tree, member)
        if isinstance(tree, dict) and shapes.member(node, ModelType):
            names = " | ".join(it.cls.__name__ for it in options if type(it) is ModelType)
            raise _Wrong(f"its `Literal` fields and its `{models.CLASS}` fit no one of {names}")
    elif isinstance(tree, str) and (text := shapes.member(node, TextType)):
        try:
            return text.cls(tree)
        except KeyError:
            raise _Wrong(f"this host lacks the zone {tree!r}: install tzdata") from None
        except ValueError:
            raise _Wrong(f"it is no valid {text.cls.__name__}") from None
    if type(options[-1]) is info.Metadata:
        return _value(tree, options[-1])
    wanted = " | ".join(getattr(shapes.class_of(it), "__name__", "?") for it in options)
    raise _Wrong(f"Expected `{wanted}`, got `{'null' if tree is None else type(tree).__name__}`")


def _convert(tree: Any, hint: Any) -> Any:
    try:
        return msgspec.convert(tree, hint, str_keys=True)
    except msgspec.ValidationError as error:
        raise _Wrong(str(error)) from None


def _container(tree: Any, node: Any) -> Any:
    if isinstance(tree, dict):
        keys = _convert(dict.fromkeys(tree), dict[shapes.hint_of(node.key_type), None])  # type: ignore[misc]
        pairs = zip(keys, tree.values(), strict=True)
        return {key: _part(it, node.value_type, [key]) for key, it in pairs}
    if isinstance(node, info.TupleType) and len(tree) != len(node.item_types):
        raise _Wrong(f"Expected {len(node.item_types)} items, got {len(tree)}")
    kind: Any = shapes.class_of(node)
    return kind([_part(it, shapes.item_type(node, at), [at]) for at, it in enumerate(tree)])


def _record(tree: Any, node: Any) -> Any:
    given = tree
    if isinstance(tree, list):
        items = tree[getattr(node, "tag", None) is not None :]
        given = dict(zip((it.encode_name for it in node.fields), items, strict=False))
    fields = {}
    for field in node.fields:
        if field.encode_name in given:
            fields[field.name] = _part(given[field.encode_name], field.type, field.name)
        elif field.required:
            raise _Wrong(f"Object missing required field `{field.encode_name}`")
        elif type(node) is ModelType and _is_widened(field):
            fields[field.name] = _part(field.default, field.type, field.name)
        elif field.default is not msgspec.NODEFAULT:
            fields[field.name] = copy.deepcopy(field.default)
        elif field.default_factory is not msgspec.NODEFAULT:
            fields[field.name] = field.default_factory()
    if type(node) is ModelType:
        return _model(given, node.cls, fields)
    if isinstance(node, info.StructType):
        return shapes.class_of(node)(**fields)  # type: ignore[misc]
    return _convert(list(fields.values()) if isinstance(tree, list) else fields, node.cls)


def _is_widened(field: Any) -> bool:
    """As in `price: Decimal = 0`, whose default would be read as a Decimal had it been stored."""
    return (
        type(field.default) is int
        and shapes.member(field.type, info.DecimalType, info.FloatType) is not None
        and shapes.member(field.type, info.IntType, info.LiteralType, info.EnumType) is None
    )


def _model(tree: dict[str, Any], cls: type, fields: dict[str, Any]) -> Any:
    extras = tree.get(models.EXTRA, {})
    for name in extras:
        if name in fields or not models.takes_extras(cls):
            raise _Wrong(f"it has the extra field `{name}`, which {cls.__name__} does not take")
    return models.construct(cls, fields, extras, tree[UNSET])
