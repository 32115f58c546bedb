"""Finds where a body ends, and frames it for the next hop, piece by piece. No I/O.

`feed` returns what to pass on, and the bytes after the body, or None until it has ended.
"""

import httptools

from durafold.supervisor.proxy.program.heads import CHUNKED, END, UNTIL_CLOSE, Malformed

LAST_CHUNK = b"0\r\n\r\n"
MOST_OVERHEAD_BYTES = 16 << 10
"""Of a chunk's size and extensions, or of the trailer."""

_FRAMING = (b"transfer-encoding:", b"content-length:")
_CHUNKED_HEAD = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"


class Sized:
    __slots__ = ("_left",)

    def __init__(self, length: int) -> None:
        self._left = length

    def feed(self, data: bytes) -> tuple[bytes, bytes | None]:
        left = self._left
        if len(data) < left:
            self._left = left - len(data)
            return data, None
        return data[:left], data[left:]


class UntilClose:
    def __init__(self, in_chunks: bool) -> None:
        self._in_chunks = in_chunks
        self.ending = LAST_CHUNK if in_chunks else b""

    def feed(self, data: bytes) -> tuple[bytes, bytes | None]:
        return _chunk(data) if self._in_chunks else data, None


class Chunked:
    """Chunks are decoded and made anew, without their extensions."""

    def __init__(self, in_chunks: bool, with_trailer: bool) -> None:
        self._in_chunks = in_chunks
        self._with_trailer = with_trailer
        self._decoded = _Decoded()
        self._parser = httptools.HttpResponseParser(self._decoded)
        self._parser.feed_data(_CHUNKED_HEAD)
        self._decoded.trailer.clear()
        self._overhead = 0

    def feed(self, data: bytes) -> tuple[bytes, bytes | None]:
        decoded, start = self._decoded, 0
        # The parser does not tell where it stopped, so it is given no more than up to the next
        # place where a body can end: an empty line, which may have begun in the previous piece.
        while start < len(data) and not decoded.ended:
            if start >= len(END) or not (end := data.find(b"\n", start, len(END)) + 1):
                found = data.find(END, max(start - 2, 0))
                end = len(data) if found < 0 else found + len(END)
            self._parse(data[start:end])
            start = end
        if decoded.ended and any(it.lower().startswith(_FRAMING) for it in decoded.trailer):
            raise Malformed("the trailer has a field that says where a message ends")
        payload = b"".join(decoded.pieces)
        decoded.pieces.clear()
        if self._in_chunks:
            payload = _chunk(payload)
            if decoded.ended:
                payload += b"0\r\n%b\r\n" % b"".join(decoded.trailer if self._with_trailer else ())
        return payload, data[start:] if decoded.ended else None

    def _parse(self, data: bytes) -> None:
        before = len(self._decoded.pieces)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            raise Malformed("the chunks of the body are malformed") from None
        self._overhead = 0 if len(self._decoded.pieces) > before else self._overhead + len(data)
        if self._overhead > MOST_OVERHEAD_BYTES:
            raise Malformed(f"a chunk's head or the trailer is over {MOST_OVERHEAD_BYTES} bytes")


class _Decoded:
    """The parser's callbacks."""

    def __init__(self) -> None:
        self.pieces: list[bytes] = []
        self.trailer: list[bytes] = []
        self.ended = False
        self.on_body = self.pieces.append

    def on_header(self, name: bytes, value: bytes) -> None:
        self.trailer.append(b"%b: %b\r\n" % (name, value))

    def on_message_complete(self) -> None:
        self.ended = True


Body = Sized | UntilClose | Chunked


def of_request(length: int, in_chunks: bool = True) -> Body:
    """A trailer is dropped: it could bring back the fields that were taken out of the head."""
    return Chunked(in_chunks, with_trailer=False) if length == CHUNKED else Sized(length)


def of_response(length: int, in_chunks: bool) -> Body:
    if length == UNTIL_CLOSE:
        return UntilClose(in_chunks)
    return Chunked(in_chunks, with_trailer=True) if length == CHUNKED else Sized(length)


def _chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data) if data else b""
