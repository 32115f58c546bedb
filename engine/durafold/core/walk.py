"""Follows the names that code mentions, through functions, classes, constants and modules."""

import contextlib
import enum
import functools
import hashlib
import inspect
import types
import typing
from collections import ChainMap, UserDict, deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from durafold.core import bytecode, models
from durafold.core.origins import Origins, scope_of

_SCALARS = {type(None), type(...), bool, int, float, complex, str, bytes, range}
_MAPPINGS = (dict, types.MappingProxyType, ChainMap, UserDict)
_SEQUENCES = (list, tuple, deque, bytearray)
BY_ATTRIBUTE = {"getattr", "attrgetter", "methodcaller", "vars", "__dict__", "getmembers"}
_BY_GLOBAL = {"globals", "eval", "exec", "modules"}
BY_IMPORT = {"import_module", "__import__", "entry_points", "import_string", "resolve_name"}
_BOOKKEEPING = ("__annotat", "__module__", "__doc__", "__firstlineno__", "__slotnames__", "_abc_")


class Walk:
    """Breadth first. Each object gives its kind, the number of its parts and then those, and one
    that was met before gives its number, so that no two graphs give the same sequence."""

    def __init__(self, origins: Origins) -> None:
        self._origins = origins
        self._seen: dict[int, tuple[int, object]] = {}  # Holds each, so that its id is not reused.
        self._mentioned: set[str] = set()
        self._unfollowed: list[dict[str, object]] = []
        """The attributes that count once some code mentions them."""

    def digest(self, roots: Iterable[object]) -> str:
        words: list[str] = []
        queue = deque(roots)
        while queue:
            while queue:
                words.append(self._visit(queue.popleft(), queue))
            queue.extend(self._newly_mentioned())
        return hashlib.blake2b("\0".join(words).encode(), digest_size=16).hexdigest()

    def _visit(self, thing: object, queue: deque[object]) -> str:
        kind = type(thing)
        if kind in _SCALARS:
            return self._spell(thing)
        if kind not in (tuple, frozenset, types.CodeType):  # The compiler shares those at will.
            if (met := self._seen.get(id(thing))) is not None:
                return f"@{met[0]}"
            self._seen[id(thing)] = (len(self._seen), thing)
        parts = list(self._parts(thing))
        queue.extend(parts)
        return (
            f"{kind.__name__ if kind in (tuple, frozenset, list, set, dict) else ''}({len(parts)}"
        )

    def _spell(self, scalar: object) -> str:
        return hex(scalar) if type(scalar) is int else ascii(scalar)

    def _newly_mentioned(self) -> Iterator[object]:
        every = not BY_ATTRIBUTE.isdisjoint(self._mentioned)
        for number, attributes in enumerate(self._unfollowed):
            for name in sorted(attributes if every else self._mentioned.intersection(attributes)):
                yield number, name, attributes.pop(name)

    def _if_mentioned(self, attributes: Mapping[Any, object]) -> None:
        self._unfollowed.append({name: attributes[name] for name in _plain_names(attributes)})

    def _parts(self, thing: Any) -> Iterator[object]:
        kind = type(thing)  # Not isinstance, which would wake a lazy proxy.
        if kind is types.FunctionType:
            yield from self._function(thing)
        elif kind is types.CodeType:
            shape = thing.co_argcount, thing.co_kwonlyargcount, thing.co_varnames, thing.co_freevars
            yield from (thing.co_code, thing.co_exceptiontable, thing.co_names, shape)
            yield from thing.co_consts
        elif issubclass(kind, type):
            yield from self._class(thing)
        elif issubclass(kind, types.ModuleType):
            yield from self._module(thing)
        elif hasattr(kind, "__digest_parts__"):  # It says which of its parts count.
            yield from thing.__digest_parts__()
        elif issubclass(kind, enum.Enum):
            yield from (kind, thing._name_, thing._value_)
        elif issubclass(kind, (*_MAPPINGS, *_SEQUENCES, set, frozenset)):
            yield from self._container(thing)
        elif kind is functools.partial:
            yield from (thing.func, thing.args, thing.keywords)
        elif kind in (types.MethodType, staticmethod, classmethod):
            yield from (thing.__func__, getattr(thing, "__self__", None))
        elif kind is types.BuiltinFunctionType:
            yield from (thing.__qualname__, *self._bound(thing.__self__))
        elif kind in (types.MethodDescriptorType, types.WrapperDescriptorType):
            yield thing.__qualname__
        elif kind is property:
            yield thing.fget
        elif kind in (functools.cached_property, functools.partialmethod):
            yield from (thing.func, getattr(thing, "args", ()), getattr(thing, "keywords", {}))
        elif kind is functools.singledispatchmethod:
            yield thing.dispatcher
        elif kind.__module__ in ("typing", "types") and (origin := typing.get_origin(thing)):
            union = origin in (typing.Union, types.UnionType)
            yield from ("|" if union else getattr(origin, "__name__", ""), *typing.get_args(thing))
        elif hasattr(kind, "__struct_fields__"):
            yield kind
            yield from (getattr(thing, field, None) for field in kind.__struct_fields__)
        elif kind.__name__ == "Factory" and kind.__module__.startswith("msgspec"):
            yield thing.factory
        elif kind.__module__ == "functools" and hasattr(thing, "__wrapped__"):
            yield thing.__wrapped__
        elif models.is_model(kind):
            yield from (kind, models.contents(thing), models.hidden(thing))
        elif (settings := models.settings_of(thing)) is not None:
            yield from (kind, settings)
        else:
            yield from self._instance(thing)

    def _container(self, thing: Any) -> Iterator[object]:
        kind = type(thing)
        if kind not in (tuple, frozenset, list, set, dict):
            yield from (kind, getattr(thing, "default_factory", None))
        if issubclass(kind, _MAPPINGS):
            for key, value in list(thing.items()):
                yield from (key, value)
        elif issubclass(kind, _SEQUENCES):
            yield from list(thing)
        else:
            yield from sorted(thing, key=_order)

    def _bound(self, owner: object) -> Iterator[object]:
        """What a built-in function belongs to, such as the dict of `RATES.get`."""
        if type(owner) is not types.ModuleType or self._origins.of(vars(owner)) != "python":
            yield owner

    def _function(self, function: types.FunctionType) -> Iterator[object]:
        scope = function.__globals__
        if not self._looks_into(scope):
            yield function.__qualname__
            yield getattr(function, "__wrapped__", None)
            yield dict(getattr(function, "registry", {}))  # functools.singledispatch
            return
        codes = bytecode.with_nested(function.__code__)
        names = {name for code in codes for name in code.co_names}
        own = self._origins.of(scope) == "application"
        self._mentioned |= names if own else names - BY_ATTRIBUTE - BY_IMPORT
        outer = {name: scope[name] for name in _plain_names(names & scope.keys())}
        if own and names & _BY_GLOBAL:
            outer = {name: scope[name] for name in _plain_names(scope)}
        outer |= closure(function)
        yield from (codes[0], function.__defaults__, function.__kwdefaults__)
        yield vars(function) or None
        for name in sorted(outer.keys() - self._variables(codes, outer)):
            yield from (name, outer[name])
        # A library's are for its rare paths, and may be slow to load. So are durafold's own.
        if own and not str(scope.get("__name__")).startswith("durafold."):
            yield from bytecode.imported(codes, scope.get("__package__"))

    def _class(self, cls: type) -> Iterator[object]:
        yield cls.__qualname__
        if not self._looks_into(scope_of(cls)):
            return
        yield cls.__bases__
        for attribute in ("fields", "encode_fields", "defaults"):
            yield getattr(cls, f"__struct_{attribute}__", None)
        try:
            yield inspect.get_annotations(cls)
        except Exception:
            yield None
        members = {
            name: value
            for name, value in vars(cls).items()
            if not name.startswith(_BOOKKEEPING)
            if name[:2] != "__" or type(value) in (types.FunctionType, classmethod, int, str)
        }
        yield from self._members(cls, members)
        if models.is_model(cls):
            yield from models.rules_of(cls)

    def _module(self, module: types.ModuleType) -> Iterator[object]:
        if self._origins.of(vars(module)) != "application":
            yield module.__name__
        if self._looks_into(vars(module)):
            self._if_mentioned(vars(module))

    def _looks_into(self, scope: Mapping[str, Any]) -> bool:
        raise NotImplementedError

    def _variables(self, codes: list[types.CodeType], outer: Mapping[str, object]) -> set[str]:
        return set()

    def _members(self, cls: type, members: dict[str, object]) -> Iterator[object]:
        raise NotImplementedError

    def _instance(self, thing: object) -> Iterator[object]:
        raise NotImplementedError


def closure(function: types.FunctionType) -> dict[str, object]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It is not assigned yet.
            found[name] = cell.cell_contents
    return found


def _plain_names(names: Collection[Any]) -> list[str]:
    """Without `__file__` and its like, which tell how a module was loaded, or what pytest adds."""
    return [
        it for it in names if type(it) is str and it[:1] != "@" and not it[:2] == "__" == it[-2:]
    ]


def _order(member: object) -> str:
    """Of a set's members, the same in every process."""
    if type(member) in (frozenset, tuple):
        inner = map(_order, typing.cast(Iterable[object], member))
        return repr(sorted(inner) if type(member) is frozenset else list(inner))
    return getattr(member, "__qualname__", None) or repr(member)
