"""A state as a tree, and the edits that turn one state's tree into the next one's.

Unlike `changes`, whose cost is that of the whole state, this skips whatever two states share. A
leaf is its value's JSON text, since a browser would round a large integer.
"""

import zlib
from collections.abc import Iterator
from typing import Any

import msgspec

from durafold.core import models

Path = tuple[str | int, ...]
Edit = tuple[Path] | tuple[Path, Any] | tuple[Path, int, int, list[Any]]
"""Remove what is at the path; put a tree there; or in the list there, from an index on, replace a
number of items."""

LONGEST_TEXT, _END = 4000, 1000

_encode = msgspec.json.Encoder(enc_hook=lambda it: models.shown(it) or repr(it)).encode


def clipped(text: str) -> str:
    """Its start and its end. The checksum tells apart two texts that differ only between them."""
    if len(text) <= LONGEST_TEXT:
        return text
    start, end = LONGEST_TEXT - _END, len(text) - _END
    checksum = zlib.crc32(text[start:end].encode(errors="replace"))
    return f"{text[:start]}… ({end - start:,} more characters, #{checksum:08x}) …{text[end:]}"


def clipped_fields(data: str) -> str:
    """Still JSON, and with every field: a long one becomes a clipped text."""
    if len(data) <= LONGEST_TEXT:
        return data
    if not data.startswith("{"):
        return _encode(clipped(data)).decode()
    fields: dict[str, object] = {}
    for name, raw in msgspec.json.decode(data, type=dict[str, msgspec.Raw]).items():
        text = str(raw, "utf-8")
        is_long = len(text) > LONGEST_TEXT
        fields[name] = (
            clipped(msgspec.json.decode(raw) if text[0] == '"' else text) if is_long else raw
        )
    return _encode(fields).decode()


def tree(value: Any) -> Any:
    if (members := _members(value)) is not None:
        return {name: tree(member) for name, member in members.items()}
    if isinstance(value, (tuple, list)):
        return list(map(tree, value))
    if isinstance(value, (set, frozenset)):
        return sorted(map(tree, value), key=str)
    return clipped(_encode(value).decode())


def edits(before: Any, after: Any, path: Path = ()) -> Iterator[Edit]:
    if before is after:
        return
    if type(before) is not type(after):
        yield path, tree(after)
    elif isinstance(after, msgspec.Struct):
        for name in after.__struct_fields__:
            if (old := getattr(before, name)) is not (new := getattr(after, name)):
                yield from edits(old, new, (*path, name))
    elif before == after:
        return
    elif isinstance(after, dict):
        yield from (((*path, _name(key)),) for key in before if key not in after)
        for key, new in after.items():
            if key not in before:
                yield (*path, _name(key)), tree(new)
            elif before[key] is not new:
                yield from edits(before[key], new, (*path, _name(key)))
    elif isinstance(after, (tuple, list)):
        yield from _list_edits(before, after, path)
    elif isinstance(after, (set, frozenset)):
        yield from _list_edits(tree(before), tree(after), path, are_trees=True)
    else:
        yield path, tree(after)


def _list_edits(before: Any, after: Any, path: Path, are_trees: bool = False) -> Iterator[Edit]:
    start = _shared(before, after)
    end = _shared(before[start:][::-1], after[start:][::-1])
    old, new = before[start : len(before) - end], after[start : len(after) - end]
    if len(old) == len(new) and not are_trees:
        for index, (one, other) in enumerate(zip(old, new, strict=True), start):
            yield from edits(one, other, (*path, index))
    else:
        yield path, start, len(old), list(new) if are_trees else tree(new)


def _shared(one: Any, other: Any) -> int:
    """How many items both begin with."""
    shorter = min(len(one), len(other))
    if one[:shorter] == other[:shorter]:
        return shorter
    return next(index for index in range(shorter) if one[index] != other[index])


def _members(value: Any) -> dict[str, Any] | None:
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.asdict(value)
    if models.is_model(type(value)):
        return models.contents(value)
    if isinstance(value, dict):
        return {_name(key): member for key, member in value.items()}
    return None


def _name(key: Any) -> str:
    return key if type(key) is str else _encode(key).decode().strip('"')
