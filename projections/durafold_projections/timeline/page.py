"""The timeline as one HTML page that needs no other file and no network.

Nothing from the log is written as HTML: it travels as compressed JSON in base64, and the scripts
put it on the page as text. The page's policy lets only those scripts run, and load nothing.

Besides the keys that its buttons name, Home and End go to the ends, Enter in the filter goes to the
nearest match, and `#123` in the address picks that event. The filter ignores case. A long value
shows its first 3,000 and last 1,000 characters. If a reducer raises, the page ends in front of that
event and says so.
"""

import base64
import hashlib
import zlib
from importlib import resources
from typing import IO

import msgspec

from durafold_projections.timeline.lanes import Lane, Mark

_SCRIPTS = ("log.js", "filter.js", "address.js", "chart.js", "panels.js", "page.js")
_BLOCK_BYTES = 1 << 20


class Page:
    """Writes as it goes, and holds one block."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._block = bytearray()
        self._encoder = msgspec.json.Encoder()
        self._script = "\n".join(map(_asset, _SCRIPTS))
        style = _asset("page.css")
        policy = (
            f"default-src 'none'; img-src data:; script-src {_hash(self._script)}; "
            f"style-src {_hash(style)}"
        )
        self._head = _asset("page.html").format(policy=policy, style=style).encode()

    def add(self, record: Lane | Mark | dict[str, str]) -> None:
        self._block += b"," if self._block else b"["
        self._encoder.encode_into(record, self._block, -1)
        if len(self._block) >= _BLOCK_BYTES:
            self._flush()

    def note(self, text: str) -> None:
        """A line above the chart."""
        self.add({"is": "note", "text": text})

    def finish(self) -> None:
        self._flush()
        self._file.write(f'<script type="module">{self._script}</script>\n'.encode())

    def _flush(self) -> None:
        self._file.write(self._head)
        self._head = b""
        if self._block:
            packed = base64.b64encode(zlib.compress(self._block + b"]", 3))
            self._file.write(b'<script type="text/plain" class="block">%s</script>\n' % packed)
            self._block.clear()


def _asset(name: str) -> str:
    return resources.files("durafold_projections.timeline").joinpath(name).read_text("utf-8")


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
