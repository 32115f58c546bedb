"""What would happen if some code opened a log now. It only reads, and records no revision."""

import contextlib
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Raw, Struct

from durafold.core import notices
from durafold.core.codec import Undecodable, encode_new_effect
from durafold.core.errors import Error, HistoryCompacted, Refused, Stranded
from durafold.core.machine import AnyMachine
from durafold.log.entry import Entry
from durafold.log.fold import Fold, Table
from durafold.log.instances import Instance
from durafold.log.named_revisions import NamedRevisions
from durafold.log.receipts import NULL
from durafold.log.store import Source
from durafold.log.stored_states import is_recipe
from durafold.log.table.database import TableDamaged, TableLost
from durafold.log.table.rows import Folded, Trace, ended_at
from durafold.runtime.commit.matching import Code, Plan, standing
from durafold_projections.history.changes import Change, as_data, changes, compare
from durafold_projections.history.replay import History, InvariantBroken
from durafold_projections.history.selecting import Report, select
from durafold_projections.history.stored import TRIES, microseconds, saved_states
from durafold_projections.verify import table_check

T = TypeVar("T")

FATES = ("kept", "opened", "back", "withdrawn", "closed", "left", "stranded")
"""Of an effect. runtime/commit/matching.py has the rules."""

_Stored = tuple[str, int, int, Raw]
"""A key, its version, the version of its state's class, and the state."""

_LOOK = 120 * 10**6
"""The microseconds for which an open engine may leave an instance whose `retain` has run out."""
_MOST_CHANGES = 5
_MOST_PROBLEMS = 1000
"""Different ones, of the unreadable events of one machine. A message may hold a value."""


class Some(Struct, Generic[T]):
    """How many there are, and the first few."""

    count: int = 0
    first: list[T] = []

    def add(self, item: T, limit: int) -> None:
        self.count += 1
        if len(self.first) < limit:
            self.first.append(item)


class Unreadable(Struct):
    """The events of one type and version that fail in one way."""

    type: str
    version: int
    problem: str
    first_seq: int
    events: int = 0


class Trouble(Struct, frozen=True):
    key: str
    reason: str
    problem: str


class Changed(Struct, frozen=True):
    key: str
    changes: list[Change]
    """The first few."""


class Fate(Struct, frozen=True):
    key: str
    effect: str
    data: Raw
    idempotency_key: str | None


class States(Struct):
    against: str | None = None
    """One of "code", "table" and "base"; None if there is nothing to compare with."""
    seq: int | None = None
    """The event after which they were compared."""
    same: int = 0
    changed: Some[Changed] = msgspec.field(default_factory=Some)
    unknown: int = 0
    """Not seen to change, but their present states could not be compared."""


class Outlook(Struct):
    """Of one machine whose code is at hand."""

    machine: str
    revision: int
    known: bool
    """Whether the log has that revision already."""
    instances: int = 0
    unreadable: Some[Unreadable] = msgspec.field(default_factory=Some)
    stranded: Some[Trouble] = msgspec.field(default_factory=Some)
    broken: Some[Trouble] = msgspec.field(default_factory=Some)
    erased: Some[str] = msgspec.field(default_factory=Some)
    """The keys of those whose `retain` has run out."""
    ended: int = 0
    """How many others are final, and wait for that."""
    states: States = msgspec.field(default_factory=States)
    effects: dict[str, Some[Fate]] = msgspec.field(
        default_factory=lambda: {it: Some() for it in FATES}
    )


class Lacking(Struct, frozen=True):
    machine: str
    instances: int
    effects: int


class DryRun(Struct, frozen=True):
    first_seq: int
    last_seq: int
    machines: list[Outlook]
    lacking: list[Lacking]
    damage: Refused | None
    """Of the table of instances."""


def dry_run(
    source: Source,
    apps: list[AnyMachine],
    against: list[AnyMachine],
    limit: int,
    progress: Report | None = None,
) -> DryRun:
    """`against` is the code that runs now, if that is at hand. Each list gets `limit` items."""
    for _ in range(TRIES - 1):
        with contextlib.suppress(HistoryCompacted, TableLost):
            return _Run(source, limit, progress).run(apps, against)
    return _Run(source, limit, progress).run(apps, against)


class _Run:
    def __init__(self, source: Source, limit: int, progress: Report | None) -> None:
        self._source, self._limit, self._progress = source, limit, progress
        self._states: dict[str, States] = {}
        self._alike: dict[tuple[str, str], int] = {}
        """By machine and key, the version at which a state was found to be the same."""
        self._differing: dict[tuple[str, str], list[Change]] = {}
        self._broken: dict[tuple[str, str], str] = {}
        self._named = NamedRevisions()
        self._last: dict[tuple[str, str], tuple[int, str]] = {}
        self._changed_at: dict[tuple[str, str], int] = {}
        self._gone: dict[tuple[str, str], int] = {}
        """The `seq` of each key's last erasure or placeholder. What came before does not count."""
        self._damage: Refused | None = None

    @contextlib.contextmanager
    def _noting_damage(self) -> Iterator[None]:
        try:
            yield
        except TableDamaged as error:
            self._damage = table_check.damage(self._source, error)

    def _take(self, entries: list[Entry]) -> None:
        self._named.take(entries)
        for it in entries:
            self._last[name := (it.machine, it.key)] = it.seq, it.type
            if not it.type.startswith(notices.PREFIX):
                self._changed_at[name] = it.at
            if it.type in notices.GONE:
                self._gone[name] = it.seq
                for known in (self._alike, self._differing, self._broken):
                    known.pop(name, None)

    def run(self, apps: list[AnyMachine], against: list[AnyMachine]) -> DryRun:
        source, named, survey = self._source, self._named, None
        with self._noting_damage():
            survey = table_check.checked_survey(source)
        history = History(
            source,
            apps,
            every_effect=True,
            check=True,
            strands=True,
            progress=self._progress,
            on_broken=self._note_broken,
            on_entries=self._take,
        )
        fold = history.fold
        for name, table in fold.tables.items():
            named.take_table(name, table)
        at_hand = {it.name for it in against}
        self._compare_with_stored(history, [it.name for it in apps if it.name not in at_hand])
        history.advance()
        named.check(source)
        if survey is not None:
            with self._noting_damage():
                table_check.compare(source, survey, fold, self._last)
            if self._damage and (first := source.first_seq()) != history.first:
                raise HistoryCompacted(first)
        if against:
            self._compare_with_code(fold, against)
        tables = sorted(fold.tables.items())
        return DryRun(
            history.first,
            fold.seq,
            [self._outlook(it.machine, it, history) for _, it in tables if it.machine],
            [
                Lacking(name, len(it.instances), _count_effects(it))
                for name, it in tables
                if it.machine is None and it.instances
            ],
            self._damage,
        )

    def _note_broken(self, broken: InvariantBroken) -> None:
        name = (broken.machine, broken.key)
        if broken.entry is None or broken.entry.seq > self._gone.get(name, 0):
            self._broken.setdefault(name, str(broken))

    def _compare_with_stored(self, history: History, names: list[str]) -> None:
        """Takes `history` to where the table has each machine, or else uses the base."""
        base, stored = self._source.base(), list[tuple[int, str, str, Iterator[_Stored]]]()
        for name in names:
            saved = None if self._damage else saved_states(self._source, name)
            if saved and saved[0] >= history.first:
                states = _up_to(*saved)
                stored.append((saved[0], name, "table", states))
            elif base is not None and name in base.machines:
                parts = base.tables(name)
                kept = (
                    (k, it.version, p.v, it.state) for p in parts for k, it in p.instances.items()
                )
                stored.append((base.seq, name, "base", kept))
        for seq, name, kind, some in sorted(stored, key=lambda it: it[:2]):
            history.advance(seq)
            table, self._states[name] = history.fold.tables[name], States(kind, seq)
            assert table.machine is not None
            codec = history.fold.lineage.codecs[table.machine]
            for key, version, v, state in some:
                instance = table.instances.get(key)
                if instance is None or instance.version != version or instance.fault:
                    continue
                if state == NULL or is_recipe(state):
                    continue
                try:
                    before = codec.decode_state(v, state)
                    found = _differences(before, instance.state)
                except Undecodable:  # The state's class has changed, which only a base minds.
                    found = list(compare(msgspec.json.decode(state), as_data(instance.state)))
                self._note_state(name, key, instance, found)

    def _compare_with_code(self, fold: Fold, against: list[AnyMachine]) -> None:
        present = History(self._source, against, strands=True, progress=self._progress)
        present.advance(fold.seq)
        for name in (it.name for it in against):
            self._states[name] = States("code", fold.seq)
            for key, instance in fold.tables[name].instances.items():
                if (old := present.instance(name, key)) and not (old.fault or instance.fault):
                    self._note_state(name, key, instance, _differences(old.state, instance.state))

    def _note_state(self, name: str, key: str, instance: Instance, found: list[Change]) -> None:
        if found:
            self._differing[name, key] = found[:_MOST_CHANGES]
        else:
            self._alike[name, key] = instance.version

    def _outlook(self, machine: AnyMachine, table: Table, history: History) -> Outlook:
        name, lineage, limit = machine.name, history.fold.lineage, self._limit
        code = Code(machine, lineage, lineage.next(machine, 0).number)
        found = Outlook(name, code.revision, lineage.number_of(machine) is not None)
        found.instances, found.states = len(table.instances), self._states.get(name, States())
        for key, instance in table.instances.items():
            if self._alike.get((name, key)) == instance.version:
                found.states.same += 1
            elif (name, key) in self._differing:
                found.states.changed.add(Changed(key, self._differing[name, key]), limit)
            else:
                found.states.unknown += 1
            fates, trouble = _judge(code, key, instance)
            if trouble is not None:
                found.stranded.add(trouble, limit)
            for fate, effect in fates:
                found.effects[fate].add(effect, limit)
        for (its, key), problem in self._broken.items():
            if its == name:
                found.broken.add(Trouble(key, "invariant", problem), limit)
        for it in self._unreadable(machine, table, history):
            found.unreadable.add(it, limit)
        if machine._retains is not None:
            self._count_the_ended(machine, table, found)
        return found

    def _count_the_ended(self, machine: AnyMachine, table: Table, found: Outlook) -> None:
        name, times, now = machine.name, self._changed_at, microseconds()
        base, retains = self._source.base(), machine._retains or 0
        for part in base.tables(name) if base else ():
            for key, stored in part.instances.items():
                times.setdefault((name, key), stored.at or now)
        for key, it in table.instances.items():
            at = ended_at(machine, Trace(at=times.get((name, key), now)), it)
            if at is not None and it.version:
                if at + retains + min(retains, _LOOK) <= now:
                    found.erased.add(key, self._limit)
                else:
                    found.ended += 1

    def _unreadable(self, machine: AnyMachine, table: Table, history: History) -> list[Unreadable]:
        """A fold passes over all that follows an instance's first fault, so this reads it again."""
        faulty = {key for key in table.stranded if table.instances[key].fault}
        if not faulty:
            return []
        codec = history.fold.lineage.codecs[machine]
        kinds: dict[tuple[str, int, str], Unreadable] = {}
        after, until = history.first - 1, history.fold.seq
        for entries in select(self._source, machine.name, after=after, until=until):
            for it in entries:
                is_current = it.key in faulty and it.seq > self._gone.get((it.machine, it.key), 0)
                if is_current and not it.type.startswith(notices.PREFIX):
                    try:
                        codec.decode_event(it.type, it.v, it.data)
                    except Undecodable as error:
                        kind = (it.type, it.v, str(error)[:500])
                        if kind not in kinds and len(kinds) >= _MOST_PROBLEMS:
                            kind = (it.type, it.v, "in yet other ways")
                        kinds.setdefault(kind, Unreadable(*kind, it.seq)).events += 1
        return list(kinds.values())


def _up_to(seq: int, saved: Iterator[Folded]) -> Iterator[_Stored]:
    """A later row may be of another instance with the same key."""
    return ((it.key, it.version, it.v, it.state) for it in saved if it.seq <= seq)


def _count_effects(table: Table) -> int:
    return sum(len(it.owed or ()) for it in table.instances.values())


def _differences(before: Any, after: Any) -> list[Change]:
    """Both must say so: equal sets may be spelled in two orders, and NaN is not equal to itself."""
    return [] if before == after else changes(before, after)


def _judge(
    code: Code, key: str, instance: Instance
) -> tuple[list[tuple[str, Fate]], Trouble | None]:
    try:
        found = standing(code, key, instance, {})
        if found.stranded is not None:
            raise found.stranded
        assert found.plan is not None
        return list(_fates(found.plan, key, instance)), None
    except Stranded as error:
        cause = error.__cause__  # A flow's is a Stranded too, with the same problem.
        detail = f": {str(cause)[:500]}" if cause and not isinstance(cause, Stranded) else ""
        trouble = Trouble(key, error.reason, error.problem + detail)
    except Error as error:
        trouble = Trouble(key, "failing", f"an effect that it wants can't be stored: {error}")
    owed = (instance.owed or {}).items()
    return [("stranded", Fate(key, it.effect, it.data, id)) for id, it in owed], trouble


def _fates(plan: Plan, key: str, instance: Instance) -> Iterator[tuple[str, Fate]]:
    fates = dict.fromkeys(plan.keys.values(), "kept")
    fates |= dict.fromkeys(plan.withdrawn, "withdrawn") | dict.fromkeys(plan.closed, "closed")
    for id, it in (instance.owed or {}).items():
        yield fates.get(id, "left"), Fate(key, it.effect, it.data, id)
    for effect in (*plan.back, *plan.new):
        old = plan.back.get(effect)
        data = Raw(encode_new_effect(effect))
        yield "back" if old else "opened", Fate(key, effect.__stored_name__, data, old)
