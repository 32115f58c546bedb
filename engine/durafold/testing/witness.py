"""The history that anybody has seen, folded without the engine, and the promises made about it."""

from typing import Any

import msgspec

from durafold.core.codec import encode_effect
from durafold.core.errors import Error
from durafold.core.messages import Receipt, Send
from durafold.core.notices import EffectParked
from durafold.core.values import Attempt, Effect, Event, Timer
from durafold.log.entry import Entry
from durafold.log.fold import Fold
from durafold.log.instances import Instance, Owed, note, settle, stranding
from durafold.log.table.cache import Cache
from durafold.runtime.batch import Name
from durafold.runtime.deaths import PARKING_STRIKES
from durafold.runtime.pending import Keys, pending_of
from durafold.testing import phrases
from durafold.testing.decisions import by_decision, impure, is_notice, judge, transition
from durafold.testing.likeness import is_same_effect
from durafold.testing.model import Broken, Model

_CLOCK_SLACK = 0.001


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
        self._model = model
        self._instances: dict[Name, Instance] = {}
        """Followed only for their failures."""
        self._events: dict[Name, list[Event]] = {}
        self._past: dict[int, tuple[dict[Name, Any], dict[Name, Keys]]] = {0: ({}, {})}
        self._tried: set[str] = set()
        self._command_ids: dict[str, tuple[int, int]] = {}
        """The commit of each, and how many entries had an id before it."""
        self._entries_with_ids = 0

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
        self.entries += commit
        self._check_origin(commit[0])
        for decision in by_decision(commit):
            first = decision[0]
            name = (first.machine, first.key)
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
        self._entries_with_ids += sum(bool(entry.command_id) for entry in commit)
        self._past[self.seq] = (dict(self.states), dict(self.keys))

    def _check_origin(self, first: Entry) -> None:
        if first.cause in self.void:
            raise Broken(f"{first.command} is in the log, though its sender was told otherwise")
        if first.command_id:
            known = (first.seq, self._entries_with_ids)
            seq, older = self._command_ids.setdefault(first.command_id, known)
            window = min(machine.command_window for machine in self._model.machines)
            if seq != first.seq and self._entries_with_ids - older <= window:
                raise Broken(f"one command_id was decided twice, at events {seq} and {first.seq}")
        if first.cause.startswith("effect:"):
            key = first.cause.removeprefix("effect:")
            found = [it for keys in self.keys.values() for it, its in keys.items() if its == key]
            if not found:
                raise Broken(f"a result with key {key} was accepted when it was no longer pending")
            if isinstance(found[0], Timer) and first.at / 1e6 < found[0].at - _CLOCK_SLACK:
                raise Broken(f"{found[0]!r} fired early, at {first.at / 1e6}")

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
                if not is_current(fold, name := (machine.name, key)):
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

    def check_receipt(self, send: Send, receipt: Receipt[Any]) -> None:
        events = self._events.get((send.machine.name, send.key), [])
        stored = events[receipt.version - len(receipt.events) : receipt.version]
        if receipt.version > len(events) or tuple(stored) != receipt.events:
            raise Broken(f"{receipt.events!r} was acknowledged, but is not in the log")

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
