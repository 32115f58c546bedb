"""What differs between two values, field by field, and its text."""

import json
import reprlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec
from msgspec import UNSET, Struct

from durafold.core import models
from durafold.words.flows import is_run, shown_apart
from durafold_projections.terminal import painter, plain, to_json

Paint = Callable[[str, str], str]

_NO_PAINT = painter(False)


class Change(Struct, frozen=True):
    """`before` is UNSET for what was added, and `after` for what was removed."""

    field: str
    """A path, such as `child.pid` or `lines[2]`. Empty for the value itself."""
    before: Any = UNSET
    after: Any = UNSET


def as_data(value: Any) -> Any:
    """`value` as JSON would give it back, with sets in order. It shares nothing with `value`."""
    try:
        return msgspec.json.decode(
            msgspec.json.encode(value, enc_hook=_stand_in, order="deterministic")
        )
    except (TypeError, ValueError, RecursionError):
        pass  # The members of a set may have no order, and `replace` validates nothing.
    try:
        return msgspec.json.decode(msgspec.json.encode(value, enc_hook=_stand_in))
    except TypeError:  # A key that JSON has no spelling for.
        return _spelled(value)
    except (ValueError, RecursionError):  # Half a surrogate pair, or a value that holds itself.
        return reprlib.repr(value)


def _stand_in(value: Any) -> Any:
    if (shown := models.shown(value)) is not None:
        return shown
    return dict(value) if isinstance(value, Mapping) else repr(value)


def _spelled(value: Any) -> Any:
    if isinstance(value, Struct):
        value = msgspec.structs.asdict(value)
    if isinstance(value, Mapping):
        return {k if isinstance(k, str) else repr(k): as_data(it) for k, it in value.items()}
    return [as_data(it) for it in value] if isinstance(value, (list, tuple)) else repr(value)


def changes(before: Any, after: Any) -> list[Change]:
    return [] if before is after else list(compare(as_data(before), as_data(after)))


def state_changes(before: Any, after: Any) -> list[Change]:
    """As people are shown them, which for a flow is not all."""
    return list(compare(*shown_apart(before, after))) if is_run(after) else changes(before, after)


def compare(before: Any, after: Any, path: str = "") -> Iterator[Change]:
    """Of two results of `as_data`."""
    if before == after and type(before) is type(after):
        return
    if isinstance(before, dict) and isinstance(after, dict):
        for name in before | after:
            yield from compare(before.get(name, UNSET), after.get(name, UNSET), _join(path, name))
    elif isinstance(before, list) and isinstance(after, list):
        yield from _compare_lists(before, after, path)
    else:
        yield Change(path, before, after)


def _compare_lists(before: list[Any], after: list[Any], path: str) -> Iterator[Change]:
    """The ends that both share are left out, so one item added or removed is one change."""
    shorter = min(len(before), len(after))
    start = next((i for i in range(shorter) if before[i] != after[i]), shorter)
    room = shorter - start
    end = next((i for i in range(room) if before[-1 - i] != after[-1 - i]), room)
    old, new = before[start : len(before) - end], after[start : len(after) - end]
    for index in range(max(len(old), len(new))):
        pair = [items[index] if index < len(items) else UNSET for items in (old, new)]
        yield from compare(pair[0], pair[1], f"{path}[{start + index}]")


def _join(path: str, name: str) -> str:
    if not name or any(character in name for character in '.[]="'):
        return f"{path}[{json.dumps(name, ensure_ascii=False)}]"
    return f"{path}.{name}" if path else name


def change_text(change: Change, paint: Paint = _NO_PAINT) -> str:
    field = plain(change.field) or "result"
    if change.before is UNSET:
        return paint(f"+ {field} = {to_json(change.after)}", "green")
    if change.after is UNSET:
        return paint(f"- {field} = {to_json(change.before)}", "red")
    before, after = paint(to_json(change.before), "red"), paint(to_json(change.after), "green")
    return f"{field}: {before} -> {after}"
