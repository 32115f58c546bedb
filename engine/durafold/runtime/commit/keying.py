"""The part of a batch that gives effects their keys, and notes in the entries what became of them.

matching.py says what would bring the log in line with `pending`. This says whether the code that is
committing may do that, and does it.
"""

from collections.abc import Collection
from typing import NamedTuple

from msgspec import Raw

from durafold.core.codec import encode_new_effect
from durafold.core.machine import AnyMachine
from durafold.core.values import Effect, Timer
from durafold.log.entry import Entry, Opened, Upgrade
from durafold.log.fold import Fold
from durafold.log.instances import MANY, Instance, settle
from durafold.runtime.commit import matching
from durafold.runtime.commit.matching import Code, Plan
from durafold.runtime.commit.pending import Keys, change_of, pending_of
from durafold.runtime.commit.ranks import UNKNOWN, Ranking
from durafold.runtime.effects.claims import Claims, Held
from durafold.runtime.host import Host

Name = tuple[str, str]
"""An instance: its machine's name and its key."""

NewKeys = tuple[Keys, dict[str, Held]]
"""What an instance adds to `Batch.keys` and to `Batch.fresh`."""


class Before(NamedTuple):
    """How an instance stood when a command came."""

    code: Code
    keys: Keys
    wanted: Collection[str]
    """The keys of the effects that are closed if `pending` does not have them afterwards."""
    takes_charge: bool
    over: Collection[str] = ()
    """The keys of those that lower code's commands had ended. An equal effect is new work."""
    is_matched: bool = False
    """Whether `keys` has just what the log owes, and no change of code has left anything over."""


class Keying:
    def __init__(
        self, fold: Fold, claims: Claims, keys: dict[Name, Keys], host: Host, ranks: Ranking
    ) -> None:
        self.keys: dict[Name, Keys] = {}
        """The effects that are pending after this batch, of the instances it changed."""
        self.fresh: dict[str, Held] = {}
        """The keys it made, with the claim that this process held when it did."""
        self.opened: dict[Name, dict[str, Effect] | None] = {}
        """The new effects of those that have many. None once all have been matched anew."""
        self._fold = fold
        self._claims = claims
        self._known_keys = keys
        self._host = host
        self._ranks = ranks
        self._looked = False
        self._matched: dict[Name, Keys] = {}
        """Keys that this batch has made, and so that no other process can have outdated."""

    def leads(self, machine: str) -> bool:
        """Higher code makes itself known before it commits, so under the lock this is certain."""
        if not self._looked:
            self._ranks.look()
            self._looked = True
        return machine not in self._ranks.behind

    def _known(self, name: Name) -> Keys:
        return self.keys.get(name) or self._known_keys.get(name, {})

    def _code(self, machine: AnyMachine, found: Instance) -> Code:
        number = self._ranks.numbers[machine.name]
        if number == UNKNOWN and self.leads(machine.name):
            return Code(machine, self._fold.lineage, found.revision, borrowed=True)
        return Code(machine, self._fold.lineage, number)

    def _look_before(self, machine: AnyMachine, name: Name, found: Instance) -> Before:
        """Raises Stranded unless this code may take a command for the instance."""
        code, known, owed = self._code(machine, found), self._known(name), found.owed or {}
        is_matched = known is self._matched.get(name) or _has_just(known, owed)
        if is_matched and not found.extra and code.has_charge_of(found):
            return Before(code, known, owed, True, (), True)
        plan = matching.assess(code, name[1], found, known)
        if found.revision > code.revision and not self.leads(machine.name):
            return Before(code, plan.keys | plan.back, (), False)
        if doubt := matching.doubt_of(*name, plan):
            raise doubt
        wanted = {*plan.keys.values(), *plan.back.values(), *plan.closed}
        return Before(code, plan.keys, wanted, True, plan.closed)

    def _follow_pending(
        self,
        machine: AnyMachine,
        name: Name,
        draft: Instance,
        before: Before | None,
        entry: Entry,
        since: float,
    ) -> NewKeys | None:
        """Notes in `entry` and `draft` which effects entered and left. None if nothing changed."""
        if before is None:
            before = Before(Code(machine, self._fold.lineage, draft.revision), {}, (), True)
        has_many = len(before.keys) >= MANY and before.is_matched
        if has_many and (change := change_of(machine, name[1], draft.state, before.keys)):
            plan = Plan(change.kept, change.new, closed=change.closed)
            keys, fresh = self._carry_out(before.code, name, draft, plan, entry, since)
            if (opened := self.opened.setdefault(name, {})) is not None:
                opened.update((keys[it], it) for it in change.new)
            self._matched[name] = keys
            return keys, fresh
        self.opened[name] = None
        code, effects = before.code, pending_of(machine, name[1], draft.state)
        plan = matching.plan(code, effects, draft, before.keys, before.wanted, before.over)
        if before.takes_charge:
            if plan.has_changes or plan.doubted or draft.extra or draft.revision != code.revision:
                return self._carry_out(code, name, draft, plan, entry, since)
            return (plan.keys, {}) if plan.keys != self._known(name) else None
        if kept := (draft.owed or {}) | (draft.extra.withdrawn if draft.extra else {}):
            ended, repeated = matching.ended_by(before.keys, plan.keys | plan.back, kept)
            entry.upgrade, entry.closed = Upgrade(ended=tuple(ended)), tuple(repeated)
            settle(draft, entry)
        return {}, {}

    def _carry_out(
        self, code: Code, name: Name, draft: Instance, plan: Plan, entry: Entry, since: float = 0.0
    ) -> NewKeys:
        keys, fresh, opened = plan.keys | plan.back if plan.back else plan.keys, {}, []
        for effect in (*plan.back, *plan.new):
            key = keys.setdefault(effect, plan.back.get(effect) or self._host.new_id())
            data = Raw(encode_new_effect(effect))
            opened.append(Opened(key, effect.__stored_name__, data, since or None))
        for effect in plan.new:
            claim = self._claims.for_commit(name, keys[effect], effect, code.revision)
            if claim is not None and type(effect) is not Timer:  # No handler asks of a timer.
                fresh[keys[effect]] = claim
        entry.opened, entry.closed = tuple(opened), tuple(plan.closed)
        drifted = draft.extra is not None and draft.extra.drifted
        if plan.withdrawn or drifted or draft.revision != code.revision:
            entry.upgrade = Upgrade(code.revision, tuple(plan.withdrawn))
        settle(draft, entry)
        return keys, fresh


def _has_just(known: Keys, owed: Collection[str]) -> bool:
    """They are usually in the same order, and then no key has to be looked up."""
    ids = list(known.values())
    return len(owed) == len(ids) and (list(owed) == ids or all(map(owed.__contains__, ids)))
