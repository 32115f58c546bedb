"""The history that anybody has seen, folded without the engine, and the promises made about it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from durafold.core import notices
from durafold.core.codec import encode_effect
from durafold.core.errors import Error
from durafold.core.machine import AnyMachine
from durafold.core.messages import Receipt, Send
from durafold.core.notices import EffectParked
from durafold.core.values import Attempt, Effect, Event, Timer
from durafold.log.entry import Entry
from durafold.log.fold import Fold
from durafold.log.instances import Instance, Owed, note, settle, stranding
from durafold.log.table.cache import Cache
from durafold.runtime.commit.batch import Name
from durafold.runtime.commit.pending import Keys, pending_of
from durafold.runtime.effects.deaths import PARKING_STRIKES
from durafold.testing import compositions, phrases
from durafold.testing.command_ids import CommandIds
from durafold.testing.decisions import by_decision, impure, is_notice, judge, transition
from durafold.testing.likeness import is_same_effect
from durafold.testing.model import Broken, Model, raised
from durafold.testing.requests import ReadAndSend

_CLOCK_SLACK = 0.001


class Erasure(NamedTuple):
    seq: int
    """Of its `Erased` event."""
    name: Name
    cause: str
    events: list[Event]
    """Those that the instance had."""


def is_current(fold: Fold, name: Name) -> bool:
    """Whether memory says how that instance was at the fold's `seq`. To ask for it would change
    what the engine holds."""
    if not isinstance(fold, Cache):
        return True
    return fold.has(name) and ((trace := fold.trace(name)) is None or trace.seq <= fold.seq)


class Witness:
    def __init__(self, model: Model) -> None:
        self.entries: list[Entry] = []
        self.states: dict[Name, Any] = {}
        self.keys: dict[Name, Keys] = {}
        self.causes: dict[str, str] = {}
        """By every idempotency key there has been, the cause of the commit that made it."""
        self.void: set[str] = set()
        """The causes of the sends that were answered with "nothing was appended"."""
        self.deaths = 0
        """Of engines."""
        self.convicted: set[str] = set()
        """The keys of the effects that were parked for killing their process."""
        self.erasures: list[Erasure] = []
        self.asked_to_erase: dict[str, bool] = {}
        """By the cause of each `erase`, whether it was forced."""
        self.requests: dict[str, ReadAndSend] = {}
        """By the cause of each `read_and_send`."""
        self._model = model
        self._instances: dict[Name, Instance] = {}
        """Followed only for their failures."""
        self._events: dict[Name, list[Event]] = {}
        self._past: dict[int, tuple[dict[Name, Any], dict[Name, Keys]]] = {0: ({}, {})}
        self._tried: set[str] = set()
        self._command_ids = CommandIds(model)
        self._last_at: dict[Name, int] = {}
        """The time of each instance's last event."""
        self._ignored_at: dict[Name, int] = {}
        """The time of the last command id that led to none."""

    @property
    def seq(self) -> int:
        return len(self.entries)

    def owed(self, name: Name, key: str) -> Owed | None:
        instance = self._instances.get(name)
        return instance.owed.get(key) if instance and instance.owed else None

    def owing(self) -> list[tuple[Name, Effect, Owed]]:
        return [
            (name, effect, owed)
            for name, keys in self.keys.items()
            for effect, key in keys.items()
            if (owed := self.owed(name, key)) is not None
        ]

    def see(self, commit: list[Entry]) -> None:
        self._receive(commit)
        for decision in by_decision(commit):
            first = decision[0]
            name = (first.machine, first.key)
            if first.type == notices.ERASED:
                self._erase(first, self._model, [self.states.pop(name, None)])
                continue
            instance = self._instances.setdefault(name, Instance(None))
            if is_notice(first):
                self._check_parking(name, first)
                note(instance, first)
            else:
                machine = self._model._named[first.machine]
                step = transition(machine, self.states.get(name, machine.state()), decision)
                self.states[name] = step.after
                self._events.setdefault(name, []).extend(step.events)
                judge(machine, first.key, step.after)
            self._follow_effects(name, decision[-1])
            settle(instance, decision[-1])
        self._past[self.seq] = (dict(self.states), dict(self.keys))

    def _receive(self, commit: list[Entry]) -> None:
        self.entries += commit
        for entry in commit:
            if entry.type == notices.PLACEHOLDER:
                raise Broken(f"event {entry.seq} was scrubbed before its erasure was durable")
            name = (entry.machine, entry.key)
            if not is_notice(entry):
                self._last_at[name] = entry.at
            elif entry.command_id:
                self._ignored_at[name] = entry.at
        self._check_origin(commit[0])
        self._check_composition(commit)
        self._command_ids.see(commit)

    def _erase(self, entry: Entry, author: Model, states: list[Any]) -> None:
        """`states` are those that its author may have had for the instance."""
        name = (entry.machine, entry.key)
        title, machine = phrases.instance(name), author._named[entry.machine]
        if (instance := self._instances.pop(name, None)) is None:
            raise Broken(f"{title} was erased, though there is no such instance")
        if instance.owed and not self.asked_to_erase.get(entry.cause):
            effects = ", ".join(sorted({it.effect for it in instance.owed.values()}))
            raise Broken(f"{title} was erased without force, though it owes {effects}")
        last_at, ignored_at = self._last_at.pop(name, None), self._ignored_at.pop(name, entry.at)
        if entry.cause not in self.asked_to_erase:
            is_over = last_at is None or any(_is_over(machine, name, it) for it in states)
            if last_at is None:  # It has only command ids, and ends when they are forgotten.
                last_at = ignored_at + machine._remembers
            if machine._retains is None or not is_over:
                raise Broken(f"{title} was erased, though it has not ended and nobody asked")
            if (early := last_at + machine._retains - entry.at) > 0:
                raise Broken(f"{title} was erased {early / 1e6:g} s before its retain was over")
        self.keys.pop(name, None)
        self.erasures.append(Erasure(entry.seq, name, entry.cause, self._events.pop(name, [])))

    def is_erased(self, name: Name, after: int, upto: int | None = None) -> bool:
        """By an event between those two."""
        upto = self.seq if upto is None else upto
        return any(it.name == name and after < it.seq <= upto for it in self.erasures)

    def names(self) -> list[Name]:
        """Of the instances that there are."""
        return sorted(self._instances)

    def views(self, version: Model, since: int) -> Iterator[dict[Name, Any]]:
        """The states that this version has had since that event, the latest first."""
        return (states for seq, (states, _) in reversed(self._past.items()) if seq >= since)

    def is_of_one_mind(self, version: Model) -> bool:
        """Whether all the states of one of its engines are from the same one of the `views`."""
        return True

    def expiries(self, version: Model) -> dict[Name, int]:
        """When `retain` runs out for each instance that has ended, in microseconds."""
        found, views = {}, list(self.views(version, self.seq))
        for name, at in self._last_at.items():
            machine, instance = version._named[name[0]], self._instances[name]
            if machine._retains is None or instance.owed:
                continue
            if all(_is_over(machine, name, it.get(name)) for it in views):
                found[name] = at + machine._retains
        return found

    def _check_origin(self, first: Entry) -> None:
        if first.cause in self.void:
            what = first.command or first.type
            raise Broken(f"{what} is in the log, though its sender was told otherwise")
        if first.cause.startswith("effect:"):
            key = first.cause.removeprefix("effect:")
            if (found := self._pending_with(key)) is None:
                raise Broken(f"a result with key {key} was accepted when it was no longer pending")
            if isinstance(found, Timer) and first.at / 1e6 < found.at - _CLOCK_SLACK:
                raise Broken(f"{found!r} fired early, at {first.at / 1e6}")

    def _pending_with(self, key: str) -> Effect | None:
        found = (it for keys in self.keys.values() for it, its in keys.items() if its == key)
        return next(found, None)

    def _check_composition(self, commit: list[Entry]) -> None:
        """Two versions may read the states differently, so then only the end is checked."""
        model, cause = self._model, commit[0].cause
        if cause in self.requests and not model._has_upgrade:
            compositions.check_request(model, self.requests[cause], self.states, commit)
        kind, _, key = cause.partition(":")
        effect = self._pending_with(key) if kind == "effect" else None
        if effect is None or not all(it._composes(effect) for it in model._versions):
            return
        compositions.check_ended(effect, key, commit)
        for name in self._instances if not model._has_upgrade else ():
            if (owed := self.owed(name, key)) is not None:
                compositions.check_served(model, name, effect, owed.since, self.states, commit)

    def _check_parking(self, name: Name, entry: Entry) -> None:
        if entry.type == EffectParked.__stored_name__:
            parked = msgspec.json.decode(entry.data, type=EffectParked)
            owed = self.owed(name, parked.idempotency_key)
            if owed is not None and parked.attempt == owed.failures:
                self.convicted.add(parked.idempotency_key)
                if self.deaths < PARKING_STRIKES:
                    raise Broken(f"{parked.effect} is parked after only {self.deaths} deaths")

    def _follow_effects(self, name: Name, entry: Entry) -> None:
        """An effect keeps its key while it is pending, and gets a new one each time it enters."""
        machine = self._model._named[name[0]]
        before, after, opened = self.keys.get(name, {}), {}, list(entry.opened)
        try:
            effects = pending_of(machine, name[1], self.states.get(name, machine.state()))
        except Error as error:
            raise Broken(str(error)) from error
        for effect in effects:
            same = [effect] if effect in before or effect.__identity__ is None else before
            if kept := next((before.get(it) for it in same if is_same_effect(effect, it)), None):
                after[effect] = kept
                continue
            stored = (effect.__stored_name__, encode_effect(effect))
            match = next((it for it in opened if (it.effect, bytes(it.data)) == stored), None)
            if match is None or match.id in self.causes:
                raise self._differs(name, f"{effect!r} became pending without a fresh key")
            opened.remove(match)
            self.causes[match.id] = entry.cause
            after[effect] = match.id
        if opened:
            raise self._differs(name, f"{opened[0].effect} was given a new key, {opened[0].id}")
        if set(entry.closed) != set(before.values()) - set(after.values()):
            raise self._differs(name, "the log closes other effects than those that left pending")
        self.keys[name] = after

    def _differs(self, name: Name, problem: str) -> Broken:
        return Broken(
            f"in {phrases.instance(name)}, {problem}. If evolve and pending depend on nothing but "
            "their arguments, this is the engine's fault"
        )

    def check_fold(self, fold: Fold, whose: str, version: Model) -> None:
        if fold.seq not in self._past:
            raise Broken(f"{whose} stops inside a commit, at event {fold.seq}")
        states, keys = self._past[fold.seq]
        for machine in version.machines:
            instances = fold.tables[machine.name].instances
            for key in sorted({key for it, key in states if it == machine.name} | set(instances)):
                if not self._can_judge(fold, name := (machine.name, key)):
                    continue
                found = instances.get(key) or Instance(machine.state())
                if found.fault is not None:
                    raise Broken(f"in {whose}, {stranding(*name, found.fault)}")
                if found.state != (expected := states.get(name, machine.state())):
                    raise Broken(f"in {whose}, {impure(machine, key, found.state, expected)}")
                if set(found.owed or ()) != set(keys.get(name, {}).values()):
                    raise Broken(
                        f"in {whose}, the effects of {phrases.instance(name)} have other "
                        "idempotency keys than in the log"
                    )

    def _can_judge(self, fold: Fold, name: Name) -> bool:
        """A fold that is behind an erasure may have met its placeholders already."""
        is_there = name[1] in fold.tables[name[0]].instances
        return is_current(fold, name) and (is_there or not self.is_erased(name, fold.seq))

    def _lives(self, send: Send, since: int) -> list[list[Event]]:
        """The events of each instance that its key has had since then."""
        name = (send.machine.name, send.key)
        erased = [it.events for it in self.erasures if it.name == name and it.seq > since]
        return [*erased, self._events.get(name, [])]

    def check_receipt(self, send: Send, receipt: Receipt[Any], since: int) -> None:
        """`since`: how much had been seen when it was sent."""
        start, stop = receipt.version - len(receipt.events), receipt.version
        lives = [it for it in self._lives(send, since) if stop <= len(it)]
        if not any(tuple(it[start:stop]) == receipt.events for it in lives):
            raise Broken(f"{receipt.events!r} was acknowledged, but is not in the log")

    def has_decided(self, command_id: str) -> bool:
        return command_id in self._command_ids.decided

    def check_repeat(self, command_id: str, since: int, refused: bool) -> None:
        """It was `refused` as that of an erased instance, or else answered as a duplicate."""
        decided = self._command_ids.decided.get(command_id, [])
        upto = self.seq if refused else since
        gone = [any(self.is_erased(name, it.seq, upto) for name in it.names) for it in decided]
        if refused and not any(gone):
            raise Broken("a command_id was refused as erased, though its instance has not been")
        if not refused and all(gone):
            why = "its instance was erased" if gone else "it is not in the log"
            raise Broken(f"a command_id was answered as a duplicate, though {why}")

    def check_attempt(self, effect: Effect, attempt: Attempt, undisturbed: bool) -> None:
        """`undisturbed`: no other process has had the log open since the effect was committed."""
        name, key = (attempt.machine, attempt.key), attempt.idempotency_key
        title = phrases.running(effect, attempt)
        if key not in self.causes:
            if (logged := self.keys.get(name, {}).get(effect)) is not None:
                raise Broken(f"{title} runs with another idempotency key than the log's, {logged}")
            raise Broken(f"{title} started before its commit was durable")
        if key in self._tried and not attempt.uncertain:
            raise Broken(f"{title} is not marked uncertain, though it has run before")
        if key not in self._tried and undisturbed and attempt.uncertain:
            raise Broken(f"{title} is marked uncertain, though it can't have run before")
        if (owed := self.owed(name, key)) is not None:
            if owed.parked:
                raise Broken(f"{title} runs, though it is parked")
            if attempt.number != owed.failures + 1:
                raise Broken(f"{title} follows {owed.failures} recorded failures")
        self._tried.add(key)


def _is_over(machine: AnyMachine, name: Name, state: Any) -> bool:
    if machine.final is None or not isinstance(state, machine.state):
        return False
    try:
        return bool(machine.final(machine._copy(state))) and not pending_of(machine, name[1], state)
    except Exception as error:
        raise raised(machine.final, error) from error
