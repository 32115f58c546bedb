"""A history as the stream of lanes and marks from which the timeline page is drawn."""

from collections.abc import Iterator
from typing import Any

from msgspec import Raw, Struct, json

from durafold.core.machine import AnyMachine
from durafold.log.instances import Owed
from durafold.log.store import Source
from durafold.words import flows
from durafold_projections.history.replay import History, Step
from durafold_projections.history.selecting import Report, start_of_latest
from durafold_projections.history.stages import is_crash, is_trouble, lenient_stage
from durafold_projections.timeline import patches

MOST_EVENTS = 250_000
"""A page has the latest so many. A browser holds them all in memory."""


class Effect(Struct, omit_defaults=True):
    id: str
    name: str
    data: str
    failures: int = 0
    error: str = ""
    parked: bool = False


class Lane(Struct, tag="lane", tag_field="is"):
    """An instance, as it was before the first event of the page."""

    machine: str
    key: str
    state: Any
    """None if the machine's code was not given."""
    stage: str | None
    """None until it has had an event."""
    effects: list[Effect]
    stranded: str = ""
    """Why, if it is."""


class Mark(Struct, tag="mark", tag_field="is", omit_defaults=True):
    seq: int
    at: int
    lane: int
    type: str
    data: str
    command: str
    cause: str
    stage: str | None = None
    """If it has changed."""
    edits: tuple[patches.Edit, ...] = ()
    opened: tuple[Effect, ...] = ()
    closed: tuple[str, ...] = ()
    trouble: bool = False
    crash: bool = False
    withdrawn: tuple[str, ...] = ()
    text: str | None = None
    """Of a flow's event, what it means."""
    about: tuple[str, str] | None = None
    """The machine and key of a flow's child or parent, or of what it sends to."""


class Timeline:
    """Iterate over it once. It keeps a number and a word for each instance, and no events."""

    def __init__(
        self,
        source: Source,
        apps: list[AnyMachine],
        machine: str | None = None,
        key: str | None = None,
        until: int | None = None,
        progress: Report | None = None,
    ) -> None:
        self.history = History(
            source, apps, machine, key, every_effect=True, flows=True, progress=progress
        )
        self._end = source.last_seq() if until is None else until
        self._start = self.history.first - 1
        if self._end - self._start > MOST_EVENTS:
            self._start = start_of_latest(
                source, MOST_EVENTS, machine, key, after=self._start, until=self._end
            )
        self.is_cut = self._start >= self.history.first
        """Whether events were left out to stay within MOST_EVENTS."""
        self.events = 0
        self.stages: list[str | None] = []
        """By lane."""
        self._lanes: dict[tuple[str, str], int] = {}
        self._stateless: set[int] = set()
        """A placeholder does not tell whether its machine is a built-in one."""

    def __iter__(self) -> Iterator[Lane | Mark]:
        self.history.advance(min(self._start, self._end))
        for name, table in self.history.fold.tables.items():
            for key, it in table.instances.items():
                stage = _stage(table.machine, it.state)
                lane = self._lane(name, key, it.state, stage, it.owed or {})
                if it.extra and it.extra.stranded:
                    lane.stranded = it.extra.stranded.problem
                yield lane
        for step in self.history.steps(self._end):
            entry = step.entry
            if (entry.machine, entry.key) not in self._lanes:
                yield self._lane(entry.machine, entry.key, step.before, None, {})
            self.events += 1
            yield self._mark(step)

    def _lane(
        self, machine: str, key: str, state: Any, stage: str | None, owed: dict[str, Owed]
    ) -> Lane:
        self._lanes[machine, key] = len(self.stages)
        if state is None:
            self._stateless.add(len(self.stages))
        self.stages.append(stage)
        effects = [
            Effect(id, it.effect, _effect_text(it.data, state), it.failures, it.error, it.parked)
            for id, it in owed.items()
        ]
        shown = flows.shown(state) if flows.is_run(state) else state
        return Lane(machine, key, None if state is None else patches.tree(shown), stage, effects)

    def _mark(self, step: Step) -> Mark:
        entry = step.entry
        lane = self._lanes[entry.machine, entry.key]
        stage = "erased" if step.is_gone else _stage(step.machine, step.after)
        if flows.is_run(step.before) and step.before.phase == stage == "running":
            stage = self.stages[lane] or stage  # It is between two waits, within a decision.
        changed, self.stages[lane] = stage != self.stages[lane], stage
        before, after = None if lane in self._stateless else step.before, step.after
        if flows.is_run(after):
            before, after = (
                flows.shown_apart(before, after) if before else (None, flows.shown(after))
            )
        if step.after is not None:
            self._stateless.discard(lane)
        mark = Mark(
            entry.seq,
            entry.at,
            lane,
            entry.type,
            _text(entry.data),
            entry.command,
            entry.cause,
            stage if changed else None,
            tuple(patches.edits(before, after)),
            tuple(
                [Effect(it.id, it.effect, _effect_text(it.data, step.after)) for it in entry.opened]
            ),
            tuple(step.closed) if step.is_gone else entry.closed,
            is_trouble(entry),
            is_crash(entry),
            entry.upgrade.withdrawn if entry.upgrade else (),
        )
        if flows.is_run(step.after) and entry.type.startswith(flows.PREFIX):
            data = json.decode(entry.data)
            mark.text = flows.BRIEF.event(entry.type, data)
            mark.data = _text(json.encode(flows.unfolded(data.get("wait", data))))
            if other := data.get("parent"):
                mark.about = other["flow"], other["key"]
            elif "key" in (other := data.get("wait", ())):
                mark.about = other["name"], other["key"]
        return mark


def _stage(machine: AnyMachine | None, state: Any) -> str:
    if flows.is_run(state):
        return flows.label(state)
    return lenient_stage(machine)(state) if machine else ""


def _effect_text(data: Raw, state: Any) -> str:
    """Of a flow's step, its arguments."""
    if flows.is_run(state) and (arguments := json.decode(data).get("arguments")):
        return patches.clipped_fields(arguments)
    return _text(data)


def _text(data: Raw | bytes) -> str:
    return patches.clipped_fields(str(data, "utf-8", "replace"))
