"""One client's connection, which carries one request at a time to whichever backend is in force.

    idle -> reading a head -> collecting the body -> held <-> sent -> relaying the response
         -> idle, closing or a tunnel

A body that is not collected is passed on all the while. Every request runs through this file, so
the usual path is kept free of calls and objects that it can do without.
"""

import socket
from collections.abc import Callable, Collection

from durafold.supervisor.proxy.program import answers, bodies, heads
from durafold.supervisor.proxy.program.bodies import Collector
from durafold.supervisor.proxy.program.heads import END, Malformed, Origin
from durafold.supervisor.proxy.program.loop import PIECE, Stream
from durafold.supervisor.proxy.program.router import Backend, Lane
from durafold.supervisor.proxy.program.routes import DEFAULT, NOT_SERVED, Answer
from durafold.supervisor.proxy.program.site import LINGER, Activity, Site
from durafold.supervisor.proxy.program.tunnel import Tunnel

IDEMPOTENT = frozenset((b"GET", b"HEAD", b"OPTIONS", b"TRACE", b"PUT", b"DELETE"))
MOST_REPEATS = 2
"""Of an idempotent request that may have reached a backend."""
MOST_REPEATABLE_BYTES = 2 * PIECE
MOST_RESPONSE_HEAD_BYTES = 256 << 10

_SLOWEST_READER = 8 << 10
"""Bytes a second, of one of the proxy's own answers."""
_HEAD = b"%b HTTP/1.1\r\nHost: %b%b%b\r\n\r\n"
_SWITCHED = b"\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"


class Client:
    def __init__(self, site: Site, connection: socket.socket) -> None:
        self.deadline = site.loop.now + site.settings.idle_timeout
        self.lane: Lane | None = None
        self.group: str | None = None
        self._site = site
        self._loop = site.loop
        self._origin = Origin(connection, site.settings.trusted)
        self._stream = stream = Stream(site.loop, connection, is_client=True)
        stream.on_data, stream.on_drained = self._on_data, self._on_drained
        stream.on_fault = self.abort
        self._patience = site.stall_timeout
        self._unread = b""
        self._closing = False
        # Those of the previous request, since they seldom change.
        self._host: bytes | None = None
        self._name = ""
        self._forwarded = b""
        # The request.
        self._request: heads.Request | None = None
        self._upload: bodies.Body | None = None
        self._copy: bytes | None = None
        """All of it so far that is not in the spool, for as long as it may be sent again."""
        self._collector: Collector | None = None
        """Until the body is not needed any more."""
        self._held_since = 0.0
        self._repeats = 0
        # Its response.
        self._backend: Backend | None = None
        self._upstream: Stream | None = None
        self._head = b""
        self._download: bodies.Body | None = None
        self._reusable = False
        site.connections.add(self)

    # From the client.

    def _on_data(self, data: bytes) -> None:
        if not data:
            self._on_end()
        elif self._upload:
            (self._collect if self._is_collecting() else self._pass_up)(data)
        elif self._closing:
            pass
        elif self._request or self._stream.unsent:
            self._unread += data
            self._stream.pause()
        else:
            self._begin(data)

    def _on_end(self) -> None:
        """A client that has only closed its half looks like one that has gone, until written to."""
        if self._stream.broken or self._upload or not (self._request or self._stream.unsent):
            self.close()
        else:
            self._patience = min(self._patience, LINGER)
            self.deadline = min(self.deadline, self._loop.now + LINGER)

    def _begin(self, data: bytes) -> None:
        earlier = self._unread
        if earlier or data[0] <= 13:  # Empty lines may come before a request.
            self._unread = b""
            data = (earlier + data).lstrip(b"\r\n")
        settings = self._site.settings
        head, whole, rest = data.partition(END)
        try:
            if not whole:
                heads.check_unfinished(data, len(earlier), settings.max_header_size)
                self._unread = data
                if data and not earlier:
                    self.deadline = self._loop.now + settings.header_timeout
                return
            if len(head) > settings.max_header_size:
                heads.refuse_size(data, settings.max_header_size)
            self._request = request = heads.read_request(head)
            host = request.host
            if host != self._host:
                self._name, self._host = heads.host_name(host), host
                self._forwarded = self._origin.fields(host)
            claimed = request.forwarded
            forwarded = self._origin.fields(host, claimed) if claimed else self._forwarded
            if request.underscored and not self._origin.is_trusted():
                heads.drop_underscored(request)
            self._held_since, self._repeats = 0.0, 0
            if not request.length:
                piece, self._unread = b"", rest
            elif settings.collect_bodies and request.length <= settings.max_collected_body:
                self._begin_collecting(request, forwarded, rest)
                return
            else:
                upload = bodies.of_request(request.length)
                piece, after = upload.feed(rest)
                self._upload, self._unread = (upload, b"") if after is None else (None, after)
        except Malformed as error:
            self.refuse(error.status, error.reason)
            return
        self._copy = _HEAD % (request.line, host, request.fields, forwarded) + piece
        self.dispatch()

    def _begin_collecting(self, request: heads.Request, forwarded: bytes, data: bytes) -> None:
        self._upload = bodies.of_request(request.length, in_chunks=False)
        self._collector = collector = Collector(self._site, request, forwarded)
        is_waiting = request.expects and heads.take_expectation(request)
        self._collect(data)
        # Nobody is made to send a body for which there is no route.
        if collector is self._collector and (lane := self._find_lane()):
            collector.follow(lane)
            if is_waiting:
                self._stream.send(heads.CONTINUE)

    def _collect(self, data: bytes) -> None:
        request, collector = self._request, self._collector
        assert request and collector and self._upload
        try:
            piece, rest = self._upload.feed(data)
            if collector.take(piece, is_last=rest is not None):
                self.deadline = self._loop.now + self._patience
                return
        except Malformed as error:
            self.refuse(error.status, error.reason)
            return
        if rest is None:  # The disk takes no more, so the rest follows what has been collected.
            self._stream.pause()
        else:
            self._upload, self._unread = None, rest
        collector.is_over = True
        head = _HEAD % (request.line, request.host, request.fields, collector.forwarded)
        self._copy = head if collector.spool else head + piece
        self.dispatch(collector.kept_for())

    def _pass_up(self, data: bytes) -> None:
        assert self._upload and self._request
        try:
            piece, rest = self._upload.feed(data)
        except Malformed as error:
            self.refuse(error.status, error.reason)
            return
        if rest is not None:
            self._upload, self._unread = None, rest
        upstream = self._upstream
        if self._copy is not None:
            self._copy += piece
            if len(self._copy) > MOST_REPEATABLE_BYTES:
                if upstream and upstream.wrote:
                    self._copy = None
                else:
                    self._stream.pause()
        if upstream:
            if piece:
                upstream.send(piece)
            self.deadline = self._loop.now + self._patience
            if upstream.unsent:
                self._stream.pause()

    # To a backend.

    def dispatch(self, lane: Lane | None = None) -> None:
        """Sends the request by that lane or the one that is in force now, or holds it."""
        request, copy, now = self._request, self._copy, self._loop.now
        assert request and copy
        if lane is None:
            router = self._site.router
            if router.paths:
                lane = router.find(self._name, request.line)
            else:
                lane = router.lanes.get(self._name) or router.lanes.get(DEFAULT)
        self.lane = lane
        if lane is None or (route := lane.route).answer:
            self._find_lane()
            return
        while backend := lane.choose(now):
            idle = None if self._repeats else backend.reuse(request.method not in IDEMPOTENT)
            if upstream := idle or backend.connect():
                upstream.send(copy)
                if upstream.broken:
                    upstream.close()
                    if not idle:
                        backend.shun()
                    continue
                self._backend, self._upstream, self.group = backend, upstream, route.group
                upstream.on_data, upstream.on_fault = self._on_response, self.abort
                self.deadline = now + self._patience
                if self._collector and self._collector.spool:
                    upstream.on_drained = self._on_uploaded
                    self._collector.spool.rewind()
                    self._on_uploaded()
                elif self._upload:
                    upstream.on_drained = self._on_uploaded
                    (self._stream.pause if upstream.unsent else self._stream.resume)()
                return
        self._held_since = self._held_since or now
        patience = self._site.settings.wait_timeout if route.patience is None else route.patience
        deadline = self._held_since + patience
        self.deadline = min(deadline, self.deadline) if self._stream.ended else deadline
        if deadline <= now:
            self.time_out()
        else:
            self._site.router.hold(lane, self)

    def _find_lane(self) -> Lane | None:
        """None if the request has been answered for want of one."""
        assert self._request
        self.lane = lane = self._site.router.find(self._name, self._request.line)
        if lane is None:
            self.refuse(404, NOT_SERVED)
        elif answer := lane.route.answer:
            self._answer(answer)
        return self.lane

    def _on_uploaded(self) -> None:
        request, upstream = self._request, self._upstream
        assert request and upstream
        self.deadline = self._loop.now + self._patience
        if self._collector and self._collector.spool:
            try:
                if not self._collector.spool.pour(upstream):
                    return
            except OSError:
                self.refuse(500, "the request's body could not be read back from the disk")
                return
            if self._upload or request.method not in IDEMPOTENT:
                self._drop_body()
        if upstream.wrote:
            self._stream.resume()

    def _drop_body(self) -> None:
        if self._collector and self._collector.spool:
            self._collector.spool.close()
        self._collector = self._copy = None

    def _is_collecting(self) -> bool:
        return self._collector is not None and not self._collector.is_over

    def _on_backend_end(self, upstream: Stream) -> None:
        assert self._request and self._backend
        if isinstance(self._download, bodies.UntilClose) and not upstream.broken:
            self._stream.send(self._download.ending)
            self._reusable = False
            self._finish(upstream)
            return
        if self._copy is None or self._download:
            repeat = False
        elif upstream.wrote:
            self._repeats += 1
            repeat = self._request.method in IDEMPOTENT and self._repeats <= MOST_REPEATS
        else:
            self._backend.shun()
            repeat = True
        if repeat:
            self._let_go()
            self.dispatch()
        else:
            self.refuse(502, "the application closed the connection without a whole answer")

    # From the backend.

    def _on_response(self, data: bytes) -> None:
        request, upstream = self._request, self._upstream
        assert request and upstream
        if not data:
            self._on_backend_end(upstream)
            return
        try:
            if self._download:
                piece, rest = self._download.feed(data)
            else:
                piece, rest = self._open_response(request, upstream, data)
        except Malformed as error:
            self.refuse(502, f"the application's answer was refused: {error.reason}")
            return
        stream = self._stream
        if self._upstream is None:  # It has become a tunnel.
            return
        if piece:
            stream.send(piece)
        if stream.broken:
            self.close()
        elif rest is not None:
            if rest:
                self._reusable = False
            self._finish(upstream)
        else:
            self.deadline = self._loop.now + self._patience
            if stream.unsent:
                upstream.pause()

    def _open_response(
        self, request: heads.Request, upstream: Stream, data: bytes
    ) -> tuple[bytes, bytes | None]:
        """Like a body's `feed`, until the final head has been read."""
        self._copy = None
        if self._head:
            data, self._head = self._head + data, b""
        while True:
            head, whole, data = data.partition(END)
            if not whole or len(head) > MOST_RESPONSE_HEAD_BYTES:
                heads.check_unfinished_response(head, MOST_RESPONSE_HEAD_BYTES)
                self._head = head
                return b"", None
            response = heads.read_response(head, request.method)
            if response.status >= 200:
                break
            if response.status == 101:
                self._switch(request, upstream, response.head + _SWITCHED + data)
                return b"", None
            if request.modern:
                self._stream.send(response.head + END)
        length, head = response.length, response.head
        self._reusable = response.keep_alive
        if length < 0 and request.modern:
            head += b"\r\nTransfer-Encoding: chunked"
        # The rest of an upload that was answered early may never come.
        if not request.keep_alive or self._upload or (length < 0 and not request.modern):
            request.keep_alive = False
            head += b"\r\nConnection: close"
        elif not request.modern:
            head += b"\r\nConnection: keep-alive"
        if length == len(data):
            return b"%b\r\n\r\n%b" % (head, data), b""
        download = bodies.of_response(length, in_chunks=request.modern)
        piece, rest = download.feed(data)
        self._download = download
        return b"%b\r\n\r\n%b" % (head, piece), rest

    def _switch(self, request: heads.Request, upstream: Stream, answer: bytes) -> None:
        if not request.websocket:
            raise Malformed("it switches protocols unasked")
        self._stream.send(answer)
        if self._unread:
            upstream.send(self._unread)
        self._site.connections.discard(self)
        Tunnel(self._site, self._stream, upstream, self.lane, self.group)
        self._upstream = None

    def _finish(self, upstream: Stream) -> None:
        request, backend, lane = self._request, self._backend, self.lane
        assert request and backend and lane
        if self._reusable and not (self._upload or upstream.unsent or upstream.broken):
            backend.keep(upstream)
        else:
            upstream.close()
        if self._collector:
            self._drop_body()
        lane.used_at = self._loop.now
        self._request = self._upload = self._upstream = self._download = None
        self.lane = self.group = None
        self._closing = not request.keep_alive
        if self._stream.unsent:
            self.deadline = self._loop.now + self._patience
        else:
            self._next()

    def _on_drained(self) -> None:
        if self._stream.broken:
            self.close()
        elif self._upstream:
            self.deadline = self._loop.now + self._patience
            self._upstream.resume()
        elif not self._request:
            self._next()

    def _next(self) -> None:
        """The last answer is with the kernel."""
        stream = self._stream
        if stream.paused:
            stream.resume()
        if self._closing:
            # Closing with something unread would reset the connection, and might lose the answer.
            stream.end()
            self.deadline = self._loop.now + LINGER
        else:
            self.deadline = self._loop.now + self._site.settings.idle_timeout
            if self._unread:
                data, self._unread = self._unread, b""
                self._begin(data)
            elif self._site.on_idle:
                self._site.on_idle(self)
        if self._stream.ended and not (self._request or stream.unsent):
            self.close()

    # The ways in which it ends early.

    def refuse(self, status: int, message: str) -> None:
        self._answer(Answer(status, message))

    def _answer(self, answer: Answer) -> None:
        """Answers in the backend's place, unless its answer has begun, and closes."""
        if self._download:
            self.abort()
            return
        head, body = answers.write(answer)
        self._send_own(head, b"" if self._request and self._request.method == b"HEAD" else body)

    def _send_own(self, head: bytes, body: bytes) -> None:
        self._let_go()
        self._drop_body()
        self._request = self._upload = None
        self._unread, self._closing = b"", True
        self._stream.send(head + body)
        self.deadline = self._loop.now + LINGER + len(body) / _SLOWEST_READER
        if not self._stream.unsent:
            self._next()

    def time_out(self) -> None:
        if self._is_collecting() or (self._upstream and self._upload and not self._upstream.unsent):
            self.refuse(408, "the rest of the request's body did not come in time")
        elif self._upstream:
            self.refuse(504, "the application did not answer in time")
        elif self._request:
            self.refuse(503, "the application was not ready in time")
        elif self._stream.unsent:
            self.abort()
        elif self._unread and not self._closing:
            self.refuse(408, "the request's head did not come in time")
        else:
            self.close()

    def cut(self) -> None:
        self.refuse(503, "the application was stopped before it answered")

    def abort(self) -> None:
        # Only where nothing else marks the end: a reset may discard what has yet to be delivered.
        if self._request and not self._request.modern:
            self._stream.reset()
        self.close()

    def close(self) -> None:
        self._let_go()
        self._drop_body()
        self._site.connections.discard(self)
        self._stream.close()

    def _let_go(self) -> None:
        if self._upstream:
            self._upstream.close()
        if self.lane:
            self.lane.held.pop(self, None)
            self.lane.used_at = self._loop.now
        self._upstream = self._download = self.lane = self.group = None
        self._head = b""

    # For the server.

    def activity(self) -> Activity:
        if self._upstream or self._is_collecting() or self._stream.unsent:
            return "requests"
        return "waiting" if self._request else "closing" if self._closing else "idle"

    def awaits(self, backend: str, last_of: Collection[str]) -> bool:
        if self._upstream:
            return self._backend is not None and self._backend.address == backend
        return self._keep(lambda it: it.keep_for_backend(backend, last_of))

    def holds_up(self, group: str) -> bool:
        return self.group == group or self._keep(lambda it: it.keep_for_group(group))

    def _keep(self, is_kept: Callable[[Collector], bool]) -> bool:
        """The body may have ended between the loss of its route and the owner's question."""
        collector = self._collector
        if collector is None or self._upstream or not is_kept(collector):
            return False
        if collector.is_over and self.lane:
            self.lane.held.pop(self, None)
            self.dispatch(collector.kept_for())
        return True

    def between_requests(self) -> socket.socket | None:
        stream = self._stream
        busy = self._request or self._unread or self._closing or stream.ended or stream.unsent
        return None if busy or self not in self._site.connections else stream.socket
