"""One event as every store keeps it."""

import zlib

import msgspec
from msgspec import Raw, Struct


class Opened(Struct, frozen=True, omit_defaults=True, gc=False):
    """An effect that entered `pending`."""

    id: str
    """Its idempotency key."""
    effect: str
    data: Raw
    since: float | None = None
    """The `ctx.now` of its commit, if that was ahead of the wall clock."""


class Upgrade(Struct, frozen=True, omit_defaults=True, gc=False):
    """What an entry does to an instance that more than one revision has had to do with."""

    revision: int = 0
    """It takes charge. 0 on an entry of lower code, which leaves the effects to that in charge."""
    withdrawn: tuple[str, ...] = ()
    """The keys of the effects that this revision does not want. They are kept."""
    ended: tuple[str, ...] = ()
    """The keys of those that left the `pending` of lower code."""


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

    def anchor(self) -> int:
        """Tells this entry from the one at the same `seq` in a copy of the log that diverged."""
        return zlib.crc32(msgspec.json.encode(self))

    def continues(self, previous: "Entry") -> bool:
        """Whether the same call of `decide` gave this entry and an earlier one."""
        is_same_commit = self.commit != 0 and self.commit == (previous.commit or previous.seq)
        return is_same_commit and self.part == previous.part
