"""Keeps supervisors that share a store from running one host at once. It blocks.

Each writes its claim, `_claims/HOST/LOG_PLACE`, and then lists the claims. Of two that do so at the
same time at least one sees the other, and gives way. No claim expires: its holder may be writing.
"""

import contextlib
import hashlib
import os
import socket

from durafold.supervisor.instance.replicas.address import CLAIMS, ReplicaError
from durafold.supervisor.instance.replicas.stores import Store

_MOST_BYTES = 400


class Claim:
    def __init__(self, store: Store, host: str, log_id: str, data_dir: str = ".") -> None:
        self._store, self._prefix = store, f"{CLAIMS}/{host}"
        self._whereabouts = os.fsencode(f"{socket.gethostname()}:{os.path.realpath(data_dir)}")
        place = hashlib.sha256(_machine_id() + self._whereabouts).hexdigest()[:16]
        self._marks = (log_id, place)

    def take(self) -> str | None:
        """Returns where the supervisor is that has the host, or None if that is now this one."""
        claims = self._list()
        if not claims:
            data = self._whereabouts[:_MOST_BYTES]
            self._store.write(f"{self._prefix}/{'_'.join(self._marks)}", [data], len(data))
            if not (claims := self._list()):
                raise ReplicaError("replica_error", "the store does not list what it was given")
        for name, size in claims.items():
            if not self._is_ours(name):
                chunks = self._store.read(f"{self._prefix}/{name}", min(size, _MOST_BYTES))
                return next(chunks, b"")[:_MOST_BYTES].decode(errors="replace") or name
        return None

    def release(self) -> None:
        self._store.delete(self._prefix, filter(self._is_ours, self._list()))

    def override(self) -> None:
        """Removes those of other supervisors."""
        self._store.delete(self._prefix, [it for it in self._list() if not self._is_ours(it)])

    def _list(self) -> dict[str, int]:
        found = self._store.list(self._prefix)
        return {name: size for name, size in found.items() if not name.endswith(".tmp")}

    def _is_ours(self, name: str) -> bool:
        """A container comes back under a new host name, and a lost data folder with a new log."""
        return not set(self._marks).isdisjoint(name.split("_"))


def _machine_id() -> bytes:
    with contextlib.suppress(OSError), open("/etc/machine-id", "rb") as file:
        return file.read(64)
    return b""
