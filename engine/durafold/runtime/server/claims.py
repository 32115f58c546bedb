"""Which effects this process may run, on a server: those that its session holds, one by one.

An engine takes no more than it can start, so effects spread over any number of workers, and one
that is suspended holds up only what it was about to run. It takes an effect in the commit that
opens it, or at a poll, and gives it back as soon as it has no job for it.

A timer or a retry is claimed about a second before it is due. If the server's clock is set back,
the waits that nobody has claimed yet get longer by that much. Rows don't name their pool, so a new
worker declines each due effect of another pool once, up to 512 at a time.

A handler that has lost its claim gets `ClaimLost` from its calls of the kits too, so a cleanup
lease that it took stays held until its process ends or another caller releases it.
"""

import itertools
import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING

from durafold.core.values import Effect, Timer
from durafold.log.server import LOOK_AHEAD, Look, Returned, Server, Session, Taken, Trade
from durafold.log.table.rows import due_at, longest_wait, unseal_names
from durafold.runtime.effects.claims import Claims, Held, Shard
from durafold.runtime.host import Host

if TYPE_CHECKING:
    from durafold.runtime.effects.jobs import Job

Name = tuple[str, str]
Kind = tuple[str, str]
"""A machine, and a class of its effects."""
Room = tuple[str, str, int, int | None]
"""A kind, how many of it are wanted, and how many retries if those are limited."""

_MOST_DECLINED = 10_000


class _Row:
    """An effect's row, as a claim. A note that need not be waited for goes with its return."""

    def __init__(self, server: Server, session: Session, id: str, note: bytes) -> None:
        self._server, self._session, self._id, self.last = server, session, id, note
        self.is_released = False

    def valid(self) -> bool:
        return not self.is_released and self._session.valid()

    def note(self) -> bytes:
        return self.last

    def leave(self, note: bytes, wait: bool) -> None:
        self.last = note
        if wait:
            self._server.leave_note(self._session, self._id, note.decode())

    def release(self) -> None:
        self.is_released = True


class HeldEffect(Held):
    def __init__(
        self, row: _Row, holder: str | None, session: Session, name: Name, effect: str, tried: bool
    ) -> None:
        super().__init__(row, holder)
        self.row, self.session, self.name, self.kind = row, session, name, (name[0], effect)
        self.fence, self.has_run = session.id, tried
        self.seq = 0
        """Its instance has it from this event on."""
        self.is_seen = False
        self.declined_at: int | None = None
        self.queued_at: float | None = None
        self.due: tuple[int, float] | None = None
        """As the server has it: on its clock, and on this host's monotonic one."""


class ServerClaims(Claims):
    """Commits and polls add to `held`. Only trio's thread takes from it, until closing, and never
    during a poll."""

    held: dict[Shard, HeldEffect]  # type: ignore[assignment]

    def __init__(self, server: Server, served: Collection[str], host: Host) -> None:
        super().__init__(server, served)
        self.room_for: Callable[[Effect, int], bool] = lambda effect, taken: False
        """Whether one more could soon be started, beside so many of its class."""
        self.on_left: Callable[[], None] = lambda: None
        """Is called when there may be an effect for a poll to take."""
        self.on_admitted: Callable[[], None] = lambda: None
        self.unseen: dict[Name, list[tuple[str, HeldEffect]]] = {}
        """Those whose instances have not been looked at since they were taken."""
        self.crowded: set[Kind] = set()
        """Some of these are due and have no holder. A commit takes no new one ahead of them."""
        self.awaited: list[tuple[str, str, str]] = []
        """Machines, classes and keys of effects that the next trade takes ahead of their turn."""
        self.passed_over = Counter[Kind]()
        """How many of them were declined since more were last asked for."""
        self._server, self._host = server, host
        self._session: Session | None = None
        self._offers: dict[str, HeldEffect] = {}
        self._offered: dict[type, int] = {}
        self._returned: dict[Session, dict[str, Returned]] = {}
        """For each session that the server may still have."""
        self._declined: dict[str, None] = {}
        self._reconsidered: dict[str, set[str] | None] = {}
        self._reconsidering: list[tuple[str, set[str] | None]] = []
        self._trades = 0
        self._asked: list[Kind] = []
        self._compared_at = -math.inf
        self._is_comparing = False
        """Whether a list of all that is held may be on its way. It would free what is taken now."""
        self._unclaimed = Held(_Row(server, _Nobody(), "", b""), None)
        """Stands for the claim on an effect that was committed here, and left for a poll."""

    def _hold(
        self, session: Session, name: Name, id: str, effect: str, note: str, tried: bool
    ) -> HeldEffect:
        holder = self.holder if name[0] in self.counted else None
        row = _Row(self._server, session, id, note.encode() if holder else b"")
        return HeldEffect(row, holder, session, name, effect, tried)

    # In a commit.

    def begin_batch(self) -> None:
        self._offers, self._offered = {}, {}

    def for_commit(self, name: Name, id: str, effect: Effect, revision: int) -> Held | None:
        if name[0] not in self.served or self.pool_of(effect) is None:
            return None
        if isinstance(effect, Timer) and effect.at > self._now() + LOOK_AHEAD:
            return self._unclaimed
        session, taken = self._session, self._offered.get(type(effect), 0)
        kind = (name[0], effect.__stored_name__)
        may_take = not self._is_comparing and kind not in self.crowded
        if not (session and session.valid() and may_take and self.room_for(effect, taken)):
            if kind not in self.crowded:
                self.crowded = self.crowded | {kind}
                self.on_left()
            return self._unclaimed
        self._offered[type(effect)] = taken + 1
        held = self._offers[id] = self._hold(session, name, id, kind[1], "", tried=False)
        return held

    def taker(self, id: str) -> int | None:
        return held.fence if (held := self._offers.get(id)) else None

    def committed(
        self, taken: Collection[str], over: Collection[str], seq: Mapping[Name, int]
    ) -> None:
        for machine, id in itertools.product(self.served, over):
            if held := self.held.get((machine, id)):
                held.row.release()  # The same key may get a new row, which anyone can take.
        for id in taken:
            if held := self._offers.get(id):
                self.keep(id, held, seq[held.name])

    def keep(self, id: str, held: HeldEffect, seq: int) -> None:
        """Needs the view's lock."""
        held.seq = seq
        self.held[held.name[0], id] = held
        self.unseen.setdefault(held.name, []).append((id, held))

    def _now(self) -> float:
        return self._host.microseconds() / 1e6

    # In trio's thread.

    def admits(self, job: "Job") -> bool:
        job.shard = (job.name[0], job.id)
        if (held := self.held.get(job.shard)) is not None and held.valid():
            held.declined_at = None
            self.on_admitted()
            return True
        if job.alone:
            job.wants_claim = False
        elif job.id in self._declined:
            del self._declined[job.id]
            if (ids := self._reconsidered.setdefault(job.name[0], set())) is not None:
                ids.add(job.id)
        return job.alone

    def longest_wait(self, job: "Job") -> float:
        """If its row is due before its own time, the server has measured the length of its wait."""
        if (held := self.held.get(job.shard)) and held.due and job.owed and not job.started:
            is_measured = held.due[0] < due_at(job.owed) and longest_wait(job.owed) > 0
            return held.due[1] - time.monotonic() if is_measured else math.inf
        return math.inf

    def compared(self, name: Name, seq: int, jobs: "Mapping[str, Job]") -> None:
        """Needs the view's lock."""
        left = []
        for id, held in self.unseen.pop(name, ()):
            if held.seq > seq:
                left.append((id, held))
                continue
            held.is_seen = True
            if id not in jobs or not jobs[id].wants_claim:
                held.declined_at = seq
                if held.kind in self.crowded:
                    self.passed_over[held.kind] += 1
                    self.on_left()
        if left:
            self.unseen[name] = left

    def reconsider(self, machine: str) -> None:
        self._reconsidered[machine] = None

    def give_back(self, wanted: Collection[Shard], running: Collection[Held | None]) -> None:
        """Before a poll: those that have no job, and those that are lost, once nothing runs."""
        for shard, held in list(self.held.items()):
            is_kept = held.valid() and (not held.is_seen or shard in wanted)
            if not is_kept and held not in running and self.held.get(shard) is held:
                self._return(str(shard[1]), self.held.pop(shard))
        self._reconsidering += self._reconsidered.items()
        self._reconsidered = {}

    def _return(self, id: str, held: HeldEffect) -> None:
        is_over = held.row.is_released
        held.release()
        if not is_over and (returned := self._returned.get(held.session)) is not None:
            returned[id] = Returned(id, held.has_run, held.row.last.decode(), held.declined_at)
            if held.declined_at is not None:
                self._declined[id] = None
                if len(self._declined) > _MOST_DECLINED:
                    del self._declined[next(iter(self._declined))]

    @property
    def has_returns(self) -> bool:
        return bool(any(self._returned.values()) or self._reconsidered or self._reconsidering)

    # In a poll.

    def open_session(self) -> Session:
        """A lost one is ended once its attempts have, or else by its lease."""
        if lost := [it for it in self._returned if not it.valid()]:
            at_work = {it.session for it in list(self.held.values())}
            for old in [it for it in lost if it not in at_work]:
                if self._server.end_session(old, list(self._returned[old].values())):
                    del self._returned[old]
        if self._session is None or not self._session.valid():
            self._session = self._server.begin_session()
            self._returned = self._returned | {self._session: {}}
        return self._session

    def trade(self, wanted: list[Room], ids: Mapping[str, int]) -> Trade:
        """`ids` are the machines' in the table."""
        session = self.open_session()
        returned = self._returned[session]
        while self._reconsidering:
            machine, some = self._reconsidering[-1]
            for it in returned.values():
                if some is None or it.id in some:
                    it.declined_at = None
            self._server.reconsider(session, ids[machine], some)
            self._reconsidering.pop()
        held = None
        if time.monotonic() - self._compared_at > self._server.lease:
            self._compared_at, self._is_comparing = time.monotonic(), True
            ours = (str(id) for (_, id), it in list(self.held.items()) if not it.row.is_released)
            held = [*ours, *returned]
        self._trades, self._asked = self._trades + 1, [it[:2] for it in wanted]
        horizon = round((self._now() + LOOK_AHEAD) * 1e6)
        rooms = [(ids[it[0]], *it[1:]) for it in wanted]
        named = [(ids[machine], effect, id) for machine, effect, id in self.awaited]
        return Trade(session, self._trades, horizon, list(returned.values()), rooms, held, named)

    def doubt(self) -> None:
        """An answer was lost, in which the session may have been given effects."""
        self._compared_at = -math.inf

    def took(self, trade: Trade, taken: Taken, machine: str) -> HeldEffect:
        name, effect = (machine, unseal_names(taken.name.encode())[0][1]), taken.effect
        held = self._hold(trade.session, name, taken.id, effect, taken.note, taken.tried)
        held.due = (taken.due, time.monotonic() + taken.left / 1e6)
        return held

    def traded(self, trade: Trade, look: Look) -> None:
        if look.crowded is None:
            self.doubt()
            self.on_left()
            return
        self._is_comparing = False
        self.crowded = set(itertools.compress(self._asked, look.crowded))
        for id in look.returned:
            del self._returned[trade.session][id]

    def lose_all(self) -> None:
        if self._session is not None:
            self._session.lose()

    def release_all(self) -> None:
        while self.held:
            shard, held = self.held.popitem()
            self._return(str(shard[1]), held)
        sessions, self._session, self._returned = self._returned, None, {}
        for session, returned in sessions.items():
            self._server.end_session(session, list(returned.values()))


class _Nobody:
    id = 0

    def valid(self) -> bool:
        return False

    def lose(self) -> None:
        pass
