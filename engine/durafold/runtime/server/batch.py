"""A batch that notes what it reads, and becomes a proposal for the server.

It asks the server nothing: an instance that is not in memory is taken to be new, and a command id
to be unknown. The commit says if that was wrong.
"""

from collections.abc import Sequence
from typing import Any

from msgspec import Raw

from durafold.core import notices
from durafold.core.machine import AnyMachine
from durafold.core.messages import Receipt, Send
from durafold.log.entry import Entry
from durafold.log.instances import MANY, Instance, Owed, changed_by
from durafold.log.receipts import NULL, Receipts, Remembered, digest
from durafold.log.server import Due, Proposal, Read, Written
from durafold.log.stored_states import without_fault
from durafold.log.table import owed_apart, rows, schema
from durafold.log.table.live import LiveCache, advance
from durafold.log.table.reading import Seat
from durafold.log.table.rows import PROVISIONAL, Facts, Folded, StateRow, Trace
from durafold.runtime.commit.batch import Batch, Name
from durafold.runtime.commit.pending import Keys
from durafold.runtime.commit.ranks import Ranking
from durafold.runtime.host import Host
from durafold.runtime.server.claims import ServerClaims

_LARGE_BYTES = 8192
_BYTES_FOR_AN_EVENT, _LONGEST_TAIL = 4096, 4096
"""A large state is written again after an event for each so many bytes, or that many events."""

Id = tuple[str, str, str]
"""A machine, a key and a digest."""
Ids = dict[Id, Remembered | None]


class ServerBatch(Batch):
    def __init__(
        self,
        cache: LiveCache,
        claims: ServerClaims,
        keys: dict[Name, Keys],
        host: Host,
        ranks: Ranking,
        known_ids: Ids,
    ) -> None:
        super().__init__(cache, cache.server, claims, keys, host, ranks)
        self._seq = self._start = PROVISIONAL
        self._cache, self._offers, self._known_ids = cache, claims, known_ids
        self.reads: dict[Name, Read] = {}
        self.ids: dict[Id, int] = {}
        self.touched: list[Name] = []
        """Each time that an instance is looked at."""
        self.is_repeating = False
        """Whether the request at hand has been decided in vain before."""
        self.weights: dict[Name, int] = {}
        self.large: dict[Name, tuple[int, int] | None] = {}
        self.tallies: dict[Name, owed_apart.Tally] = {}
        self._outcomes: list[tuple[Entry, AnyMachine, object, int]] = []
        self._scrub_due = 0
        self._wholes: list[tuple[Seat, int, Name]] = []

    def read(self, name: Name) -> Instance:
        """After a conflict it asks the server, or each read that follows would cost another."""
        cache, may_ask = self._cache, self.is_repeating and name not in self.reads
        if may_ask and (name not in cache.clean or cache.outdated([name])):
            cache.check([name])
        return self._find(name)

    def read_all(self, machine: AnyMachine, reader: Name) -> dict[str, Any]:
        self._wholes.append((self._cache.seat(machine.name), self._cache.seq, reader))
        return super().read_all(machine, reader)

    def origin(self, machine: str) -> int:
        return self._cache.origin(machine)

    def stored(self, name: Name) -> Instance | None:
        if (table := self._cache.tables.get(name[0])) is None:
            return None
        self.touched.append(name)
        if name not in self.reads:
            self.reads[name] = self._cache.read_of(name)
        return table.instances.get(name[1])

    def _find(self, name: Name) -> Instance:
        found = self.stored(name)
        if (instance := self.drafts.get(name) or found) is None:
            machine = self._cache.tables[name[0]].machine
            return Instance(machine.state() if machine else None)
        return instance

    def _remembered(self, send: Send, command_id: str) -> Remembered | None:
        machine = send.machine
        self.stored((machine.name, send.key))
        found = self._known_ids.get(id := (machine.name, send.key, digest(send.key, command_id)))
        self.ids[id] = found.commit if found else 0
        if found is None or found.at >= self._at - machine._remembers:
            return found
        seat, window = self._cache.seat(machine.name), machine.command_window
        later = self._cache.reading.ids_between(seat, found.commit, schema.LIVE, window)
        return found if later < window else None

    def _remember(
        self, id: str, sends: Sequence[Send], receipts: list[Receipt[Any]], entries: list[Entry]
    ) -> None:
        super()._remember(id, sends, receipts, entries)
        for n, entry in enumerate(entries, 1):
            receipt = receipts[entry.part]
            is_last = n == len(entries) or entries[n].part != entry.part
            state = receipt.state if is_last else None
            self._outcomes.append((entry, sends[entry.part].machine, state, receipt.version))

    def _owe_a_scrub(self, count: int, due: int) -> None:
        self._scrub_due = due

    def proposal(self, receipts: dict[str, Receipts], fences: set[int], turn: float) -> Proposal:
        cache, traces, finished = self._cache, dict[Name, Trace](), set[str]()
        has_notice: set[Name] = set()
        for entry in self.entries:
            if (trace := traces.get(name := (entry.machine, entry.key))) is None:
                old = cache.clean.get(name)
                trace = traces[name] = Trace(0, old.born, old.at) if old else Trace()
            advance(trace, entry)
            if entry.type.startswith(notices.PREFIX):
                has_notice.add(name)
            if entry.cause.startswith("effect:"):
                finished.add(entry.cause[7:])
        # A parked effect's row stays with its holder, or a retry could be taken by a second.
        finished &= {id for it in self.entries for id in it.closed}
        written = [self._written(name, it, name in has_notice) for name, it in traces.items()]
        self.reads = {name: self.reads[name] for name in traces} | self.reads
        ids = [(cache.seat(machine), key, id, seq) for (machine, key, id), seq in self.ids.items()]
        reads, remembered = list(self.reads.values()), self._receipts(receipts)
        proposal = Proposal(
            self.entries, reads, written, ids, remembered, finished, fences, self._scrub_due, turn
        )
        proposal.waits, proposal.wholes = self.lasting_waits(), self._wholes
        return proposal

    def _receipts(self, receipts: dict[str, Receipts]) -> list[tuple[Seat, Remembered]]:
        found = []
        for entry, machine, state, version in self._outcomes:
            its = receipts.get(machine.name) or receipts.setdefault(machine.name, Receipts())
            its.add(entry, self._cache.lineage.codecs[machine], state, version)
        for name, its in receipts.items() if self._outcomes else ():
            found += [(self._cache.seat(name), it) for it in its.unwritten]
            its.recent, its.unwritten, its.bytes = {}, [], 0
        return found

    def _written(self, name: Name, trace: Trace, has_notice: bool) -> Written:
        table, key = self._cache.tables[name[0]], name[1]
        before, after = table.instances.get(key), self.drafts[name] if trace.born else None
        trace.spans = [1, trace.seq]  # The server has an index of its own.
        if after is None:
            self.large[name], written = None, Written(Facts(key, trace), schema.GONE)
        else:
            extra = after.extra and without_fault(after.extra)
            facts = Facts(key, trace, after.version, after.owed, after.revision, extra)
            written = Written(facts, rows.flags_of(after))
        if (before and before.owed) or (after and after.owed):
            self._add_effects(
                written, name, (before and before.owed) or {}, (after and after.owed) or {}
            )
        if after is not None and table.machine is not None:
            self._add_state(written, name, table.machine, after, has_notice)
        return written

    def _add_state(
        self, written: Written, name: Name, machine: AnyMachine, after: Instance, has_notice: bool
    ) -> None:
        trace, (size, kept_at) = written.facts.trace, self._cache.large.get(name, (0, 0))
        state: Raw = NULL
        if not size or after.version - kept_at >= min(size // _BYTES_FOR_AN_EVENT, _LONGEST_TAIL):
            state = rows.encode_state(self._cache.lineage.codecs[machine], after)
            was_large, size, written.kept = size, len(state), ""
            if was_large or size > _LARGE_BYTES:
                self.large[name] = (size, after.version) if size > _LARGE_BYTES else None
        fields, v = rows.fields_of(machine, after), machine.state.__stored_version__
        folded = Folded(
            name[1], trace.seq, trace.born, after.version, v, state, after.fault, fields
        )
        if size > _LARGE_BYTES and state is not NULL:
            written.kept, folded.state = rows.seal(folded), NULL
        # A command has just brought the effects in line.
        review = rows.review_of(machine, after) if has_notice or after.extra else 0
        ended = rows.ended_at(machine, trace, after)
        written.state = StateRow(
            int(fields is not None), review, ended, rows.seal(folded), fields or []
        )
        if (tally := self.tallies.get(name)) is not None:
            each = rows.weight_of(tally.whole // tally.effects // 4, None)
            weight = rows.weight_of(size, None) + each * written.facts.apart
            self.weights[name] = trace.weight = weight
        elif size > len(NULL):
            self.weights[name] = trace.weight = rows.weight_of(size, after)

    def _changed(self, name: Name) -> list[str] | None:
        """The keys of its effects that the batch has changed. None if any may have."""
        ids: dict[str, None] = {}
        for entry in self.entries:
            if entry.key == name[1] and entry.machine == name[0]:
                if (some := changed_by(entry)) is None:
                    return None
                ids.update(dict.fromkeys(some))
        return list(ids)

    def _add_effects(
        self, written: Written, name: Name, before: dict[str, Owed], after: dict[str, Owed]
    ) -> None:
        changed = self._changed(name) if len(before) >= MANY else None
        if len(after) >= MANY:
            written.facts.owed, written.facts.apart = None, len(after)
            tally = self._cache.tallies.get(name)
            written.apart, self.tallies[name] = owed_apart.write(after, changed, tally)
        elif len(before) >= MANY:
            written.apart = ("", "")
        if changed is not None:
            before, after = ({id: it[id] for id in changed if id in it} for it in (before, after))
        written.closed = [
            id
            for id, it in before.items()
            if not it.parked and (id not in after or after[id].parked)
        ]
        written.due = [
            Due(
                id,
                rows.class_of(it),
                rows.due_at(it),
                rows.longest_wait(it),
                id in self.fresh,
                self._offers.taker(id),
                it.retry_at is not None,
            )
            for id, it in after.items()
            if it is not before.get(id) and not it.parked
        ]
