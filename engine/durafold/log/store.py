"""The contract between the engine and a place that keeps a log.

No method waits for another process: where one is in the way it says so, and the caller decides how
long to keep trying. A store is used by one thread at a time; its readers are independent of it.

Any call on a log on a server may take a round trip, or raise Unreachable, after which the same
store goes on once the server is back. If the lock was held, it is then lost.
"""

from collections.abc import Collection, Generator, Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

from durafold.log.entry import Base, Entry
from durafold.log.revisions import Attendance, Lineage, Presence, Revision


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

    def changes(self) -> Generator[object, None, None]:
        """Yields once it listens, then when the log may have grown, and at least every 0.25 s."""

    def load_snapshot(self, machine: str) -> bytes | None: ...

    def close(self) -> None: ...


class Claim(Protocol):
    """The right to run one shard's effects. It ends with the process that holds it."""

    def valid(self) -> bool:
        """From any thread, and without a round trip. On a server, if this holds under the lock,
        then `append` succeeds only while the claim is still held."""

    def note(self) -> bytes:
        """What its last holder left with it."""

    def leave(self, note: bytes, wait: bool) -> None:
        """Replace the note with this one line. It outlives the process, but perhaps not a power
        cut, and no error is raised. Without `wait` it is in place after the store's next call."""

    def release(self) -> None: ...


class Company(NamedTuple):
    """Who serves one machine or pool."""

    engines: int
    """This one included."""
    taken: set[int]
    """The shards that others hold."""


class Store(Source, Protocol):
    lease: float | None
    """For a log on a server: the seconds without a call after which its lock and claims lapse."""

    def prepare(self) -> bool:
        """Create the log if there is none. False if the lock is needed and busy."""

    def load(
        self,
        identity: str,
        base: Base | None,
        chunks: Iterable[list[Entry]],
        revisions: Sequence[Revision] = (),
    ) -> None:
        """In place of `prepare`: fill a log that is missing or empty, with all of this or none."""

    def cursor(self, after: int) -> Reader:
        """The reader at whose end `append` writes. It completes what dead writers left, and
        under the lock it always catches up. It replaces the cursor before it."""

    def try_lock(self) -> bool:
        """After False, the caller has a place in line until it succeeds or calls `unlock`."""

    def unlock(self) -> None: ...

    def holder(self) -> str:
        """Who has the lock, for an error message."""

    def append(self, entries: list[Entry]) -> None:
        """Under the lock, with the cursor caught up: make all of `entries` durable, or none.

        StorageError means none. After OutcomeUnknown a file store must be opened anew. If a
        server's answer is lost this waits to learn it, and the cursor may then have more to read.
        """

    def add_revisions(self, added: Sequence[Revision]) -> None:
        """Under the lock, with the cursor caught up. A log of an older format is migrated first,
        which stops the engines that know only that."""

    def attend(self, here: Collection[Presence], now: int) -> None:
        """Count as that, until `close`. Call it again well within a lease, and now and then."""

    def claim(self, machine: str, shard: int) -> Claim | None: ...

    def census(self, names: Collection[str], shards: int) -> dict[str, Company]:
        """Count as serving just these machines and pools. Empty where shards are not spread."""

    def save_snapshot(self, machine: str, data: bytes) -> None:
        """May be called from any thread."""

    def outgrown(self, limit: int) -> bool:
        """Whether the history is about to pass `limit` bytes. Cheap when nothing has changed."""

    def follow_first_seq(self) -> int:
        """`first_seq`, for an idle engine that asks again and again."""

    def compaction_point(self, keep_bytes: int) -> int:
        """Under the lock: a `seq` that `compact` accepts and that leaves at most that much."""

    def compact(self, base: Base) -> None:
        """Under the lock: keep `base` in place of the events up to it."""

    def sweep(self) -> None:
        """From any thread, without the lock: free what `compact` left for later."""
