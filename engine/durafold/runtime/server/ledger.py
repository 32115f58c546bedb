"""The commit path on a server: decide on what is in memory, and propose that as one batch."""

import contextlib
import logging
import time
from collections.abc import Callable, Collection
from functools import partial
from typing import cast

from durafold.core.errors import ClaimLost, Error, OutcomeUnknown, StorageError, Unreachable
from durafold.log.base import BaseReplaced
from durafold.log.entry import Entry
from durafold.log.receipts import Receipts
from durafold.log.server import Busy, Look, Outlook, Server, Trade, Verdict
from durafold.log.table import opening
from durafold.log.table.cache import Cache
from durafold.log.table.database import TableDamaged, TableLost
from durafold.log.table.filling import open_live
from durafold.log.table.live import LiveCache
from durafold.log.table.reading import Reading, Seat
from durafold.runtime.commit.batch import FULL_BYTES, Name
from durafold.runtime.commit.ledger import Ledger
from durafold.runtime.commit.request import Request
from durafold.runtime.followers import Filter
from durafold.runtime.server.batch import Ids, ServerBatch
from durafold.runtime.server.claims import Room, ServerClaims
from durafold.runtime.server.conflicts import Conflicts, Setback

log = logging.getLogger("durafold")

_DECIDING_SECONDS = 0.05
"""A batch takes no more requests after this, so that a conflict wastes little."""
_FEWEST_KEYS = 64
"""Of the others' events, whose keys an engine asks for whatever it is waiting for."""
_TRIES = 8
_PATIENCE_SECONDS = 5.0
"""Only so that a `decide` which reads its own engine does not wait for itself for ever."""


class ServerLedger(Ledger):
    claims: ServerClaims

    def _set_up(self) -> None:
        self.server = cast(Server, self.store)
        self.claims = ServerClaims(self.server, self.claims.served, self.host)
        self.on_outdated: Callable[[], None] = lambda: None
        """Is called when an instance that is in use may have changed."""
        self.reviews: dict[str, int] = {}
        self.gains = 0
        """How often a poll has brought anything."""
        self._cache: LiveCache | None = None
        self._receipts: dict[str, Receipts] = {}
        self._conflicts = Conflicts(self._round)
        self._in_use = 0

    @property
    def sound(self) -> bool:
        return self._cache is not None and self.view.ended is None

    @property
    def is_behind(self) -> bool:
        return False

    def leave_the_line(self) -> None:
        """A place in line runs out by itself."""

    # Committing.

    def commit(self, requests: list[Request]) -> None:
        """Needs `mutex`. Tries one batch of them, so that its senders don't wait for the rest."""
        waiting = [it for it in requests if not it.settled]
        for request in waiting:
            request.is_held_up = False
        try:
            self.check_open()
            with (cache := self._live()).turn:
                self._conflicts.commit_some(cache, waiting)
            cache.trim()
            self._note_outage(None)
        except (Unreachable, Busy, TableLost, BaseReplaced) as error:
            self._consider(error)
            for request in waiting:
                if not request.settled:
                    request.result = request.error = None
                    request.is_held_up = True
        except Error as error:
            self._consider(error)
            for request in waiting:
                if not request.settled and (
                    request.is_proposed or not isinstance(error, OutcomeUnknown)
                ):
                    request.fail(error)
        except BaseException:
            self._cache = None
            for request in waiting:
                if not request.settled:
                    request.fail(OutcomeUnknown("the commit was interrupted: repeat it by its id"))
            raise

    def _round(
        self, cache: LiveCache, requests: list[Request], ids: Ids, in_line_since: float | None
    ) -> Setback:
        batch = ServerBatch(cache, self.claims, self.keys, self.host, self.ranks, ids)
        self.claims.begin_batch()
        taken: list[Request] = []
        deadline = time.monotonic() + _DECIDING_SECONDS
        for request in requests:
            if batch.size >= FULL_BYTES or (taken and time.monotonic() > deadline):
                break
            batch.touched, batch.is_repeating = [], bool(request.needs)
            if not self._try(request, batch):
                break
            request.needs = batch.touched
            if request.needs:
                taken.append(request)
            else:
                request.settled = True
        if not taken:
            return Setback([])
        turn = 0.0
        if in_line_since is not None:
            turn = min(3 * (time.monotonic() - in_line_since) + 0.1, self.server.lease)
        fences = {
            it.claim.fence for it in taken if it.claim and not isinstance(it.error, ClaimLost)
        }
        proposal, began = batch.proposal(self._receipts, fences, turn), time.perf_counter()
        for request in taken:
            request.is_proposed = True
        try:
            verdict = self.server.commit(proposal, self._most_keys())
        except (Unreachable, OutcomeUnknown):
            self.claims.doubt()
            raise
        if verdict.outcome == "done":
            if verdict.was_in_doubt:
                self.claims.doubt()
            self._adopt(cache, batch, verdict, proposal.over(), time.perf_counter() - began)
            for request in taken:
                request.settled = True
            return Setback([])
        for request in taken:
            request.result = request.error = None
            request.is_proposed = False
        with self.view.lock:
            self._see(cache, verdict.outlook)
        self.view.announce()
        if verdict.outcome == "lost":
            raise self._loss(cache)
        if verdict.outcome == "fenced":
            self.claims.lose_all()
        names, asked = list(batch.reads), list(batch.ids)
        unknown = stale = frozenset(names[n - 1] for n in verdict.stale)
        if verdict.news is not None:
            found = [it.name for it in proposal.reads if it.seq]
            left = cache.take({names[n]: it for n, it in verdict.news.items()}, found, cache.seq)
            unknown = stale.difference(found).union(left)
        cache.check(unknown)
        # Another's turn is listed too, and has no news of its own.
        is_first = 0 < len(verdict.stale) == len(verdict.news or ())
        return Setback(taken, stale, tuple(asked[n - 1] for n in verdict.stale_ids), is_first)

    def _adopt(
        self,
        cache: LiveCache,
        batch: ServerBatch,
        verdict: Verdict,
        over: Collection[str],
        seconds: float,
    ) -> None:
        view, entries = self.view, batch.entries
        with view.lock:
            self._see(cache, verdict.outlook)
            cache.seq = entries[-1].seq if entries else cache.seq
            cache.note_checked(batch.reads, cache.seq)
            if entries:
                self.meter.note(batch.commits, seconds)
                if batch.keys:
                    self._follow_effects(batch)
                if verdict.taken or over:
                    last = {(it.machine, it.key): it.seq for it in entries}
                    self.claims.committed(verdict.taken, over, last)
                view.apply(entries, own=True)
                for name, weight in batch.weights.items():
                    cache.reweigh(name, weight)
                cache.tallies |= batch.tallies
                for name, large in batch.large.items():
                    cache.large.pop(name, None)
                    cache.large |= {name: large} if large else {}
            elif over:
                self.claims.committed((), over, {})
        view.announce()
        has_news = verdict.outlook.keys != [] and (self._in_use or view.wants_news)
        if has_news or (verdict.has_woken and self.claims.served):
            self.on_outdated()

    def _most_keys(self) -> int:
        """So that knowing what has changed costs no more than asking about each that is in use."""
        return max(_FEWEST_KEYS, 4 * (self._in_use + len(self.view.followers)))

    def _see(self, cache: LiveCache, outlook: Outlook) -> None:
        """Needs the view's lock."""
        if outlook.seq != cache.seq and self.view.followers:
            keys, checksum = outlook.keys and set(outlook.keys), self.server.key_checksum

            def may_concern(name: Filter) -> bool:
                concerns = keys is None or name[1] is None or checksum(name[1]) in keys
                self.gains += concerns
                return concerns

            self.view.followers.pass_over(outlook.seq, may_concern)
        cache.see(outlook)

    # Opening, and losing the table.

    def _live(self) -> LiveCache:
        tries = 0
        while True:
            try:
                return self._cache or self._open()
            except (TableLost, BaseReplaced) as error:
                self._give_up_the_fold(error)
                if (tries := tries + 1) == _TRIES:
                    raise

    def _open(self) -> LiveCache:
        server, old, now = self.server, self.view.fold, self.host.microseconds()
        while not self.ranks.settled:
            self.ranks.record(self._highest_revision)
        server.migrate()
        self._first_seq = server.first_seq()
        cache = open_live(server, self.machines, old.every_effect, old.limit, old.lock, now)
        cache.in_use = lambda name: (
            self.in_use(name) or self.view.is_watched(name) or name in self.claims.unseen
        )

        def release(name: Name) -> None:
            self._forget(name)
            cache.forget(name)

        cache.on_release = release
        look = server.look(self._seats(cache), 0)
        cache.see(look.outlook)
        cache.check(self.view.watched())
        self._stand(cache, look)
        cache.outage, cache.wants_every_state = lambda: self.outage, self.view.is_watched
        cache.on_news, cache.on_reloaded = partial(self._take_news, cache), self.view.reloaded
        if self.claims.served:
            self.claims.open_session()
        self.keys = {}
        self._note_outage(None)
        self.view.replace(cache)
        self._cache, self.recovered = cache, True
        return cache

    def _highest_revision(self, machine: str) -> int:
        with contextlib.suppress(TableLost):
            listing = Reading(self.server.database).survey().machines.get(machine)
            return listing.revision if listing else 0
        return 0

    def _seats(self, cache: LiveCache) -> list[Seat]:
        return [cache.seat(it) for it in cache.shelves]

    def _loss(self, cache: LiveCache) -> TableLost:
        """A machine or an edition that was dropped is entered again. Anything else is damage."""
        survey = cache.reading.survey()
        machines, editions = (
            {it.id for it in some} for some in (survey.machines.values(), survey.editions)
        )
        if all(
            it.machine in machines and it.edition in {0, *editions} for it in self._seats(cache)
        ):
            return TableDamaged("its list of effects was emptied")
        return TableLost("the table of instances was deleted or replaced")

    def _drop_the_fold(self) -> None:
        self._cache = None

    def start_over(self, cache: Cache, error: TableLost) -> None:
        with self.mutex, self._outside_a_commit(raising=True):
            self.check_open()
            if cache is self._cache:
                self._give_up_the_fold(error)
            self._live()

    def _consider(self, error: Error) -> None:
        if isinstance(error, Unreachable):
            self._note_outage(error)
        elif not isinstance(error, (BaseReplaced, OutcomeUnknown)):  # The next read tells.
            super()._consider(error)

    def _note_outage(self, error: Unreachable | None) -> None:
        if error is not None and self.outage is None:
            log.warning("%s. The engine keeps trying", error)
        elif error is None and self.outage is not None:
            log.warning("the log's server answers again")
        self.outage = error

    # Keeping up.

    def _take_news(self, cache: LiveCache, entries: list[Entry]) -> None:
        """A read in another thread may still be at a fold that has been replaced."""
        with self.view.lock:
            if cache is self.view.fold:
                self.gains += 1
                self.view.apply(entries, own=False, in_order=False)
            else:
                cache.apply(entries)

    def catch_up(self) -> None:
        """Needs `mutex`. Learns where the log ends, and so which copies are outdated."""
        try:
            self._look(None)
        except Busy:
            if self.recovered:
                raise

    def _look(self, trading: Callable[[LiveCache], Trade] | None) -> tuple[Look, Trade | None]:
        tries = 0
        while True:
            cache = self._live()
            try:
                with cache.turn:
                    trade = trading(cache) if trading else None
                    look = self.server.look(self._seats(cache), self._most_keys(), trade)
                    with self.view.lock:
                        self._see(cache, look.outlook)
                    self._stand(cache, look)
                self._note_outage(None)
                return look, trade
            except TableLost as error:
                self.claims.doubt()
                self._give_up_the_fold(error)
                if (tries := tries + 1) == _TRIES:
                    raise

    def _stand(self, cache: LiveCache, look: Look) -> None:
        for shelf, standing in zip(cache.shelves.values(), look.standings, strict=True):
            if standing is None:
                raise self._loss(cache)
            if standing.upto is not None:
                with cache.lock:
                    shelf.covers, shelf.is_swept = standing.needs, standing.upto >= standing.needs
                self.reviews[shelf.name] = standing.reviews or 0

    def refresh(self) -> None:
        self.check_open()
        patience = time.monotonic() + _PATIENCE_SECONDS
        while not self.outage and time.monotonic() < patience:
            if self.mutex.acquire(timeout=0.05):
                self.mutex.release()  # Taken anew, so that Ctrl-C can't leave it held.
                with self.mutex, self._outside_a_commit():
                    self.check_open()
                    self.catch_up()
                    self.view.fold.trim()
                self.view.announce()
                break
        self.check_open()

    def freshen(self) -> None:
        self.check_open()
        with self.mutex, self._outside_a_commit(raising=True):
            self.check_open()
            self.catch_up()
            self.view.fold.trim()
        self.view.announce()

    def look_around(self, in_use: Collection[Name], wanted: list[Room], look: bool) -> None:
        """Needs `mutex`. Trades claims, and brings what is in use up to date."""
        with self._outside_a_commit():
            self.check_open()
            doubting = self.view.doubting()
            self._live()
            self.ranks.keep_attending()
            if look:
                self.ranks.try_to_look()
            self._follow_the_base()
            names = [*in_use, *self.view.watched()]
            self._in_use = len(names)
            self._trade(names, wanted)
            self.view.assure(doubting)
        self.view.announce()

    def _trade(self, names: list[Name], wanted: list[Room]) -> None:
        claims = self.claims

        def trading(cache: LiveCache) -> Trade:
            return claims.trade(wanted, {it: cache.seat(it).machine for it in cache.shelves})

        try:
            look, trade = self._look(trading if claims.served else None)
            cache, taken = self._live(), []
            if trade is not None:
                claims.traded(trade, look)
                machines = {cache.seat(it).machine: it for it in cache.shelves}
                taken = [(it, claims.took(trade, it, machines[it.machine])) for it in look.taken]
            with cache.turn:
                outdated = [it for it in names if not cache.is_current(it)]
                cache.check([*outdated, *(held.name for _, held in taken)])
                with self.view.lock:
                    for it, held in taken:
                        claims.keep(it.id, held, cache.clean[held.name].seq)
                        if self.fresh.pop(it.id, None) is not None and not it.tried:
                            self.fresh[it.id] = held
                        self.view.touch(held.name, it.id)
        except StorageError:
            claims.doubt()
            raise
        cache.trim()
        self.gains += bool(taken)

    def _follow_the_base(self) -> None:
        """A base holds its maker's states. If that was other code, they are this code's too."""
        if (first_seq := self.server.follow_first_seq()) != self._first_seq and self._cache:
            with contextlib.suppress(BaseReplaced):
                base, lineage = self.server.base(), self.server.read_revisions()
                for it in self._cache.shelves.values():
                    if it.machine and it.digest != opening.edition_of(it.machine, base, lineage):
                        self._cache = None
                self._first_seq = first_seq
