"""Text that is safe to put on a terminal."""

import codecs
import io
import os
import sys
import time
import unicodedata
from collections.abc import Callable

_COLOURS = {"dim": 2, "red": 31, "green": 32, "yellow": 33, "blue": 34, "magenta": 35, "cyan": 36}


def plain(text: str) -> str:
    """`text` with its control characters spelled out, so that it can't drive a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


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
        if not unicodedata.combining(c)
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
