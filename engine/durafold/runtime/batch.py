"""Decides the commits that will share one fsync, on drafts, leaving the fold untouched.

Each public method is one commit: it adds all of its entries, or raises and adds none.
"""

from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Raw

from durafold.core import limits, notices
from durafold.core.codec import encode_effect
from durafold.core.errors import CommandIdReused, LimitExceeded, Refused, VersionConflict
from durafold.core.handlers import Retry
from durafold.core.machine import AnyMachine
from durafold.core.messages import PendingEffect, Receipt, Send
from durafold.core.values import Context, Event
from durafold.log.entry import Entry, Opened
from durafold.log.fold import Fold, Instance, decode_event, describe, note, settle, wrong_result
from durafold.log.store import Claim, Store
from durafold.runtime.claims import Claims
from durafold.runtime.host import Host
from durafold.runtime.pending import Keys, fault, pair, pending_of

Name = tuple[str, str]
"""An instance: its machine's name and its key."""

_FULL_BYTES = 1 << 20
_ENVELOPE_BYTES = 100


class NextBatch(Exception):
    """This commit has to see the ones before it applied."""


class Batch:
    def __init__(
        self, fold: Fold, store: Store, claims: Claims, keys: dict[Name, Keys], host: Host
    ) -> None:
        self.store = store
        self.full = False
        self.entries: list[Entry] = []
        self.keys: dict[Name, Keys] = {}
        """The effects that are pending after this batch, of the instances it changed."""
        self.fresh: dict[str, Claim] = {}
        """The keys it made, with the claim that this process held when it did."""
        self._fold = fold
        self._claims = claims
        self._known_keys = keys
        self._host = host
        self._at = host.microseconds()
        self._now = self._at / 1e6
        self._new_id = host.new_id
        self._bytes = 0
        self._drafts: dict[Name, Instance] = {}
        self._command_ids: set[str] = set()
        # The commit being decided:
        self._new: list[Entry] = []
        self._new_drafts: dict[Name, Instance] = {}
        self._new_keys: dict[Name, Keys] = {}
        self._new_fresh: dict[str, Claim] = {}

    def send(
        self, sends: Sequence[Send], command_id: str, cause: str, not_before: float = 0.0
    ) -> list[Receipt[Any]]:
        if command_id:
            if command_id in self._command_ids:
                raise NextBatch
            if (receipts := self._recall(sends, command_id)) is not None:
                return receipts
        self._begin()
        now = self._now if self._now > not_before else not_before
        receipts = []
        for send in sends:
            receipts.append(self._decide(send, len(receipts), command_id, cause, now))
        self._end()
        if command_id:
            self._command_ids.add(command_id)
        return receipts

    def deliver(
        self, name: Name, idempotency_key: str, sends: Sequence[Send], not_before: float
    ) -> bool:
        """Judge an effect's result, unless it is late. True if the effect is pending no more."""
        if self._owes(name, idempotency_key):
            self.send(sends, "", f"effect:{idempotency_key}", not_before)
        return not self._owes(name, idempotency_key)

    def fail(
        self,
        name: Name,
        idempotency_key: str,
        error: str,
        retry: Retry,
        at_least: float,
        sends: Sequence[Send] = (),
    ) -> None:
        self._begin()
        if not self._owes(name, idempotency_key):
            return
        for part, send in enumerate(sends):
            self._decide(send, part, "", f"effect:{idempotency_key}", self._now)
        if (owed := (self._draft(name).owed or {}).get(idempotency_key)) is None:
            self._end()  # The machine has given the effect up.
            return
        attempt = owed.failures + 1
        delay = retry.backoff(attempt - owed.forgiven, self._host.chance())
        notice: Event = notices.EffectParked(owed.effect, idempotency_key, attempt, error)
        if delay is not None:
            retry_at = self._now + max(delay, at_least)
            notice = notices.EffectFailed(owed.effect, idempotency_key, attempt, error, retry_at)
        self._notify(name, notice, f"effect:{idempotency_key}")
        self._end()

    def resume(self, machine: str | None, key: str | None, cause: str) -> list[PendingEffect]:
        """Let the parked and the backing-off effects run now."""
        if self.entries:
            raise NextBatch
        self._begin()
        resumed = [
            describe(its_machine, its_key, idempotency_key, owed)
            for its_machine, its_key, every in self._fold.owing()
            if machine in (None, its_machine) and key in (None, its_key)
            for idempotency_key, owed in every.items()
            if owed.parked or owed.retry_at is not None
        ]
        for it in resumed:
            notice = notices.EffectResumed(it.effect, it.idempotency_key)
            self._notify((it.machine, it.key), notice, cause)
        self._end()
        return resumed

    def reconcile(self, machine: AnyMachine, key: str) -> None:
        """Record that `pending` now gives other effects than the log has, if it does."""
        self._begin()
        name = (machine.name, key)
        draft = self._draft(name)
        before = self._keys_of(machine, name, draft)
        entry = self._notify(name, notices.EffectsChanged(), "a new version of pending")
        self._compare_pending(machine, name, draft, before, entry)
        if entry.opened or entry.closed:
            self._end()

    def _begin(self) -> None:
        self._new, self._new_drafts = [], {}
        if self._new_keys or self._new_fresh:
            self._new_keys, self._new_fresh = {}, {}

    def _end(self) -> None:
        size = 0
        for entry in self._new:
            size += _ENVELOPE_BYTES + len(entry.data) + len(entry.key) + len(entry.cause)
            for effect in entry.opened:
                size += _ENVELOPE_BYTES + len(effect.data)
        if size > limits.COMMIT_BYTES:
            raise LimitExceeded(
                f"this commit would take {size:,} bytes, and the limit is "
                f"{limits.COMMIT_BYTES:,}: split it"
            )
        self._bytes += size
        self.full = self._bytes >= _FULL_BYTES
        self.entries += self._new
        self._drafts |= self._new_drafts
        if self._new_keys:
            self.keys |= self._new_keys
            self.fresh |= self._new_fresh

    def _find(self, name: Name) -> Instance:
        """The instance as of the last whole commit."""
        if (instance := self._drafts.get(name)) is None:
            table = self._fold.tables[name[0]]
            if (instance := table.instances.get(name[1])) is None:
                return Instance(table.machine.state() if table.machine else None)
        return instance

    def _owes(self, name: Name, idempotency_key: str) -> bool:
        return idempotency_key in (self._find(name).owed or ())

    def _draft(self, name: Name) -> Instance:
        if (draft := self._new_drafts.get(name)) is None:
            it = self._find(name)
            draft = Instance(it.state, it.version, it.owed and dict(it.owed))
            self._new_drafts[name] = draft
        return draft

    def _add(self, name: Name, event: Event, data: bytes, command: str, cause: str) -> Entry:
        first, new = self._fold.seq + len(self.entries) + 1, self._new
        entry = Entry(
            first + len(new),
            self._at,
            name[0],
            name[1],
            event.__stored_name__,
            Raw(data),
            event.__stored_version__,
            command,
            cause,
            "",
            first if new else 0,
        )
        new.append(entry)
        return entry

    def _notify(self, name: Name, notice: Event, cause: str, command: str = "") -> Entry:
        entry = self._add(name, notice, msgspec.json.encode(notice), command, cause)
        note(self._draft(name), entry)
        return entry

    def _decide(
        self, send: Send, part: int, command_id: str, cause: str, now: float
    ) -> Receipt[Any]:
        machine, key = send.machine, send.key
        name = (machine.name, key)
        draft = self._draft(name)
        if send.expected_version is not None and send.expected_version != draft.version:
            raise VersionConflict(
                f"{machine.name} {key!r} is at version {draft.version}, not "
                f"{send.expected_version}: read its state and decide again",
                send.expected_version,
                draft.version,
            )
        copy = machine._copier
        ctx = Context(key, now, self._new_id)
        events = _call_decide(send, copy(draft.state) if copy else draft.state, ctx)
        command, entries = send.command.__stored_name__, []
        if events:
            before = self._keys_of(machine, name, draft) if draft.owed else {}
            state = copy(draft.state) if copy else draft.state
            for event in events:
                data, stored = machine._codec.encode_event(event)
                try:
                    state = machine.evolve(state, stored)
                    if type(state) is not machine.state:
                        raise wrong_result(machine, state)
                except Exception as error:
                    raise fault(machine, key, f"evolve({type(stored).__name__})", error) from error
                entries.append(self._add(name, event, data, command, cause))
            draft.state, draft.version = state, draft.version + len(events)
            if machine.pending is not None or draft.owed:
                self._compare_pending(machine, name, draft, before, entries[-1])
        elif command_id:
            entries.append(self._notify(name, notices.CommandIgnored(), cause, command))
        if command_id or part:
            for entry in entries:
                entry.command_id, entry.part = command_id, part
        return Receipt(events, copy(draft.state) if copy else draft.state, draft.version)

    def _keys_of(self, machine: AnyMachine, name: Name, draft: Instance) -> Keys:
        owed = draft.owed or {}
        known = self._new_keys.get(name) or self.keys.get(name) or self._known_keys.get(name, {})
        if owed.keys() == set(known.values()):
            return known
        return pair(pending_of(machine, name[1], draft.state), owed, known)

    def _compare_pending(
        self, machine: AnyMachine, name: Name, draft: Instance, before: Keys, entry: Entry
    ) -> None:
        after: Keys = {}
        opened = []
        for effect in pending_of(machine, name[1], draft.state):
            if (key := before.get(effect)) is None:
                key = self._new_id()
                opened.append(Opened(key, effect.__stored_name__, Raw(encode_effect(effect))))
            after[effect] = key
        if draft.owed:
            kept = set(after.values())
            entry.closed = tuple(key for key in draft.owed if key not in kept)
        if opened:
            entry.opened = tuple(opened)
            for effect, key in after.items():
                if effect not in before and (claim := self._claims.for_commit(*name, effect)):
                    self._new_fresh[key] = claim
        if opened or entry.closed:
            settle(draft, entry)
            self._new_keys[name] = after

    def _recall(self, sends: Sequence[Send], command_id: str) -> list[Receipt[Any]] | None:
        tables = self._fold.tables
        found = [tables[s.machine.name].receipts.get((s.key, command_id)) for s in sends]
        if not any(found):
            return None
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
            events = tuple(decode_event(send.machine, *stored) for stored in outcome.events)
            if (state := outcome.state) is None:
                state = self._find((send.machine.name, send.key)).state
            state = send.machine._copy(state)
            receipts.append(Receipt(events, state, outcome.version, duplicate=True))
        return receipts


def _call_decide(send: Send, state: Any, ctx: Context) -> tuple[Event, ...]:
    machine = send.machine
    try:
        decided = machine.decide(state, send.command, ctx)
        if type(decided) is not list and (decided is None or isinstance(decided, Event)):
            kind = "None" if decided is None else "an event by itself"
            raise TypeError(f"it returned {kind}, not a list of events")
        events = tuple(decided)
        for event in events:
            if type(event) not in machine.events:
                raise TypeError(f"it returned a {type(event).__name__}, which evolve does not take")
    except Refused:
        raise
    except Exception as error:
        raise fault(machine, send.key, "decide", error) from error
    return events
