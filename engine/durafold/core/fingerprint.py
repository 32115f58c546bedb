"""A digest of the code that builds a state, so that a snapshot made by other code is not used.

It follows the names that the code mentions: functions, classes, constants and module attributes,
outside the standard library. A digest that changes needlessly costs one replay; one that fails to
change would give a wrong state, so it errs on the side of changing.
"""

import array
import contextlib
import dis
import enum
import functools
import hashlib
import importlib
import sys
import types
from collections import ChainMap, UserDict, deque
from collections.abc import Iterable, Iterator
from typing import Any

_MOST_OBJECTS = 100_000
_SCALARS = (type(None), bool, int, float, complex, str, bytes, range, enum.Enum)
_TRUSTED = sys.stdlib_module_names | {"msgspec"}


def fingerprint(roots: Iterable[object]) -> str:
    digest = hashlib.blake2b(sys.implementation.cache_tag.encode(), digest_size=16)
    seen: dict[int, object] = {}  # Holds each object, so that its id is not reused.
    queue = deque(roots)  # Breadth first, so that the bound cuts off the most distant code.
    while queue and len(seen) < _MOST_OBJECTS:
        thing = queue.popleft()
        if isinstance(thing, _SCALARS):
            digest.update(ascii(thing).encode() + b"\0")
        elif id(thing) not in seen:
            seen[id(thing)] = thing
            digest.update(type(thing).__name__.encode() + b"\0")
            queue.extend(_parts(thing))
    return digest.hexdigest()


def _trusted(module: str | None) -> bool:
    name = module or ""
    return name.partition(".")[0] in _TRUSTED or name.startswith("durafold.core.")


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _local_imports(code: types.CodeType, package: str | None) -> Iterator[object]:
    """The modules that a function imports when it runs."""
    imports = dis.opmap["IMPORT_NAME"] in code.co_code[::2]
    steps = (
        [it for it in dis.get_instructions(code) if it.opname != "EXTENDED_ARG"] if imports else []
    )
    for level, names, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME" and (level.argval or not _trusted(step.argval)):
            with contextlib.suppress(Exception):
                scope = {"__package__": package}
                yield importlib.__import__(step.argval, scope, {}, names.argval or (), level.argval)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _local_imports(constant, package)


def _parts(thing: Any) -> Iterator[object]:
    if isinstance(thing, types.CodeType):
        yield from (thing.co_code, thing.co_exceptiontable, *thing.co_names, *thing.co_consts)
    elif isinstance(thing, types.FunctionType):
        yield from _function_parts(thing)
    elif isinstance(thing, type):
        yield from _class_parts(thing)
    elif isinstance(thing, (dict, types.MappingProxyType, ChainMap, UserDict)):
        yield from (*thing.keys(), *thing.values())
    elif isinstance(thing, (list, tuple, deque, bytearray, array.array)):
        yield from (type(thing), *thing)
    elif isinstance(thing, (set, frozenset)):
        yield from sorted(thing, key=repr)
    elif isinstance(thing, functools.partial):
        yield from (thing.func, thing.args, thing.keywords)
    elif isinstance(thing, types.MethodType):
        yield from (thing.__func__, thing.__self__)
    elif isinstance(thing, property):
        yield thing.fget
    elif isinstance(thing, functools.cached_property):
        yield thing.func
    elif isinstance(thing, functools.singledispatchmethod):
        yield thing.dispatcher
    elif isinstance(thing, types.SimpleNamespace):
        yield vars(thing)
    elif isinstance(thing, (types.ModuleType, types.BuiltinFunctionType)):
        yield thing.__name__
    elif hasattr(type(thing), "__struct_fields__"):
        yield type(thing)
        yield from (getattr(thing, field, None) for field in thing.__struct_fields__)
    elif (wrapped := getattr(thing, "__wrapped__", None)) is not None:
        yield wrapped
    elif not _trusted(type(thing).__module__):
        yield from (type(thing), getattr(thing, "__dict__", None))
    elif type(thing).__module__ in (
        "datetime",
        "decimal",
        "fractions",
        "re",
        "uuid",
        "pathlib",
        "operator",
        "zoneinfo",
    ):
        yield repr(thing)
    else:
        yield getattr(thing, "factory", None)  # How msgspec holds a field's default_factory.


def _function_parts(function: types.FunctionType) -> Iterator[object]:
    yield getattr(function, "__wrapped__", None)
    if _trusted(function.__globals__.get("__name__")):
        yield function.__qualname__
        yield list(getattr(function, "registry", {}).values())  # functools.singledispatch
        return
    yield from (function.__code__, function.__defaults__, function.__kwdefaults__)
    names = list(dict.fromkeys(_names(function.__code__)))
    found = [function.__globals__[name] for name in names if name in function.__globals__]
    found += _local_imports(function.__code__, function.__globals__.get("__package__"))
    for cell in function.__closure__ or ():
        try:
            found.append(cell.cell_contents)
        except ValueError:
            continue
    modules: set[str] = set()
    for value in found:  # Grows as `package.module.name` is followed.
        yield value
        if isinstance(value, types.ModuleType) and value.__name__ not in modules:
            modules.add(value.__name__)
            if not _trusted(value.__name__):
                found.extend(vars(value)[name] for name in names if name in vars(value))


def _class_parts(cls: type) -> Iterator[object]:
    yield cls.__qualname__
    if _trusted(cls.__module__):
        return
    yield from cls.__bases__
    yield from (getattr(cls, "__struct_fields__", None), getattr(cls, "__struct_defaults__", None))
    for name, value in vars(cls).items():
        if isinstance(value, enum.Enum):
            yield from (name, value.value)
        elif name.startswith(("__annotat", "__module__", "__doc__", "__firstlineno__")):
            continue
        elif name[0] + name[-1] != "__" or isinstance(value, (types.FunctionType, int, str)):
            yield from (name, value)
