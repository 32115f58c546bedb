"""Boat's published contract as a model in memory: no socket, no thread and no fault.

Where the contract is silent, this takes the reading that is hardest on a client.
"""

import itertools
import json
import re
import secrets
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

KEY_SECONDS = 24 * 3600
DISK_SECONDS = 14 * 86400
TRIAL_TTL = 7200
TRIAL_RUNNING = 2

_ID_CHARACTERS = "23456789abcdefghjkmnpqrstuvwxyz"
_USABLE = ("ready", "idle", "running")
_SIGNALS = {"9": "KILL", "15": "TERM", "KILL": "KILL", "TERM": "TERM"}
_LIST_QUERY = {"limit", "cursor", "state", "name", "namePrefix"}

Json = dict[str, Any]
Reply = tuple[int, Json]


class Rejection(Exception):
    def __init__(self, status: int, code: str, message: str, retry_after: float = 0) -> None:
        error: Json = {"code": code, "message": message, "status": status}
        body: Json = {"ok": False, "type": "sandbox.error", **error, "error": error}
        body["requestId"] = f"req_{secrets.token_hex(8)}"
        if retry_after:
            body["retryAfterSeconds"] = retry_after
        self.reply: Reply = (status, body)


@dataclass
class Call:
    """A request, as the simulator received it."""

    route: str
    account: str = field(repr=False)
    """The API key."""
    target: str = ""
    """The id in the path."""
    body: bytes = b""
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    """With names in lower case."""
    query: Mapping[str, str] = field(default_factory=dict)
    status: int | None = None
    """Of the answer, or None if none was sent."""


def fields_of(call: Call) -> Json:
    try:
        fields = json.loads(call.body or b"{}")
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise Rejection(400, "invalid_request", "The body must be a JSON object.")
    return fields


@dataclass
class Sandbox:
    """A box, as the simulator has it."""

    id: str
    account: str = field(repr=False)
    name: str
    ttl: int | None
    no_env: bool
    state: str
    _since: float = field(repr=False)
    """When it entered that state."""
    _fate: str = field(default="ready", repr=False)
    """The state that follows `provisioning`."""
    commands: list[str] = field(default_factory=list)
    visibility: str | None = None
    """None for a personal one."""
    snapshots: bool = True
    _stop: Json | None = field(default=None, repr=False)
    """The last stop that was asked for."""

    def _end_stop(self, status: str, at: float) -> None:
        if self._stop and self._stop["status"] in ("pending", "failing"):
            self._stop |= {"status": status, "error": None, "endedAt": _time(at)}

    @property
    def _stop_fails(self) -> bool:
        return self._stop is not None and self._stop["status"] == "failing"


@dataclass
class _Deletion:
    id: str
    sandbox: Sandbox
    since: float


class Service:
    """Each API key is an account. Starting, stopping and deleting each take `delay` seconds."""

    def __init__(
        self,
        clock: Callable[[], float],
        delay: float,
        trial: bool,
        page_size: int,
        organization: bool,
    ) -> None:
        self.sandboxes: dict[str, Sandbox] = {}
        self._deletions: dict[str, _Deletion] = {}
        self._trial = trial
        self._organization = organization
        self._clock = clock
        self._delay = delay
        self._page_size = page_size
        self._keys: dict[tuple[str, str], tuple[float, bytes, Sandbox]] = {}

    def settle(self) -> None:
        """Let time have its effect."""
        now = self._clock()
        for it in self.sandboxes.values():
            if it.state == "provisioning" != it._fate and now >= it._since + self._delay:
                it.state, it._since = it._fate, it._since + self._delay
            expired = it.ttl is not None and now >= it._since + it.ttl
            if it.state in _USABLE and it.ttl and expired and not it._stop_fails:
                it.state, it._since = "archiving", it._since + it.ttl
            if it.state == "archiving" and now >= it._since + self._delay:
                it.state = "archived"
                it._end_stop("completed", now)

    def add(self, account: str, name: str, ttl: int | None, no_env: bool, state: str) -> Sandbox:
        id = "bx_" + "".join(secrets.choice(_ID_CHARACTERS) for _ in range(8))
        it = self.sandboxes[id] = Sandbox(id, account, name, ttl, no_env, state, self._clock())
        if self._organization:
            it.visibility = "shared" if no_env else "private"
        return it

    def put(self, it: Sandbox, state: str) -> None:
        it.state, it._since = state, self._clock()

    def doom(self, box_id: str, fate: str) -> None:
        """Choose the state that follows `provisioning`."""
        if it := self.sandboxes.get(box_id):
            it._fate = fate

    def fail_stop(self, box_id: str) -> Reply:
        """The disk can't be saved, so the sandbox runs on while its stop is retried."""
        it = self.sandboxes[box_id]
        assert it._stop is not None
        it.state = "ready"
        it._stop |= {"status": "failing", "error": "The snapshot could not be saved."}
        return 202, _stopping(it)

    def mend_stops(self) -> None:
        for it in self.sandboxes.values():
            if it._stop and it._stop_fails:
                it._stop |= {"status": "pending", "error": None}
                self.put(it, "archiving")

    def create(self, call: Call) -> Reply:
        fields, key = fields_of(call), call.headers.get("idempotency-key", "")
        if len(key) > 255:
            raise Rejection(400, "invalid_request", "An idempotency key has up to 255 characters.")
        made_at, body, it = self._keys.get((call.account, key), (0.0, b"", None))
        if it is None or self._clock() - made_at >= KEY_SECONDS:
            ttl = self._ttl(fields, 3600)
            name = _name(fields, f"Sandbox {_time(self._clock())[:16].replace('T', ' ')}")
            visibility = self._visibility(fields)
            self._admit(call)
            it = self.add(call.account, name, ttl, fields.get("noEnv") is True, "provisioning")
            it.snapshots = fields.get("snapshots") is not False
            if visibility == "private" and self._organization:
                it.visibility = visibility
            if key:
                self._keys[call.account, key] = (self._clock(), call.body, it)
        elif body != call.body:
            raise Rejection(409, "idempotency_key_reused", "That key was used with another body.")
        status = "ready" if it.state in _USABLE else "provisioning"
        return 202, _ok("sandbox.created", status=status, ttlSeconds=it.ttl, sandbox=_show(it))

    def list(self, call: Call) -> Reply:
        query = call.query
        if unknown := sorted(query.keys() - _LIST_QUERY):
            raise Rejection(400, "invalid_query", f"There is no query parameter {unknown[0]}.")
        limit, cursor = query.get("limit", "50"), query.get("cursor", "at0")
        if not (re.fullmatch(r"[0-9]{1,3}", limit) and 1 <= int(limit) <= 200):
            raise Rejection(400, "invalid_request", "The limit must be from 1 to 200.")
        if not re.fullmatch(r"at[0-9]{1,9}", cursor):
            raise Rejection(400, "invalid_request", "That is not a cursor of this list.")
        matching = (
            it
            for it in self.sandboxes.values()
            if self._sees(call, it)
            and it.name == query.get("name", it.name)
            and it.name.startswith(query.get("namePrefix", ""))
            and it.state in query.get("state", it.state).split(",")
            and it.state != "cancelled"
        )
        start, size = int(cursor[2:]), min(int(limit), self._page_size)
        page = list(itertools.islice(matching, start, start + size + 1))
        more = len(page) > size
        info = {"nextCursor": f"at{start + size}" if more else None, "hasMore": more, "limit": size}
        shown = [_show(it, call) for it in page[:size]]
        return 200, _ok("sandbox.list", sandboxes=shown, pageInfo=info)

    def get(self, call: Call) -> Reply:
        it = self.sandboxes.get(call.target)
        if it is not None and it.account == call.account and it.state == "cancelled":
            del self.sandboxes[it.id]
            shown = {"id": it.id, "state": it.state, "error": "No machine became available."}
            return 200, _ok("sandbox.info", sandbox=shown)
        return 200, _ok("sandbox.info", sandbox=_show(self._find(call, "view"), call))

    def rename(self, call: Call) -> Reply:
        it, fields = self._find(call), fields_of(call)
        it.name, it.ttl = _name(fields, it.name), self._ttl(fields, it.ttl)
        if "ttlSeconds" in fields and it.state in _USABLE:
            it._since = self._clock()
        return 200, _ok("sandbox.updated", sandbox=_show(it))

    def exec(self, call: Call) -> Reply:
        it, fields = self._find(call, "use"), fields_of(call)
        command, timeout = fields.get("command"), fields.get("timeoutSeconds", 30)
        if not (isinstance(command, str) and command):
            raise Rejection(400, "invalid_request", "There is no command.")
        if type(timeout) is not int or not 1 <= timeout <= 600:
            raise Rejection(400, "invalid_timeout", "timeoutSeconds must be from 1 to 600.")
        if it.state == "provisioning":
            raise Rejection(409, "boat_starting", "The sandbox is still starting.")
        if it.state not in _USABLE:
            raise Rejection(409, "sandbox_not_ready", f"The sandbox is {it.state}.")
        it.commands.append(command)
        if killed := re.fullmatch(rf"kill -({'|'.join(_SIGNALS)}) \$\$", command):
            code, out, err, signal = None, "", "", f"SIG{_SIGNALS[killed[1]]}"
        else:
            (code, out, err), signal = _pretend(command, timeout), None
        result: Json = {"exitCode": code, "signal": signal, "stdout": out, "stderr": err}
        result |= {"timedOut": code is None and not signal, "oomKilled": False}
        return 200, _ok("command.finished", success=code == 0, **result)

    def desktop(self, call: Call) -> Reply:
        it = self._find(call, "use")
        if it.state not in _USABLE:
            raise Rejection(400, "sandbox_not_ready", f"The sandbox is {it.state}.")
        link = f"https://desktop.invalid/{it.id}?token={secrets.token_hex(16)}"
        return 200, _ok("desktop.url", desktopUrl=link)

    def stop(self, call: Call) -> Reply:
        it = self._find(call, "view")
        if it.state in _USABLE and not it._stop_fails:
            self.put(it, "archiving")
            it._stop = {"id": f"stop_{secrets.token_hex(8)}", "status": "pending", "error": None}
            it._stop |= {"requestedAt": _time(it._since), "lastAttemptAt": None, "endedAt": None}
        if it.state not in (*_USABLE, "archiving", "archived"):
            raise Rejection(400, "sandbox_not_ready", f"The sandbox is {it.state}.")
        return 200 if it.state == "archived" else 202, _stopping(it)

    def unshare(self, call: Call) -> Reply:
        if (it := self._find(call)).visibility is None:
            raise Rejection(400, "not_org_sandbox", "A personal sandbox is always private.")
        it.visibility = "private"
        return 200, _ok("sandbox.unshared", sandbox=_show(it))

    def resume(self, call: Call) -> Reply:
        it = self._find(call, "use")
        if it._stop_fails:
            it._end_stop("superseded", self._clock())
            return 202, _ok("sandbox.resuming", id=it.id, status=it.state, sandbox=_show(it))
        if it.state != "archived":
            raise Rejection(409, "sandbox_not_archived", f"The sandbox is {it.state}.")
        if not it.snapshots:
            raise Rejection(409, "snapshot_data_expired", "It had no snapshots, so has no disk.")
        if self._clock() - it._since >= DISK_SECONDS:
            raise Rejection(409, "snapshot_data_expired", "The disk was deleted after 14 days.")
        ttl = self._ttl(fields_of(call), it.ttl)
        self._admit(call)
        it.state, it._since, it.ttl, it._fate = "provisioning", self._clock(), ttl, "ready"
        return 202, _ok("sandbox.resuming", id=it.id, status=it.state, sandbox=_show(it))

    def delete(self, call: Call) -> Reply:
        it = self._find(call)
        if call.headers.get("x-ascii-confirm-delete") != it.id:
            raise Rejection(409, "confirmation_required", "X-Ascii-Confirm-Delete must be the id.")
        deletion = _Deletion(f"bdop_{secrets.token_hex(16)}", it, self._clock())
        self._deletions[deletion.id] = deletion
        del self.sandboxes[it.id]
        return 202, _ok("sandbox.deleting", operation=_operation(deletion, "pending"))

    def operation(self, call: Call) -> Reply:
        it = self._deletions.get(call.target)
        if it is None or it.sandbox.account != call.account:
            raise Rejection(404, "not_found", "There is no such operation.")
        status = "completed" if self._clock() >= it.since + self._delay else "processing"
        return 200, _ok("deletion.operation", operation=_operation(it, status))

    def limits(self, call: Call) -> Reply:
        running, most = self._running(call), TRIAL_RUNNING if self._trial else 100
        return 200, _ok(
            "limits.info",
            canStart=running < most,
            activeSandboxes=running,
            maxActiveSandboxes=most,
            billingStatus="trialing" if self._trial else "active",
        )

    def _sees(self, call: Call, it: Sandbox) -> bool:
        return it.account == call.account or self._organization

    def _find(self, call: Call, needs: str = "owner") -> Sandbox:
        it = self.sandboxes.get(call.target)
        if it is None or not self._sees(call, it) or it.state == "cancelled":
            raise Rejection(404, "not_found", "There is no such sandbox.")
        if needs != "view" and _access(it, call) not in ("owner", needs):
            raise Rejection(403, "forbidden", "That is a teammate's sandbox.")
        return it

    def _visibility(self, fields: Json) -> str | None:
        if (visibility := fields.get("visibility")) not in (None, "private", "shared"):
            raise Rejection(400, "invalid_request", "The visibility must be private or shared.")
        if visibility == "shared" and not self._organization:
            raise Rejection(400, "not_org_sandbox", "A personal sandbox is always private.")
        return visibility

    def _running(self, call: Call) -> int:
        idle = ("archived", "cancelled", "error")
        mine = (it for it in self.sandboxes.values() if it.account == call.account)
        return sum(it.state not in idle for it in mine)

    def _admit(self, call: Call) -> None:
        if not self.limits(call)[1]["canStart"]:
            raise Rejection(429, "limit_reached", "Too many sandboxes are running. Stop one.")

    def _ttl(self, fields: Json, default: int | None) -> int | None:
        if "ttlSeconds" not in fields:
            return default
        ttl = fields["ttlSeconds"]
        if ttl is not None and not (type(ttl) is int and 1 <= ttl <= 2592000):
            raise Rejection(400, "invalid_request", "ttlSeconds must be from 1 to 2592000.")
        if self._trial and (ttl is None or ttl > TRIAL_TTL):
            message = f"On a trial, a sandbox must stop within {TRIAL_TTL} seconds."
            raise Rejection(400, "trial_auto_stop_required", message)
        return ttl


def _pretend(command: str, timeout: int) -> tuple[int | None, str, str]:
    """The exit code and output that a shell would give. Nothing is ever run."""
    try:
        words = shlex.split(command)
    except ValueError:
        return 2, "", "simulator: unbalanced quotes\n"
    match words:
        case ["echo", *rest]:
            return 0, " ".join(rest) + "\n", ""
        case ["true" | "false" as word]:
            return int(word == "false"), "", ""
        case ["exit" | "sleep" as word, number] if re.fullmatch(r"[0-9]{1,9}", number):
            if word == "exit":
                return int(number) % 256, "", ""
            return None if int(number) > timeout else 0, "", ""
    return (
        127,
        "",
        "simulator: nothing is run; it imitates echo, true, false, exit, sleep and kill\n",
    )


def _name(fields: Json, default: str) -> str:
    name = fields.get("name", default)
    if not (isinstance(name, str) and 1 <= len(name) <= 120):
        raise Rejection(400, "invalid_request", "A name has 1 to 120 characters.")
    return name


def _ok(type: str, **fields: Any) -> Json:
    return {"ok": True, "type": type, **fields}


def _time(at: float) -> str:
    return datetime.fromtimestamp(at, UTC).isoformat(timespec="milliseconds")[:-6] + "Z"


def _access(it: Sandbox, call: Call | None) -> str:
    if call is None or call.account == it.account:
        return "owner"
    return "use" if it.visibility == "shared" else "view"


def _stopping(it: Sandbox) -> Json:
    shown = _show(it)
    return _ok(
        "sandbox.stopping", id=it.id, status=it.state, sandbox=shown, operation=shown["stop"]
    )


def _show(it: Sandbox, call: Call | None = None) -> Json:
    deadline = _time(it._since + it.ttl) if it.ttl and it.state in _USABLE else None
    return {
        "id": it.id,
        "name": it.name,
        "state": it.state,
        "error": "The machine failed to boot." if it.state == "error" else None,
        "ttlSeconds": it.ttl,
        "archiveAfter": deadline,
        "stop": it._stop and dict(it._stop),
        "access": _access(it, call),
        "visibility": it.visibility,
        "snapshots": it.snapshots,
        "updatedAt": _time(it._since),
        "desktopAvailable": it.state in _USABLE,
        "snapshotAvailable": it.state == "archived",
    }


def _operation(it: _Deletion, status: str) -> Json:
    return {
        "id": it.id,
        "kind": "sandbox",
        "targetId": it.sandbox.id,
        "reason": "explicit",
        "status": status,
        "stage": "completed" if status == "completed" else "removing",
        "attemptCount": int(status != "pending"),
        "requestedAt": _time(it.since),
        "completedAt": _time(it.since) if status == "completed" else None,
    }
