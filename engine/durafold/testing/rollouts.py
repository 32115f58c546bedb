"""What the explorer walks when a model has new code: two situations on one log.

Each version has a situation of its own, and makes the moves that it would make alone. What one
commits, the other folds. Which effects each may run is for the engine's own `Upgrading` to say.
"""

import types
from collections.abc import Collection, Iterator
from functools import partial
from typing import Any, Literal, NamedTuple, cast

from durafold.core.errors import Stranded
from durafold.core.values import Effect
from durafold.log.entry import Entry
from durafold.log.fold import Fold
from durafold.log.instances import Instance
from durafold.runtime.commit.batch import Name
from durafold.runtime.commit.ledger import Ledger
from durafold.runtime.commit.matching import Standing
from durafold.runtime.commit.pending import Keys
from durafold.runtime.effects.upgrading import Upgrading
from durafold.testing import accounts, moves, phrases
from durafold.testing.accounts import Account, Change
from durafold.testing.decisions import by_decision, check_reading, judge
from durafold.testing.model import Broken, Commit, Model
from durafold.testing.moves import Move
from durafold.testing.situations import Committed, Situation, beginning, commit, ranking
from durafold.testing.world import Scene

Phase = Literal["old", "both", "new"]
"""Which code is open. Old code that waits out `rollback_after` does what it would in "both"."""


class Rollout(NamedTuple):
    """Nothing in it is changed in place."""

    phase: Phase
    views: tuple[Situation, ...]
    """Of the old code and of the new."""
    accounts: dict[Name, Account]
    amendable: tuple[tuple[Name, ...], ...] = ((), ())
    """For each version, the instances about which it has something to tell the log."""
    rollbacks: int = 0

    @property
    def lead(self) -> int:
        return int(self.phase != "old")

    @property
    def open(self) -> tuple[int, ...]:
        return {"old": (0,), "both": (1, 0), "new": (1,)}[self.phase]

    @property
    def now(self) -> float:
        return self.views[0].now

    @property
    def world(self) -> Any:
        return self.views[0].world

    @property
    def instances(self) -> dict[Name, Instance]:
        return self.views[self.lead].instances

    def scene(self, model: Model, side: int | None = None) -> Scene[Any]:
        side = self.lead if side is None else side
        ours, theirs = (_states(self.views[it]) for it in (side, 1 - side))
        return model._versions[side]._scene(ours, self.world, self.now, theirs)


def _states(view: Situation) -> dict[Name, Any]:
    return {name: it.fault or it.state for name, it in view.instances.items()}


class _Judge(Upgrading):
    """Without an engine around it, to wait or to log."""

    def __init__(self, version: Model, view: Situation) -> None:
        self.keys = dict(view.keys)
        self.stranded: dict[Name, Stranded] = {}
        ranks: Any = ranking(version, view)
        ranks.settled = True
        ledger = types.SimpleNamespace(
            ranks=ranks,
            store=types.SimpleNamespace(lineage=version._lineage),
            claims=types.SimpleNamespace(served={it.name for it in version.machines if it.effects}),
            keys=self.keys,
            remember_keys=self.keys.__setitem__,
        )
        super().__init__(cast(Ledger, ledger), lambda machine: None)

    def _note(self, name: Name, found: Standing) -> None:
        if found.stranded is not None:
            self.stranded[name] = found.stranded

    def _wait(self, *_: object) -> None:
        pass


class Rollouts:
    def __init__(self, model: Model, rollbacks: int) -> None:
        self._model = model
        self._versions = model._versions
        self._rollbacks = rollbacks

    def beginning(self) -> Rollout:
        view = beginning(self._model)._replace(runnable={})
        return Rollout("old", (view, view), {})

    def unrest(self, at: Rollout, scene: Scene[Any]) -> str | None:
        for name, instance in at.instances.items():
            if instance.extra is not None and (why := instance.fault or instance.extra.stranded):
                return f"{phrases.instance(name)} is stranded: {why.problem}"
        return self._model._unrest(scene)

    def moves(
        self, at: Rollout, scene: Scene[Any], wishes: list[Commit], pausing: bool
    ) -> list[Move]:
        found: list[Move] = []
        for side in at.open:
            version, view = self._versions[side], at.views[side]
            offers = filter(None, map(version._adapt, wishes))
            held = at.views[1 - side].replies  # Its claim keeps the other code from that effect.
            its_scene = scene if side == at.lead else at.scene(self._model, side)
            some = moves.moves(version, view, its_scene, offers)
            some = [it for it in some if not (it.start and it.start[1].idempotency_key in held)]
            some += [self._reconciling(version, view, name) for name in at.amendable[side]]
            if side == at.lead:
                some += moves.pauses(view) if pausing else ()
                some += self._settling(at, version, view)
            found += [
                it._replace(
                    tell=partial(phrases.by, version._title, it.tell),
                    make=partial(self._make, at, side, it),
                )
                for it in some
            ]
        return found + list(self._deploys(at))

    def _reconciling(self, version: Model, view: Situation, name: Name) -> Move:
        def make() -> Committed | None:
            machine = version._named[name[0]]
            serves = bool(machine.effects)
            done = commit(version, view, lambda batch: batch.reconcile(machine, name[1], serves))
            return done if done.entries else None

        return Move(partial(phrases.compared, name), make)

    def _settling(self, at: Rollout, version: Model, view: Situation) -> Iterator[Move]:
        for name, instance in view.instances.items():
            if accounts.awaits_an_operator(instance) and name not in at.amendable[at.lead]:
                said = list(accounts.verdicts(self._model, name, instance, at.accounts[name]))
                work = partial(_settle, name, said)
                yield Move(partial(phrases.settled, name), partial(commit, version, view, work))

    def _deploys(self, at: Rollout) -> Iterator[Move]:
        def to(phase: Phase, text: str, faults: int = 0) -> Move:
            return Move(lambda: text, partial(self._deploy, at, phase), faults=faults)

        if at.phase == "old":
            yield to("both", "new code starts")
        elif at.phase == "new":
            yield to("both", "old code starts again", faults=1)
        else:
            yield to("new", "old code stops")
        if at.phase != "old" and at.rollbacks < self._rollbacks:
            yield to("old", phrases.ROLLED_BACK)._replace(rollback=True)

    def _deploy(self, at: Rollout, phase: Phase) -> Committed:
        after = at._replace(phase=phase, rollbacks=at.rollbacks + (phase == "old"))
        old, new = (
            it if side in after.open else it._replace(certain=frozenset(), replies={}, keys={})
            for side, it in enumerate(at.views)
        )
        views = (old._replace(behind=phase != "old"), new)
        return _arrival(self._look(after._replace(views=views)), [], [])

    def _make(self, at: Rollout, side: int, move: Move) -> Committed | None:
        version, books = self._versions[side], dict(at.accounts)
        if move.start is not None:
            effect, attempt = move.start
            name = (attempt.machine, attempt.key)
            books[name] = accounts.check_start(books[name], version, effect, attempt, bool(at.lead))
        if (done := move.make()) is None:
            return None
        mine, other = done.situation, at.views[1 - side]
        folds = [_fold(*it) for it in zip(self._versions, at.views, strict=True) if done.entries]
        for decision in by_decision(done.entries):
            name = (decision[0].machine, decision[0].key)
            before = self._wants(folds, name)
            for fold in folds:
                fold.apply(decision)
            self._check_reading(folds[1 - side], side, decision, before)
            change = Change(
                name, decision[-1], version, before, self._wants(folds, name), bool(at.lead)
            )
            books[name] = accounts.follow(books.get(name, Account()), change)
        if folds:
            tables = folds[1 - side].tables.items()
            found = {(it, key): one for it, table in tables for key, one in table.instances.items()}
            other = other._replace(instances=found)
        other = other._replace(
            world=mine.world,
            certain=other.certain - {move.start[1].idempotency_key}
            if move.start
            else other.certain,
            microseconds=mine.microseconds,
            ids=mine.ids,
            seq=mine.seq,
        )
        after = at._replace(views=(other, mine) if side else (mine, other), accounts=books)
        if folds or mine.replies != at.views[side].replies:
            after = self._look(after)
        return _arrival(after, done.entries, done.transitions)

    def _wants(self, folds: list[Fold], name: Name) -> accounts.Wants:
        found = {}
        for version, fold in zip(self._versions, folds, strict=True):
            instance = (
                fold.tables[name[0]].instances.get(name[1]) if name[0] in fold.tables else None
            )
            found[version] = accounts.wants_of(
                version, name, instance and (instance.fault or instance.state)
            )
        return found

    def _check_reading(
        self, fold: Fold, author: int, decision: list[Entry], before: accounts.Wants
    ) -> None:
        reader, first = self._versions[1 - author], decision[0]
        if first.machine in fold.tables and before[reader] is not None:
            fault = fold.tables[first.machine].instances[first.key].fault
            if fault is not None:
                check_reading(reader, self._versions[author], decision, fault)

    def _look(self, at: Rollout) -> Rollout:
        """Each open version looks at every instance, as an engine does after a commit."""
        views, amendable = list(at.views), []
        for side, (version, view) in enumerate(zip(self._versions, at.views, strict=True)):
            engine, runnable, names = _Judge(version, view), dict[Name, Keys](), []
            for name, instance in sorted(view.instances.items()) if side in at.open else ():
                verdict = engine.judge(version._named[name[0]], name, instance)
                held = {
                    effect: key
                    for effect, key in (view.runnable or {}).get(name, {}).items()
                    if key in view.replies and key in (instance.owed or ())
                    if key not in verdict.runnable.values()
                }
                runnable[name] = verdict.runnable | held
                names += [name] if verdict.amends else []
                wants = accounts.wants_of(version, name, instance.fault or instance.state)
                if (error := engine.stranded.get(name)) is not None:
                    accounts.check_stranding(at.accounts[name], version, name, wants, error.reason)
                elif side == at.lead:
                    judge(version._named[name[0]], name[1], instance.state)
                    if not verdict.amends:
                        _check_served(version, name, wants or (), verdict.runnable)
            known = {key for some in runnable.values() for key in some.values()}
            views[side] = view._replace(
                keys={name: it for name, it in engine.keys.items() if it},
                runnable=runnable,
                replies={key: it for key, it in view.replies.items() if key in known},
                certain=view.certain & known,
            )
            amendable.append(tuple(names))
        return at._replace(views=tuple(views), amendable=tuple(amendable))

    def identity(self, at: Rollout) -> Iterator[object]:
        yield at.phase, at.rollbacks
        for version, view in zip(self._versions, at.views, strict=True):
            yield from moves.identity(version, view)
            yield tuple(name for name, it in sorted(view.instances.items()) if it.fault)
        for name, instance in sorted(at.views[1].instances.items()):
            yield at.accounts[name]
            extra = instance.extra
            notice = extra and extra.stranded
            yield instance.revision, bool(extra and extra.drifted)
            yield notice and (notice.revision, notice.reason, notice.suspects, notice.wanted)
            for some in (instance.owed or {}, extra.withdrawn if extra else {}):
                yield tuple(
                    (key, it.ended, it.parked, min(it.failures, moves.FAILURES_TOLD_APART))
                    for key, it in some.items()
                )


def _settle(name: Name, said: list[Any], batch: Any) -> None:
    batch.settle_doubts(name, said, "an operator")


def _arrival(at: Rollout, entries: list[Entry], transitions: list[Any]) -> Committed:
    return Committed(cast(Situation, at), entries, transitions)


def _fold(version: Model, view: Situation) -> Fold:
    fold = Fold(version.machines, lineage=version._lineage, strands=True)
    fold.seq = view.seq
    for (machine, key), instance in view.instances.items():
        copy = fold.tables[machine].instances[key] = instance.draft()
        copy.state = version._named[machine]._copy(copy.state)
    return fold


def _check_served(version: Model, name: Name, wants: Collection[Effect], runnable: Keys) -> None:
    if idle := [it for it in wants if it not in runnable]:
        raise Broken(
            f"{version._title} leads and has not stranded {phrases.instance(name)}, and yet it "
            f"will not run {idle[0]!r}"
        )
