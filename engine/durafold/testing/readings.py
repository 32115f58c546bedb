"""The checker's witness of a log that two versions of the code share."""

from collections.abc import Collection, Iterator
from typing import Any

from durafold.core import notices
from durafold.core.codec import Undecodable
from durafold.core.errors import Stranded, UnreadableEvent
from durafold.core.forms import Inexact
from durafold.core.messages import Receipt, Send
from durafold.core.values import Attempt, Effect
from durafold.log.entry import Entry
from durafold.log.fold import Fold, decode_event
from durafold.log.instances import Fault, Instance, note, settle, unreadable
from durafold.runtime.commit.batch import Name
from durafold.testing import accounts, phrases
from durafold.testing.accounts import Account, Change
from durafold.testing.decisions import by_decision, check_reading, is_notice, judge
from durafold.testing.model import Broken, Model
from durafold.testing.witness import Witness

States = dict[Name, Any]
"""A Fault stands for a state that the code can't tell."""


class Reading:
    """The states that one version makes of the log, from one starting point."""

    def __init__(self, version: Model, seq: int = 0, states: States | None = None) -> None:
        self.version = version
        self.states: States = states or {}
        self.past = {seq: dict(self.states)}

    def see(self, decision: list[Entry], author: Model) -> None:
        first, version = decision[0], self.version
        name, machine = (first.machine, first.key), version._named.get(first.machine)
        state = self.states.get(name)
        if first.type == notices.ERASED:
            self.states.pop(name, None)
        elif machine is not None and not is_notice(first) and not isinstance(state, Fault):
            state = machine.state() if state is None else machine._copy(state)
            try:
                for it in decision:
                    event = decode_event(machine, it.seq, it.type, it.v, it.data, version._lineage)
                    if type(state := machine.evolve(state, event)) is not machine.state:
                        raise TypeError("it returned no state")
            except UnreadableEvent as error:
                state = unreadable(error)
            except Exception as error:
                state = Fault("failing", f"evolve fails on {first.type}: {error!r}")
            if isinstance(state, Fault):
                check_reading(version, author, decision, state)
            self.states[name] = state
        self.past[decision[-1].seq] = dict(self.states)


class UpgradeWitness(Witness):
    """A base holds the states of the code that made it, so after a compaction the other code has
    a second reading of the log. Its engines that are open keep the first for a moment."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.accounts: dict[Name, Account] = {}
        self.current = {it: Reading(it) for it in model._versions}
        """For each version, the reading of an engine that opens now."""
        self._readings = {it: [reading] for it, reading in self.current.items()}
        """For each version, those that one of its engines may have."""
        self._every = list(self.current.values())
        self._by_base = {0: self.current}
        self._authors: dict[int, tuple[Model, bool]] = {}
        """By the next `seq` at the time, who last wrote, and whether new code led then."""
        self._decisions: list[tuple[list[Entry], Model]] = []
        self._books: dict[int, tuple[dict[Name, Account], dict[Name, set[str]]]] = {0: ({}, {})}

    def writing(self, seq: int, author: Model, new_leads: bool) -> None:
        self._authors = {at: it for at, it in self._authors.items() if at < seq}
        self._authors[seq] = (author, new_leads)

    def see(self, commit: list[Entry]) -> None:
        self._receive(commit)
        author, new_leads = self._authors[max(it for it in self._authors if it <= commit[0].seq)]
        for decision in by_decision(commit):
            self._see(decision, author, new_leads)
        owed = {name: set(it.owed or ()) for name, it in self._instances.items()}
        self._books[self.seq] = (dict(self.accounts), owed)

    def _see(self, decision: list[Entry], author: Model, new_leads: bool) -> None:
        first, last = decision[0], decision[-1]
        name, machine = (first.machine, first.key), author._named[first.machine]
        before, judged = self._wants(name, first.seq - 1), not self._is_forked(name, first.seq - 1)
        self._decisions.append((decision, author))
        for reading in self._every:
            reading.see(decision, author)
        if first.type == notices.ERASED:
            self._erase(first, author, self._states(author, name, first.seq - 1))
            self.accounts.pop(name, None)
            return
        instance = self._instances.setdefault(name, Instance(None))
        if is_notice(first):
            self._check_parking(name, first)
            note(instance, first)
        else:
            self._events.setdefault(name, []).extend(
                decode_event(machine, it.seq, it.type, it.v, it.data) for it in decision
            )
            for version in {author, self._model._versions[new_leads]} if judged else ():
                state = self.current[version].states.get(name)
                if state is not None and not isinstance(state, Fault):
                    judge(version._named[name[0]], name[1], state)
        change = Change(name, last, author, before, self._wants(name, last.seq), new_leads, judged)
        account = self.accounts[name] = accounts.follow(self.accounts.get(name, Account()), change)
        for opened in last.opened:  # One that comes back may have run.
            self.causes[opened.id] = "" if opened.id in self.causes else last.cause
        settle(instance, last)
        self.keys[name] = {it.forms[0]: it.key for it in account.works if self.owed(name, it.key)}

    def _pending_with(self, key: str) -> Effect | None:
        """`keys` may lack a Tell, since two that are stored alike can't be told apart here."""
        works = ((name, it) for name, account in self.accounts.items() for it in account.works)
        found = (it for name, it in works if it.key == key and self.owed(name, key))
        return next((it.forms[0] for it in found), None)

    def _states(self, version: Model, name: Name, seq: int) -> list[Any]:
        return [it.past[seq].get(name) for it in self._readings[version] if seq in it.past]

    def views(self, version: Model, since: int) -> Iterator[States]:
        for reading in reversed(self._readings[version]):
            yield from (states for seq, states in reversed(reading.past.items()) if seq >= since)

    def is_of_one_mind(self, version: Model) -> bool:
        return len(self._readings[version]) == 1

    def _is_forked(self, name: Name, seq: int) -> bool:
        return any(
            len({repr(it and list(it)) for it in self._each_wants(version, name, seq)}) > 1
            for version in self._readings
        )

    def _each_wants(self, version: Model, name: Name, seq: int) -> list[Collection[Effect] | None]:
        return [accounts.wants_of(version, name, it) for it in self._states(version, name, seq)]

    def _wants(self, name: Name, seq: int) -> accounts.Wants:
        found: dict[Model, Collection[Effect] | None] = {}
        for version in self._readings:
            each = [it for it in self._each_wants(version, name, seq) if it is not None]
            found[version] = dict.fromkeys(it for some in each for it in some) if each else None
        return found

    def compacted(self, base: int, seq: int, author: Model, new_leads: bool, opened: bool) -> None:
        """The base that is known by the number `base` is in force. `opened`: new code has been."""
        if base not in self._by_base:
            other = self._model._versions[not author._is_new]
            ours, theirs = self.current[author].past[seq], self.current[other].past[seq]
            states = {name: _carried(author, other, name, it) for name, it in ours.items()}
            states = theirs | {name: it for name, it in states.items() if it is not None}
            self._by_base[base] = dict(self.current)
            if states != theirs:
                if other._is_new:
                    self._check_base(states, theirs, new_leads)
                reading = self._by_base[base][other] = Reading(other, seq, states)
                for decision, its_author in self._decisions:
                    if decision[0].seq > seq:
                        reading.see(decision, its_author)
                self._every.append(reading)
                earlier = self._readings[other] if opened or not other._is_new else []
                self._readings[other] = [*earlier, reading]
        self.current = self._by_base[base]
        for version, reading in self.current.items():
            if reading not in self._readings[version]:  # A power cut has undone the compaction.
                self._readings[version].append(reading)

    def _check_base(self, states: States, theirs: States, new_leads: bool) -> None:
        for name, state in states.items():
            if isinstance(state, Fault):
                raise Broken(
                    f"new code can't read the state of {phrases.instance(name)} that a compaction "
                    f"by old code keeps: {state.problem}"
                )
            if new_leads and state != theirs.get(name):
                raise Broken(
                    f"a compaction by old code changed {phrases.instance(name)} for new code, "
                    f"which leads, from {theirs.get(name)!r} to {state!r}"
                )

    def check_fold(self, fold: Fold, whose: str, version: Model) -> None:
        if fold.seq not in self._books:
            raise Broken(f"{whose} stops inside a commit, at event {fold.seq}")
        owed = self._books[fold.seq][1]
        for machine in version.machines:
            instances = fold.tables[machine.name].instances
            for key in sorted({key for it, key in owed if it == machine.name} | set(instances)):
                if not self._can_judge(fold, name := (machine.name, key)):
                    continue
                found = instances.get(key) or Instance(machine.state())
                states = [it or machine.state() for it in self._states(version, name, fold.seq)]
                if not any(
                    isinstance(it, Fault) if found.fault else it == found.state for it in states
                ):
                    raise Broken(
                        f"in {whose}, {phrases.instance(name)} is {found.fault or found.state!r}, "
                        f"though {version._title} makes {states[-1]!r} of its events"
                    )
                if set(found.owed or ()) != owed.get(name, set()):
                    raise Broken(
                        f"in {whose}, the effects of {phrases.instance(name)} have other "
                        "idempotency keys than in the log"
                    )

    def check_base_is_followed(self, fold: Fold, whose: str, version: Model) -> None:
        for name, state in self.current[version].past.get(fold.seq, {}).items():
            if not self._can_judge(fold, name):
                continue
            found = fold.tables[name[0]].instances[name[1]]
            if not (isinstance(state, Fault) if found.fault else state == found.state):
                raise Broken(
                    f"in {whose}, {phrases.instance(name)} is {found.fault or found.state!r}, and "
                    f"a restart would change it to {state!r}, from another's compaction"
                )

    def check_receipt(self, send: Send, receipt: Receipt[Any], since: int) -> None:
        most = max(map(len, self._lives(send, since)))
        if not receipt.duplicate or receipt.version > most:  # Or other code decided it.
            super().check_receipt(send, receipt, since)

    def check_start(
        self, version: Model, effect: Effect, attempt: Attempt, seq: int, new_leads: bool
    ) -> None:
        """By the log as far as its engine has read it, which is up to `seq`."""
        name = (attempt.machine, attempt.key)
        if not self._is_forked(name, seq):
            account = self._books[seq][0].get(name, Account())
            accounts.check_start(account, version, effect, attempt, new_leads)

    def check_refusal(self, version: Model, error: Stranded, since: int) -> None:
        name = (error.machine, error.key)
        if not any(self._may_strand(version, name, it) for it in self._books if it >= since):
            accounts.check_stranding(Account(), version, name, (), error.reason)

    def _may_strand(self, version: Model, name: Name, seq: int) -> bool:
        account = self._books[seq][0].get(name, Account())
        wants = self._wants(name, seq)[version]
        return self._is_forked(name, seq) or accounts.may_strand(account, version, name, wants)

    def due(self, version: Model) -> Iterator[tuple[Name, Effect]]:
        """The effects that this version wants of the instances that it has no cause to strand."""
        for name in sorted(self.accounts):
            if name[0] in version._named and not self._may_strand(version, name, self.seq):
                yield from ((name, it) for it in self._wants(name, self.seq)[version] or ())

    def stranded(self) -> dict[Name, Instance]:
        """Those that the log says are."""
        return {name: it for name, it in self._instances.items() if it.extra and it.extra.stranded}


def _carried(author: Model, reader: Model, name: Name, state: Any) -> Any:
    """A state as other code reads it from a base. None if the base keeps its events instead."""
    if name[0] not in reader._named or isinstance(state, Fault):
        return None
    ours, theirs = (it._lineage.codecs[it._named[name[0]]] for it in (author, reader))
    try:
        return theirs.decode_state(type(state).__stored_version__, ours.encode_state(state))
    except Inexact:
        return None
    except Undecodable as error:
        return unreadable(error)
