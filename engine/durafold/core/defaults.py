"""Whether a field's default is the same in every process and on every day.

Calling a factory twice can't show that, since `date.today` agrees with itself. So its code is read,
and it passes only if all that it names is known to be constant.
"""

import builtins
import dis
import enum
import functools
import types
from collections import Counter, OrderedDict, defaultdict, deque
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from typing import Any, get_origin
from uuid import UUID

import msgspec
from msgspec import inspect as info

from durafold.core import shapes
from durafold.core.sameness import attributes, difference

_VALUES = (type(None), int, float, str, bytes, Decimal, UUID, date, time, timedelta, timezone)
_CONTAINERS = (list, tuple, set, frozenset, deque)
_PURE = (
    *(*_VALUES, *_CONTAINERS, bool, bytearray, datetime, dict, Counter, OrderedDict, defaultdict),
    *(range, len, min, max, sum, sorted, reversed, zip, enumerate, map, filter, abs, round, chr),
)
_PURE_NAMES = {("copy", "copy"), ("copy", "deepcopy"), ("zoneinfo", "ZoneInfo")}
_OF_THE_MOMENT = {"now", "utcnow", "today", "astimezone", "fromtimestamp"}
_REACHING_OUT = {"STORE_GLOBAL", "IMPORT_NAME"}


def varies(field: info.Field) -> bool:
    factory = field.default_factory
    if factory is msgspec.NODEFAULT:
        return False
    if not _constant(factory, {}):
        return True
    try:
        return difference(factory(), factory(), as_event=True) is not None
    except Exception:
        return True


def _constant(thing: Any, seen: dict[int, Any]) -> bool:
    thing = get_origin(thing) or thing
    if isinstance(thing, (*_VALUES, enum.Enum, enum.EnumMeta)) or id(thing) in seen:
        return True
    seen[id(thing)] = thing
    parts = _parts(thing)
    return parts is not None and all(_constant(part, seen) for part in parts)


def _parts(thing: Any) -> list[Any] | None:
    """What must be constant for `thing` to be. None if that can't be known."""
    name = (getattr(thing, "__module__", None), getattr(thing, "__name__", None))
    if any(thing is it for it in _PURE) or name in _PURE_NAMES:
        return []
    if type(thing).__module__ == "zoneinfo":
        return []
    if isinstance(thing, _CONTAINERS):
        return list(thing)
    if isinstance(thing, (dict, types.MappingProxyType)):
        return [*thing.keys(), *thing.values()]
    if isinstance(thing, functools.partial):
        return [thing.func, thing.args, thing.keywords]
    if isinstance(thing, types.FunctionType):
        return _mentioned(thing)
    if isinstance(thing, types.BuiltinMethodType) and thing.__name__ == "copy":
        return [thing.__self__]
    if isinstance(thing, type):
        if attributes(thing) is None and not issubclass(thing, (tuple, dict)):
            return None
        if (fields := getattr(shapes.type_of(thing), "fields", None)) is None:
            return None
        return [it.default_factory for it in fields if it.default_factory is not msgspec.NODEFAULT]
    if (names := attributes(thing.__class__)) is not None:
        return [getattr(thing, name, None) for name in names]
    return None


def _mentioned(function: types.FunctionType) -> list[Any] | None:
    scope = vars(builtins) | function.__globals__
    codes, names = [function.__code__], set[str]()
    try:
        found = [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:
        return None
    for code in codes:
        codes += [it for it in code.co_consts if isinstance(it, types.CodeType)]
        names.update(code.co_names)
        for step in dis.get_instructions(code):
            if step.opname in _REACHING_OUT:
                return None
            if step.opname == "LOAD_GLOBAL":
                if step.argval not in scope:
                    return None
                found.append(scope[step.argval])
    if names & _OF_THE_MOMENT:
        return None
    modules: set[int] = set()
    for it in found:  # Grows as `module.name` and `Class.name` are followed.
        if isinstance(it, types.ModuleType) and id(it) not in modules:
            modules.add(id(it))
            found += [vars(it)[name] for name in sorted(names) if name in vars(it)]
        elif isinstance(it, type) and (fields := attributes(it)) is not None:
            members = (getattr(it, name, None) for name in sorted(names.difference(fields)))
            found += [getattr(member, "__func__", member) for member in members]
    defaults = [function.__defaults__, function.__kwdefaults__]
    return [it for it in found if not isinstance(it, types.ModuleType)] + defaults
