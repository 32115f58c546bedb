"""Boat's routes, as a `Provider`. Nothing here is retried: each method asks once."""

import json
import os
import re
from datetime import datetime
from typing import Any, Literal, Self, get_args

from durafold import UsageError
from durafold.kits.box.boat.provider import ExecResult, Phase, ProviderError, Sighting
from durafold.kits.box.boat.wire import Answer, Wire, as_text

BASE_URL = "https://boat.dev/api/v1"
LONGEST_TTL = 30 * 86400
TRIAL_TTL = 7200
LONGEST_COMMAND_SECONDS = 600
MOST_PAGES = 500
EXPIRY_MARGIN = 3600
"""A box is about to expire once it has less than this left, and less than half of its TTL."""

BOX_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,127}")
"""Wider than Boat's ids, so that a new kind is not lost, and still safe in a URL and a header."""

Size = Literal["small", "default", "large", "xlarge"]

_WRONG_URL = "Check the base URL, which should end in /api/v1"
_PAGE = 200
_USUAL_TTL = 3600
_STARTING_SECONDS = 60
"""How long Boat may hold a command for a box that is starting."""
_OUTPUT_BYTES = 100 << 20
"""Two streams of 8 MiB in which every byte is escaped."""

_PHASES: dict[str, Phase] = {
    **dict.fromkeys(("init", "provisioning", "provisioned", "cloning"), "starting"),
    **dict.fromkeys(("ready", "idle", "running"), "ready"),
    "archiving": "stopping",
    "archived": "stopped",
    "error": "failed",
    "cancelled": "gone",
}


class Boat:
    """A Boat account. It holds no connection, so there is nothing to close.

    `size` is that of the boxes that it creates, and `shared` lets the members of the paying
    organization use them. `request_timeout` bounds one request, in seconds.

    A personal account refuses `shared`. A create is always repeated with its first bytes; if those
    state no visibility and Boat has shared the box, it is made private before its id is recorded. A
    teammate's box is never found by its name. Boxes are billed to the account's active wallet, and
    Boat keeps an idempotency key for 24 hours. Turning monitoring off for the account stops its
    command history, process lists and usage samples, for new boxes.

    `HTTPS_PROXY` and `SSL_CERT_FILE` are honoured, but loopback is never reached through a proxy.
    `Retry-After` counts for a day at most. Boat's messages are cut to 500 characters, and one that
    quotes 8 or more characters of a command is left out.
    """

    key_seconds = 24 * 3600 - 300.0
    """Boat's 24 hours, less an allowance for a slow request and for clocks that disagree."""

    def __init__(
        self,
        api_key: str,
        base_url: str = BASE_URL,
        *,
        size: Size | None = None,
        shared: bool = False,
        request_timeout: float = 20.0,
    ) -> None:
        if size not in (None, *get_args(Size)):
            raise UsageError(f"size must be one of {', '.join(get_args(Size))}, not {size!r}")
        if not isinstance(shared, bool):
            raise UsageError(f"shared must be True or False, not {shared!r}")
        self._wire = Wire(api_key, base_url, request_timeout)
        self._size = size
        self._visibility = "shared" if shared else "private"
        self.account = self._wire.account

    @classmethod
    def from_env(cls, *, size: Size | None = None, shared: bool = False) -> Self:
        """The account in `BOAT_API_KEY`, at `BOAT_BASE_URL` if that is set."""
        if not (api_key := os.environ.get("BOAT_API_KEY", "").strip()):
            raise UsageError(
                "BOAT_API_KEY is not set: give it a Boat API key, "
                "or try the simulator with `durafold box simulate`"
            )
        # Set but empty is a script's mistake, and must not fall through to the paid service.
        base_url = os.environ.get("BOAT_BASE_URL", BASE_URL).strip()
        return cls(api_key, base_url, size=size, shared=shared)

    def __repr__(self) -> str:
        return f"<Boat account {self.account} at {self._wire.base_url}>"

    def body(self, ttl_seconds: int | None) -> str:
        whole = type(ttl_seconds) is int and 1 <= ttl_seconds <= LONGEST_TTL
        if not (whole or ttl_seconds is None):
            raise UsageError(
                f"a TTL must be 1 to {LONGEST_TTL:,} whole seconds, not {ttl_seconds!r}"
            )
        # Without noEnv, Boat copies the account's secrets into the box.
        # With it, an organization's default may share the box, unless the visibility is stated.
        fields = {"ttlSeconds": ttl_seconds, "noEnv": True, "visibility": self._visibility}
        return json.dumps(fields | ({"type": self._size} if self._size else {}))

    async def create(self, key: str, body: str) -> str:
        headers = {"Idempotency-Key": key}
        answer = await self._wire.call("POST", "/sandboxes", body.encode(), headers=headers)
        if answer.ok and BOX_ID.fullmatch(box_id := answer.text("sandbox", "id")):
            if answer.text("sandbox", "visibility") == "shared" and "visibility" not in json.loads(
                body
            ):
                await self._unshare(box_id)
            return box_id
        error = self._wire.failure(answer, "create a box")
        error.message = error.message.replace(key, "[key]")
        if answer.code == "trial_auto_stop_required":
            fields = json.loads(body)
            if fields["ttlSeconds"] is None or fields["ttlSeconds"] > TRIAL_TTL:
                error.instead = json.dumps(fields | {"ttlSeconds": TRIAL_TTL})
        raise error

    async def look(self, box_id: str) -> Sighting:
        answer = await self._wire.call("GET", _path(box_id))
        if answer.missing:
            return Sighting(box_id, "gone")
        if answer.ok and answer.text("sandbox", "access") == "view":
            message = f"{box_id} is a teammate's private box, which this account can't use"
            raise ProviderError("forbidden", message, "refused")
        seen = self._sighting(answer.find("sandbox"), answer.sent_at) if answer.ok else None
        if seen is None or seen.box_id != box_id:
            raise self._wire.failure(answer, f"show {box_id}")
        return seen

    async def search(self, name_prefix: str) -> list[Sighting]:
        # Every state is named, in case stopped boxes are left out by default.
        states = ",".join(state for state, phase in _PHASES.items() if phase != "gone")
        query = {"limit": str(_PAGE), "state": states}
        if name_prefix:
            query["namePrefix"] = name_prefix
        found: dict[str, Sighting] = {}
        cursors: set[str] = set()
        while len(cursors) < MOST_PAGES:
            answer = await self._wire.call("GET", "/sandboxes", query=query)
            if not (answer.ok and isinstance(page := answer.find("sandboxes"), list)):
                error = self._wire.failure(answer, "list boxes")
                if answer.status == 404:  # The first request of all, and every account has a list.
                    error.message = f"{error.message.rstrip('.')}. {_WRONG_URL}"
                raise error
            # An organization's list has teammates' boxes too, which they can give any name.
            ours = (
                it for it in page if isinstance(it, dict) and it.get("access") in (None, "owner")
            )
            now = answer.sent_at
            for seen in (self._sighting(it, now) for it in ours):
                if seen is not None and seen.name.startswith(name_prefix):
                    found[seen.box_id] = seen
            cursor = answer.text("pageInfo", "nextCursor")
            if not cursor or answer.find("pageInfo", "hasMore") is False:
                return list(found.values())
            if cursor in cursors or len(cursor) > 8192:
                break
            cursors.add(cursor)
            query["cursor"] = cursor
        message = f"Boat's list of boxes had not ended after {len(cursors)} page(s)"
        raise ProviderError("provider_unavailable", message)

    async def rename(self, box_id: str, name: str) -> None:
        answer = await self._wire.call("PATCH", _path(box_id), json.dumps({"name": name}).encode())
        self._check(answer, f"rename {box_id}")

    async def resume(self, box_id: str) -> None:
        answer = await self._wire.call("POST", _path(box_id) + "/resume", b"{}")
        self._check(answer, f"resume {box_id}")

    async def extend(self, box_id: str) -> None:
        """Give a running box its whole TTL again, counted from now."""
        answer = await self._wire.call("GET", _path(box_id))
        self._check(answer, f"show {box_id}")
        if answer.find("sandbox", "archiveAfter") is not None:
            body = json.dumps({"ttlSeconds": _ttl(answer.find("sandbox"))}).encode()
            self._check(await self._wire.call("PATCH", _path(box_id), body), f"extend {box_id}")

    async def stop(self, box_id: str) -> None:
        self._check(await self._wire.call("POST", _path(box_id) + "/stop", b"{}"), f"stop {box_id}")

    async def desktop(self, box_id: str) -> str | None:
        answer = await self._wire.call("POST", _path(box_id) + "/desktop", b"{}")
        if answer.ok and (link := answer.text("desktopUrl")).startswith(("https://", "http://")):
            return link
        if answer.ok and answer.find("provisioning") is True:
            raise ProviderError("desktop_pending", "it is still being prepared", "later")
        raise self._wire.failure(answer, f"give a desktop link for {box_id}")

    async def run(self, box_id: str, command: str, timeout: int) -> ExecResult:
        if type(timeout) is not int or not 1 <= timeout <= LONGEST_COMMAND_SECONDS:
            raise UsageError(
                f"a command's timeout must be 1 to {LONGEST_COMMAND_SECONDS} whole seconds, "
                f"not {timeout!r}"
            )
        answer = await self._wire.call(
            "POST",
            _path(box_id) + "/commands",
            json.dumps({"command": command, "timeoutSeconds": timeout}).encode(),
            extra_seconds=timeout + _STARTING_SECONDS,
            most_bytes=_OUTPUT_BYTES,
        )
        exit_code, timed_out = answer.find("exitCode"), answer.find("timedOut") is True
        ended = timed_out or type(exit_code) is int or type(answer.find("success")) is bool
        if not (answer.ok and ended):
            error = self._wire.failure(answer, f"run the command in {box_id}", command)
            if answer.missing or (answer.status == 409 and error.verdict != "unknown"):
                error.code = "box_not_ready"
            raise error
        return ExecResult(
            "timed_out" if timed_out else "finished",
            exit_code if type(exit_code) is int else None,
            answer.text("stdout"),
            answer.text("stderr"),
            bool(answer.find("stdoutTruncated") or answer.find("stderrTruncated")),
            signal=self._wire.scrub(answer.text("signal")) or None,
            oom_killed=answer.find("oomKilled") is True,
        )

    async def delete(self, box_id: str) -> str | None:
        headers = {"X-Ascii-Confirm-Delete": box_id}
        answer = await self._wire.call("DELETE", _path(box_id), headers=headers)
        if not answer.missing:
            self._check(answer, f"delete {box_id}")
        operation = answer.text("operation", "id")
        ours = answer.find("operation", "targetId") in (None, box_id)
        return operation if ours and BOX_ID.fullmatch(operation) else None

    async def deleting(self, box_id: str, operation: str) -> str | None:
        answer = await self._wire.call("GET", _path(operation, "/deletion-operations"))
        if answer.missing:
            return None
        status = answer.text("operation", "status")
        if not (answer.ok and status and answer.find("operation", "targetId") in (None, box_id)):
            raise self._wire.failure(answer, f"show the deletion of {box_id}")
        if status == "completed":
            return None
        stage = answer.text("operation", "stage")
        return self._wire.scrub(f"{status} ({stage})" if stage else status)

    async def _unshare(self, box_id: str) -> None:
        """For a stored body that states no visibility, whose bytes may not change."""
        try:
            answer = await self._wire.call("POST", _path(box_id) + "/unshare", b"{}")
            if not answer.missing:
                self._check(answer, f"make {box_id} private")
        except ProviderError as error:
            error.verdict = "unknown"  # The create itself has gone through, so its key must stay.
            raise

    def _check(self, answer: Answer, doing: str) -> None:
        if not (answer.ok or answer.status == 204):
            raise self._wire.failure(answer, doing)

    def _sighting(self, sandbox: object, now: float) -> Sighting | None:
        if not isinstance(sandbox, dict):
            return None
        stop = sandbox.get("stop")
        values = [sandbox.get(field) for field in ("id", "name", "state", "error")]
        values += [stop.get(it) if isinstance(stop, dict) else None for it in ("status", "error")]
        box_id, name, state, error, stop_status, unsaved = map(as_text, values)
        if not BOX_ID.fullmatch(box_id):
            return None
        # A state that is new to us is waited out: it is no proof of anything.
        phase = _PHASES.get(state, "starting")
        # While its disk can't be saved a box keeps running, and may be archived at any moment.
        if phase == "ready" and stop_status in ("pending", "failing"):
            phase = "stopping"
        failing = phase == "stopping" and stop_status == "failing"
        detail = f"the stop has failed, and Boat retries it: {unsaved}" if failing else error
        if state == "cancelled" or state not in _PHASES:
            detail = f"its state is {state!r}" + (f": {detail}" if detail else "")
        return Sighting(
            box_id,
            phase,
            name,
            self._wire.scrub(detail),
            expiring=phase == "ready" and _expiring(sandbox, now),
            stop_failing=failing,
            keeps_disk=sandbox.get("snapshots") is not False,
        )


def _ttl(sandbox: dict[str, Any]) -> int:
    ttl = sandbox.get("ttlSeconds")
    return ttl if type(ttl) is int and 1 <= ttl <= LONGEST_TTL else _USUAL_TTL


def _expiring(sandbox: dict[str, Any], now: float) -> bool:
    try:
        left = datetime.fromisoformat(as_text(sandbox.get("archiveAfter"))).timestamp() - now
    except (ValueError, OverflowError):
        return False
    return left < min(EXPIRY_MARGIN, _ttl(sandbox) / 2)


def _path(id: str, folder: str = "/sandboxes") -> str:
    if not (isinstance(id, str) and BOX_ID.fullmatch(id)):
        raise UsageError("a box id is up to 128 letters, digits, '_' or '-', such as bx_23456789")
    return f"{folder}/{id}"
