"""The contract between the engine and a server that keeps a log for many hosts.

Engines decide without a lock, on what they have in memory. A commit says which instances it read,
and at which `seq`; the server takes it only if all of those are unchanged, numbers its events and
writes the table in the same transaction. So no engine has to follow the whole log.

Every call takes a round trip, and may raise Unreachable.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Literal, NamedTuple, Protocol

from msgspec import Struct

from durafold.core.errors import StorageError
from durafold.log.entry import Entry
from durafold.log.receipts import Remembered
from durafold.log.store import Store
from durafold.log.table.reading import Seat
from durafold.log.table.rows import Facts, StateRow
from durafold.log.waits import Wait

LOOK_AHEAD = 1.2
"""A timer or a retry is taken so many seconds before it is due, which is more than a poll takes."""


class Busy(StorageError):
    """Another transaction has kept a lock for too long. Nothing was changed."""


class Outlook(Struct, array_like=True):
    """The end of the log, as seen from where an engine last saw it."""

    seq: int
    append_id: int
    is_same_history: bool | None
    first_seq: int
    kept_bytes: int | None
    revisions: int
    keys: list[int] | None
    """The `key_checksum` of each event in between. None if there are more than were asked for."""


class Standing(Struct, array_like=True):
    """Of an edition."""

    upto: int | None
    needs: int
    """It lacks the events up to here that other code has committed."""
    reviews: int | None
    """Grows when a state that needs a review is written."""


class Read(Struct, gc=False):
    seat: Seat
    name: tuple[str, str]
    seq: int
    """Of its last record. 0 if it has none."""


class Due(NamedTuple):
    """An effect that is new, or whose time has changed."""

    id: str
    effect: str
    at: int
    longest: int
    """It is due after so many microseconds on the server's clock, if that is sooner."""
    is_new: bool
    taker: int | None
    """The session that is to hold it, if it can."""
    is_retry: bool = False


class Written(Struct, gc=False):
    """What a commit makes of one instance. Its numbers are provisional."""

    facts: Facts
    flags: int
    state: StateRow | None = None
    kept: str | None = None
    """A large state, as it is kept apart. None to leave that as it is, and "" for none."""
    due: Sequence[Due] = ()
    closed: Sequence[str] = ()
    """The effects that are not to run any more."""
    apart: tuple[str | None, str] | None = None
    """Of many effects: all of them, or None to keep what is there, and then changes to add."""


class Proposal(Struct):
    entries: list[Entry]
    """Numbered from PROVISIONAL on. A commit gives them their real numbers."""
    reads: list[Read]
    written: list[Written]
    """Of the first so many `reads`."""
    ids: list[tuple[Seat, str, str, int]]
    """The key and the digest of each command id that was looked for, and the commit found, or 0."""
    receipts: list[tuple[Seat, Remembered]]
    finished: Collection[str]
    """The effects whose attempts have ended in this commit."""
    fences: Collection[int]
    scrub_due: int = 0
    turn: float = 0.0
    """If it conflicts, the seconds for which it keeps a place in line for its instances."""
    waits: Sequence[Wait] = ()
    wholes: Sequence[tuple[Seat, int, tuple[str, str]]] = ()
    """Each machine that was read whole, as of which `seq`, and for which of the `reads`."""

    def over(self) -> set[str]:
        """The effects whose rows it deletes or puts to sleep, though they are held."""
        ended = {id for it in self.written for id in it.closed if id in self.finished}
        return ended.union(it.id for it in self.waits)


Outcome = Literal["done", "conflict", "outdated", "lost", "fenced"]

News = dict[int, list[Entry] | None]
"""The entries of the instances that have changed, by position, or None if they are many or gone."""


class Verdict(Struct):
    outcome: Outcome
    """Unless it is "done", nothing was appended."""
    outlook: Outlook
    """Of the log just before."""
    stale: list[int] = []
    """Which reads, from 1, have changed or are another's turn."""
    stale_ids: list[int] = []
    taken: list[str] = []
    news: News | None = None
    """After a conflict, of all the reads that found a record. None if too many have changed."""
    was_in_doubt: bool = False
    """Its answer was lost, so `taken` is not known."""
    has_woken: bool = False
    """It has made a waiting reaction due."""


class Session(Protocol):
    id: int

    def valid(self) -> bool: ...

    def lose(self) -> None: ...


class Returned(Struct, array_like=True):
    id: str
    tried: bool
    note: str
    declined_at: int | None
    """If this session does not want it again: the `seq` of the instance that it judged."""


class Taken(Struct, array_like=True):
    id: str
    machine: int
    name: str
    """Its instance's key, sealed."""
    effect: str
    tried: bool
    note: str
    due: int
    left: int
    """The microseconds until then, on the server's clock."""


class Trade(Struct):
    """Of claims on effects."""

    session: Session
    number: int
    """Higher than the last one's, so that a call which arrives late is told from it."""
    horizon: int
    """The effects that are due by then may be taken."""
    returned: list[Returned]
    wanted: list[tuple[int, str, int, int | None]]
    """A machine, a class of effects, how many, and how many retries if those are limited."""
    held: list[str] | None
    """If given, all that the session knows itself to hold. Any other is let go."""
    named: list[tuple[int, str, str]] = []
    """Effects to take whatever their place in line: a machine, a class and an idempotency key."""


class Look(NamedTuple):
    outlook: Outlook
    standings: list[Standing | None]
    """None where the table is lost."""
    returned: list[str]
    taken: list[Taken]
    crowded: list[bool] | None
    """For each that was wanted, whether more are due. None if the trade was made before."""


class Server(Store, Protocol):
    """`commit` and `look` are for one thread at a time. They go on from the outlook of the last
    such call, and raise CorruptLog if the server no longer has that history."""

    @property
    def lease(self) -> float: ...

    def key_checksum(self, key: str) -> int: ...

    def commit(self, proposal: Proposal, most_keys: int) -> Verdict:
        """If the answer is lost, it finds out the outcome, or else raises OutcomeUnknown."""

    def look(self, seats: Sequence[Seat], most_keys: int, trade: Trade | None = None) -> Look: ...

    def news(self, reads: Sequence[tuple[Read, int]]) -> News:
        """Takes each with the `seq` up to which it is known to be unchanged."""

    def go_live(self, name: str, seat: Seat, owing: Iterable[list[Facts]]) -> None:
        """Let commits write a machine's rows from now on, if the table has all its events."""

    def begin_session(self) -> Session: ...

    def end_session(self, session: Session, returned: Sequence[Returned] = ()) -> bool:
        """False if the server can't be told. The lease then ends it."""

    def leave_note(self, session: Session, id: str, note: str) -> None: ...

    def reconsider(self, session: Session, machine: int, ids: Collection[str] | None) -> None:
        """Take back that it has declined these effects, or any of that machine's."""

    def listen(self, wanted: Callable[[], bool], on_news: Callable[[], None]) -> None: ...

    def begin_closing(self) -> None:
        """From any thread. After a lease of silence from now on, every call fails at once."""
