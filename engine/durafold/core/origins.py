"""Where code comes from: Python itself, an installed library or the application, and its files."""

import functools
import hashlib
import os
import re
import sys
import time
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

Origin = Literal["python", "library", "application"]

_IMPORTED_AT = time.time_ns()
_INSTALLED = ("site-packages", "dist-packages")
_LIBRARIES = ("durafold", "pydantic", "pydantic_core")
"""Wherever they are, as after `pip install --target`."""
_IMPORT = re.compile(
    rb"(?m)(?:^|[;:])[ \t]*(?:from[ \t]+([\w.]+)[ \t]+)?"
    rb"import\b[ \t]*(\([^)]*\)|(?:\\\s+|[^\n;#])*)"
)
_STANDARD = os.path.dirname(os.__file__ or sys.prefix)


class Changed(Exception):
    """A file is missing, or newer than this process, so it does not tell what was imported."""


class Origins:
    """`own` are the functions and classes of one machine. Their packages are the application even
    where they are installed, and so is whatever else is not."""

    def __init__(self, own: Iterable[object]) -> None:
        scopes = [scope_of(it) for it in own]
        self._homes = {_package(it): it for it in scopes if not _is_python(it)}
        self._known: dict[int, Origin] = {}

    def of(self, scope: Mapping[str, Any]) -> Origin:
        """Of the module that has these globals."""
        if (found := self._known.get(id(scope))) is None:
            package, file = _package(scope), scope.get("__file__") or ""
            if _is_python(scope):
                found = "python"
            elif package in self._homes:
                found = "application"
            elif package in _LIBRARIES or any(it in file for it in _INSTALLED):
                found = "library"
            else:
                found = "application"
            if "__spec__" in scope:  # Others are made for the question, and their ids are reused.
                self._known[id(scope)] = found
        return found

    def roots(self) -> list[str]:
        """The folders that the application's packages are in."""
        found = []
        for scope in self._homes.values():
            if file := scope.get("__file__"):
                depth = (scope.get("__package__") or "").split(".")
                parts = os.path.abspath(file).split(os.sep)[: -1 - len(list(filter(None, depth)))]
                found.append(os.sep.join(parts))
        return [it for it in dict.fromkeys(found) if it]

    def with_imports(self, start: Iterable[str]) -> list[bytes]:
        """A digest of each of these files, and of all the application's that they may import."""
        roots, homes = tuple(self.roots()), frozenset(self._homes)
        others = tuple(
            it
            for it in map(os.path.abspath, sys.path)
            if not (it.startswith(_STANDARD) or any(word in it for word in _INSTALLED))
        )
        files = list(seen := {os.path.abspath(it) for it in start})
        for file in files:
            files += (new := _imported_files(file, homes, roots, others) - seen)
            seen |= new
            _require_unchanged(file)  # A module may have been loaded again since it was read.
        return sorted(_source(it)[0] for it in files)

    def sources(self) -> Iterator[bytes]:
        """A digest of each module that the application could import, whether or not it has."""
        for root in self.roots():
            installed = any(it in root for it in _INSTALLED)
            for folder, folders, files in os.walk(root):
                folders[:] = sorted(
                    it
                    for it in folders
                    if it.isidentifier() and it != "__pycache__"
                    if not os.path.exists(os.path.join(folder, it, "pyvenv.cfg"))
                    if it in self._homes or not (installed and folder == root)
                )
                for file in sorted(it for it in files if it.endswith(".py")):
                    yield file.encode(errors="replace")
                    yield hashlib.blake2b(read_unchanged(os.path.join(folder, file))).digest()


def _is_built_in(module: list[str]) -> bool:
    return module[1:2] in (["kits"], ["supervisor"])


@functools.cache
def _imported_files(
    file: str, homes: frozenset[str], roots: tuple[str, ...], others: tuple[str, ...]
) -> set[str]:
    found: set[str] = set()
    for name in _source(file)[1]:
        parts = name.lstrip(".").split(".")
        if level := len(name) - len(name.lstrip(".")):
            folders: Iterable[str] = [os.path.normpath(file + "/.." * level)]
        elif parts[0] == "durafold":  # Only a built-in machine has rules there.
            folders = roots if "durafold" in homes and _is_built_in(parts) else ()
        else:
            folders = roots if parts[0] in homes else (*roots, *others)
        found.update(next(filter(None, (_files_of(it, *parts) for it in folders)), ()))
    return found


@functools.cache
def _files_of(folder: str, *parts: str) -> tuple[str, ...]:
    """Of a module and its packages. The last part may be a name within the module."""
    path = os.path.join(folder, *parts)
    own = tuple(filter(os.path.isfile, (path + ".py", path + "/__init__.py")))
    return own + (_files_of(folder, *parts[:-1]) if len(parts) > 1 else ())


@functools.cache
def _source(file: str) -> tuple[bytes, list[str]]:
    """Its digest, and each name that it may import. One too many does no harm."""
    content, names = read_unchanged(file), []
    for module, imported in _IMPORT.findall(content):
        prefix = module + b"." if module.strip(b".") else module
        names += [prefix + it for it in re.findall(rb"[\w.]+|\*", imported)]
    return hashlib.blake2b(content).digest(), [it.decode() for it in dict.fromkeys(names)]


def scope_of(thing: object) -> Mapping[str, Any]:
    """The globals of the module that a function or class is from."""
    while not isinstance(thing, (type, types.FunctionType)):
        thing = getattr(thing, "func", None) or getattr(thing, "__func__", None) or type(thing)
    if isinstance(thing, types.FunctionType):
        return thing.__globals__
    name = str(thing.__module__)
    return getattr(sys.modules.get(name), "__dict__", None) or {"__name__": name}


def _package(scope: Mapping[str, Any]) -> str:
    """A module that is run with `python -m` is of its package all the same."""
    return str(scope.get("__package__") or scope.get("__name__")).partition(".")[0]


def _is_python(scope: Mapping[str, Any]) -> bool:
    """msgspec and the classes that machines build on count as Python: they hold no rule."""
    package, file = _package(scope), scope.get("__file__")
    if package in sys.stdlib_module_names:  # An application may have a `calendar` of its own.
        return not file or file.startswith((_STANDARD, sys.base_exec_prefix + "/lib"))
    return package == "msgspec" or str(scope.get("__name__")).startswith("durafold.core.")


def installed() -> list[str]:
    """The names and versions of the distributions that can be imported."""
    found = []
    for folder in sys.path:
        if any(it in folder for it in _INSTALLED) and os.path.isdir(folder):
            for entry in os.scandir(folder):
                if entry.name.endswith((".dist-info", ".egg-info")):
                    _require_unchanged(entry.path)
                    found.append(entry.name)
    return sorted(found)


def read_unchanged(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            content = file.read()
    except OSError:
        raise Changed from None
    _require_unchanged(path)
    return content


def _require_unchanged(path: str) -> None:
    """By the time of its last change of any kind, which a copy or an archive can't set back."""
    try:
        if os.stat(path).st_ctime_ns <= _IMPORTED_AT:
            return
    except OSError:
        pass
    raise Changed
