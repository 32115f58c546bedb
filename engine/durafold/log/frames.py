"""A frame is one line: eight hex digits of CRC-32, a space, JSON, a newline.

The CRC starts from the file's salt plus the frame's offset, so a frame is sound only in the place
where it was written.
"""

import re
from collections.abc import Iterator
from zlib import crc32

PLAIN_SALT = 0x64757261
"""For the frames that are read before any salt is known."""

SEAL = b'{"next":'
"""How the frame that ends a segment begins."""

_START = re.compile(rb'[0-9a-f]{8} \{"(?:seq|next)":')


def encode(body: bytes, salt: int = PLAIN_SALT, offset: int = 0) -> bytes:
    return b"%08x %b\n" % (crc32(body, salt + offset), body)


def scan(data: bytes, salt: int = PLAIN_SALT, offset: int = 0) -> tuple[list[bytes], int]:
    """The bodies of the sound frames that `data`, read at `offset`, begins with, and their end."""
    bodies = []
    seed = salt + offset
    lines = data.split(b"\n")
    lines.pop()
    for line in lines:
        body = line[9:]
        if b"%08x " % crc32(body, seed) != line[:9]:
            break
        bodies.append(body)
        seed += len(line) + 1
    return bodies, seed - salt


def length(body: bytes) -> int:
    """Of the frame with that body."""
    return len(body) + 10


def sound_frames(data: bytes, salt: int, offset: int) -> Iterator[tuple[int, bytes]]:
    """The offset and body of each sound frame anywhere in `data`, which was read at `offset`."""
    for match in _START.finditer(data):
        start = match.start()
        for body in scan(data[start : data.find(b"\n", start) + 1], salt, offset + start)[0]:
            yield offset + start, body
