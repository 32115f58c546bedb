"""What a reaction that has said "not yet" is waiting for."""

import zlib
from typing import NamedTuple


class Wait(NamedTuple):
    id: str
    """Its effect's idempotency key."""
    name: tuple[str, str]
    """Its instance."""
    topics: tuple[str, ...]
    """One for each instance that it read, and the name of each machine that it read whole."""
    session: int
    """On a server, the session that holds the effect. The wait ends with that."""


def topic(machine: str, key: str) -> str:
    """Two keys may share one, which only costs a needless call. A server makes the same text."""
    return f"{machine} {zlib.crc32(key.encode())}"
