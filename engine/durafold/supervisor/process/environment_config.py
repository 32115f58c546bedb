"""The keys that say what a process is started with: `env`, `env_file`, `withhold`, `umask` and
`limits`. Each may be at the top of the config, for all, and in the table of one process.

A process never starts with another umask or other limits than these. Its start fails instead, as it
does if the guardian is too old to know them. Inherited limits are not so strict: a guardian that is
restarted by an owner with a lower hard limit has that one, and so have its children.
"""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from durafold import replace
from durafold.os.surroundings import is_above
from durafold.supervisor.config import file as config_file
from durafold.supervisor.config import values
from durafold.supervisor.config.values import Checker, Key, Mistake, Readers
from durafold.supervisor.guardian.limits import NAMES, ONLY_RAISE, UNLIMITED, Limit
from durafold.supervisor.process import environment, launch, specs
from durafold.supervisor.process.specs import Spec

_MOST_ENV_FILES = 16
_MOST_PATTERNS = 256
_MOST_NAMED = 5
_FEWEST_OPEN_FILES = 16
_LEAST_BYTES = {"stack_size": 128 << 10, "data_size": 256 << 10, "address_space": 2 << 20}
"""A smaller number was meant in KiB, as `ulimit` has it, and ends each start with SIGSEGV."""
_PATTERN = re.compile(r"!?[\w.*?-]{1,128}", re.ASCII)
_BYTES = {"b": 1} | {
    prefix + unit: base**power
    for power, prefix in enumerate("kmgt", 1)
    for unit, base in (("b", 1000), ("ib", 1024))
}
_SIZES = {name for name in NAMES if name.endswith("_size")} | {"address_space", "locked_memory"}


def _env_files(value: object) -> tuple[str, ...]:
    paths = value if isinstance(value, list) else [value]
    if len(paths) > _MOST_ENV_FILES:
        raise Mistake(f"keep to at most {_MOST_ENV_FILES} files")
    return tuple(map(values.path, paths))


def _patterns(value: object) -> tuple[str, ...]:
    """No message quotes one: it may be a whole `NAME=value`."""
    patterns: list[Any] = value if isinstance(value, list) else [value]
    if len(patterns) > _MOST_PATTERNS:
        raise Mistake(f"keep to at most {_MOST_PATTERNS} names")
    if not all(isinstance(it, str) and _PATTERN.fullmatch(it) for it in patterns):
        raise Mistake('give a list of names, with * or ? if you like: ["AWS_*", "!AWS_REGION"]')
    return tuple(patterns)


def _umask(value: object) -> int:
    if not isinstance(value, str) or not re.fullmatch("0?[0-7]{3}", value):
        raise Mistake('give three octal digits in quotes, such as "027"')
    return int(value, 8)


def _amount(name: str, value: object) -> int:
    if value == "unlimited":
        return UNLIMITED
    if name == "cpu_time":
        if (seconds := values.bound(value)) is None or seconds < 1 or seconds % 1:
            raise Mistake('give whole seconds, such as "90s" or "1h", or "unlimited"')
        return int(seconds)
    amount = value if type(value) is int else -1
    found = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]{1,9})?)\s*([a-z]+)", str(value).strip().lower())
    if name in _SIZES and found and found[2] in _BYTES:
        amount = int(float(found[1]) * _BYTES[found[2]])
    least = _FEWEST_OPEN_FILES if name == "open_files" else 0
    if 0 <= amount < _LEAST_BYTES.get(name, 0):
        raise Mistake('that is too few bytes to run in: give a size with its unit, such as "8MiB"')
    if least <= amount < 1 << 62:
        return amount
    if name in _SIZES:
        raise Mistake('give a size, such as "64MiB" or 0, or "unlimited"')
    other = "" if name == "open_files" else ', or "unlimited"'
    raise Mistake(f"give a whole number of at least {least}, without quotes{other}")


def _limit(name: str) -> Callable[[object], Limit]:
    def read(value: object) -> Limit:
        both = value if isinstance(value, dict) else {"soft": value, "hard": value}
        if is_minimum := both.keys() == {"at_least"}:
            both = {"soft": both["at_least"]}
        if not both or both.keys() - {"soft", "hard"}:
            raise Mistake("give one value, or a table with `soft`, `hard` or both, or `at_least`")
        soft, hard = (_amount(name, both[it]) if it in both else None for it in ("soft", "hard"))
        if name == "open_files" and UNLIMITED in (soft, hard):
            raise Mistake("Linux always limits open files: give a number, such as 65536")
        if soft is not None and hard is not None and is_above(soft, hard):
            raise Mistake("make `soft` no higher than `hard`")
        return soft, ONLY_RAISE if is_minimum else hard

    return read


KEYS: Readers = {
    "env": values.table,
    "env_file": _env_files,
    "withhold": _patterns,
    "umask": _umask,
    "limits": values.table,
}
_LIMITS: Readers = {name: _limit(name) for name in NAMES}
_KERNEL_NAMES = {kernel: name for name, kernel in NAMES.items()}


class _Table(NamedTuple):
    env: dict[str, str]
    files: tuple[str, ...]
    withhold: tuple[str, ...]
    umask: int | None
    limits: dict[str, Limit]


class _EnvFile(NamedTuple):
    variables: dict[str, str]
    digest: str
    mistake: environment.EnvFileError | None = None
    doubts: tuple[str, ...] = ()


def _read_env_file(path: str) -> _EnvFile:
    doubts: list[str] = []
    try:
        environment.read_file(path, doubts=doubts)  # Some mistakes show only once it is expanded.
        found = environment.read_file(path, as_written=True)
    except environment.EnvFileError as error:
        return _EnvFile({}, specs.UNREADABLE, error)
    digest = hashlib.sha256(json.dumps(found, sort_keys=True).encode()).hexdigest()
    return _EnvFile(found, digest, doubts=tuple(doubts[:_MOST_NAMED]))


class Environments:
    """Of one config. `top` and `own` have the entries of a table that `KEYS` found sound."""

    def __init__(self, checker: Checker, top: Mapping[str, Any]) -> None:
        self._checker = checker
        self._files: dict[str, _EnvFile] = {}
        self._blamed: set[Key] = set()
        self._shared = shared = self._table((), top)
        self.bounds = specs.Bounds(shared.withhold, shared.umask, shared.limits)

    def complete(self, key: Key, own: Mapping[str, Any], spec: Spec) -> Spec:
        """With an empty `own` it is for any command that is to have what all processes have."""
        shared, its = self._shared, self._table(key, own)
        digests = [self._files[path].digest for path in (*shared.files, *its.files)]
        digest = specs.UNREADABLE if specs.UNREADABLE in digests else "+".join(digests)
        return replace(
            spec,
            env={**spec.env, **its.env},
            env_file=its.files[0] if its.files else None,
            later_env_files=its.files[1:],
            env_file_digest=digest or None,
            withhold=its.withhold,
            shared_env=shared.env,
            shared_env_files=shared.files,
            shared_withhold=shared.withhold,
            umask=shared.umask if its.umask is None else its.umask,
            rlimits={**shared.limits, **its.limits},
        )

    def require_env_files(self, key: Key, spec: Spec) -> None:
        """Makes a broken one a mistake in the config, and a shared one only once."""
        for path in spec.env_files:
            place = ("env_file",) if path in self._shared.files else (*key, "env_file")
            if (mistake := self._files[path].mistake) and (*place, path) not in self._blamed:
                self._blamed.add((*place, path))
                self._checker.note(place, mistake)

    def _table(self, key: Key, own: Mapping[str, Any]) -> _Table:
        written = own.get("env_file", ())
        files = tuple(config_file.resolve_path(self._checker.file, path) for path in written)
        for path in set(files) - self._files.keys():
            self._files[path] = _read_env_file(path)
        return _Table(
            self._variables((*key, "env"), own.get("env", {})),
            files,
            own.get("withhold", ()),
            own.get("umask"),
            self._limits((*key, "limits"), own.get("limits", {})),
        )

    def _variables(self, key: Key, written: dict[str, Any]) -> dict[str, str]:
        for name in written:
            if not name or "=" in name or "\0" in name:
                shown = name.partition("=")[0]
                self._checker.note((*key, shown), "give the variable a name without '=' or NUL")
        named = {name: value for name, value in written.items() if "=" not in name}
        return self._checker.read(key, named, dict.fromkeys(named, values.word))

    def _limits(self, key: Key, written: dict[str, Any]) -> dict[str, Limit]:
        rest = {}
        for name, value in written.items():
            if meant := _KERNEL_NAMES.get(name.lower()):
                self._checker.note((*key, name), f'unknown key: did you mean "{meant}"?')
            else:
                rest[name] = value
        return self._checker.read(key, rest, _LIMITS)

    def warnings(self, named: Mapping[str, Spec], files_are_optional: bool) -> Iterator[str]:
        yield from self._about_files(named, files_are_optional)
        # Many an env file has PORT for the one process of several that does get a port.
        with_port = {path for it in named.values() if it.ports for path in it.env_files}
        yield from self._in_vain("every process", self._shared.env, self._shared.files, with_port)
        for name, spec in named.items():
            yield from self._in_vain(name, spec.env, spec.own_env_files, with_port)

    def _in_vain(
        self, who: str, env: dict[str, str], paths: tuple[str, ...], with_port: set[str]
    ) -> Iterator[str]:
        in_files = {
            name: ""
            for path in paths
            for name in self._files[path].variables
            if name != "PORT" or path not in with_port
        }
        for variable in launch.ignored(env, in_files):
            fix = ": give the process a `port` instead" if variable == "PORT" else ""
            yield f"{who}: {variable} is ignored, since durafold sets it{fix}"
        for variable, value in env.items():
            own = variable in re.findall(r"\$\{?(\w+)", value)
            if own and not launch.ignored({variable: value}, {}):
                yield (
                    f"{who}: `env` does not expand ${variable}: "
                    f"write ${{{variable}}} in an env_file, or set it in the command"
                )

    def _about_files(self, named: Mapping[str, Spec], optional: bool) -> Iterator[str]:
        users: dict[str, list[str]] = {}
        for name, spec in named.items():
            for path in dict.fromkeys(spec.env_files):
                users.setdefault(path, []).append(name)
        for path, names in users.items():
            more = len(names) - _MOST_NAMED
            who = ", ".join(names[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")
            if mistake := self._files[path].mistake:
                yield f"{who}: no start or change is possible until this is mended: {mistake}"
            elif not os.path.exists(path) and not optional:
                yield f"{who}: the env file {path} does not exist, and counts as empty"
            yield from (f"{path}: {doubt}" for doubt in self._files[path].doubts)
