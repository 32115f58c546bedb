"""Checks a durafold.toml, and reports all its mistakes at once."""

import json
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from durafold.daemon import config_file
from durafold.daemon import config_values as values
from durafold.daemon.config_file import ConfigError
from durafold.daemon.config_values import Mistake
from durafold.daemon.plan import NAME_PATTERN, Config, Plan, Service, Settings
from durafold.machines.process.vocabulary import Backoff, Policy
from durafold.system import layout
from durafold.system.specs import Spec

DEFAULT_HISTORY_LIMIT = 256 << 20
MOST_PROCESSES = 2000

_Key = tuple[str, ...]
_Readers = Mapping[str, Callable[[Any], Any]]
_UNSUPPORTED = "is not supported by this version of durafold"


def _unsupported(value: object) -> None:
    raise Mistake(f"this key {_UNSUPPORTED}: remove it")


def _table(value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise Mistake("make it a table: `[name]` with keys below it, or `name = { key = ... }`")
    return value


def _policy(value: object) -> str:
    if value in ("proxied", "companion", "singleton"):
        raise Mistake(f'the policy "{value}" {_UNSUPPORTED}: use "service"')
    return values.one_of("service")(value)


_TOP: _Readers = {
    "data_dir": values.path,
    "history_limit": values.history_limit,
    "control": _table,
    "process": _table,
    **dict.fromkeys(("region", "proxy", "tier", "instance", "cgroup_root"), _unsupported),
}
_CONTROL: _Readers = {
    "path": values.path,
    "mode": values.socket_mode,
    **dict.fromkeys(("owner", "group"), _unsupported),
}
_PROCESS: _Readers = {
    "command": values.command,
    "policy": _policy,
    "restart": values.one_of("always", "on-failure", "never"),
    "cwd": values.path,
    "env": _table,
    "stop": _table,
    "backoff": _table,
    **dict.fromkeys(
        ("port", "ready", "memory", "tier", "after", "env_file", "replicas", "user", "containment"),
        _unsupported,
    ),
}
_STOP: _Readers = {"signal": values.stop_signal, "timeout": values.duration, "drain": _unsupported}
_BACKOFF: _Readers = {
    "delay": values.delay,
    "factor": values.factor,
    "max_delay": values.delay,
    "reset_after": values.duration,
    "attempts": values.count,
}
# What other supervisors call the same thing.
_SYNONYMS = {
    "program": "process",
    "programs": "process",
    "service": "process",
    "services": "process",
    "cmd": "command",
    "directory": "cwd",
    "environment": "env",
}


class _Checker:
    def __init__(self, file: str) -> None:
        self.file = file
        self.mistakes: list[str] = []

    def note(self, key: _Key, fix: object) -> None:
        parts = (part if re.fullmatch(r"[\w-]+", part) else json.dumps(part) for part in key)
        self.mistakes.append(f"{self.file}: {'.'.join(parts)}: {fix}")

    def read(self, key: _Key, table: dict[str, Any], readers: _Readers) -> dict[str, Any]:
        """The sound entries of a table."""
        sound = {}
        for name, value in table.items():
            try:
                if name not in readers:
                    raise Mistake(_unknown(name, readers))
                sound[name] = readers[name](value)
            except Mistake as mistake:
                self.note((*key, name), mistake)
        return sound

    def config(self, document: dict[str, Any], data_dir: str | None) -> Config:
        top = self.read((), document, _TOP)
        if data_dir is None:
            data_dir = top.get("data_dir", config_file.DEFAULT_DATA_DIR)
            if "://" in data_dir:
                self.note(("data_dir",), f"a URL {_UNSUPPORTED}: give a folder")
            data_dir = config_file.resolve_path(self.file, data_dir)
        control = self.read(("control",), top.get("control", {}), _CONTROL)
        settings = Settings(
            self._control_path(control.get("path"), data_dir),
            control.get("mode", Settings().control_mode),
            top.get("history_limit", DEFAULT_HISTORY_LIMIT),
        )
        tables = top.get("process", {})
        if len(tables) > MOST_PROCESSES:
            self.note(("process",), f"keep to at most {MOST_PROCESSES:,} processes")
        services = {}
        for name, table in tables.items():
            if not isinstance(table, dict):
                self.note(("process", name), "give each process its own [process.NAME] table")
            else:
                services[name] = self._service(("process", name), table)
        return Config(data_dir, Plan(settings, services))

    def _control_path(self, path: str | None, data_dir: str) -> str:
        if path is None:
            return layout.CONTROL_SOCKET
        path = config_file.resolve_path(self.file, path)
        return path.removeprefix(data_dir + os.sep)

    def _service(self, key: _Key, table: dict[str, Any]) -> Service:
        if not re.match(NAME_PATTERN, key[-1]):
            self.note(
                key, "use 1 to 64 ASCII letters, digits, '_', '.' or '-', with no '.' or '-' first"
            )
        own = self.read(key, table, _PROCESS)
        if not any(_meant(name, _PROCESS) == "command" for name in table):
            self.note((*key, "command"), 'this key is missing: add command = "python3 app.py"')
        stop = self.read((*key, "stop"), own.get("stop", {}), _STOP)
        backoff = self.read((*key, "backoff"), own.get("backoff", {}), _BACKOFF)
        delay, max_delay = backoff.get("delay", 0.0), backoff.get("max_delay")
        if max_delay is None:
            backoff["max_delay"] = max(delay, Backoff().max_delay)
        elif max_delay < delay:
            self.note((*key, "backoff", "max_delay"), "make it at least as long as delay")
        usual = Policy()
        return Service(
            Spec(
                own.get("command", []),
                config_file.resolve_path(self.file, own.get("cwd", ".")),
                self._environment((*key, "env"), own.get("env", {})),
            ),
            Policy(
                own.get("restart", usual.restart),
                stop.get("signal", usual.stop_signal),
                stop.get("timeout", usual.stop_timeout),
                Backoff(**backoff),
            ),
        )

    def _environment(self, key: _Key, table: dict[str, Any]) -> dict[str, str]:
        for name in table:
            if not name or "=" in name or "\0" in name:
                shown = name.partition("=")[0]
                self.note((*key, shown), "give the variable a name without '=' or NUL")
        named = {name: value for name, value in table.items() if "=" not in name}
        return self.read(key, named, dict.fromkeys(named, values.word))


def _supported(readers: _Readers) -> list[str]:
    return [name for name, reader in readers.items() if reader is not _unsupported]


def _meant(name: str, readers: _Readers) -> str | None:
    if name in readers:
        return name
    if _SYNONYMS.get(name) in readers:
        return _SYNONYMS[name]
    return values.nearest(name, _supported(readers))


def _unknown(name: str, readers: _Readers) -> str:
    if near := _meant(name, readers):
        return f'unknown key: did you mean "{near}"?'
    if name in _TOP:
        return "unknown key here: move it to the top of the file, above the first table"
    return f"unknown key: remove it, or use one of {', '.join(_supported(readers))}"


def load(file: str | None, data_dir: str | None = None) -> Config:
    """`data_dir`, if given, stands in for the config's."""
    file = file or config_file.NAME
    checker = _Checker(file)
    config = checker.config(config_file.parse(file, config_file.read_text(file)), data_dir)
    if mistakes := checker.mistakes:
        heading = [f"the config has {len(mistakes)} mistakes:"] if len(mistakes) > 1 else []
        raise ConfigError("\n".join(heading + mistakes))
    return config
