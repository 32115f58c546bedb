"""Events as `tail` shows them on a terminal of usual width."""

import re
from collections.abc import Mapping
from typing import Any

from durafold.log.entry import Entry
from durafold.words.base import Named, Words
from durafold_projections.history.text import EventLines
from durafold_projections.terminal import plain, width

_STYLE = re.compile(r"\x1b\[\d+m")
_WORD = re.compile(r" *[^ ,]+,*| *,+")
"""A line may break at a space, or after a comma, as within JSON."""


class NarrowEventLines(EventLines):
    """The date gets a line of its own, and what does not fit beside an event goes below it, whole.

    The events of a machine that has `words` are told in those, as `why` tells them.
    """

    def __init__(
        self, colour: bool, last_seq: int, columns: int, words: Mapping[str, Words]
    ) -> None:
        super().__init__(colour, last_seq)
        self._words = words
        self._columns = columns
        self._day = ""

    def measure(self, entries: list[Entry]) -> None:
        super().measure(entries)
        self._widths[1:] = min(self._widths[1], self._columns // 4), 0

    def _time(self, entry: Entry) -> str:
        return super()._time(entry)[11:19]

    def line(self, entry: Entry, data: Any, effects: bool = True) -> str:
        words = self._words.get(entry.machine)
        is_told = entry.type in words.events and not entry.upgrade if words else False
        if words and is_told and (said := words.event(Named(entry.type, bytes(entry.data)))):
            return self._wrapped(entry, self._lead(entry), [(plain(said), None)])
        return super().line(entry, data, effects)

    def joined(self, entry: Entry, parts: list[tuple[str, str | None]]) -> str:
        return self._wrapped(entry, self.head(entry), parts)

    def _wrapped(self, entry: Entry, head: str, parts: list[tuple[str, str | None]]) -> str:
        day = super()._time(entry)[:10]
        lines = [] if day == self._day else [self.paint(f"{self.indent}{day}", "dim")]
        lines.append(head)
        self._day = day
        used = _cells(lines[-1])
        margin = self.indent + " " * 10 * (self._columns >= 60)
        whole = sum(2 + _cells(text) for text, _ in parts)
        if used + whole > self._columns and len(margin) + whole - 2 <= self._columns:
            used = self._columns  # All on the next line reads better than some on each.
        for text, colour in parts:
            is_whole = colour and len(margin) + width(text) <= self._columns
            for word in [f"  {text}"] if is_whole else _WORD.findall(f"  {text}"):
                if used + _cells(word) > self._columns:
                    lines.append(margin)
                    used, word = len(margin), word.lstrip(" ")
                lines[-1] += self.paint(word, colour) if colour else word
                used += _cells(word)
        return "\n".join(lines)


def _cells(painted: str) -> int:
    return width(_STYLE.sub("", painted))
