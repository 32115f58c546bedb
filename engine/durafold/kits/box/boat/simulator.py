"""The model of Boat, with faults that can be switched on and off."""

import copy
import dataclasses
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Self

from durafold import UsageError, WaitTimeout
from durafold.kits.box.boat.faults import REFUSALS, Fault
from durafold.kits.box.boat.service import Call, Rejection, Reply, Sandbox, Service, fields_of
from durafold.kits.box.boat.serving import Server

CALLS_KEPT = 10_000

_FATES = {"cancelled": "cancelled", "error": "error", "never_ready": "provisioning"}


class Simulator:
    """A stand-in for Boat on 127.0.0.1, served from threads for the length of a `with` block.

    Any API key is an account of its own. Boxes are records in memory, and no command is ever run.
    Starting, stopping and deleting a box each take `delay` seconds. With `organization`, all the
    accounts are members of one, which pays for their boxes and by default shares them.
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
