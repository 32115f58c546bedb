"""The simulator's HTTP server, on loopback: it turns requests into calls."""

import contextlib
import json
import re
import socket
import socketserver
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler
from typing import Any
from urllib.parse import parse_qsl

from durafold import Error
from durafold.kits.box.boat.faults import ROUTES
from durafold.kits.box.boat.service import Call, Rejection, Reply

BODY_BYTES = 2 << 20

_ROOT = "/api/v1"
_CONTROL = "/simulator/faults"
_PATHS = {
    route: (method, re.compile(_ROOT + path.replace("{id}", "([^/]+)")))
    for route, (method, path) in ROUTES.items()
}


class PortUnusable(Error):
    code = "port_unusable"


class Server(socketserver.ThreadingTCPServer):
    """Serves until it is closed. `serve` returns None to have the connection dropped."""

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 256

    def __init__(
        self,
        port: int,
        serve: Callable[[Call], Reply | None],
        control: Callable[[str, Call], Reply],
        clock: Callable[[], float],
    ) -> None:
        try:
            super().__init__(("127.0.0.1", port), _Exchange)
        except OSError as error:
            message = f"the simulator can't listen on 127.0.0.1:{port}: {error.strerror}"
            raise PortUnusable(message) from None
        self.serve, self.control, self.clock = serve, control, clock
        self.base_url = f"http://127.0.0.1:{self.server_address[1]}{_ROOT}"
        threading.Thread(target=self.serve_forever, name="durafold simulator", daemon=True).start()

    def close(self) -> None:
        with contextlib.suppress(OSError):  # Wakes the loop, where the system allows it.
            self.socket.shutdown(socket.SHUT_RDWR)
        self.shutdown()
        self.server_close()


class _Exchange(BaseHTTPRequestHandler):
    """HTTP/1.0, so one request a connection: to hang up is to lose just that reply."""

    server: Server
    timeout = 30

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def date_time_string(self, timestamp: float | None = None) -> str:
        return super().date_time_string(self.server.clock())

    def handle(self) -> None:
        with contextlib.suppress(OSError):  # The client has gone, as it does when it is killed.
            super().handle()

    def _exchange(self) -> None:
        try:
            reply = self._dispatch()
        except Rejection as rejection:
            reply = rejection.reply
        if reply is None:
            return
        status, body = reply
        content = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.send_header("RateLimit-Policy", "10000;w=60")
        if "retryAfterSeconds" in body:
            self.send_header("Retry-After", str(int(body["retryAfterSeconds"])))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PATCH = do_DELETE = do_PUT = _exchange

    def _dispatch(self) -> Reply | None:
        headers = {name.lower(): value for name, value in self.headers.items()}
        length = headers.get("content-length", "0")
        if "transfer-encoding" in headers or not re.fullmatch(r"[0-9]{1,12}", length):
            raise Rejection(411, "invalid_request", "A request needs a Content-Length.")
        if int(length) > BODY_BYTES:
            raise Rejection(413, "invalid_request", f"A body has up to {BODY_BYTES:,} bytes.")
        if len(body := self.rfile.read(int(length))) < int(length):
            return None
        # A web page can reach loopback too, but not under these names and without an Origin.
        local = re.fullmatch(r"(127\.0\.0\.1|localhost)(:[0-9]+)?", headers.get("host", ""))
        if not local or "origin" in headers:
            raise Rejection(403, "forbidden", "The simulator serves only programs on this machine.")
        scheme, _, account = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not account:
            raise Rejection(401, "unauthorized", "Send any API key as a Bearer token.")
        path, _, query = self.path.partition("?")
        call = Call("", account, "", body, headers, dict(parse_qsl(query)))
        if path == _ROOT + _CONTROL and self.command in ("POST", "DELETE"):
            return self.server.control(self.command, call)
        for route, (method, pattern) in _PATHS.items():
            if method == self.command and (match := pattern.fullmatch(path)):
                call.route, call.target = route, "".join(match.groups())
                return self.server.serve(call)
        raise Rejection(404, "not_found", "The simulator has no such route.")
