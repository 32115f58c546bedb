"""What is safe to put on a terminal: text, JSON, colour, and a line of progress."""

import codecs
import contextlib
import io
import os
import re
import stat
import sys
import time
import unicodedata
from collections.abc import Callable
from typing import Any, Self, TextIO

import msgspec

_COLOURS = {"dim": 2, "red": 31, "green": 32, "yellow": 33, "blue": 34, "magenta": 35, "cyan": 36}
_JOINING = "((?<=[^\x00-\x7f])[\u200c\u200d]|(?<=\U0001f3f4)[\U000e0030-\U000e007a]{3,7}\U000e007f)"
"""Invisible, and yet part of the text: the joiners in emoji and in Persian, and a region's flag."""
_PATIENCE_SECONDS = 0.5
_REDRAW_SECONDS = 0.1


def plain(text: str) -> str:
    """`text` with its control characters spelled out, so that it can't drive a terminal."""
    if text.isprintable():
        return text
    pieces = re.split(_JOINING, text)
    return "".join(
        piece
        if index % 2 and (pieces[index - 1][-1:] or "\0").isprintable()
        else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in piece)
        for index, piece in enumerate(pieces)
    )


def terminal_output(text: str) -> str:
    """A command's output, with its lines and tabs, and nothing else that could drive a terminal."""
    lines = text.replace("\r\n", "\n").split("\n")
    return "\n".join("\t".join(map(plain, line.split("\t"))) for line in lines)


def spell_out_what_stdout_lacks() -> None:
    """In a locale that is not UTF-8. The spelling is JSON's, so that `--json` stays valid."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding.lower() != "utf-8":
        codecs.register_error("durafold", _as_json_escapes)
        sys.stdout.reconfigure(errors="durafold")


def _as_json_escapes(error: UnicodeError) -> tuple[str, int]:
    import json

    assert isinstance(error, UnicodeEncodeError)
    return json.dumps(error.object[error.start : error.end])[1:-1], error.end


def width(text: str) -> int:
    """How many of a terminal's cells plain `text` takes."""
    if text.isascii():
        return len(text)
    return sum(
        2 if unicodedata.east_asian_width(c) in "WF" else 1
        for c in text
        if unicodedata.category(c) not in ("Mn", "Me", "Cf")
    )


def padded(text: str, cells: int) -> str:
    return text + " " * (cells - width(text))


def wants_colour() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.getenv("TERM") != "dumb"


def paint(text: str, colour: str) -> str:
    return f"\x1b[{_COLOURS[colour]}m{text}\x1b[0m"


def painter(colour: bool) -> Callable[[str, str], str]:
    """`paint`, or a stand-in for it that leaves the text alone."""
    return paint if colour else lambda text, colour: text


def local_time(at: float) -> str:
    seconds, milliseconds = divmod(int(at * 1000), 1000)
    return f"{time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(seconds))}.{milliseconds:03}"


def to_json(value: Any) -> str:
    """One line, in which no character can drive a terminal."""
    text = msgspec.json.encode(value).decode()
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else _escape(c) for c in text)


def _escape(character: str) -> str:
    units = character.encode("utf-16-be").hex()
    return "".join(f"\\u{units[i : i + 4]}" for i in range(0, len(units), 4))


class Progress:
    """Call it with how many are done and of how many. Quick work, and a pipe, get no line."""

    def __init__(self, doing: str, unit: str = "events") -> None:
        self._doing, self._unit = doing, unit
        self._wanted = sys.stderr.isatty() and os.getenv("TERM") != "dumb"
        # A pipe may lead to the same terminal, through `grep` or `less`. A file does not.
        self._shares_terminal = self._wanted and not _is_file(sys.stdout)
        self._due = time.monotonic() + _PATIENCE_SECONDS
        self._width = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.clear()

    def __call__(self, done: int, total: int) -> None:
        if self._wanted and (now := time.monotonic()) >= self._due:
            self._due = now + _REDRAW_SECONDS
            share = min(100, 100 * done // max(total, 1))
            line = f"{self._doing}: {share}% ({done:,} of {total:,} {self._unit})"
            # A line that wraps can't be taken back.
            line = line[: (os.get_terminal_size(sys.stderr.fileno()).columns or 80) - 1]
            self._write(line.ljust(self._width))
            self._width = max(self._width, len(line))

    def clear(self) -> None:
        """Call it before printing. The line comes back only if the work goes quiet again."""
        if self._width:
            self._write(" " * self._width + "\r")
            self._width = 0
        self._due = time.monotonic() + _PATIENCE_SECONDS

    def make_way(self) -> None:
        """Call it before each of many lines on stdout. If they go to a file, the line stays."""
        if self._shares_terminal:
            self.clear()

    def _write(self, text: str) -> None:
        with contextlib.suppress(OSError):
            sys.stderr.write("\r" + text)
            sys.stderr.flush()


def _is_file(stream: TextIO) -> bool:
    try:
        return stat.S_ISREG(os.fstat(stream.fileno()).st_mode)
    except (OSError, ValueError):
        return False
