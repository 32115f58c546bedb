"""Which effects this process may run, on a server: those that its session holds, one by one.

An engine takes no more than it can start, so effects spread over any number of workers, and one
that is suspended holds up only what it was about to run. It takes an effect in the commit that
opens it, or at a poll, and gives it back as soon as it has no job for it.
"""

import time
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING

from durafold.core.values import Effect, Timer
from durafold.log.server import Returned, Server, Session, Taken, Trade
from durafold.log.table.rows import unseal_names
from durafold.runtime.claims import Claims, Held, Shard
from durafold.runtime.host import Host

if TYPE_CHECKING:
    from durafold.runtime.jobs import Job

Name = tuple[str, str]

LOOK_AHEAD = 1.2
"""A timer or a retry is taken so many seconds before it is due, which is more than a poll takes."""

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
        self, row: _Row, holder: str | None, session: Session, name: Name, tried: bool
    ) -> None:
        super().__init__(row, holder)
        self.row, self.session, self.name = row, session, name
        self.fence, self.has_run = session.id, tried
        self.seq = 0
        """Its instance has it from this event on."""
        self.is_seen = self.is_over = False
        self.declined_at: int | None = None
        self.queued_at: float | None = None


class ServerClaims(Claims):
    """Commits and polls add to `held`. Only trio's thread takes from it, until closing."""

    held: dict[Shard, HeldEffect]  # type: ignore[assignment]

    def __init__(self, server: Server, served: Collection[str], host: Host) -> None:
        super().__init__(server, served)
        self.room_for: Callable[[Effect, int], bool] = lambda effect, taken: False
        """Whether one more could soon be started, beside so many of its class."""
        self.unseen: dict[Name, list[tuple[str, HeldEffect]]] = {}
        """Those whose instances have not been looked at since they were taken."""
        self._server, self._host = server, host
        self._session: Session | None = None
        self._offers: dict[str, HeldEffect] = {}
        self._offered: dict[type, int] = {}
        self._returned: dict[str, Returned] = {}
        self._declined: dict[str, None] = {}
        self._reconsidered: dict[str, set[str] | None] = {}
        self._compared_at = 0.0
        self._unclaimed = Held(_Row(server, _Nobody(), "", b""), None)
        """Stands for the claim on an effect that was committed here, and left for a poll."""

    def _hold(self, session: Session, name: Name, id: str, note: str, tried: bool) -> HeldEffect:
        holder = self.holder if name[0] in self.counted else None
        row = _Row(self._server, session, id, note.encode() if holder else b"")
        return HeldEffect(row, holder, session, name, tried)

    # In a commit.

    def begin_batch(self) -> None:
        self._offers, self._offered = {}, {}

    def for_commit(self, name: Name, id: str, effect: Effect, revision: int) -> Held | None:
        if name[0] not in self.served or self.pool_of(effect) is None:
            return None
        session, taken = self._session, self._offered.get(type(effect), 0)
        is_far = isinstance(effect, Timer) and effect.at > self._now() + LOOK_AHEAD
        if session is None or not session.valid() or is_far or not self.room_for(effect, taken):
            return self._unclaimed
        self._offered[type(effect)] = taken + 1
        held = self._offers[id] = self._hold(session, name, id, "", tried=False)
        return held

    def taker(self, id: str) -> int | None:
        return held.fence if (held := self._offers.get(id)) else None

    def committed(
        self, taken: Collection[str], over: Collection[tuple[str, str]], seq: Mapping[Name, int]
    ) -> None:
        for shard in over:
            if held := self.held.get(shard):
                held.is_over = True
        for id in taken:
            if held := self._offers.get(id):
                self._add(id, held, seq[held.name])

    def _add(self, id: str, held: HeldEffect, seq: int) -> None:
        held.seq, held.session.is_busy = seq, True
        self.held[held.name[0], id] = held
        self._returned.pop(id, None)
        self.unseen.setdefault(held.name, []).append((id, held))

    def _now(self) -> float:
        return self._host.microseconds() / 1e6

    # In trio's thread.

    def admits(self, job: "Job") -> bool:
        job.shard = (job.name[0], job.id)
        if (held := self.held.get(job.shard)) is not None and held.valid():
            return True
        if job.alone:
            job.wants_claim = False
        elif job.id in self._declined:
            del self._declined[job.id]
            if (ids := self._reconsidered.setdefault(job.name[0], set())) is not None:
                ids.add(job.id)
        return job.alone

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
        if left:
            self.unseen[name] = left

    def reconsider(self, machine: str) -> None:
        self._reconsidered[machine] = None

    def give_back(self, wanted: Collection[Shard]) -> None:
        """Those that have no job, at the next poll. And lets go of those that are lost."""
        for shard, held in list(self.held.items()):
            if not held.valid():
                self.releases += 1
            elif not held.is_seen or shard in wanted:
                continue
            if self.held.get(shard) is held:
                self._return(str(shard[1]), self.held.pop(shard))

    def _return(self, id: str, held: HeldEffect) -> None:
        held.release()
        if held.session is self._session and not held.is_over:
            self._returned[id] = Returned(
                id, held.has_run, held.row.last.decode(), held.declined_at
            )
            if held.declined_at is not None:
                self._declined[id] = None
                if len(self._declined) > _MOST_DECLINED:
                    del self._declined[next(iter(self._declined))]

    @property
    def has_returns(self) -> bool:
        return bool(self._returned or self._reconsidered)

    # In a poll.

    def open_session(self) -> Session:
        if (old := self._session) is None or not old.valid():
            if old is not None:
                self._server.end_session(old)
            self._session, self._returned, self._declined = None, {}, {}
            self._session = self._server.begin_session()
        assert self._session is not None
        return self._session

    def trade(self, wanted: list[tuple[str, str, int]], ids: Mapping[str, int]) -> Trade:
        """`wanted` has a machine, a class and a number. `ids` are the machines' in the table."""
        session = self.open_session()
        for machine, some in list(self._reconsidered.items()):
            self._server.reconsider(session, ids[machine], some and set(some))
            del self._reconsidered[machine]
        held = None
        if time.monotonic() - self._compared_at > self._server.lease:
            self._compared_at = time.monotonic()
            held = [*(str(it[1]) for it in list(self.held)), *self._returned]
        session.is_busy = bool(self.held)
        horizon = round((self._now() + LOOK_AHEAD) * 1e6)
        rooms = [(ids[machine], effect, room) for machine, effect, room in wanted if room > 0]
        return Trade(session, horizon, list(self._returned.values()), rooms, held)

    def doubt(self) -> None:
        """An answer was lost, in which the session may have been given effects."""
        self._compared_at = 0.0

    def took(self, trade: Trade, taken: Taken, machine: str) -> HeldEffect:
        name = (machine, unseal_names(taken.name.encode())[0][1])
        return self._hold(trade.session, name, taken.id, taken.note, taken.tried)

    def traded(self, trade: Trade, returned: Collection[str]) -> None:
        for it in trade.returned:
            if it.id in returned and self._returned.get(it.id) is it:
                del self._returned[it.id]

    def keep(self, id: str, held: HeldEffect, seq: int) -> None:
        """Needs the view's lock."""
        self._add(id, held, seq)

    def lose_all(self) -> None:
        if self._session is not None:
            self._session.lose()

    def release_all(self) -> None:
        while self.held:
            shard, held = self.held.popitem()
            self._return(str(shard[1]), held)
        if (session := self._session) is not None:
            returned, self._session, self._returned = list(self._returned.values()), None, {}
            self._server.end_session(session, returned)


class _Nobody:
    id, is_busy = 0, False

    def valid(self) -> bool:
        return False

    def lose(self) -> None:
        pass
