"""A stand-in for Boat with faults that can be switched on and off, and its HTTP server."""

import contextlib
import copy
import dataclasses
import json
import re
import socket
import socketserver
import threading
import time
from collections import deque
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler
from typing import Any, Self
from urllib.parse import parse_qsl

from durafold import Error, UsageError, WaitTimeout
from durafold.kits.box.boat.faults import REFUSALS, ROUTES, Fault
from durafold.kits.box.boat.service import Call, Rejection, Reply, Sandbox, Service, fields_of

CALLS_KEPT = 10_000

_FATES = {"cancelled": "cancelled", "error": "error", "never_ready": "provisioning"}

BODY_BYTES = 2 << 20

_ROOT = "/api/v1"
_CONTROL = "/simulator/faults"
_PATHS = {
    route: (method, re.compile(_ROOT + path.replace("{id}", "([^/]+)")))
    for route, (method, path) in ROUTES.items()
}


class Simulator:
    """A stand-in for Boat on 127.0.0.1, served from threads for the length of a `with` block.

    Any API key is an account of its own. Boxes are records in memory, and no command is ever run.
    Starting, stopping and deleting a box each take `delay` seconds. With `organization`, all the
    accounts are members of one, which pays for their boxes and by default shares them.

    It turns away requests from web pages, and remembers the last 10,000 calls. It leaves out start
    limits, wallets, labels, files, saved snapshots and detached commands.
    """

    api_key = "boat_simulated"

    def __init__(
        self,
        *,
        port: int = 0,
        delay: float = 0.0,
        trial: bool = False,
        page_size: int = 200,
        organization: bool = False,
    ) -> None:
        if type(port) is not int or not 0 <= port <= 65535:
            raise UsageError(f"a port is from 0 to 65535, not {port!r}")
        if type(page_size) is not int or page_size < 1:
            raise UsageError(f"page_size must be 1 or more, not {page_size!r}")
        self._port = port
        self._ahead = 0.0
        self._service = Service(self._now, _seconds("delay", delay), trial, page_size, organization)
        self._changed = threading.Condition()
        self._faults: list[Fault] = []
        self._calls: deque[Call] = deque(maxlen=CALLS_KEPT)
        self._healings = 0
        self._accounts: dict[str, str | None] = {}
        self._server: Server | None = None

    def __enter__(self) -> Self:
        self._server = Server(self._port, self._serve, self._control, self._now)
        return self

    def __exit__(self, *_: object) -> None:
        server, self._server = self._server, None
        if server is not None:
            self.heal()
            server.close()

    @property
    def base_url(self) -> str:
        if self._server is None:
            raise UsageError("the simulator serves only inside its `with` block")
        return self._server.base_url

    def fail(
        self,
        route: str,
        kind: str,
        times: int | None = 1,
        *,
        retry_after: float | None = None,
        message: str | None = None,
    ) -> None:
        """Strike that many requests (None: all) to `route`, once its earlier faults are spent."""
        fault = Fault(route, kind, times, retry_after, message)
        with self._changed:
            self._faults.append(fault)

    def heal(self, route: str | None = None) -> None:
        """Switch off the faults of one route, or of all, and send the replies that are held."""
        with self._changed:
            self._faults = [it for it in self._faults if route not in (None, it.route)]
            if route in (None, "stop"):
                self._service.mend_stops()
            self._healings += 1
            self._changed.notify_all()

    def advance(self, seconds: float) -> None:
        """Move the service's clock on, so that TTLs, idempotency keys and disks expire."""
        with self._changed:
            self._ahead += _seconds("the time to skip", seconds)

    def add_box(self, name: str, state: str = "ready", api_key: str = api_key) -> str:
        """Make a box behind the client's back. Returns its id."""
        with self._changed:
            return self._service.add(api_key, name, None, False, state).id

    def set_state(self, box_id: str, state: str | None) -> None:
        """Put a box in one of Boat's states behind the client's back. None removes it."""
        with self._changed:
            if (it := self._service.sandboxes.get(box_id)) is None:
                raise UsageError(f"the simulator has no box {box_id!r}")
            if state is None:
                del self._service.sandboxes[box_id]
            else:
                self._service.put(it, state)

    def rotate_key(self, old: str, new: str) -> None:
        """Give an account a new API key. The old one is refused from then on."""
        with self._changed:
            self._accounts[new] = self._accounts.get(old) or old
            self._accounts[old] = None

    def boxes(self) -> dict[str, Sandbox]:
        """By id, a copy of each box that exists, in any account."""
        with self._changed:
            self._service.settle()
            return copy.deepcopy(self._service.sandboxes)

    def calls(self, route: str | None = None) -> list[Call]:
        """The latest requests, oldest first."""
        with self._changed:
            return [copy.copy(call) for call in self._calls if route in (None, call.route)]

    def wait_for(self, route: str, count: int = 1, timeout: float = 30.0) -> None:
        """Block until that many requests to `route` have been carried out or turned away."""
        with self._changed:
            if not self._changed.wait_for(lambda: len(self.calls(route)) >= count, timeout):
                raise WaitTimeout(f"request {count} to {route} did not come within {timeout:g} s")

    def _now(self) -> float:
        return time.time() + self._ahead

    def _serve(self, call: Call) -> Reply | None:
        """None if the connection is to be dropped."""
        with self._changed:
            self._calls.append(call)
            self._changed.notify_all()
            fault = self._take_fault(call.route)
            kind = fault.kind if fault else ""
            if kind == "lose_request":
                return None
            if fault and kind in REFUSALS:
                reply = fault.rejection().reply
            else:
                reply = self._carry_out(call, kind)
            if kind == "lose_reply":
                return None
            if kind == "hold_reply":
                healings = self._healings
                self._changed.wait_for(lambda: self._healings != healings)
            if fault and kind == "bad_gateway":
                reply = fault.rejection().reply
            call.status = reply[0]
            return reply

    def _take_fault(self, route: str) -> Fault | None:
        for index, fault in enumerate(self._faults):
            if fault.route == route:
                if fault.times == 1:
                    del self._faults[index]
                elif fault.times is not None:
                    fault.times -= 1
                return fault
        return None

    def _carry_out(self, call: Call, twist: str) -> Reply:
        service = self._service
        service.settle()
        if (account := self._accounts.get(call.account, call.account)) is None:
            return Fault(call.route, "unauthorized").rejection().reply
        route: Callable[[Call], Reply] = getattr(service, call.route)
        try:
            status, body = route(dataclasses.replace(call, account=account))
        except Rejection as rejection:
            return rejection.reply
        if twist in _FATES:
            service.doom(body["sandbox"]["id"], _FATES[twist])
        elif twist == "no_snapshots":
            service.sandboxes[body["sandbox"]["id"]].snapshots = False
        elif twist == "failing" and status == 202:
            return service.fail_stop(call.target)
        elif twist == "oom_killed":
            body |= {"success": False, "exitCode": None, "signal": "SIGKILL", "oomKilled": True}
        elif twist == "omit":
            body["sandboxes"] = []
        elif twist == "provisioning":
            body |= {"desktopUrl": None, "provisioning": True}
        elif twist == "blocked":
            waiting = {"status": "blocked", "stage": "waiting_for_uploads", "completedAt": None}
            body["operation"] |= waiting
        return status, body

    def _control(self, method: str, call: Call) -> Reply:
        if method == "DELETE":
            self.heal()
            return 200, {"ok": True}
        try:
            self.fail(**fields_of(call))
        except UsageError as error:
            raise Rejection(400, "invalid_request", str(error)) from None
        except TypeError:
            message = "A fault has route and kind, and may have times, retry_after and message."
            raise Rejection(400, "invalid_request", message) from None
        return 200, {"ok": True}


def _seconds(what: str, value: float) -> float:
    if type(value) not in (int, float) or not 0 <= value <= 1e9:
        raise UsageError(f"{what} must be from 0 to 1e9 seconds, not {value!r}")
    return value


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
