"""What became of each idempotency key of an instance that two versions of the code share.

The explorer and the checker judge the engine by this. It is kept from the entries and from what
each version's `pending` gives, and uses none of the engine's matching.

No effect may get a second key, or run under another's, because the code changed. Old code may start
no effect of an instance that it has seen live new code take. An instance may be stranded only if
the code can't read it or has cause to doubt its effects. After a compaction from which the other
version reads a different `pending` than from the events, that instance's keys are not judged.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import msgspec

from durafold.core import notices
from durafold.core.codec import encode_effect
from durafold.core.errors import Error
from durafold.core.values import BUILT_IN, Attempt, Effect
from durafold.log.entry import Entry
from durafold.log.instances import Fault, Instance
from durafold.runtime.commit.batch import Name
from durafold.runtime.commit.pending import pending_of
from durafold.testing import phrases
from durafold.testing.decisions import is_notice
from durafold.testing.likeness import fields_in_common, is_same_effect, namesake
from durafold.testing.model import Broken, Model, raised

Wants = Mapping[Model, Collection[Effect] | None]
"""What each version's `pending` gives for an instance; None if it can't tell."""


class Work(NamedTuple):
    """What one key stands for."""

    key: str
    forms: tuple[Effect, ...]
    """As it was opened, and as an operator has said that it is in other code."""
    by_new: bool
    need: Literal["owed", "disputed", "over"] = "owed"
    """Only a command ends the need for it. If one ended it for one version and not for the other,
    the engine may keep the key or drop it."""
    closed: bool = False
    unlike: frozenset[str] = frozenset()
    """The classes that an operator has said it is not."""
    tried: bool = False

    def is_in(self, effects: Collection[Effect] | None) -> bool:
        return any(self.is_for(effect) for effect in effects or ())

    def is_for(self, effect: Effect) -> bool:
        return any(is_same_effect(effect, form) for form in self.forms)


class Account(NamedTuple):
    works: tuple[Work, ...] = ()
    taken: bool = False
    """Whether new code has taken the instance, and no rollback has taken it back."""

    def work(self, key: str) -> Work | None:
        return next((it for it in self.works if it.key == key), None)

    def amend(self, work: Work) -> "Account":
        return self._replace(works=tuple(work if it.key == work.key else it for it in self.works))


class Change(NamedTuple):
    """One decision or notice, and how each version sees the instance on either side of it."""

    name: Name
    entry: Entry
    """Its last."""
    author: Model
    before: Wants
    after: Wants
    new_leads: bool
    """For certain."""
    judged: bool = True
    """False if it is not known which state its author had."""


def wants_of(version: Model, name: Name, state: object) -> Collection[Effect] | None:
    """`state` is None for an instance without events, and a Fault for one that it can't read."""
    if (machine := version._named.get(name[0])) is None or isinstance(state, Fault):
        return None
    try:
        return () if state is None else pending_of(machine, name[1], state)  # type: ignore[arg-type]
    except Error as error:
        if version._is_new:
            raise Broken(f"in the new code, {error}") from error
        return None


def follow(account: Account, change: Change) -> Account:
    entry, author = change.entry, change.author
    if entry.type == notices.EffectSettled.__stored_name__:
        return _follow_verdict(account, change)
    if entry.type == notices.InstanceStranded.__stored_name__ and change.judged:
        reason = msgspec.json.decode(entry.data, type=notices.InstanceStranded).reason
        check_stranding(account, author, change.name, change.after[author], reason)
    if is_notice(entry) and entry.type != notices.EffectsChanged.__stored_name__:
        return account
    takes = author._is_new or not account.taken or bool(entry.upgrade and entry.upgrade.revision)
    if account.taken and not author._is_new and change.new_leads and (takes or entry.opened):
        raise Broken(f"old code took {phrases.instance(change.name)} from new code, which is live")
    works = [_moved(it, change, takes) for it in account.works]
    for opened in entry.opened:
        effect = _effect(change, opened.effect, bytes(opened.data))
        if (known := account.work(opened.id)) is None:
            if change.judged:
                _check_new_key(works, effect, opened.id, change)
            works.append(Work(opened.id, (effect,), author._is_new))
        elif change.judged and not known.is_for(effect):
            raise Broken(f"{effect!r} was given the key of {known.forms[0]!r}, {opened.id}")
    kept = tuple(it for it in works if not it.closed or (it.need == "owed" and change.judged))
    taken = author._is_new and change.name[0] in author._changed
    return Account(kept, taken if takes else account.taken)


def _moved(work: Work, change: Change, takes: bool) -> Work:
    if work.key in change.entry.closed:
        work = work._replace(closed=True)
    has = {it: work.is_in(effects) for it, effects in change.after.items()}
    lost = [it for it, effects in change.before.items() if work.is_in(effects) and not has[it]]
    lost = [it for it in lost if change.after[it] is not None]
    if isinstance(work.forms[0], BUILT_IN) or not change.judged:
        return work._replace(need="disputed")
    if work.need == "over":
        # Only higher code wants it again, and that may not have looked while it was gone.
        is_unseen = not (takes or has[change.author]) and any(has.values())
        return work._replace(need="disputed") if is_unseen else work
    if change.author in lost and (takes or not any(has.values())):
        return work._replace(need="over")
    if takes and has[change.author] and not work.closed:
        return work._replace(need="owed")
    return work._replace(need="disputed") if lost else work


def _check_new_key(works: Sequence[Work], effect: Effect, key: str, change: Change) -> None:
    author, machine = change.author, change.name[0]
    where = f"in {phrases.instance(change.name)}, {effect!r} gets the key {key}"
    for work in works if not isinstance(effect, BUILT_IN) else ():
        if work.need != "owed":
            continue
        if work.is_for(effect):
            raise Broken(f"{where}, though it has {work.key}: it would run under two keys")
        if effect.__stored_name__ in work.unlike or work.is_in(change.after[author]):
            continue
        if namesake(effect, map(type, work.forms)) or _may_be_renamed(
            work, effect, author, machine
        ):
            raise Broken(
                f"{where}, though it may be {work.forms[0]!r}, which has {work.key}, and no "
                "operator has said: it would run under two keys"
            )


def _may_be_renamed(work: Work, effect: Effect, version: Model, machine: str) -> bool:
    """Each of the two versions has only one of their classes."""
    opener = version._versions[work.by_new]
    return _is_gone(work, version, machine) and not namesake(effect, opener._named[machine].effects)


def _is_gone(work: Work, version: Model, machine: str) -> bool:
    return not any(namesake(it, version._named[machine].effects) for it in work.forms)


def _effect(change: Change, stored_name: str, data: bytes) -> Effect:
    for effects in (change.after[change.author], *change.after.values()):
        for effect in effects or ():
            if effect.__stored_name__ == stored_name and encode_effect(effect) == data:
                return effect
    raise Broken(
        f"in {phrases.instance(change.name)}, {stored_name} was given a key, and pending does not "
        "have it. If evolve and pending depend on nothing but their arguments, this is the "
        "engine's fault"
    )


def _follow_verdict(account: Account, change: Change) -> Account:
    verdict = msgspec.json.decode(change.entry.data, type=notices.EffectSettled)
    if (work := account.work(verdict.idempotency_key)) is None:
        return account
    if verdict.same_as is None:
        return account.amend(work._replace(unlike=work.unlike | {*verdict.unlike}))
    forms = [_read(it, change.name, verdict.same_as) for it in change.author._versions]
    return account.amend(work._replace(forms=(*work.forms, *filter(None, forms))))


def _read(version: Model, name: Name, described: notices.Described) -> Effect | None:
    if (machine := version._named.get(name[0])) is None:
        return None
    effect = machine._codec.decode_effect(described.effect, data := described.data.encode())
    return effect if effect is not None and encode_effect(effect) == data else None


def check_start(
    account: Account, version: Model, effect: Effect, attempt: Attempt, new_leads: bool
) -> Account:
    """Of an attempt that is starting. Returns the account with that noted."""
    title = f"{phrases.running(effect, attempt)} starts in {version._title}"
    if account.taken and new_leads and not version._is_new:
        raise Broken(f"{title}, though new code has taken its instance, and is live")
    if (work := account.work(attempt.idempotency_key)) is None:
        raise Broken(f"{title} with a key that the log does not owe")
    if isinstance(effect, BUILT_IN):
        return account
    if not work.is_for(effect):
        raise Broken(f"{title} under the key of another effect, {work.forms[0]!r}")
    if work.need == "over":
        raise Broken(
            f"{title} under the key of another effect: an equal one, which a command had ended"
        )
    if work.tried and not attempt.uncertain:
        raise Broken(f"{title} and is not marked uncertain, though it has run before")
    return account.amend(work._replace(tried=True))


def may_strand(
    account: Account, version: Model, name: Name, wants: Collection[Effect] | None
) -> bool:
    """Whether that version can't read the instance, or has cause for doubt about its effects."""
    if wants is None:
        return True
    works = [it for it in account.works if not (it.closed or isinstance(it.forms[0], BUILT_IN))]
    return any(
        _is_gone(work, version, name[0]) or namesake(effect, map(type, work.forms))
        for work in works
        if not work.is_in(wants)
        for effect in wants
        if effect.__stored_name__ not in work.unlike
        if not any(it.is_for(effect) and it.need != "over" for it in works)
    )


def check_stranding(
    account: Account, version: Model, name: Name, wants: Collection[Effect] | None, reason: str
) -> None:
    if not may_strand(account, version, name, wants):
        raise Broken(
            f"{phrases.instance(name)} is stranded as {reason} in {version._title}, which can read "
            "it and has no cause to doubt its effects"
        )


def awaits_an_operator(instance: Instance) -> bool:
    notice = instance.extra.stranded if instance.extra else None
    return notice is not None and notice.reason == "uncertain"


def verdicts(
    model: Model, name: Name, instance: Instance, account: Account
) -> Iterator[notices.EffectSettled]:
    """What an operator says of the effects that the log lists as in doubt."""
    assert instance.extra is not None and instance.extra.stranded is not None
    notice, stored = instance.extra.stranded, (instance.owed or {}) | instance.extra.withdrawn
    doubter = model._versions[notice.revision == model._versions[1]._numbers[name[0]]]
    wanted = {it: _read(doubter, name, it) for it in notice.wanted}
    works = [it for it in account.works if it.key in notice.suspects and it.key in stored]
    shown, effects = {it.effect for it in wanted}, list(filter(None, wanted.values()))
    works = [it for it in works if not (shown <= it.unlike or it.is_in(effects))]
    pairs = [
        (work, described, effect)
        for work in works
        for described, effect in wanted.items()
        if effect is not None and _is_same_work(model, work, effect, doubter, name[0])
    ]
    pairs.sort(key=lambda it: _likeness(it[0].forms[0], it[2]), reverse=True)
    chosen: dict[str, notices.Described] = {}
    for work, described, _ in pairs:
        if work.key not in chosen and described not in chosen.values():
            chosen[work.key] = described
    for work in works:
        unlike = () if work.key in chosen else tuple(sorted(shown))
        yield notices.EffectSettled(stored[work.key].effect, work.key, chosen.get(work.key), unlike)


def _is_same_work(model: Model, work: Work, effect: Effect, doubter: Model, machine: str) -> bool:
    """One code's two effects are two pieces of work, and so are those of two states."""
    if work.by_new == doubter._is_new or work.need != "owed":
        return False
    old, new = (effect, work.forms[0]) if work.by_new else (work.forms[0], effect)
    if model._same_work is not None:
        try:
            return bool(model._same_work(old, new))
        except Exception as error:
            raise raised(model._same_work, error) from error
    if old.__stored_name__ == new.__stored_name__:
        return True
    has_no_fields = not (old.__struct_fields__ or new.__struct_fields__)
    is_like = has_no_fields or fields_in_common(old, new) > 0
    return is_like and _may_be_renamed(work, effect, doubter, machine)


def _likeness(one: Effect, other: Effect) -> tuple[bool, int]:
    return one.__stored_name__ == other.__stored_name__, fields_in_common(one, other)
