"""What commands with a `command_id` led to."""

import bisect
import contextlib
import hashlib
from collections.abc import Sequence
from typing import Any

from msgspec import Raw, Struct

from durafold.core import limits, notices
from durafold.core.codec import Codec
from durafold.core.forms import Inexact
from durafold.log.entry import Entry

NULL = Raw(b"null")

_SMALL_BYTES = 1024
"""Each command id earns this much room for states."""
_MOST_LARGE = 1024
_EVENT_BYTES = 300
_LAST_BYTES = 512 << 10
"""Of the states that one instance passes through in one batch, or one chunk of a replay."""


class Outcome(Struct, array_like=True, gc=False):
    """Of one command."""

    part: int
    events: list[tuple[int, str, int, Raw]]
    """The `seq`, stored name, version and fields of each."""
    state: Raw
    """null if it is not kept."""
    version: int
    v: int = 0
    """The version of the state's class."""


class Remembered(Struct, array_like=True, gc=False):
    key: str
    id: str
    """As `digest` gives it."""
    commit: int
    at: int
    outcomes: list[Outcome]
    """Empty once the instance has been erased."""


def digest(key: str, command_id: str) -> str:
    """An id may hold a user's data, and has to be known again after that is erased."""
    return hashlib.blake2b(f"{len(key)} {key}{command_id}".encode(), digest_size=12).hexdigest()


def _weight(remembered: Remembered) -> int:
    weight = 600
    for outcome in remembered.outcomes:
        weight += len(outcome.state) + sum(_EVENT_BYTES + len(it[3]) for it in outcome.events)
    return weight


class Receipts:
    """Of one machine, those that have not been handed on to the table or to a base.

    A state for each id would make a growing state cost its square, in time and in room. So states
    are kept out of an allowance, which each id adds a little to.
    """

    def __init__(self) -> None:
        self.recent: dict[str, Remembered] = {}
        """By digest, oldest first."""
        self.unwritten: list[Remembered] = []
        self.bytes = 0
        """About how much memory they take."""
        self._allowance = limits.REMEMBERED_STATE_BYTES
        self._large: dict[str, int] = {}
        """The last size of some states that are not small."""
        self._among = (0, 0)
        self._seqs: dict[str, list[int]] = {}
        """By key, of the entries in that stretch that have a command id."""

    def add(
        self,
        entry: Entry,
        codec: Codec | None,
        state: Any,
        version: int,
        among: Sequence[Entry] = (),
    ) -> None:
        """`among` are the entries that are being folded with it."""
        erased = entry.type == notices.PLACEHOLDER
        id = entry.command_id if erased else digest(entry.key, entry.command_id)
        commit, found = entry.commit or entry.seq, self.recent.get(id)
        if found is None or found.commit != commit:
            self.keep(found := Remembered(entry.key, id, commit, entry.at, []))
            self._allowance = min(self._allowance + _SMALL_BYTES, limits.REMEMBERED_STATE_BYTES)
        if erased:
            return
        if not found.outcomes or found.outcomes[-1].part != entry.part:
            found.outcomes.append(Outcome(entry.part, [], NULL, 0))
        outcome = found.outcomes[-1]
        self.bytes -= len(outcome.state)
        self._allowance += len(outcome.state) - len(NULL)
        outcome.state, outcome.version = NULL, version
        if codec is not None and state is not None and not self._is_outdated(entry, among):
            self._keep_state(outcome, entry.key, codec, state)
        if not entry.type.startswith(notices.PREFIX):
            outcome.events.append((entry.seq, entry.type, entry.v, entry.data.copy()))
            self.bytes += _EVENT_BYTES + len(entry.data)
        self.bytes += len(outcome.state)

    def _is_outdated(self, entry: Entry, among: Sequence[Entry]) -> bool:
        """Of many large states of one instance, a repeat is most likely to ask for the last."""
        if entry.key not in self._large or len(among) < 2:
            return False
        if self._among != (stretch := (among[0].seq, among[-1].seq)):
            self._among, self._seqs = stretch, {}
            for it in among:
                if it.command_id and it.machine == entry.machine:
                    self._seqs.setdefault(it.key, []).append(it.seq)
        seqs = self._seqs[entry.key]
        return (len(seqs) - bisect.bisect(seqs, entry.seq)) * self._large[entry.key] > _LAST_BYTES

    def keep(self, remembered: Remembered) -> None:
        self.recent.pop(remembered.id, None)
        self.recent[remembered.id] = remembered
        self.unwritten.append(remembered)
        self.bytes += _weight(remembered)

    def forget(self, upto: int) -> None:
        """Those that the table has."""
        self.recent = {id: it for id, it in self.recent.items() if it.commit > upto}
        self.bytes = sum(map(_weight, self.recent.values()))

    def _keep_state(self, outcome: Outcome, key: str, codec: Codec, state: Any) -> None:
        # A large state leaves half of the allowance to the small ones.
        reserve = self._large.get(key, 0) and self._large[key] + limits.REMEMBERED_STATE_BYTES // 2
        if self._allowance <= reserve:
            return
        size = limits.REMEMBERED_STATE_BYTES  # To fail takes long, so it is not tried again.
        with contextlib.suppress(Inexact):
            outcome.state, outcome.v = Raw(codec.encode_state(state)), state.__stored_version__
            size = len(outcome.state)
            self._allowance -= size - len(NULL)
        self._large.pop(key, None)
        if size > _SMALL_BYTES:
            self._large[key] = size
            if len(self._large) > _MOST_LARGE:
                del self._large[next(iter(self._large))]
