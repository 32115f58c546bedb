"""Finds where a body ends, frames it for the next hop, and collects a request's body.

Each `feed` returns what to pass on, and the bytes after the body, or None until it has ended.
"""

from collections.abc import Collection

import httptools

from durafold.supervisor.proxy.program import heads
from durafold.supervisor.proxy.program.heads import CHUNKED, END, UNTIL_CLOSE, Malformed
from durafold.supervisor.proxy.program.router import Backend, Lane
from durafold.supervisor.proxy.program.routes import Route, is_shared
from durafold.supervisor.proxy.program.site import Site
from durafold.supervisor.proxy.program.spool import DiskFailed, OverBudget, Spool

LAST_CHUNK = b"0\r\n\r\n"
MOST_OVERHEAD_BYTES = 16 << 10
"""Of a chunk's size and extensions, or of the trailer."""

_FRAMING = (b"transfer-encoding:", b"content-length:")
_CHUNKED_HEAD = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"

_KEPT_FOR = 5.0
"""Once the owner has not asked for this long, the backend's address may be another program's."""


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


class Collector:
    """A request's body from its first byte to its last, while no backend has heard of the request.

    Its backend is chosen when it is whole, so a deploy or a restart need not wait for it. But a
    backend that is being stopped with none to follow it does wait, and then gets the request
    though its route has gone.
    """

    def __init__(self, site: Site, request: heads.Request, forwarded: bytes) -> None:
        self.forwarded = forwarded
        self.is_over = False
        self.spool: Spool | None = None
        """None if the whole body has come in one piece, as most do."""
        self._site = site
        self._request = request
        self._lane: Lane | None = None
        self._route: Route | None = None
        """The last one of its lane that had a backend."""
        self._kept_until = 0.0

    def follow(self, lane: Lane) -> None:
        self._lane = lane
        if lane.route.backends and self._site.loop.now > self._kept_until:
            self._route = lane.route

    def keep_for_backend(self, address: str, last_of: Collection[str]) -> bool:
        """Asked of the last backends of those routes. The first to ask gets the request."""
        lane, now = self._lane, self._site.loop.now
        if lane is None or lane.name not in last_of or self._route is None:
            return False
        if now > self._kept_until:
            self._route = Route((address,), lane.route.group)
        return self._keep(self._route.backends == (address,))

    def keep_for_group(self, group: str) -> bool:
        """A release that drains has been followed by another. An instance that drains has not."""
        is_instance = self._lane is not None and not is_shared(self._lane.name)
        return self._keep(is_instance and self._route is not None and self._route.group == group)

    def _keep(self, is_meant: bool) -> bool:
        if is_meant:
            self._kept_until = self._site.loop.now + _KEPT_FOR
        return is_meant

    def kept_for(self) -> Lane | None:
        """A lane to the backend that is waiting for this request, if one is."""
        loop = self._site.loop
        if loop.now > self._kept_until or not (self._lane and self._route):
            return None
        lane = Lane(self._lane.name, loop.now)
        lane.route, lane.backends = self._route, [Backend(loop, self._route.backends[0])]
        lane.backends[0].retire()
        return lane

    def take(self, piece: bytes, is_last: bool) -> bool:
        """Whether to go on collecting. Raises `Malformed` if the request is to be refused."""
        request, spool, most = self._request, self.spool, self._site.settings.max_collected_body
        size = len(piece) + (spool.size if spool else 0)
        if size > most:
            raise Malformed(f"a body of over {most} bytes must come with a Content-Length", 413)
        if is_last:
            if spool:
                spool.add_last(piece)
            if request.length == CHUNKED:
                heads.give_length(request, size)
            return False
        if self._lane:
            self.follow(self._lane)
        if not piece:
            return True
        spool = self.spool = spool or Spool(self._site.budget, request.length)
        try:
            spool.add(piece)
        except OverBudget:
            # To stream it instead would let enough slow clients tie up the backend after all.
            raise Malformed("too many uploads are under way: try again later", 503) from None
        except DiskFailed:
            if request.length == CHUNKED:
                reason = "there is no room on the disk for a body without a Content-Length"
                raise Malformed(reason, 507) from None
            spool.add_last(piece)
            return False
        return True
