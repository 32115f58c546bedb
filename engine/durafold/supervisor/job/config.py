"""The [jobs] table."""

import os
from collections.abc import Callable
from typing import Annotated, Any

from msgspec import Meta, Struct

from durafold.supervisor.config import file as config_file
from durafold.supervisor.config import values
from durafold.supervisor.config.values import Checker, Key, Mistake
from durafold.supervisor.containment.config import Limits, Tiers
from durafold.supervisor.job.job import CAPABILITIES, NAME, NAME_RULE
from durafold.supervisor.job.scopes import Scopes, contains

_MOST_SERVER_ROOTS = 1000
_MOST_ALLOWED = 1000
_MAX_STOP_TIMEOUT = 300.0
_KEEP_FOR = 7 * 86_400.0


class JobsConfig(Struct, frozen=True, omit_defaults=True):
    root: str = "workspaces"
    """By default relative to the data folder, so that the folder can be moved."""
    server_roots: dict[str, str] = {}
    capabilities: tuple[str, ...] = CAPABILITIES
    region: str | None = None
    purge: bool = False
    """Both are from elsewhere in the config, for the variables that every process gets."""
    keep_for: Annotated[float, Meta(ge=0)] | None = _KEEP_FOR
    """Seconds from the end of a job's process until it is forgotten. None is for ever."""
    max_stop_timeout: float | None = _MAX_STOP_TIMEOUT
    """From here on, what a start file may ask for."""
    tiers: dict[str, Limits] = {}
    users: tuple[str, ...] = ()
    stream_keys: tuple[str, ...] = ("*",)
    """Globs."""


def _server_roots(value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise Mistake('give each folder a name, as in server_roots = { games = "/srv/games" }')
    if len(value) > _MOST_SERVER_ROOTS:
        raise Mistake(f"keep to at most {_MOST_SERVER_ROOTS:,} folders")
    return value


def _capabilities(value: object) -> tuple[str, ...]:
    if not isinstance(value, list):
        raise Mistake('give a list, such as ["files.read", "files.list"]')
    chosen = set(map(values.one_of(*CAPABILITIES), value))
    return tuple(it for it in CAPABILITIES if it in chosen)


def _list_of(read: Callable[[object], str], example: str) -> Callable[[object], tuple[str, ...]]:
    def read_all(value: object) -> tuple[str, ...]:
        if not isinstance(value, list) or len(value) > _MOST_ALLOWED:
            raise Mistake(f"give a list of at most {_MOST_ALLOWED:,}, such as {example}")
        return tuple(sorted(set(map(read, value))))

    return read_all


def _name(value: object) -> str:
    if not isinstance(value, str) or not value.isprintable() or not 0 < len(value) <= 128:
        raise Mistake("give each 1 to 128 characters, in quotes")
    return value


def _user(value: object) -> str:
    from durafold.supervisor.process.config import PROCESS  # It imports this module.

    return str(PROCESS["user"](value))


_READERS = {
    "root": values.path,
    "server_roots": _server_roots,
    "capabilities": _capabilities,
    "keep_for": values.bound,
    "max_stop_timeout": values.bound,
    "tiers": _list_of(_name, '["small", "large"]'),
    "users": _list_of(_user, '["games", "app:staff"]'),
    "stream_keys": _list_of(_name, '["jobs.*"]'),
}


def read(checker: Checker, table: dict[str, Any], data_dir: str, tiers: Tiers) -> JobsConfig:
    own = checker.read(("jobs",), table, _READERS)

    def folder(key: Key, path: str) -> str:
        path = config_file.resolve_path(checker.file, path)
        if contains(path, data_dir) or contains(data_dir, path):
            checker.note(key, "give a folder that neither holds the data folder nor lies in it")
        return path

    root = folder(("jobs", "root"), own["root"]) if "root" in own else JobsConfig().root
    key, named, roots = ("jobs", "server_roots"), own.get("server_roots", {}), {}
    for name, path in checker.read(key, named, dict.fromkeys(named, values.path)).items():
        if not NAME.fullmatch(name):
            checker.note((*key, name), NAME_RULE)
        roots[name] = folder((*key, name), path)
    outside = {name: path for name, path in roots.items() if not contains(path, data_dir)}
    if shared := Scopes(os.path.join(data_dir, root), outside).overlap():
        fix = "give a folder that overlaps neither jobs.root nor another of these"
        checker.note((*key, shared), fix)
    limits = {name: tiers.limits(("jobs", "tiers"), name) or {} for name in own.get("tiers", ())}
    return JobsConfig(**{**own, "root": root, "server_roots": roots, "tiers": limits})
