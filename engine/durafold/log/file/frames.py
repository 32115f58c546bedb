"""A frame is one or more lines of JSON objects, the last of which ends in a `check` field:

    ...,"check":"SSSSSSSSPPPPPPPPCCCCCCCC"}

S  the offset at which the frame starts, which is how far the file was synced before it
P  the CRC-32 of the file up to S, exclusive-or the file's salt
C  the CRC-32 of the file up to C itself

Since C runs over the whole file, one call checks any number of frames, which more than anything
else sets the speed of replay. S and P let a frame be checked by itself when what precedes it is
damaged, and bind it to its place and its file.
"""

import re
from collections.abc import Iterator
from zlib import crc32

FIRST_SEED = 0x64757261
"""The CRC at offset 0. Not zero, which is the CRC of nothing."""

SEAL = b'{"next":'
"""How the frame that ends a segment begins."""

LINK = 11
"""The last bytes of a frame, which give the CRC of the file up to the next."""

_MARK = b',"check":"'
_CHECK = re.compile(rb',"check":"([0-9a-f]{8})([0-9a-f]{8})([0-9a-f]{8})"\}\n')
_LINK = re.compile(rb'[0-9a-f]{8}"\}\n')
OVERHEAD = len(_MARK) + 16 + LINK - 1


def encode(body: bytes, offset: int = 0, seed: int = FIRST_SEED, salt: int = 0) -> bytes:
    """`body` ends in a JSON object that has fields. `seed` is the CRC up to `offset`."""
    return finish(b'%b,"check":"%08x%08x' % (body[:-1], offset, seed ^ salt), seed)


def finish(head: bytes, seed: int = FIRST_SEED) -> bytes:
    """`head` is a frame up to C."""
    return b'%b%08x"}\n' % (head, crc32(head, seed))


def seed_after(data: bytes) -> int:
    """The CRC of the file up to the end of the frame that `data` ends with."""
    link = data[-LINK:]
    return crc32(link, int(link[:8], 16))


def is_link(data: bytes) -> bool:
    return _LINK.fullmatch(data) is not None


def sound_length(data: bytes, seed: int = FIRST_SEED) -> int:
    """How much of `data` is whole, sound frames. `seed` is the CRC up to its start."""
    view, at = memoryview(data), len(data)
    while (at := data.rfind(_MARK, 0, at)) >= 0 and not (last := _CHECK.match(data, at)):
        pass
    if at < 0 or last is None:
        return 0
    if crc32(view[: last.start(3)], seed) == int(last[3], 16):
        return last.end()
    end = 0
    for check in _CHECK.finditer(data):
        if crc32(view[end : check.start(3)], seed) != int(check[3], 16):
            break
        end, seed = check.end(), seed_after(check[0])
    return end


def has_frame_end(data: bytes) -> bool:
    return _CHECK.search(data) is not None


def last_start(data: bytes) -> int:
    """The offset in its file of the last frame of `data`, which is sound."""
    return int(data[-LINK - 16 : -LINK - 8], 16)


def find_frame(data: bytes, salt: int) -> tuple[int, int] | None:
    """The offset and the seed that the first frame which ends in `data` claims to begin with."""
    check = _CHECK.search(data)
    return (int(check[1], 16), int(check[2], 16) ^ salt) if check else None


def split_seal(data: bytes) -> tuple[bytes, bytes | None]:
    """Sound frames as their events, and the seal if they end in one."""
    start = data.rfind(b"\n", 0, -1) + 1
    return (data[:start], data[start:]) if data.startswith(SEAL, start) else (data, None)


def sound_frames(data: bytes, offset: int, salt: int) -> Iterator[tuple[int, bytes]]:
    """Each frame in `data`, read at `offset`, that is sound by itself, with its own offset."""
    for check in _CHECK.finditer(data):
        start = int(check[1], 16) - offset
        if 0 <= start < check.start():
            crc = crc32(memoryview(data)[start : check.start(3)], int(check[2], 16) ^ salt)
            if crc == int(check[3], 16):
                yield offset + start, data[start : check.end()]
