"""What can't be in the log, and so ends with this process: clients, and the calls that open them.

They are the process's and not an engine's, so a client outlasts the reopening of its log.
"""

import contextlib
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import msgspec
import trio

from durafold import AttemptFailed, Refused, blocking
from durafold.kits.session.provider import Provider, Run

MOST_RESULT_BYTES = 16 << 20
"""Of a run's results, as JSON. Beyond it the oldest are dropped, and counted."""

DRAIN_SECONDS = 5.0
"""How long a close waits for a call that was told to give up."""


class Saved(msgspec.Struct, frozen=True):
    path: str
    size: int
    """In bytes."""


class Results:
    """A run's requests and results, kept in memory since they may hold secrets."""

    def __init__(self, run: str, target: str) -> None:
        self._head = {"run_id": run, "target": target}
        self._kept: deque[bytes] = deque()
        self._bytes = self._omitted = 0
        self._lock = threading.Lock()

    def add(self, request: object, result: object) -> None:
        try:
            entry = msgspec.json.encode({"request": request, "result": result})
        except (TypeError, ValueError, OverflowError, RecursionError, msgspec.MsgspecError):
            entry = b""
        with self._lock:
            if not 0 < len(entry) <= MOST_RESULT_BYTES:
                self._omitted += 1
                return
            self._kept.append(entry)
            self._bytes += len(entry)
            while self._bytes > MOST_RESULT_BYTES:
                self._bytes -= len(self._kept.popleft())
                self._omitted += 1

    def encode(self) -> bytes:
        with self._lock:
            body = {"omitted": self._omitted, "results": list(map(msgspec.Raw, self._kept))}
        return msgspec.json.encode(self._head | body) + b"\n"


class CancelToken:
    """Cancels an `open`. Any thread may use it, and so may a signal handler."""

    def __init__(self) -> None:
        self._reasons: list[object] = []

    def cancel(self, reason: object = "cancelled") -> None:
        """The first reason is kept. It reaches the caller's error, and never the log."""
        self._reasons.append(reason)
        del self._reasons[1:]
        for call in list(calls.values()):
            if call.token is self:
                with contextlib.suppress(trio.RunFinishedError):
                    call.loop.run_sync_soon(call.cancelled.set)

    @property
    def cancelled(self) -> bool:
        return bool(self._reasons)

    @property
    def reason(self) -> object:
        return self._reasons[0] if self._reasons else None


class Client:
    def __init__(self, provider: Provider[Any], run: Run) -> None:
        self.provider = provider
        self.run = run
        self.results = Results(run.id, run.target)
        self.start_error: Exception | None = None
        self.close_error: Exception | None = None
        self._handle: Any = None
        self._started = self._closing = self._closed = False
        self._calling = threading.Lock()
        self._closer = threading.Lock()

    def start(self, unwanted: Callable[[], bool]) -> None:
        """A repeat, as by a second engine of this process, has the outcome of the first."""
        with self._calling:
            if self._started:
                return
            clients[self.run.id] = self
            self.run._unwanted = lambda: self._closing or unwanted()
            try:
                self._handle = self.provider.start(self.run)
            except Exception as error:
                self.start_error = error
            finally:
                self.run._unwanted = lambda: self._closing
                self._started = True

    def execute(self, engine: blocking.Engine, request: Any, unwanted: Callable[[], bool]) -> Any:
        with self._calling:
            if self._closing or unwanted():
                raise Refused("no_active_target", f"run {self.run.id} has ended: open a target")
            self.run._engine = engine
            result = self.provider.execute(self.run, self._handle, request)
            self.results.add(request, result)
            return result

    def close(self, engine: blocking.Engine, retain_documents: bool) -> None:
        self._closing = True
        if self._calling.acquire(timeout=DRAIN_SECONDS):
            self._calling.release()
        elif not self._started:
            raise AttemptFailed("the provider's start has not returned")
        with self._closer:  # Two engines of this process may have the log open.
            if not self._closed:
                self.run._engine, self.run.retain_documents = engine, retain_documents
                try:
                    self.provider.close(self.run, self._handle)
                except Exception as error:
                    self.close_error = error
                    raise
                self._closed, self._handle, self.close_error = True, None, None


class OpenCall:
    """A caller of `open`, for its token and the handler to reach."""

    def __init__(self, provider: Provider[Any], token: CancelToken) -> None:
        self.provider = provider
        self.token = token
        self.loop, self.cancelled = trio.lowlevel.current_trio_token(), trio.Event()
        self.previous: Client | None = None
        self.left = False
        """Whether it has stopped waiting."""
        self.tried: dict[bool, Client] = {}
        """By whether it is the reopening of the previous target."""
        self.cleanup_reason = ""

    def start_error(self, reopening: bool) -> Exception | None:
        return self.tried[reopening].start_error if reopening in self.tried else None


clients: dict[str, Client] = {}
"""By run id, from just before `start` until `close` has returned."""

calls: dict[str, OpenCall] = {}
"""By the id of the open, while its caller waits."""
