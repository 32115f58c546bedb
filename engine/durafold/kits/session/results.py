"""A run's requests and results, kept in memory since they may hold secrets."""

import threading
from collections import deque

import msgspec

MOST_BYTES = 16 << 20
"""Of a run's results, as JSON. Beyond it the oldest are dropped, and counted."""


class Saved(msgspec.Struct, frozen=True):
    path: str
    size: int
    """In bytes."""


class Results:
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
            if not 0 < len(entry) <= MOST_BYTES:
                self._omitted += 1
                return
            self._kept.append(entry)
            self._bytes += len(entry)
            while self._bytes > MOST_BYTES:
                self._bytes -= len(self._kept.popleft())
                self._omitted += 1

    def encode(self) -> bytes:
        with self._lock:
            body = {"omitted": self._omitted, "results": list(map(msgspec.Raw, self._kept))}
        return msgspec.json.encode(self._head | body) + b"\n"
