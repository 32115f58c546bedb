"""Captured output as lines: safe to put on a terminal, or as JSON."""

import base64
import codecs
import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from durafold.supervisor.output import lines
from durafold.supervisor.output.streams import Chunk, Gap, Source
from durafold.supervisor.process.rules import family
from durafold_projections.logs.colours import readable
from durafold_projections.terminal import local_time, paint, plain

_PALETTE = ("cyan", "green", "yellow", "magenta", "blue")


class Line(NamedTuple):
    source: Source
    at: float
    """When its last byte was captured."""
    offset: int
    data: bytes


class Joiner:
    """Joins chunks into lines. A very long one is broken, so that memory stays bounded."""

    def __init__(self) -> None:
        self._unfinished: dict[Source, Line] = {}
        self._generations: dict[str, int] = {}
        self._recent: set[Source] = set()
        self._shown_early: set[Source] = set()

    def feed(self, item: Chunk | Gap, following: bool) -> Iterator[Line | Gap]:
        source = item.source
        if self._generations.get(source.name) != source.generation:
            self._generations[source.name] = source.generation
            for ended in [it for it in self._unfinished if it.name == source.name]:
                yield self._unfinished.pop(ended)
        begun = self._unfinished.pop(source, None)
        if isinstance(item, Gap):
            yield from (begun, item) if begun else (item,)
            return
        data, offset = (begun.data + item.data, begun.offset) if begun else (item.data, item.offset)
        start = 0
        for end in lines.ends(data, closed=item.last and not following):
            # The newline that was all that a line shown early still lacked is no line of its own.
            if start or source not in self._shown_early or data[:end] not in (b"\n", b"\r\n"):
                yield Line(source, item.at, offset + start, data[start:end])
            start = end
        self._shown_early.discard(source)
        if start < len(data):
            self._unfinished[source] = Line(source, item.at, offset + start, data[start:])
            if start or not begun:
                self._recent.add(source)

    def stale(self) -> Iterator[Line]:
        """The lines that were unfinished at the last call too, less half a character."""
        for source, line in list(self._unfinished.items()):
            whole = codecs.utf_8_decode(line.data, "replace", False)[1]
            if whole and source not in self._recent:
                del self._unfinished[source]
                if rest := line.data[whole:]:
                    self._unfinished[source] = line._replace(offset=line.offset + whole, data=rest)
                self._shown_early.add(source)
                yield line._replace(data=line.data[:whole])
        self._recent.clear()

    def rest(self) -> Iterator[Line]:
        while self._unfinished:
            yield self._unfinished.pop(next(iter(self._unfinished)))


class Text:
    """Each line has its process's name if `labels` is given."""

    def __init__(self, labels: Sequence[str] | None, colour: bool, timestamps: bool) -> None:
        self._labelled = labels is not None
        self._width = max(map(len, labels or ()), default=0)
        self._colour = colour
        self._timestamps = timestamps
        self._colours = {name: index for index, name in enumerate(sorted(set(labels or ())))}
        self._last: tuple[Source | None, float, str] = None, 0.0, ""

    def __call__(self, item: Line | Gap) -> str:
        if self._last[:2] != item[:2]:
            self._last = item.source, item.at, self._prefix(item.source, item.at)
        if isinstance(item, Gap):
            return f"{self._last[2]}{self._paint(f'[durafold: {describe(item)}]', 'red')}\n"
        text = item.data.removesuffix(b"\n").decode(errors="backslashreplace")
        return f"{self._last[2]}{readable(text, self._colour)}\n"

    def _paint(self, text: str, colour: str) -> str:
        return paint(text, colour) if self._colour else text

    def _prefix(self, source: Source, at: float) -> str:
        parts = []
        if self._timestamps:
            time = local_time(at)
            parts.append(self._paint(time if at else " " * len(time), "dim"))
        if self._labelled:
            index = self._colours.setdefault(source.name, len(self._colours))
            colour = _PALETTE[index % len(_PALETTE)]
            parts.append(self._paint(f"{plain(source.name):{self._width}}", colour))
            parts.append(self._paint("|", "red" if source.stream == "stderr" else colour))
        return "".join(part + " " for part in parts)


def describe(gap: Gap) -> str:
    _, generation, stream = gap.source
    if gap.unattended:
        return f"generation {generation} ended unattended, so its last output may be missing"
    if gap.size is None:
        return f"{stream} up to generation {generation} was dropped"
    return f"{gap.size:,} bytes of {stream} are missing from generation {generation}"


def as_json(item: Line | Gap) -> str:
    name, generation, stream = item.source
    record: dict[str, object] = {
        "type": "gap" if isinstance(item, Gap) else "line",
        "process": family.plain(name),
        **({"release": release} if (release := family.release_of(name)) else {}),
        "generation": generation,
        "stream": stream,
        "offset": item.offset,
    }
    if isinstance(item, Gap):
        record["bytes"] = item.size
    else:
        data = item.data.removesuffix(b"\n")
        record.update(at=item.at, text=(text := data.decode(errors="replace")))
        if data == item.data:
            record["partial"] = True
        if "\ufffd" in text:
            record["base64"] = base64.b64encode(data).decode()
    return json.dumps(record) + "\n"
