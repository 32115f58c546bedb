"""Captured output as lines that are safe to put on a terminal."""

import codecs
import re
from collections.abc import Sequence

from durafold.system.output import Chunk
from durafold_projections.render.text import paint, plain

_LONGEST_LINE = 1 << 16
"""In characters. A longer one is broken, so that memory stays bounded."""

_PALETTE = ("cyan", "green", "yellow", "magenta", "blue")
_STYLE = re.compile(r"\x1b\[[0-9;]*m")
_Source = tuple[str, int, str]


class Lines:
    """Joins chunks into lines, each with its process's name if `labels` is given."""

    def __init__(self, labels: Sequence[str] | None, colour: bool) -> None:
        self._labelled = labels is not None
        self._width = max(map(len, labels or ()), default=0)
        self._colour = colour
        self._prefixes: dict[str, str] = {}
        self._unfinished: dict[_Source, tuple[str, bytes]] = {}
        self._recent: set[_Source] = set()
        self._shown_early: set[_Source] = set()

    def feed(self, chunk: Chunk) -> str:
        source = chunk.name, chunk.generation, chunk.stream
        # What an earlier generation left unfinished comes first.
        ended = [s for s in self._unfinished if s[0] == chunk.name and s[1] != chunk.generation]
        before = "".join(map(self._finish, ended))
        continued = source in self._unfinished
        text, undecoded = self._unfinished.pop(source, ("", b""))
        data = undecoded + chunk.data
        decoded, used = codecs.utf_8_decode(data, "backslashreplace", False)
        *lines, rest = (text + decoded).split("\n")
        if len(rest) > _LONGEST_LINE:
            lines, rest = [*lines, rest], ""
        if rest or used < len(data):
            self._unfinished[source] = rest, data[used:]
            if lines or not continued:
                self._recent.add(source)
        if source in self._shown_early:
            self._shown_early.remove(source)
            lines = lines[1:] if lines[:1] == [""] else lines  # Only its newline was missing.
        return before + self._render(chunk.name, lines)

    def flush(self, stale_only: bool = False) -> str:
        """The unfinished lines; with `stale_only`, those that were so at the last call too."""
        due = [s for s in self._unfinished if not (stale_only and s in self._recent)]
        self._recent.clear()
        self._shown_early.update(due)
        return "".join(map(self._finish, due))

    def _finish(self, source: _Source) -> str:
        text, undecoded = self._unfinished.pop(source)
        return self._render(source[0], [text + undecoded.decode(errors="backslashreplace")])

    def _render(self, name: str, lines: list[str]) -> str:
        prefix = self._prefix(name)
        return "".join(f"{prefix}{_readable(line)}\n" for line in lines)

    def _prefix(self, name: str) -> str:
        if self._labelled and name not in self._prefixes:
            label = f"{plain(name):{self._width}} |"
            if self._colour:
                label = paint(label, _PALETTE[len(self._prefixes) % len(_PALETTE)])
            self._prefixes[name] = label + " "
        return self._prefixes.get(name, "")


def _readable(line: str) -> str:
    """Tabs stay, colours go, and other control characters are spelled out."""
    if line.isprintable():
        return line
    return "\t".join(map(plain, _STYLE.sub("", line.removesuffix("\r")).split("\t")))
