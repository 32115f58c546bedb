"""Reads the tables of a config, and collects their mistakes so that all are reported at once."""

import json
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from durafold.supervisor.config.file import ConfigError
from durafold.supervisor.config.values import Mistake
from durafold.supervisor.spelling import nearest

Key = tuple[str, ...]
Readers = Mapping[str, Callable[[Any], Any]]

MOST_MISTAKES = 100

# What other supervisors call the same thing.
_SYNONYMS = {
    **dict.fromkeys(("program", "programs", "service", "services"), "process"),
    **dict.fromkeys(("depends_on", "requires", "needs"), "after"),
    **dict.fromkeys(("numprocs", "instances", "scale"), "replicas"),
    **dict.fromkeys(("health", "healthcheck", "liveness"), "live"),
    **dict.fromkeys(("cmd", "exec"), "command"),
    **dict.fromkeys(("oneshot", "one_shot", "once"), "task"),
    "readiness": "ready",
    "directory": "cwd",
    "environment": "env",
    "autorestart": "restart",
    "max_memory_restart": "memory",
    "retries": "failures",
}


def table(value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise Mistake("make it a table: `[name]` with keys below it, or `name = { key = ... }`")
    return value


class Checker:
    def __init__(self, file: str, top_keys: Collection[str]) -> None:
        self.file = file
        self.mistakes: list[str] = []
        self._top_keys = top_keys

    def note(self, key: Key, fix: object) -> None:
        parts = (part if re.fullmatch(r"[\w-]+", part) else json.dumps(part) for part in key)
        if len(self.mistakes) == MOST_MISTAKES:
            heading = f"the config has more than {MOST_MISTAKES} mistakes. The first are:"
            raise ConfigError("\n".join([heading, *self.mistakes]))
        text = f"{self.file}: {'.'.join(parts)}: {fix}"
        self.mistakes.append("".join(it if it.isprintable() else ascii(it)[1:-1] for it in text))

    def conclude(self) -> None:
        """Raises if there was a mistake."""
        if mistakes := self.mistakes:
            heading = [f"the config has {len(mistakes)} mistakes:"] if len(mistakes) > 1 else []
            raise ConfigError("\n".join(heading + mistakes))

    def read(self, key: Key, table: dict[str, Any], readers: Readers) -> dict[str, Any]:
        """The sound entries of a table."""
        sound = {}
        for name, value in table.items():
            try:
                if name not in readers:
                    raise Mistake(self._unknown(name, readers))
                sound[name] = readers[name](value)
            except Mistake as mistake:
                self.note((*key, name), mistake)
        return sound

    def _unknown(self, name: str, readers: Readers) -> str:
        if name in self._top_keys:
            return "unknown key here: move it to the top of the file, above the first table"
        if near := meant(name, readers):
            return f'unknown key: did you mean "{near}"?'
        return f"unknown key: remove it, or use one of {', '.join(readers)}"


def meant(name: str, readers: Readers) -> str | None:
    if name in readers:
        return name
    if _SYNONYMS.get(name) in readers:
        return _SYNONYMS[name]
    return nearest(name, readers)
