"""A config on its way to a file: its tables, what could not be carried over, and its TOML."""

import json
import re
import textwrap
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from durafold_projections.terminal import plain

_WIDTH = 100

Table = dict[str, Any]


class Note(NamedTuple):
    """It never quotes a command or the value of a variable."""

    place: str
    """In the source, such as `[program:web] exitcodes`."""
    text: str
    process: str | None = None
    """The table that it is written above."""

    def __str__(self) -> str:
        return plain(f"{self.place}: {self.text}")


@dataclass
class Draft:
    sources: list[str]
    """The files that were read, the named one first."""
    top: Table = field(default_factory=dict)
    processes: dict[str, Table] = field(default_factory=dict)
    notes: list[Note] = field(default_factory=list)

    def toml(self) -> str:
        comments: dict[str | None, list[str]] = {}
        for note in self.notes:
            comments.setdefault(note.process, []).extend(_comment(f"Not carried over: {note}"))
        heading = _comment(plain(f"Written by `durafold init` from {self.sources[0]}."))
        blocks = [heading + comments.get(None, []), _entries(self.top)]
        for name, table in self.processes.items():
            blocks.append([*comments.get(name, ()), f"[process.{_key(name)}]", *_entries(table)])
        return "\n\n".join("\n".join(block) for block in blocks if block) + "\n"


def _comment(text: str) -> list[str]:
    return textwrap.wrap(
        text, _WIDTH, initial_indent="# ", subsequent_indent="#   ", break_on_hyphens=False
    )


def _entries(table: Table) -> list[str]:
    lines = []
    for key, value in table.items():
        line = f"{key} = {_value(value)}"
        if len(line) > _WIDTH and isinstance(value, dict):
            lines += [f"{key}.{_key(name)} = {_value(item)}" for name, item in value.items()]
        else:
            lines.append(line)
    return lines


def _key(name: str) -> str:
    return name if re.fullmatch(r"[\w-]+", name, re.ASCII) else _value(name)


def _value(value: object) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{_key(k)} = {_value(v)}" for k, v in value.items()) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(_value, value)) + "]"
    if not isinstance(value, str):
        return json.dumps(value)
    if value.isprintable() and "'" not in value and re.search(r'["\\]', value):
        return f"'{value}'"
    quoted = json.dumps(value, ensure_ascii=False)
    return "".join(it if it.isprintable() else f"\\U{ord(it):08x}" for it in quoted)
