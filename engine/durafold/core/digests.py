"""Digests of the code that some functions and classes reach, as this process imported it.

                     wide                                   narrow
    is for           cached states                          a machine's revision
    if it changes    needlessly, the log is replayed        needlessly, equal code is taken for new
    libraries        their code and versions count          only the names that are used count
    an object        counts with all its attributes         counts with those that are mentioned
    a memo           counts with its content                does not count

Bytecode differs between versions of Python, and constants between processes, as one that is read
from the environment does. So a revision is also known by a third digest, of its source files.
"""

import enum
import hashlib
import os
import sys
import types
import typing
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from durafold.core import bytecode
from durafold.core.origins import Changed, Origins, installed, read_unchanged, scope_of
from durafold.core.walk import BY_ATTRIBUTE, BY_IMPORT, Walk, closure

PYTHON = "{} {}.{}.{}".format(sys.implementation.name, *sys.version_info) + (
    " -O" * sys.flags.optimize
)
"""Equal source gives equal bytecode only where this is equal."""

_MOST_OBJECTS = 2_000_000
_PRINTABLE = {"datetime", "decimal", "fractions", "ipaddress", "re", "uuid", "zoneinfo"}
_REDUCIBLE = {"array", "collections", "operator", "string", "struct", "_struct"}


def wide(roots: Iterable[object], own: Iterable[object]) -> str:
    """`own` tell the application from its libraries. What can't be vouched for gets a digest that
    nothing else has, so that no cached state is used."""
    try:
        return _Wide(Origins(own)).digest([PYTHON, *roots])
    except Changed:
        return os.urandom(16).hex()


def narrow(roots: Iterable[object], own: Iterable[object]) -> str:
    return _Narrow(Origins(own)).digest(roots)


def reached(kind: type, roots: Iterable[object], own: Iterable[object]) -> list[Any]:
    """The objects of that class that the application's code reaches from the roots."""
    walk = _Narrow(Origins(own))
    walk.digest(roots)
    return [it for _, it in walk._seen.values() if issubclass(type(it), kind)]


def of_files(roots: Iterable[object], own: Iterable[object]) -> str:
    """Empty if there are none, or they are not as they were imported."""
    try:
        return _OfFiles(Origins(own)).digest(roots)
    except Changed:
        return ""


class _Wide(Walk):
    def __init__(self, origins: Origins) -> None:
        super().__init__(origins)
        self._classes: list[type] = []
        self._added: set[str] = set()
        self._met_a_library = False

    def _visit(self, thing: object, queue: deque[object]) -> str:
        if len(self._seen) > _MOST_OBJECTS:
            raise Changed
        return super()._visit(thing, queue)

    def _looks_into(self, scope: Mapping[str, Any]) -> bool:
        origin = self._origins.of(scope)
        self._met_a_library = self._met_a_library or origin == "library"
        # pydantic's caches and schemas differ between processes, so its version stands for it.
        package = str(scope.get("__name__")).partition(".")[0]
        return origin != "python" and package not in ("pydantic", "pydantic_core")

    def _newly_mentioned(self) -> Iterator[object]:
        yield from super()._newly_mentioned()
        if "__subclasses__" in self._mentioned:
            classes, self._classes = self._classes, []
            yield from (type.__subclasses__(it) for it in classes)
        if self._met_a_library and self._once("libraries"):
            yield installed()
        if self._mentioned & BY_IMPORT and self._once("sources"):
            yield list(self._origins.sources())

    def _once(self, what: str) -> bool:
        new = what not in self._added
        self._added.add(what)
        return new

    def _module(self, module: types.ModuleType) -> Iterator[object]:
        yield from super()._module(module)
        yield from self._native(vars(module))

    def _class(self, cls: type) -> Iterator[object]:
        yield from super()._class(cls)
        yield from self._native(scope_of(cls))

    def _native(self, scope: Mapping[str, Any]) -> Iterator[object]:
        """Compiled code can't be followed, so its file stands for it."""
        file = scope.get("__file__") or ""
        if file.endswith((".so", ".pyd")) and self._looks_into(scope) and self._once(file):
            yield hashlib.blake2b(read_unchanged(file)).digest()

    def _members(self, cls: type, members: dict[str, object]) -> Iterator[object]:
        if self._origins.of(scope_of(cls)) == "application":
            self._classes.append(cls)
        yield members

    def _instance(self, thing: object) -> Iterator[object]:
        kind = type(thing)
        yield kind
        if kind.__module__ in _PRINTABLE and not issubclass(kind, Iterator):
            yield _printed(thing)
        elif kind.__module__.startswith(("logging", "threading", "_thread", "weakref", "os")):
            return  # All of the process can be reached through these, and no rule is among it.
        elif any(it.__module__ == "durafold.core.machine" for it in kind.__mro__):
            # A Tell's target. The rest is derived from this, some of it only when first needed.
            yield {name: it for name, it in vars(thing).items() if not name.startswith("_")}
        elif (attributes := _attributes(thing)) is not None:
            yield attributes
        elif not issubclass(kind, Iterator):
            yield _reduced(thing)


class _Narrow(Walk):
    def __init__(self, origins: Origins) -> None:
        super().__init__(origins)
        self._roots = origins.roots()

    def _spell(self, scalar: object) -> str:
        """The same code may be installed in two places."""
        for root in self._roots if type(scalar) is str else ():
            scalar = str(scalar).removeprefix(root)
        return super()._spell(scalar)

    def _looks_into(self, scope: Mapping[str, Any]) -> bool:
        return self._origins.of(scope) == "application"

    def _variables(self, codes: list[types.CodeType], outer: Mapping[str, object]) -> set[str]:
        data = [name for name, it in outer.items() if not callable(it)]
        return bytecode.changed(codes[0]).intersection(data) if data else set()

    def _class(self, cls: type) -> Iterator[object]:
        yield from super()._class(cls)
        if issubclass(cls, enum.Enum) and self._looks_into(scope_of(cls)):
            yield list(cls.__members__.items())

    def _members(self, cls: type, members: dict[str, object]) -> Iterator[object]:
        """Without what Python generates, which differs between its versions."""
        is_enum = issubclass(cls, enum.Enum)
        written = {
            name: it
            for name, it in members.items()
            if self._is_written(it) and not (is_enum and name[0] == name[-1] == "_")
        }
        yield {name: it for name, it in sorted(written.items()) if name[:2] == "__"}
        self._if_mentioned(written)

    def _is_written(self, member: object) -> bool:
        function = getattr(member, "__func__", member)
        if type(function) is not types.FunctionType:
            return True
        generated = function.__code__.co_filename.startswith("<") and (
            "__file__" in function.__globals__ or "__name__" not in function.__globals__
        )
        own = self._looks_into(function.__globals__) and not generated
        own = own and not str(function.__globals__.get("__name__")).startswith("namedtuple_")
        wrapped = getattr(function, "__wrapped__", None)
        return own or (wrapped is not None and self._is_written(wrapped))

    def _instance(self, thing: object) -> Iterator[object]:
        kind = type(thing)
        if issubclass(kind, os.PathLike):
            yield os.fspath(typing.cast(os.PathLike[str], thing))
            return
        yield kind
        if kind.__module__ in _PRINTABLE and not issubclass(kind, Iterator):
            yield _printed(thing)
        elif kind.__module__ in _REDUCIBLE:
            yield _attributes(thing) or _reduced(thing)
        elif kind is types.SimpleNamespace or self._looks_into(scope_of(kind)):
            self._if_mentioned(_attributes(thing) or {})
        else:
            yield (_attributes(thing) or {}).get("__wrapped__")  # A library's decorator.


class _OfFiles(_Narrow):
    """What is defined at the top of a module counts by its name and its module's sources. Only what
    a function has made, with whatever it was given, is looked into."""

    def __init__(self, origins: Origins) -> None:
        super().__init__(origins)
        self._files: set[str] = set()

    def digest(self, roots: Iterable[object]) -> str:
        digest = hashlib.blake2b(super().digest(roots).encode(), digest_size=16)
        digest.update(b"".join(self._origins.with_imports(self._files)))
        return digest.hexdigest()

    def _file(self, scope: Mapping[str, Any]) -> str:
        if not (file := scope.get("__file__")):
            raise Changed
        self._files.add(file)
        return os.path.basename(str(file))

    def _function(self, function: types.FunctionType) -> Iterator[object]:
        if not self._looks_into(scope := function.__globals__):
            yield from super()._function(function)
            return
        code = function.__code__
        yield from (self._file(scope), code.co_qualname, code.co_firstlineno)
        if scope.get(code.co_name) is not function:
            outer = closure(function)
            yield from (function.__defaults__, function.__kwdefaults__)
            for name in sorted(outer.keys() - self._variables([code], outer)):
                yield from (name, outer[name])

    def _class(self, cls: type) -> Iterator[object]:
        scope = scope_of(cls)
        if (
            self._looks_into(scope)
            and scope.get(cls.__name__) is cls
            and "<" not in cls.__qualname__
        ):
            yield from (self._file(scope), cls.__qualname__)
        else:
            yield from super()._class(cls)

    def _module(self, module: types.ModuleType) -> Iterator[object]:
        scope = vars(module)
        yield self._file(scope) if self._looks_into(scope) else module.__name__

    def _newly_mentioned(self) -> Iterator[object]:
        self._mentioned |= BY_ATTRIBUTE  # No code is read, so any attribute may be in use.
        return super()._newly_mentioned()


def _printed(thing: object) -> object:
    """The repr of a pattern is cut short."""
    pattern = getattr(thing, "pattern", None)
    return repr(thing) if pattern is None else (pattern, getattr(thing, "flags", 0))


def _attributes(thing: object) -> dict[str, object] | None:
    """Those in its dict and its slots, without running any code of its own."""
    get: Callable[[object], Any] = object.__getstate__
    try:
        state = get(thing)
    except Exception:
        return None
    first, second = state if type(state) is tuple else (state, None)
    return None if state is None else {**(first or {}), **(second or {})}


def _reduced(thing: object) -> object:
    """The content of an object of a built-in or compiled class, as pickle would get it."""
    try:
        return type(thing).__reduce_ex__(thing, 4)
    except Exception:
        return None
