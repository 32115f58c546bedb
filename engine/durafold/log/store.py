"""The contract between the engine and a place that keeps a log.

No method waits for another process: where one is in the way it says so, and the caller decides how
long to keep trying. A store is used by one thread at a time; its readers are independent of it.

Any call on a log on a server may take a round trip, or raise Unreachable, after which the same
store goes on once the server is back.
"""

from collections.abc import Collection, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Protocol

from durafold.core.errors import Refused
from durafold.log.base import Base, NewBase
from durafold.log.entry import Entry
from durafold.log.erasure import Erasing, Targets
from durafold.log.rates import Asking, Grant
from durafold.log.revisions import Attendance, Lineage, Presence, Revision
from durafold.log.spans import Spans
from durafold.log.table.database import Database


class Reader(Protocol):
    caught_up: bool
    """False if the last `chunks` had to stop short because a writer held the lock."""

    def chunks(self) -> Iterator[list[Entry]]:
        """The durable entries not given yet, without gaps. No list is empty or splits a commit,
        except where the reader was asked to start inside one."""


class Selection(Reader, Protocol):
    """Gives only the entries of one machine, key or instance. Its lists may be empty."""

    seq: int
    """How far the log has been gone through, matching or not."""


class Source(Protocol):
    """A log that is only read. Nothing here changes it, and threads may share it."""

    lineage: Lineage
    """At least as new as every entry that a reader of this source has given."""
    scratch: str | None
    """A folder for temporary files. None for the system's."""

    @property
    def database(self) -> Database:
        """Which keeps the table of instances."""

    def read_revisions(self) -> Lineage:
        """Brings `lineage` up to date."""

    def attendance(self, now: int) -> Attendance:
        """`now` is in microseconds since the epoch. A server goes by its own clock."""

    def identity(self) -> str: ...

    def first_seq(self) -> int:
        """The first event that compaction has kept."""

    def last_seq(self) -> int: ...

    def base(self) -> Base | None: ...

    def reader(self, after: int) -> Reader: ...

    def select(self, after: int, machine: str | None, key: str | None) -> Selection: ...

    def events(self, machine: str, key: str, spans: Spans) -> Iterator[list[Entry]]:
        """Of one instance, within stretches of the log that are durable. No list is empty."""

    def erasing(self) -> Erasing | None:
        """None if no erasure is left to be scrubbed."""

    def changes(self) -> Generator[object, None, None]:
        """Yields once it listens, then when the log may have grown, and at least every 0.25 s."""

    def close(self) -> None: ...


class Claim(Protocol):
    """The right to run one shard's effects. It ends with the process that holds it."""

    def valid(self) -> bool:
        """From any thread, and without a round trip."""

    def note(self) -> bytes:
        """What its last holder left with it."""

    def leave(self, note: bytes, wait: bool) -> None:
        """Replace the note with this one line. It outlives the process, but perhaps not a power
        cut, and no error is raised. Without `wait` it is in place after the store's next call."""

    def release(self) -> None: ...


class Upkeep(Protocol):
    """The right to rewrite the past, which one process has at a time. For any one thread."""

    def draft(self, base: NewBase) -> None:
        """Its `seq` is that of the present base, or a `compaction_point`."""

    def install(self) -> None:
        """Keep the draft in place of the events up to it."""

    def scrub(self, targets: Targets) -> None:
        """Put placeholders in the place of their events, newest first. Those must be sealed."""

    def sweep(self) -> None:
        """Free what the base has replaced, and what crashes have left."""

    def drop_copies(self) -> None:
        """Delete what holds events or states, and is neither the log nor the table."""

    def close(self) -> None: ...


class Store(Source, Protocol):
    """What a folder and a server have in common. In a folder, all that changes the log needs its
    lock, with the cursor caught up."""

    @property
    def lease(self) -> float | None:
        """For a log on a server: the seconds of silence after which an engine's claims lapse."""

    def prepare(self) -> bool:
        """Create the log if there is none. False if the lock is needed and busy."""

    def load(
        self,
        identity: str,
        base: NewBase | None,
        chunks: Iterable[list[Entry]],
        revisions: Sequence[Revision] = (),
    ) -> None:
        """In place of `prepare`: fill a log that is missing or empty, with all of this or none."""

    def holder(self) -> str:
        """Who has the lock, for an error message."""

    def add_revisions(self, added: Sequence[Revision]) -> None:
        """A log of an older format is migrated first, which stops the engines that know only that.
        A server adds none if others have been added since `lineage` was read."""

    def attend(self, here: Collection[Presence], now: int) -> None:
        """Count as that, until `close`. Call it again well within a lease, and now and then."""

    def take_starts(self, asking: Asking, now: int) -> Grant | None:
        """From any thread, and without the lock. None if another process is in the way."""

    def note_held_back(self, reasons: Mapping[tuple[str, str], str], now: int, span: int) -> None:
        """From any thread, and without the lock: why effects wait, by machine and class. Other
        processes can read that for `span` microseconds."""

    def outgrown(self, limit: int) -> bool:
        """Whether the history is about to pass `limit` bytes. Cheap when nothing has changed."""

    def follow_first_seq(self) -> int:
        """`first_seq`, for an idle engine that asks again and again."""

    def compaction_point(self, keep_bytes: int) -> int:
        """A `seq` for a base, which leaves at most that much."""

    def migrate(self) -> None:
        """For one who records no revision: make sure that the log is of the present format. That
        is refused while an engine of an older one may have it open."""

    def to_scrub(self) -> tuple[Erasing | None, int]:
        """What is owed, and a `seq` up to which that covers every erasure."""

    def note_scrubbed(self, upto: int) -> None: ...

    def seal(self, seq: int) -> None:
        """Let the events up to there be scrubbed."""

    def upkeep(self) -> Upkeep | None:
        """From any thread, and without the lock. None while another has it."""


class LockedStore(Store, Protocol):
    """A log whose writers take turns, and each follow all of it."""

    def cursor(self, after: int) -> Reader:
        """The reader at whose end `append` writes. It completes what dead writers left, and
        under the lock it always catches up. It replaces the cursor before it."""

    def try_lock(self) -> bool:
        """After False, the caller has a place in line until it succeeds or calls `unlock`."""

    def unlock(self) -> None: ...

    def append(self, entries: list[Entry]) -> None:
        """Make all of `entries` durable, or none.

        StorageError means none. After OutcomeUnknown the store must be opened anew.
        """

    def claim(self, machine: str, shard: int) -> Claim | None: ...

    def note_erasing(self, erasing: Erasing | None) -> None: ...


def older_engine() -> Refused:
    return Refused(
        "older_engine",
        "this log is of an older format, and another process has it open, which may know no "
        "other: upgrade that first. Nothing was changed",
    )
