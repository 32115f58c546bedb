"""Which files the patterns of a `watch` mean, and what those are like at present.

A pattern is matched name by name on the way down, so no folder is entered that can't hold a match.
"""

import contextlib
import fnmatch
import functools
import os
import re
import stat
from collections.abc import Callable, Iterable
from typing import NamedTuple

from durafold import AttemptFailed
from durafold.supervisor.watch.config import has_wildcard

MOST_ENTRIES = 100_000

_IGNORED_FOLDERS = (".*", "__pycache__", "node_modules", "*.egg-info")
_IGNORED_FILES = (
    # What editors and desktops leave.
    *("*~", ".*.sw?", ".sw?", "4913", ".#*", "#*#", "*___jb_*___", "*.kate-swp", "*.crswap"),
    *("*.tmp", "*.tmp.*", "*.bak", ".goutputstream-*", ".~lock.*", ".nfs*", ".DS_Store", "._*"),
    # What a running program writes, which would restart it for ever.
    *("*.pyc", "*.pyo", "*.log", "*.log.?", "nohup.out", "*.pid", "*.rdb", "celerybeat-schedule*"),
    *("*.db", "*.sqlite", "*.sqlite3", "*-journal", "*-wal", "*-shm", ".coverage", "*.tsbuildinfo"),
)
_MARKS = ("pyvenv.cfg", "CACHEDIR.TAG")
"""A folder with one of these is a virtual environment, or a cache such as cargo's `target`."""

_Matcher = Callable[[str], object]
_Rests = frozenset[tuple[str, ...]]
"""What is left of each pattern below some folder. An empty rest means all that is there."""


@functools.cache
def _matcher(*patterns: str) -> _Matcher:
    """Brackets are text, as in `pages/[id].js`."""
    return re.compile("|".join(fnmatch.translate(it.replace("[", "[[]")) for it in patterns)).match


def _rests(patterns: Iterable[tuple[str, ...]]) -> _Rests:
    found = set()
    for rest in patterns:
        found.add(rest)
        while rest[:1] == ("**",):  # It may stand for no folder at all.
            found.add(rest := rest[1:])
    return frozenset(found)


def _below(rests: _Rests, name: str, is_ignored: _Matcher = lambda name: False) -> _Rests:
    """What is ignored counts only for a pattern that asks for its like, as "*.log" does."""
    ignored = is_ignored(name)
    return _rests(
        rest if rest[:1] in ((), ("**",)) else rest[1:]
        for rest in rests
        if not ignored or (rest and is_ignored(rest[0]))
        if not rest or _matcher(rest[0])(name)
    )


@functools.lru_cache(256)
def _last_names(rests: _Rests, among: _Matcher | None) -> _Matcher:
    """For the files in a folder, what `_below` is for its folders, in one quick match."""
    names = (rest[0] if rest else "*" for rest in rests if {*rest[1:]} <= {"**"})
    return _matcher("", *sorted(it for it in names if among is None or among(it)))


class _Scope(NamedTuple):
    wanted: _Rests
    unwanted: _Rests

    def enter(self, name: str) -> "_Scope | None":
        """That of a folder in this one, if it may hold anything."""
        wanted = _below(self.wanted, name, _matcher(*_IGNORED_FOLDERS))
        unwanted = _below(self.unwanted, name)
        return _Scope(wanted, unwanted) if wanted and () not in unwanted else None

    def takes(self, name: str) -> bool:
        """Whether a file of that name in this folder is watched."""
        wanted, is_ignored = self.wanted, _matcher(*_IGNORED_FILES)
        is_wanted = _last_names(wanted, is_ignored if is_ignored(name) else None)
        return bool(is_wanted(name)) and not _last_names(self.unwanted, None)(name)

    def names(self) -> set[str]:
        """Those that a pattern spells out."""
        return {rest[0] for rest in self.wanted if rest and not has_wildcard(rest[0])}

    def is_open(self) -> bool:
        """Whether other names than those may count."""
        return any(not rest or has_wildcard(rest[0]) for rest in self.wanted)


class Version(NamedTuple):
    inode: int
    size: int
    modified: int
    mode: int


class Survey:
    """The files at one moment."""

    def __init__(self, cwd: str, patterns: Iterable[str], data_dir: str) -> None:
        self.files: dict[str, Version] = {}
        self.touched: dict[str, float] = {}
        """When each file last changed, which unlike its time of modification can't be set."""
        self.places: dict[str, int] = {}
        """The folders, and the links to files, in which a change shows. Each with its inode."""
        self._scopes: dict[str, _Scope] = {}
        self._cwd, self._data_dir = cwd, os.stat(data_dir)
        self._seen: set[tuple[int, int, _Scope]] = set()
        self._entries = 0
        wanted: list[tuple[str, ...]] = []
        unwanted: list[tuple[str, ...]] = []
        for pattern in patterns:
            path = os.path.normpath(os.path.join(cwd, pattern.removeprefix("!")))
            (unwanted if pattern[0] == "!" else wanted).append(tuple(filter(None, path.split("/"))))
        ahead = [("/", _Scope(_rests(wanted), _rests(unwanted)))]
        while ahead:
            with contextlib.suppress(OSError):  # It has just gone, or is not ours to read.
                ahead += self._visit(*ahead.pop())

    def _visit(self, folder: str, scope: _Scope) -> list[tuple[str, _Scope]]:
        own = os.stat(folder)
        identity = own.st_dev, own.st_ino, scope
        if identity in self._seen or (scope.is_open() and os.path.samestat(own, self._data_dir)):
            return []
        self._seen.add(identity)  # Links may lead in a circle.
        self._scopes[folder] = scope
        prefix, named, inner = os.path.join(folder, ""), scope.names(), []
        # The folders far above, such as /home, are busy and are not replaced.
        matters = scope.is_open() or f"{folder}/".startswith(f"{self._cwd}/")
        for name in sorted(os.listdir(folder) if scope.is_open() else named):
            self._count()
            path = prefix + name
            try:
                found = os.lstat(path)
                if is_link := stat.S_ISLNK(found.st_mode):
                    found = os.stat(path)
            except OSError:
                matters = True
                continue
            if not stat.S_ISDIR(found.st_mode):
                matters = True
                if stat.S_ISREG(found.st_mode) and scope.takes(name):
                    self._note(path, found, is_link)
            elif (below := scope.enter(name)) and (name in named or not _is_shunned(path)):
                matters = matters or below.is_open()
                inner.append((path, below))
        if matters:
            self.places[folder] = own.st_ino
        return inner

    def _note(self, path: str, found: os.stat_result, is_link: bool) -> None:
        self.files[path] = Version(found.st_ino, found.st_size, found.st_mtime_ns, found.st_mode)
        self.touched[path] = found.st_ctime
        if is_link:
            self.places[path] = found.st_ino

    def _count(self) -> None:
        self._entries += 1
        if self._entries > MOST_ENTRIES:
            raise AttemptFailed(
                f"`watch` covers more than {MOST_ENTRIES:,} files and folders: "
                'name fewer, or leave some out with "!"'
            )

    def may_concern(self, path: str) -> bool:
        """Whether something that happened to `path` calls for another survey."""
        folder, name = os.path.split(path)
        if path in self._scopes or (scope := self._scopes.get(folder)) is None:
            return True
        return scope.takes(name) or (scope.enter(name) is not None and os.path.isdir(path))


def _is_shunned(folder: str) -> bool:
    """Whether it has a mark, or is a link that leads back up."""
    if os.path.islink(folder):
        target, above = os.path.realpath(folder), os.path.realpath(os.path.dirname(folder))
        if os.path.commonpath([target, above]) == target:
            return True
    return any(os.path.exists(os.path.join(folder, mark)) for mark in _MARKS)
