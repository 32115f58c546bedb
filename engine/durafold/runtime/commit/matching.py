"""Pairs the effects that `pending` gives with those that the log owes. It never guesses.

Where the two differ, a command has moved the state on, or the code has changed:

    the log has it    pending has it    then
    yes               yes               it keeps its key
    withdrawn         yes               it comes back, with its key
    no                yes               it gets a new key, unless it may be one of the next three
    yes               no longer         it is closed: a timer, or one that this code once wanted
    yes               no                it is withdrawn, and its key is kept
    of higher code    no                it is left for that code
"""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from msgspec import Struct

from durafold.core.codec import Codec, encode_effect, identity_of
from durafold.core.errors import MachineFault, Stranded
from durafold.core.machine import AnyMachine
from durafold.core.notices import Described, InstanceStranded
from durafold.core.values import BUILT_IN, BUILT_IN_NAMES, Effect, Timer
from durafold.log.instances import Instance, Owed, stranding
from durafold.log.revisions import Lineage
from durafold.runtime.commit.pending import Keys, pending_of

_MOST_NAMED = 3


class Code(NamedTuple):
    """One machine as this process has it."""

    machine: AnyMachine
    lineage: Lineage
    revision: int
    borrowed: bool = False
    """The log does not know this code, which stands in for that revision."""

    def has_charge_of(self, instance: Instance) -> bool:
        return instance.revision == self.revision and not self.borrowed


class Plan(Struct):
    """What would bring the log in line with `pending`."""

    keys: Keys
    """Of the effects that both have."""
    new: list[Effect] = []
    back: Keys = {}
    closed: list[str] = []
    withdrawn: list[str] = []
    doubted: list[Effect] = []
    """These get no key, since each may be one of the `suspects` in another form."""
    suspects: dict[str, Owed] = {}

    @property
    def has_changes(self) -> bool:
        return bool(self.new or self.back or self.closed or self.withdrawn)


def assess(code: Code, key: str, instance: Instance, known: Keys) -> Plan:
    """Of an instance as it stands. Raises Stranded if this code can't tell what it wants of it."""
    extra = instance.extra
    if extra is not None and extra.fault is not None:
        raise stranding(code.machine.name, key, extra.fault)
    try:
        effects = pending_of(code.machine, key, instance.state)
    except MachineFault as error:
        if isinstance(cause := error.__cause__, Stranded):  # It has said why, fit to be stored.
            raise Stranded(code.machine.name, key, "failing", cause.problem) from cause
        problem = f"pending fails on its state, with {type(error.__cause__).__name__}"
        raise Stranded(code.machine.name, key, "failing", problem) from error.__cause__
    wanted_before = []
    if extra is not None and extra.drifted and code.has_charge_of(instance):
        # All that has happened since this code matched them is that lower code took commands.
        owed = instance.owed or {}
        wanted_before = [id for id, it in owed.items() if it.revision <= code.revision]
    return plan(code, effects, instance, known, set(wanted_before))


def plan(
    code: Code,
    effects: Collection[Effect],
    instance: Instance,
    known: Keys,
    wanted_before: Collection[str],
    over: Collection[str] = (),
) -> Plan:
    """`known` holds earlier answers. This code once wanted the effects with `wanted_before`, and
    no effect gets a key that is `over`."""
    owed = instance.owed or {}
    aside = instance.extra.withdrawn if instance.extra else {}
    found = Plan({it: known[it] for it in effects if known.get(it) in owed})
    if len(found.keys) == len(effects) == len(owed) and aside.keys().isdisjoint(wanted_before):
        return found
    taken = set(found.keys.values())
    left = {id: it for id, it in owed.items() if id not in taken}
    unmatched = [it for it in effects if it not in found.keys]
    if unmatched and left:
        # One that `known` has as another value is the same only by a declared identity.
        declared = {it.__stored_name__ for it in unmatched if it.__identity__ is not None}
        others = set(known.values()) if known else ()
        open_to_it = {
            id: it
            for id, it in left.items()
            if id not in over and (id not in others or it.effect in declared)
        }
        for effect, id in _match(code, unmatched, open_to_it).items():
            found.keys[effect] = id
            del left[id]
        unmatched = [it for it in unmatched if it not in found.keys]
    suspects = {}
    if aside:
        found.back = _match(code, unmatched, aside)
        unmatched = [it for it in unmatched if it not in found.back]
        stay = {id: it for id, it in aside.items() if id not in found.back.values()}
        suspects = {id: it for id, it in stay.items() if id not in wanted_before}
        found.closed += [id for id in stay if id in wanted_before]
    for id, it in left.items():
        if id in wanted_before or it.ended or it.effect in BUILT_IN_NAMES:
            found.closed.append(id)
        else:
            suspects[id] = it
            if it.revision <= code.revision or it.distinct:
                found.withdrawn.append(id)
    found.new = unmatched
    if suspects and unmatched:
        _doubt(code, found, suspects, at_once=() if code.has_charge_of(instance) else left)
    return found


def _doubt(code: Code, found: Plan, suspects: dict[str, Owed], at_once: Collection[str]) -> None:
    """A new effect may be a suspect of its class with other fields, or any whose class is gone
    under a new name. If it comes only in a later state, one code having both classes clears it."""
    present = {it.__stored_name__ for it in code.machine.effects}
    classes = {it.number: it.effects for it in code.lineage.of(code.machine.name)}
    names = {it.__stored_name__ for it in found.new if not isinstance(it, Timer)}
    at_once, doubted = {*at_once, *found.withdrawn}, set[str]()
    for id, it in suspects.items():
        if it.distinct and not it.unlike:
            continue
        forms = {it.effect, *(other.effect for other in it.same_as)}
        could_be = names & forms
        if not forms & present:
            its_day = classes.get(it.revision, ())
            could_be = names if id in at_once or it.effect not in its_day else names - {*its_day}
        if could_be := could_be - {*it.unlike}:
            doubted |= could_be
            found.suspects[id] = it
    found.doubted = [it for it in found.new if it.__stored_name__ in doubted]
    found.new = [it for it in found.new if it.__stored_name__ not in doubted]


def _match(code: Code, effects: Iterable[Effect], stored: Mapping[str, Owed]) -> Keys:
    """First by their bytes. Then as today's classes read them, where that leaves no choice."""
    effects = list(effects)
    names = {it.__stored_name__ for it in effects}
    forms = [
        (id, name, data) for id, it in stored.items() for name, data in it.forms() if name in names
    ]
    if not forms:
        return {}
    exact: dict[tuple[str, bytes], list[str]] = {}
    for id, name, data in forms:
        exact.setdefault((name, data), []).append(id)
    keys: Keys = {}
    free, changed = set(stored), []
    for effect in effects:
        data = encode_effect(effect)
        same = (id for id in exact.get((effect.__stored_name__, data), ()) if id in free)
        if (id := next(same, "")) != "":
            keys[effect] = id
            free.remove(id)
        elif not isinstance(effect, BUILT_IN):
            changed.append((effect, data))
    codec, classes = code.lineage.codecs[code.machine], {type(it) for it, _ in changed}
    alike: dict[object, set[str]] = {}
    for cls in classes:
        for id, name, data in forms:
            for identity in _identities(codec, cls, data) if name == cls.__stored_name__ else ():
                alike.setdefault(identity, set()).add(id)
    for effect, data in changed:
        identities = (effect, identity_of(type(effect), data))
        if (
            len(candidates := {id for it in identities for id in alike.get(it, ()) if id in free})
            == 1
        ):
            free.remove(keys.setdefault(effect, candidates.pop()))
    return keys


def _identities(codec: Codec, cls: type[Effect], data: bytes) -> list[object]:
    if (effect := codec.decode_effect(cls.__stored_name__, data)) is not None:
        return [effect, identity_of(cls, encode_effect(effect))]
    return [identity_of(cls, data)] if cls.__identity__ is not None else []


def doubt_of(machine: str, key: str, found: Plan) -> Stranded | None:
    if not found.doubted:
        return None
    stored = _named([it.effect for it in found.suspects.values()])
    wanted = _named([it.__stored_name__ for it in found.doubted])
    problem = (
        f"older or newer code began {stored}, which this code does not want in that form, and this "
        f"code wants {wanted}, which may be the same work"
    )
    return Stranded(machine, key, "uncertain", problem)


def _named(names: list[str]) -> str:
    distinct = list(dict.fromkeys(names))
    counted = [it if names.count(it) == 1 else f"{names.count(it)} of {it}" for it in distinct]
    return ", ".join(counted[:_MOST_NAMED]) + (" and more" if len(counted) > _MOST_NAMED else "")


def notice_of(code: Code, error: Stranded, found: Plan | None) -> InstanceStranded:
    """What the log is told, so that a view without the code can name the instance."""
    wanted = [
        Described(it.__stored_name__, encode_effect(it).decode())
        for it in (found.doubted if found else ())
    ]
    suspects = tuple(found.suspects) if found else ()
    return InstanceStranded(code.revision, error.reason, error.problem, suspects, tuple(wanted))


class Standing(Struct):
    """What this code makes of an instance, and what it has to tell the log."""

    plan: Plan | None
    """None if it can't be read, or `pending` fails."""
    stranded: Stranded | None
    outranked: bool
    """Higher code has charge of it."""
    amends: bool
    """Its effects are to be brought in line, or taken over from that code."""
    notice: InstanceStranded | None
    """The one that should stand."""


def standing(code: Code, key: str, instance: Instance, known: Keys) -> Standing:
    outranked = instance.revision > code.revision
    try:
        found = assess(code, key, instance, known)
    except Stranded as error:
        return Standing(None, error, outranked, False, notice_of(code, error, None))
    if doubt := doubt_of(code.machine.name, key, found):
        return Standing(found, doubt, outranked, False, notice_of(code, doubt, found))
    amends = found.has_changes or (outranked and bool(found.keys))
    if instance.extra is not None and instance.extra.drifted and not amends:
        amends = any(it.ended for it in (instance.owed or {}).values())
    return Standing(found, None, outranked, amends, None)


def ended_by(before: Keys, after: Keys, owed: Mapping[str, Owed]) -> tuple[list[str], list[str]]:
    """For a command that lower code takes: the keys that leave its `pending`, and those that had
    left it and come back, which makes them new effects."""
    earlier, later = set(before.values()), set(after.values())
    left = [id for id in before.values() if id not in later and not owed[id].ended]
    return left, [id for id in after.values() if id not in earlier and owed[id].ended]
