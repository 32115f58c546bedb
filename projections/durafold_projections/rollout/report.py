"""What a change of code holds up, as the log and its open engines tell it without that code."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Literal

from msgspec import Struct

from durafold.core.values import Timer
from durafold.log.fold import Fold
from durafold.log.instances import Instance, Owed
from durafold.log.revisions import FIRST, Lineage
from durafold.log.store import Source
from durafold.words.amounts import counted
from durafold_projections.rollout.doubts import doubt_of

_Reason = Literal["in_charge", "left", "perhaps_left"]


class Strand(Struct, frozen=True):
    machine: str
    key: str
    reason: str
    problem: str
    revision: int | None
    """Which can't serve it. None if that is this command's code, and the log does not say so."""
    in_doubt: bool = False
    """Whether there is something for `settle` to do."""

    @property
    def advice(self) -> str:
        if self.in_doubt:
            return f"See both with `durafold settle {self.machine}`"
        if self.reason == "failing":
            return "Correct the code, or run newer code that has the correction"
        if self.reason != "uncertain":
            return "If newer code wrote it, run that code; if not, correct the code"
        if self.revision is None:
            return "Once this code has opened the log, `durafold settle` can say which it is"
        return "That is settled or over, and it is freed when that code next leads"

    def __str__(self) -> str:
        whose = f" for revision {self.revision}" if self.revision else ""
        return f"{self.machine} {self.key} is stranded{whose}: {self.problem}. {self.advice}"


class Waiting(Struct, frozen=True):
    """Effects of one instance that wait for a revision of which no open engine has the handlers."""

    machine: str
    key: str
    revision: int
    effects: int
    reason: _Reason
    """That revision has charge of the instance; or it opened them, and the code in charge lacks
    their class; or that has the class, and the log does not say whether it wants them."""

    @property
    def words(self) -> str:
        effects, revision = counted(self.effects, "effect"), f"revision {self.revision}"
        if self.reason == "in_charge":
            return (
                f"has {effects} waiting for {revision}, which has charge of it: no open engine "
                "has its handlers"
            )
        if self.reason == "left":
            return f"has {effects} left for {revision}: the older code in charge has no such effect"
        return f"has {effects} left for {revision}, unless the older code in charge wants the same"

    def __str__(self) -> str:
        return f"{self.machine} {self.key} {self.words}"


class OpenRevision(Struct, frozen=True):
    machine: str
    revision: int
    handlers: bool
    """Whether any of its open engines has them."""


class Rollout(Struct, frozen=True):
    stranded: list[Strand] = []
    waiting: list[Waiting] = []
    revisions: list[OpenRevision] = []
    """Of the machines that have several open."""

    def overlaps(self) -> Iterator[str]:
        """A sentence for each machine of which several revisions are open."""
        for machine in sorted({it.machine for it in self.revisions}):
            each = [
                f"{it.revision} ({'with' if it.handlers else 'no'} handlers)"
                for it in self.revisions
                if it.machine == machine
            ]
            yield f"{machine} has {len(each)} revisions open: {', '.join(each)}"


def unsettled(fold: Fold) -> Iterator[tuple[str, str, Instance]]:
    """The instances that may owe effects or be stranded, with their machines and keys."""
    for name, table in sorted(fold.tables.items()):
        yield from ((name, key, it) for key, it in table.instances.items() if it.owed or it.extra)


def survey(source: Source, instances: Iterable[tuple[str, str, Instance]]) -> Rollout:
    opened, lineage = open_revisions(source), source.lineage
    revised = {it.machine for it in lineage.revisions if it.number > FIRST}
    stranded, waiting = list[Strand](), list[Waiting]()
    for name, key, instance in instances:
        if (strand := strand_of(name, key, instance)) is not None:
            stranded.append(strand)
        if name in revised:
            waiting += waits_of(name, key, instance, lineage, opened)
    stranded.sort(key=lambda it: (it.machine, it.key))
    counts = Counter(it.machine for it in opened)
    return Rollout(stranded, waiting, [it for it in opened if counts[it.machine] > 1])


def open_revisions(source: Source) -> list[OpenRevision]:
    here = sorted(it for it, away in source.attendance(time.time_ns() // 1000).items() if not away)
    # Of one revision, those with handlers sort last, and so are kept.
    return list({(it.machine, it.revision): OpenRevision(*it) for it in here}.values())


def strand_of(machine: str, key: str, instance: Instance) -> Strand | None:
    if notice := instance.extra and instance.extra.stranded:
        in_doubt = doubt_of(machine, key, instance) is not None
        return Strand(machine, key, notice.reason, notice.problem, notice.revision, in_doubt)
    return Strand(machine, key, *instance.fault, None) if instance.fault else None


def waits_of(
    machine: str, key: str, instance: Instance, lineage: Lineage, opened: list[OpenRevision]
) -> list[Waiting]:
    """With no engine open at all, nothing waits for one revision more than for another."""
    here = [it for it in opened if it.machine == machine]
    worker = max((it.revision for it in here if it.handlers), default=FIRST)
    owed = list((instance.owed or {}).values())
    if not owed or (instance.extra and instance.extra.stranded):
        return []
    if here and instance.revision > worker:
        return [Waiting(machine, key, instance.revision, len(owed), "in_charge")]
    newer = [
        it
        for it in owed
        if it.revision > max(instance.revision, worker) and it.effect != Timer.__stored_name__
    ]
    if not newer:
        return []
    # A placeholder from a repair has no digest, and does not say which effects that code had.
    known = [it.effects for it in lineage.of(machine) if it.number == instance.revision and it.code]
    left = [it for it in newer if known and it.effect not in known[0]]
    perhaps = [it for it in newer if here and (not known or it.effect in known[0])]
    kinds: dict[_Reason, list[Owed]] = {"left": left, "perhaps_left": perhaps}
    return [
        Waiting(machine, key, max(it.revision for it in some), len(some), reason)
        for reason, some in kinds.items()
        if some
    ]
