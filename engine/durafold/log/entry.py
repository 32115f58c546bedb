"""One event as every store keeps it."""

import zlib

import msgspec
from msgspec import Raw, Struct


class Traced(Struct, frozen=True, array_like=True, gc=False):
    """The span in which an effect was asked for."""

    parent: str
    """Its W3C `traceparent`."""
    hops: int = 0
    """How many effects in a row have led to it within that trace."""


class Opened(Struct, frozen=True, omit_defaults=True, gc=False):
    """An effect that entered `pending`."""

    id: str
    """Its idempotency key."""
    effect: str
    data: Raw
    since: float | None = None
    """The `ctx.now` of its commit, if that was ahead of the wall clock."""
    traced: Traced | None = None


class Upgrade(Struct, frozen=True, omit_defaults=True, gc=False):
    """What an entry does to an instance that more than one revision has had to do with."""

    revision: int = 0
    """It takes charge. 0 on an entry of lower code, which leaves the effects to that in charge."""
    withdrawn: tuple[str, ...] = ()
    """The keys of the effects that this revision does not want. They are kept."""
    ended: tuple[str, ...] = ()
    """The keys of those that left the `pending` of lower code."""


class Lap(Struct, frozen=True, array_like=True, gc=False):
    """How far sends and reactions have come since a commit that was neither."""

    origin: int
    """The `seq` of that commit."""
    depth: int = 0
    """How many of them have led from there to here."""
    rounds: int = 0
    """How many of them have given this instance a new effect."""


class Entry(Struct, omit_defaults=True, gc=False):
    seq: int
    at: int
    """Microseconds since the epoch."""
    machine: str
    key: str
    type: str
    data: Raw
    v: int = 1
    """The version of `type` that `data` has."""
    command: str = ""
    cause: str = ""
    command_id: str = ""
    commit: int = 0
    """The `seq` of the first entry of its commit; 0 on that entry itself."""
    part: int = 0
    """Which command of a `send_all` led to it."""
    opened: tuple[Opened, ...] = ()
    closed: tuple[str, ...] = ()
    """The idempotency keys of the effects that left `pending`."""
    upgrade: Upgrade | None = None
    lap: Lap | None = None

    @property
    def origin(self) -> int:
        return self.lap.origin if self.lap else self.seq

    def anchor(self) -> int:
        """Tells this entry from the one at the same `seq` in a copy of the log that diverged."""
        return zlib.crc32(msgspec.json.encode(self))

    def continues(self, previous: "Entry") -> bool:
        """Whether the same call of `decide` gave this entry and an earlier one."""
        is_same_commit = self.commit != 0 and self.commit == (previous.commit or previous.seq)
        return is_same_commit and self.part == previous.part
