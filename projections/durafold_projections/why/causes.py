"""Follows an instance's events back to the request that they stem from.

An event's `cause` is either free text, which says who asked, or the idempotency key of the effect
whose handler or timer sent the command. The event that made that effect pending has a cause too.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

from msgspec import Struct

from durafold.core import notices
from durafold.log.entry import Entry
from durafold.log.instances import Instance
from durafold.log.store import Source
from durafold.words.base import Named
from durafold_projections.history.replay import Step
from durafold_projections.history.selecting import select
from durafold_projections.history.stages import is_trouble

LOOK_BACK = 200_000
"""How many events, on either side, are searched for the effect of another instance."""

_MOST_EVENTS = 12
_ATTEMPT = notices.EffectFailed.__stored_name__


def effect_key(cause: str) -> str | None:
    kind, _, key = cause.partition(":")
    return key if key and kind in ("effect", "during") else None


class Moment(Struct):
    """What one command did to the instance."""

    seq: int
    at: float
    command: str
    cause: str
    effect: Named | None
    """The instance's own effect that sent it."""
    origin: "Moment | None"
    """With `effect`: the moment that it stems from, unless compaction has taken that."""
    events: list[Named] = []
    """The first few."""
    count: int = 0
    troubles: int = 0
    repeats: int = 0
    """How many failed attempts, just like this one, came right before it."""
    earlier: tuple[int, int] = (0, 0)
    """The events and the troubles before it."""
    revision: int = 0
    """Which took charge of the instance, or changed its effects. 0 for none."""
    opened: tuple[str, ...] = ()
    withdrawn: tuple[str, ...] = ()
    """The names of the effects that came and went by a change of code."""
    follows: bool = False
    """Whether it stems from `origin`, though another sent it."""

    @property
    def root(self) -> "Moment | None":
        return self.origin if self.effect or self.follows else self


class Opening(NamedTuple):
    effect: Named
    seq: int | None
    root: Moment | None


class Trail:
    """One pass over an instance's history. It keeps the last few moments, and no more than one
    other for each pending effect."""

    def __init__(
        self,
        stage: Callable[[Any], str],
        concerns: Callable[[Named], bool] | None,
        length: int,
        requests: Collection[str] = (),
    ) -> None:
        self.requests = requests
        self._stage, self._concerns, self._length = stage, concerns, length
        self.erasure: Entry | None = None
        """The key's last erasure or placeholder. All else is of the instance that came after it."""
        self._start_over()

    def _start_over(self) -> None:
        self.recent: deque[Moment] = deque(maxlen=self._length)
        self.pending: dict[str, Opening] = {}
        self.last_trouble: Moment | None = None
        self.last_failed_child: Moment | None = None
        """Of a flow."""
        self.totals = (0, 0)
        self.stage = ""
        self._turn: Moment | None = None
        self._request: Moment | None = None

    @property
    def turn(self) -> Moment | None:
        """The moment to explain: the last that changed the stage, unless a failure came last."""
        last = self.recent[-1] if self.recent else None
        if self.requests or self._turn is None or last is self.last_trouble:
            return last
        return self._turn

    def follow(self, start: Instance, steps: Iterable[Step]) -> None:
        self.totals = (start.version, 0)
        if start.state is not None:
            self.stage = self._stage(start.state)
        for id, owed in (start.owed or {}).items():
            self.pending[id] = Opening(Named(owed.effect, bytes(owed.data)), None, None)
        moment, last, relevant = None, None, False
        for step in steps:
            entry = step.entry
            if step.is_gone:
                self._start_over()
                self.erasure, moment, last = entry, None, None
                self.stage = self._stage(step.after) if step.machine else ""
                continue
            if entry.type == notices.CommandIgnored.__stored_name__:
                continue
            if moment is None or last is None or not self._continues(entry, last.entry):
                if moment is not None and last is not None:
                    self._end(moment, last, relevant)
                moment, relevant = self._begin(entry), self._concerns is None
            relevant |= self._add(moment, entry)
            last = step
        if moment is not None and last is not None:
            self._end(moment, last, relevant)

    def _continues(self, entry: Entry, previous: Entry) -> bool:
        """Whether one commit has both, even if several of its commands were to this instance.
        With `requests`, each command is told apart, so that none of those is missed."""
        if self.requests:
            return entry.continues(previous)
        return entry.commit != 0 and entry.commit == (previous.commit or previous.seq)

    def _begin(self, entry: Entry) -> Moment:
        opening = self.pending.get(effect_key(entry.cause) or "")
        effect, root = (opening.effect, opening.root) if opening else (None, None)
        if self.requests:
            moment = Moment(entry.seq, entry.at / 1e6, entry.command, entry.cause, effect, None)
            if entry.type in self.requests:
                moment.effect, self._request = None, moment
            else:
                moment.origin, moment.follows = self._request, True
            return moment
        # What was pending before a request, such as the watch on a child, answers to it as well.
        if opening and self._request and self._request.seq > (opening.seq or 0):
            root = self._request
        return Moment(entry.seq, entry.at / 1e6, entry.command, entry.cause, effect, root)

    def _add(self, moment: Moment, entry: Entry) -> bool:
        """Returns whether the event is of interest."""
        event = Named(entry.type, bytes(entry.data))
        moment.count += 1
        moment.troubles |= is_trouble(entry)
        if entry.type == "flow.WaitFailed" and entry.command == "flow.EndChild":
            self.last_failed_child = moment
        if len(moment.events) < _MOST_EVENTS:
            moment.events.append(event)
        if entry.type == notices.EffectsChanged.__stored_name__:
            moment.opened += tuple(it.effect for it in entry.opened)
        if entry.upgrade is not None:
            moment.revision = entry.upgrade.revision or moment.revision
            gone = (self.pending.pop(id, None) for id in entry.upgrade.withdrawn)
            moment.withdrawn += tuple(it.effect.name for it in gone if it)
        for id in entry.closed:
            self.pending.pop(id, None)
        for it in entry.opened:
            self.pending[it.id] = Opening(Named(it.effect, bytes(it.data)), entry.seq, moment.root)
        is_notice = entry.type.startswith(notices.PREFIX)
        subject = moment.effect if is_notice and moment.effect else event
        return self._concerns is None or self._concerns(subject)

    def _end(self, moment: Moment, last: Step, relevant: bool) -> None:
        if last.machine is not None and (stage := self._stage(last.after)) != self.stage:
            self.stage, self._turn, relevant = stage, moment, True
            if moment.root is moment:
                self._request = moment
        moment.earlier = self.totals
        if not relevant:
            moment.count = moment.troubles = 0  # It may yet be told, as the origin of another.
            return
        self.totals = (self.totals[0] + moment.count, self.totals[1] + moment.troubles)
        if self.recent and _is_same_failure(self.recent[-1], moment):
            previous = self.recent.pop()
            moment.repeats, moment.earlier = previous.repeats + 1, previous.earlier
            moment.count += previous.count
            moment.troubles += previous.troubles
        self.recent.append(moment)
        if moment.troubles:
            self.last_trouble = moment


def _is_same_failure(one: Moment, other: Moment) -> bool:
    old, new = one.events[-1], other.events[-1]
    return (
        old.name == new.name == _ATTEMPT
        and one.cause == other.cause
        and old.data["error"] == new.data["error"]
    )


class Opener(NamedTuple):
    """The event that made an effect pending."""

    machine: str
    key: str
    seq: int
    effect: Named


def find_openers(source: Source, ids: Collection[str], near: int) -> dict[str, Opener]:
    """It looks around event `near` in growing windows. An effect may have been opened long before,
    but its result or its failure follows soon, and names the instance that opened it."""
    found: dict[str, Opener] = {}
    missing = set(ids)
    floor = max(source.first_seq() - 1, near - LOOK_BACK) if ids else near
    ceiling = min(source.last_seq(), near + LOOK_BACK) if ids else near

    def take(entry: Entry) -> None:
        for it in entry.opened:
            if it.id in ids and entry.seq <= near:
                effect = Named(it.effect, bytes(it.data))
                found[it.id] = Opener(entry.machine, entry.key, entry.seq, effect)
                missing.discard(it.id)

    low, high, window = near, near, 512
    while missing and (low > floor or high < ceiling):
        for entry in _entries(select(source, after=max(floor, low - window), until=low)):
            take(entry)
        later = select(source, after=high, until=min(ceiling, high + window)) if missing else ()
        for entry in _entries(later):
            kind, _, id = entry.cause.partition(":")
            if ended := missing & {*entry.closed, id if kind == "effect" else ""}:
                for own in _entries(select(source, entry.machine, entry.key, until=near)):
                    take(own)
                missing -= ended
            if not missing:
                break
        low, high, window = max(floor, low - window), min(ceiling, high + window), window * 8
    return found


def _entries(chunks: Iterable[list[Entry]]) -> Iterable[Entry]:
    return (it for entries in chunks for it in entries)
