"""Decides the commits that will share one fsync, on drafts, leaving the fold untouched.

Each public method is one commit: it adds all of its entries, or raises and adds none. Requests
name them as `Batch.send` and so on, so a subclass can't override them.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar, cast

import msgspec
from msgspec import Raw

from durafold.core import limits, notices
from durafold.core.annotations import kind_of
from durafold.core.codec import Undecodable
from durafold.core.errors import CommandIdReused, LimitExceeded, Refused, Stranded, VersionConflict
from durafold.core.handlers import Retry
from durafold.core.machine import AnyMachine
from durafold.core.messages import PendingEffect, Receipt, Send
from durafold.core.values import Context, Event
from durafold.log.entry import Entry, Lap
from durafold.log.erasure import Erasing
from durafold.log.fold import Fold, wrong_result
from durafold.log.instances import Instance, Owed, describe, note, stranding
from durafold.log.receipts import NULL, Remembered
from durafold.log.store import LockedStore, Store
from durafold.log.table.cache import Cache
from durafold.log.waits import Wait, topic
from durafold.runtime.commit import matching
from durafold.runtime.commit.keying import Before, Keying, NewKeys
from durafold.runtime.commit.keying import Name as Name
from durafold.runtime.commit.pending import Keys, fault
from durafold.runtime.commit.ranks import UNKNOWN, Ranking
from durafold.runtime.effects.claims import Claims
from durafold.runtime.host import Host

T = TypeVar("T")
FULL_BYTES = 1 << 20
"""A batch of this size takes no more commits."""
_ENVELOPE_BYTES = 100


class NextBatch(Exception):
    """This commit has to see the ones before it applied."""


class Batch(Keying):
    def __init__(
        self,
        fold: Fold,
        store: Store,
        claims: Claims,
        keys: dict[Name, Keys],
        host: Host,
        ranks: Ranking,
    ) -> None:
        super().__init__(fold, claims, keys, host, ranks)
        self.store = store
        self.entries: list[Entry] = []
        self.size = self.commits = 0
        self.drafts: dict[Name, Instance] = {}
        """Each is replaced, never changed, so that a commit can be taken back."""
        self.waits: list[tuple[Wait, int]] = []
        """Of the reactions that have said "not yet", each with how many entries it saw."""
        self.origins: dict[str, int] = {}
        self._last: dict[Name, Entry] = {}
        self._indexed = 0
        self._command_ids: set[str] = set()
        self._at = host.microseconds()
        self._seq = self._start = fold.seq
        # Within a commit of several steps, its first `seq` and what the steps have replaced:
        self._first = 0
        self._undo: list[tuple[Name, Instance | None, Keys | None]] = []

    def decide(
        self, send: Send, cause: str, command_id: str = "", part: int = 0, not_before: float = 0.0
    ) -> Receipt[Any]:
        """One command, whose `command_id` is known to be new. Every command takes this path."""
        machine, key, command = send.machine, send.key, send.command
        name = (machine.name, key)
        found = self._find(name)
        state, version, copy = found.state, found.version, machine._copier
        before: Before | None = None
        if found.owed or found.extra or found.revision != self._ranks.numbers[name[0]]:
            before = self._look_before(machine, name, found)
        if send.expected_version is not None and send.expected_version != version:
            raise _conflict(send, version)
        now = self._at / 1e6
        ctx = Context(key, now if now > not_before else not_before, self._host.new_id)
        given = copy(state) if copy else state
        try:
            decided = machine.decide(given, command, ctx)
            events = tuple(decided if type(decided) is list else _as_events(decided))
            for event in events:
                if type(event) not in machine.events:
                    raise TypeError(f"it returned {kind_of(event)}, which evolve does not take")
        except Refused:
            raise
        except Exception as error:
            raise fault(machine, key, "decide", error) from error
        if not events:
            receipt = Receipt(events, copy(state) if copy else state, version)
            if command_id:
                draft, entry = self._notice(name, notices.CommandIgnored(), cause)
                entry.command, entry.command_id = command.__stored_name__, command_id
                entry.part = part
                self._keep(name, draft, [entry])
            return receipt
        if copy:
            state = copy(state)
        entries, seq = [], self._seq
        first, codec = self._first or seq + 1, self._fold.lineage.codecs[machine]
        for event in events:
            data, stored = codec.encode_event(event)
            try:
                state = machine.evolve(state, stored)
                if type(state) is not machine.state:
                    raise wrong_result(machine, state)
            except Exception as error:
                raise fault(machine, key, f"evolve({type(stored).__name__})", error) from error
            seq += 1
            entry = Entry(
                seq,
                self._at,
                machine.name,
                key,
                event.__stored_name__,
                Raw(data),
                event.__stored_version__,
                command.__stored_name__,
                cause,
                command_id,
                0 if seq == first else first,
                part,
            )
            entries.append(entry)
        draft = Instance(
            state,
            version + len(events),
            found.owed and found.owed.copy(),
            found.revision,
            found.extra,
        )
        receipt = Receipt(events, copy(state) if copy else state, draft.version)
        if machine.pending is None and before is None:
            self._keep(name, draft, entries)
        else:
            since = not_before if not_before > now else 0.0
            keys = self._follow_pending(machine, name, draft, before, entry, since)
            self._keep(name, draft, entries, keys)
        return receipt

    def send_once(self, send: Send, cause: str, command_id: str) -> Receipt[Any]:
        return self.send((send,), command_id, cause)[0]

    def send(
        self, sends: Sequence[Send], command_id: str, cause: str, not_before: float = 0.0
    ) -> list[Receipt[Any]]:
        if command_id:
            if command_id in self._command_ids:
                raise NextBatch
            if (receipts := self._recall(sends, command_id)) is not None:
                return receipts
        start = len(self.entries)
        if len(sends) == 1:
            receipts = [self.decide(sends[0], cause, command_id, 0, not_before)]
        else:
            with self._one_commit():
                receipts = [
                    self.decide(send, cause, command_id, part, not_before)
                    for part, send in enumerate(sends)
                ]
        if command_id:
            self._remember(command_id, sends, receipts, self.entries[start:])
        return receipts

    def _remember(
        self, id: str, sends: Sequence[Send], receipts: list[Receipt[Any]], entries: list[Entry]
    ) -> None:
        self._command_ids.add(id)

    def deliver(
        self, name: Name, idempotency_key: str, sends: Sequence[Send], timer_at: float | None
    ) -> bool:
        """Judge an effect's result, unless it is late. True if the effect is pending no more.

        The wall clock may have been set back, but a result never comes before its cause: a timer's
        time, or the commit that asked for the effect.
        """
        if (owed := self._owed(name, idempotency_key)) is not None:
            not_before = owed.since if timer_at is None else timer_at
            try:
                self.send(sends, "", f"effect:{idempotency_key}", not_before)
            except Stranded as error:
                if (error.machine, error.key) != name:
                    raise
                return True  # No fault of the attempt's. Code that can serve it will run it again.
        return self._owed(name, idempotency_key) is None or self._is_outranked(name)

    def fail(
        self,
        name: Name,
        idempotency_key: str,
        error: str,
        retry: Retry,
        at_least: float,
        sends: Sequence[Send] = (),
        last_sends: Sequence[Send] = (),
    ) -> bool:
        """True if that parks the effect. `last_sends` are sent if no attempt is left."""
        if (owed := self._owed(name, idempotency_key)) is None or self._is_outranked(name):
            return False
        cause = f"effect:{idempotency_key}"
        with self._one_commit():
            for part, send in enumerate(sends):
                self.decide(send, cause, "", part, owed.since)
            if self._owed(name, idempotency_key) is None:
                return False  # The machine has given the effect up.
            attempt = owed.failures + 1
            delay = retry.backoff(attempt - owed.forgiven, self._host.chance())
            for part, send in enumerate(last_sends if delay is None else (), len(sends)):
                self.decide(send, cause, "", part, owed.since)
            if self._owed(name, idempotency_key) is None:
                return False
            notice: Event = notices.EffectParked(owed.effect, idempotency_key, attempt, error)
            if delay is not None:
                at = self._at / 1e6 + max(delay, at_least)
                notice = notices.EffectFailed(owed.effect, idempotency_key, attempt, error, at)
            self._notify(name, notice, cause)
        return delay is None

    def park(self, name: Name, idempotency_key: str, reason: str) -> bool:
        """Without a failed attempt. False if the effect is pending no more."""
        if (owed := self._owed(name, idempotency_key)) is not None:
            notice = notices.EffectParked(owed.effect, idempotency_key, owed.failures, reason)
            self._notify(name, notice, f"effect:{idempotency_key}")
        return owed is not None

    def halted(self, machine: str | None, key: str | None) -> list[tuple[Name, str]]:
        """The parked and the backing-off effects, by instance and idempotency key."""
        if self.entries:
            raise NextBatch
        return [
            ((its_machine, its_key), idempotency_key)
            for its_machine, its_key, every in self._owing(machine, key)
            for idempotency_key, owed in every.items()
            if owed.parked or owed.retry_at is not None
        ]

    def _owing(
        self, machine: str | None, key: str | None
    ) -> Iterable[tuple[str, str, dict[str, Owed]]]:
        if key is None:
            return self._fold.owing(machine, halted=True)
        names = list(self._fold.tables) if machine is None else [machine]
        return [(name, key, self._find((name, key)).owed or {}) for name in names]

    def resume(self, effects: Iterable[tuple[Name, str]], cause: str) -> list[PendingEffect]:
        """Let those that are still halted run now. Returns them as they were."""
        resumed = []
        with self._one_commit():
            for name, idempotency_key in effects:
                owed = self._owed(name, idempotency_key)
                if owed is not None and (owed.parked or owed.retry_at is not None):
                    resumed.append(describe(*name, idempotency_key, owed))
                    self._notify(name, notices.EffectResumed(owed.effect, idempotency_key), cause)
        return resumed

    def reconcile(self, machine: AnyMachine, key: str, serves: bool) -> None:
        """Tell the log what this code makes of an instance: the effects that it wants, if it
        `serves` them, and whether it is stranded."""
        name, cause = (machine.name, key), "a change of code"
        found, leads = self._find(name), self.leads(machine.name)
        code = self._code(machine, found)
        standing = matching.standing(code, key, found, self._known(name))
        with self._one_commit():
            if serves and standing.amends and (leads or found.revision == code.revision):
                assert standing.plan is not None
                draft, entry = self._notice(name, notices.EffectsChanged(), cause)
                keys = self._carry_out(code, name, draft, standing.plan, entry)
                self._keep(name, draft, [entry], keys)
            noted = found.extra and found.extra.stranded
            if leads and not self._ranks.guest and standing.notice != noted:
                self._notify(name, standing.notice or notices.InstanceFreed(), cause)

    def settle_doubts(
        self, name: Name, verdicts: Iterable[notices.EffectSettled], cause: str
    ) -> None:
        with self._one_commit():
            for verdict in verdicts:
                self._notify(name, verdict, cause)

    def erase(self, names: Sequence[Name], cause: str, due: int) -> None:
        """Each in a commit of its own, to be scrubbed by `due`. The batch takes nothing more."""
        self._owe_a_scrub(len(names), due)
        for name in names:
            draft, entry = self._notice(name, notices.Erased(), cause)
            entry.closed = tuple(draft.owed or ())
            self._keep(name, Instance(None), [entry], ({}, {}))
        self.size = max(self.size, FULL_BYTES)

    def _owe_a_scrub(self, count: int, due: int) -> None:
        store = cast(LockedStore, self.store)
        store.migrate()
        known = store.erasing() or Erasing(self._seq, 0, due)
        until = max(known.until, self._seq + count)
        store.note_erasing(Erasing(known.after, until, min(known.due, due)))

    def stored(self, name: Name) -> Instance | None:
        """As it was before the batch."""
        return self._fold.get(*name) if name[0] in self._fold.tables else None

    def instance(self, name: Name) -> Instance:
        """As the batch has left it so far."""
        return self._find(name)

    def read(self, name: Name) -> Instance:
        """As `instance`, for code that chooses by it what to read next."""
        return self._find(name)

    def read_all(self, machine: AnyMachine, reader: Name) -> dict[str, Any]:
        """The states as the batch has left them so far."""
        self.origins.setdefault(machine.name, 0)
        states = self._fold.states(machine)
        for (its, key), draft in self.drafts.items():
            if its == machine.name and draft.version and draft.fault is None:
                states[key] = machine._copy(draft.state)
        return states

    def origin(self, machine: str) -> int:
        """After `read_all`: the newest among that machine's entries."""
        return self.origins[machine]

    def lap(self, name: Name) -> Lap:
        """Of an instance's last entry. Not within a commit, whose entries may be taken back."""
        self._last |= {(it.machine, it.key): it for it in self.entries[self._indexed :]}
        self._indexed = len(self.entries)
        if (entry := self._last.get(name)) is not None:
            return entry.lap or Lap(self._fold.seq + 1)
        self._find(name)
        trace = cast(Cache, self._fold).trace(name)
        return (trace.lap or Lap(trace.seq)) if trace else Lap(0)

    def lasting_waits(self) -> list[Wait]:
        """Those that no later commit of the batch has ended."""
        changed: dict[str, int] = {}
        for count, entry in enumerate(self.entries if self.waits else (), 1):
            changed[entry.machine] = changed[topic(entry.machine, entry.key)] = count
        return [
            wait
            for wait, seen in self.waits
            if all(changed.get(it, 0) <= seen for it in wait.topics)
            and (owed := self._owed(wait.name, wait.id))
            and not owed.parked
        ]

    @contextmanager
    def _one_commit(self) -> Iterator[None]:
        """What is kept within makes one commit, and is taken back if any of it fails."""
        seq, size, commits, fresh = self._seq, self.size, self.commits, len(self.fresh)
        self._first, self._undo = seq + 1, []
        try:
            yield
            if self.size - size > limits.COMMIT_BYTES:
                raise _too_large(self.size - size)
            self.commits = commits + (self._seq > seq)
        except BaseException:
            self._seq, self.size = seq, size
            del self.entries[seq - self._start :]
            while len(self.fresh) > fresh:
                self.fresh.popitem()
            for name, draft, keys in reversed(self._undo):
                _put_back(self.drafts, name, draft)
                _put_back(self.keys, name, keys)
            raise
        finally:
            self._first = 0

    def _keep(
        self, name: Name, draft: Instance, entries: list[Entry], keys: NewKeys | None = None
    ) -> None:
        """The only step that changes the batch, so nothing that can fail may follow it."""
        size = 0
        for entry in entries:
            size += _ENVELOPE_BYTES + len(entry.data) + len(entry.key) + len(entry.cause)
        for effect in entry.opened:  # Only a command's last entry opens any.
            size += _ENVELOPE_BYTES + len(effect.data)
        if self._first:
            self._undo.append((name, self.drafts.get(name), self.keys.get(name)))
        elif size > limits.COMMIT_BYTES:
            raise _too_large(size)
        else:
            self.commits += 1
        self.size += size
        self._seq = entry.seq
        self.entries += entries
        self.drafts[name] = draft
        if keys:
            self.keys[name] = keys[0]
            self.fresh |= keys[1]

    def _find(self, name: Name) -> Instance:
        """The instance as the batch has left it so far."""
        if (instance := self.drafts.get(name)) is None:
            table = self._fold.tables[name[0]]
            if (instance := table.instances.get(name[1]) or self._fold.get(*name)) is None:
                return Instance(table.machine.state() if table.machine else None)
        return instance

    def _owed(self, name: Name, idempotency_key: str) -> Owed | None:
        owed = self._find(name).owed
        return owed.get(idempotency_key) if owed else None

    def _notice(self, name: Name, notice: Event, cause: str) -> tuple[Instance, Entry]:
        """One of the engine's own events, and the instance after it. Neither is kept yet."""
        seq, data = self._seq + 1, Raw(msgspec.json.encode(notice))
        entry = Entry(seq, self._at, *name, notice.__stored_name__, data, notice.__stored_version__)
        entry.cause, entry.commit = cause, 0 if seq == self._first else self._first
        draft = self._find(name).draft()
        note(draft, entry)
        return draft, entry

    def _notify(self, name: Name, notice: Event, cause: str) -> None:
        draft, entry = self._notice(name, notice, cause)
        self._keep(name, draft, [entry])

    def _is_outranked(self, name: Name) -> bool:
        number = self._ranks.numbers.get(name[0], UNKNOWN)
        return number != UNKNOWN and self._find(name).revision > number

    def _remembered(self, send: Send, command_id: str) -> Remembered | None:
        return self._fold.recall(send.machine, send.key, command_id, self._at)

    def _recall(self, sends: Sequence[Send], command_id: str) -> list[Receipt[Any]] | None:
        found = [self._remembered(it, command_id) for it in sends]
        if not any(found):
            return None
        for send, remembered in zip(sends, found, strict=True):
            if remembered is not None and not remembered.outcomes:
                raise Refused(
                    "erased",
                    f"this command_id was used for {send.machine.name} {send.key!r} before that "
                    "was erased",
                )
        receipts: list[Receipt[Any]] = []
        times: dict[int, int] = {}
        for send, remembered in zip(sends, found, strict=True):
            # An instance that is named twice has an outcome for each time.
            earlier = times[id(remembered)] = times.get(id(remembered), -1) + 1
            if remembered is None or earlier >= len(remembered.outcomes):
                raise CommandIdReused(
                    f"command_id {command_id!r} was used for a commit without this command to "
                    f"{send.machine.name} {send.key!r}: give each commit an id of its own"
                )
            outcome = remembered.outcomes[earlier]
            present = self._find((send.machine.name, send.key))
            if present.fault is not None:
                raise stranding(send.machine.name, send.key, present.fault)
            events = tuple(self._fold.decode(send.machine, *stored) for stored in outcome.events)
            state = send.machine._copy(present.state)
            if outcome.version != present.version and outcome.state != NULL:
                codec = self._fold.lineage.codecs[send.machine]
                with suppress(Undecodable):
                    state = codec.decode_state(outcome.v, outcome.state)
            receipts.append(Receipt(events, state, outcome.version, duplicate=True))
        return receipts


def _as_events(decided: Iterable[Event]) -> Iterable[Event]:
    if decided is None or isinstance(decided, Event):
        kind = "None" if decided is None else "an event by itself"
        raise TypeError(f"it returned {kind}, not a list of events")
    return decided


def _put_back(table: dict[Name, T], name: Name, earlier: T | None) -> None:
    if earlier is None:
        table.pop(name, None)
    else:
        table[name] = earlier


def _conflict(send: Send, version: int) -> VersionConflict:
    assert send.expected_version is not None
    return VersionConflict(
        f"{send.machine.name} {send.key!r} is at version {version}, not "
        f"{send.expected_version}: read its state and decide again",
        send.expected_version,
        version,
    )


def _too_large(size: int) -> LimitExceeded:
    return LimitExceeded(
        f"this commit would take {size:,} bytes, and the limit is {limits.COMMIT_BYTES:,}: split it"
    )
