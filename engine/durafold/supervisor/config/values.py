"""Reads the values and tables of a config, and collects their mistakes to report all at once.

Each reader returns the value, or raises `Mistake` with the fix.
No message quotes a command or the value of a variable: it may hold a secret.
"""

import json
import math
import re
import signal
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

from durafold.supervisor.config.file import MISTYPED_URL, ConfigError, is_mistyped_url
from durafold.supervisor.spelling import nearest

T = TypeVar("T", bound=str)

_NUMBER = r"\d{1,18}(?:\.\d{1,9})?"
SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86_400}
_LONGEST_DURATION = 365 * SECONDS["d"]
_BYTES = {"b": 1} | {
    prefix + unit: base**power
    for power, prefix in enumerate("kmgt", 1)
    for unit, base in (("b", 1000), ("ib", 1024))
}
_SMALLEST_HISTORY = 1 << 20
_LONGEST_PATH = 4096


class Mistake(Exception):
    pass


def _show(value: object) -> str:
    if isinstance(value, (list, dict)):
        return "a list" if isinstance(value, list) else "a table"
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= 60 else text[:57] + "..."


def one_of(*choices: T) -> Callable[[object], T]:
    def read(value: object) -> T:
        for choice in choices:
            if value == choice:
                return choice
        near = nearest(value, choices) if isinstance(value, str) else None
        guess = f" (did you mean {_show(near)}?)" if near else ""
        raise Mistake(f"use {' or '.join(map(_show, choices))}, not {_show(value)}{guess}")

    return read


def path(value: object) -> str:
    if not isinstance(value, str) or not value or "\0" in value:
        raise Mistake(f'give a path in quotes, such as "a/folder", not {_show(value)}')
    if len(value) > _LONGEST_PATH:
        raise Mistake(f"give a path of at most {_LONGEST_PATH:,} characters")
    if is_mistyped_url(value):
        raise Mistake(MISTYPED_URL)
    return value


def word(value: object) -> str:
    """An argument, or the value of a variable."""
    if type(value) is int:
        return str(value)
    if not isinstance(value, str):
        raise Mistake("put the value in quotes")
    if "\0" in value:
        raise Mistake("remove the NUL character, which no program can be given")
    return value


def command(value: object) -> list[str]:
    if isinstance(value, str) and value.strip():
        if re.match(r"[\w./-]*\xa0", value):
            raise Mistake(
                "it has a no-break space, which the shell won't split at: type a plain one"
            )
        return ["/bin/sh", "-c", word(value)]
    if isinstance(value, list) and value and value[0] != "":
        if not all(type(item) in (str, int) for item in value):
            raise Mistake("put each argument in quotes")
        return [word(item) for item in value]
    raise Mistake('give a line for /bin/sh, "python3 app.py", or a list, ["python3", "app.py"]')


def duration(value: object) -> float:
    seconds = math.nan
    if isinstance(value, (int, float)) and not isinstance(value, bool):
        seconds = float(value) if value <= _LONGEST_DURATION else math.inf
    elif isinstance(value, str):
        part = rf"({_NUMBER})\s*+(ms|s|m|h|d)\s*+"
        if re.fullmatch(rf"\s*+(?:{part})+", value):
            seconds = sum(float(n) * SECONDS[unit] for n, unit in re.findall(part, value))
    if not 0 <= seconds <= _LONGEST_DURATION:
        raise Mistake(
            f'give a duration of at most "365d", such as "500ms", "10s" or "1m30s", '
            f"not {_show(value)}"
        )
    return float(seconds)


def delay(value: object) -> float:
    if (seconds := duration(value)) < 0.001:
        raise Mistake(f'give at least "1ms", not {_show(value)}')
    return seconds


def factor(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, (int, float)) or not 1 <= value <= 100:
        raise Mistake(f"give a number from 1 to 100, not {_show(value)}")
    return float(value)


def count(value: object) -> int:
    if type(value) is not int or not 1 <= value <= 1_000_000:
        raise Mistake(f"give a whole number from 1 to 1000000, not {_show(value)}")
    return value


def bound(value: object) -> float | None:
    """A duration, or None for no end."""
    try:
        return None if value == "unlimited" else duration(value)
    except Mistake as mistake:
        raise Mistake(f'{mistake}; or use "unlimited"') from None


def flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise Mistake(f"use true or false, without quotes, not {_show(value)}")
    return value


def history_limit(value: object) -> int | None:
    if value == "unlimited":
        return None
    size = value if type(value) is int else 0
    found = re.fullmatch(rf"({_NUMBER})\s*([a-z]+)", str(value).strip().lower())
    if found and found[2] in _BYTES:
        size = int(float(found[1]) * _BYTES[found[2]])
    if not _SMALLEST_HISTORY <= size < 1 << 62:
        raise Mistake(
            f'give a size of at least "1MiB", such as "256MiB" or "2GB", or "unlimited", '
            f"not {_show(value)}"
        )
    return size


def socket_mode(value: object) -> int:
    if not isinstance(value, str) or not re.fullmatch("0?[67][0-7][0-7]", value):
        raise Mistake(
            'give octal digits in quotes that let the user read and write, such as "600" or '
            f'"660", not {_show(value)}'
        )
    return int(value, 8)


def stop_signal(value: object) -> str:
    name = "SIG" + str(value).strip().upper().removeprefix("SIG")
    for known in signal.Signals:
        if name in (known.name, f"SIG{known.value}"):
            return known.name
    raise Mistake(f'give a signal, such as "SIGTERM" or "SIGINT", not {_show(value)}')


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
