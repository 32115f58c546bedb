"""The ways in which the simulator can be made to go wrong."""

import math
from dataclasses import dataclass

from durafold import UsageError
from durafold.kits.box.boat.service import Rejection

ROUTES = {
    "create": ("POST", "/sandboxes"),
    "list": ("GET", "/sandboxes"),
    "get": ("GET", "/sandboxes/{id}"),
    "rename": ("PATCH", "/sandboxes/{id}"),
    "exec": ("POST", "/sandboxes/{id}/commands"),
    "desktop": ("POST", "/sandboxes/{id}/desktop"),
    "stop": ("POST", "/sandboxes/{id}/stop"),
    "resume": ("POST", "/sandboxes/{id}/resume"),
    "unshare": ("POST", "/sandboxes/{id}/unshare"),
    "delete": ("DELETE", "/sandboxes/{id}"),
    "operation": ("GET", "/deletion-operations/{id}"),
    "limits": ("GET", "/limits"),
}

# Answered in place of the request, which does nothing: the status, the message, the wait.
REFUSALS = {
    "unauthorized": (401, "The API key is not valid.", 0),
    "billing_required": (402, "The account has no plan or funds.", 0),
    "api_key_expired": (403, "The API key has expired.", 0),
    "not_found": (404, "Not found.", 0),
    "idempotency_in_progress": (409, "The first request with this key is still running.", 0),
    "snapshot_data_expired": (409, "The disk was deleted after 14 days.", 0),
    "rate_limited": (429, "Too many starts in this window.", 1),
    "limit_reached": (429, "Too many sandboxes are running. Stop one.", 0),
    "internal_error": (500, "Something went wrong.", 0),
    "out_of_capacity": (503, "Creates are paused for lack of machines.", 120),
}

# Of the connection. All but the first strike after the request has been carried out.
ACCIDENTS = ("lose_request", "lose_reply", "hold_reply", "bad_gateway")

# Each of one route only.
TWISTS = {
    "cancelled": "create",
    "error": "create",
    "never_ready": "create",
    "omit": "list",
    "provisioning": "desktop",
    "blocked": "operation",
    "no_snapshots": "create",
    "failing": "stop",
    "oom_killed": "exec",
}

KINDS = (*ACCIDENTS, *REFUSALS, *TWISTS)


@dataclass
class Fault:
    route: str
    kind: str
    times: int | None = 1
    """How many more requests it strikes; None for all."""
    retry_after: float | None = None
    message: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.route, str) or self.route not in ROUTES:
            raise UsageError(f"there is no route {self.route!r}: use one of {', '.join(ROUTES)}")
        if self.kind not in KINDS:
            raise UsageError(f"there is no fault {self.kind!r}: use one of {', '.join(KINDS)}")
        if TWISTS.get(self.kind, self.route) != self.route:
            raise UsageError(f"the fault {self.kind} is only for the route {TWISTS[self.kind]}")
        if self.times is not None and not (type(self.times) is int and self.times >= 1):
            raise UsageError(f"a fault strikes 1 or more times, not {self.times!r}")
        wait = self.retry_after
        if wait is not None and not (type(wait) in (int, float) and 0 <= wait < math.inf):
            raise UsageError(f"retry_after must be 0 or more seconds, not {wait!r}")
        if not isinstance(self.message, str | None):
            raise UsageError(f"a fault's message must be text, not {self.message!r}")

    @classmethod
    def parse(cls, text: str) -> "Fault":
        """From ROUTE:KIND, ROUTE:KIND:TIMES or ROUTE:KIND:always."""
        match text.split(":"):
            case [route, kind]:
                return cls(route, kind)
            case [route, kind, "always"]:
                return cls(route, kind, None)
            case [route, kind, times] if times.isdecimal() and len(times) < 10:
                return cls(route, kind, int(times))
        raise UsageError(f"{text!r} is not ROUTE:KIND[:TIMES], such as create:lose_reply:2")

    def rejection(self) -> Rejection:
        if self.kind == "bad_gateway":
            code, (status, message, wait) = "boat_direct_failed", (502, "The link broke.", 0)
        else:
            code, (status, message, wait) = self.kind, REFUSALS[self.kind]
        retry_after = wait if self.retry_after is None else self.retry_after
        return Rejection(status, code, self.message or message, retry_after)
