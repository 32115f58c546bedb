"""A machine's stages and the ways between them, as a survey of its code finds them, and that
diagram in Mermaid's language.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from msgspec import Struct

from durafold.core.errors import LimitExceeded, UsageError
from durafold.core.machine import AnyMachine
from durafold.core.values import Command, Effect, Timer
from durafold.flows import Flow
from durafold.testing.survey import survey
from durafold.testing.transitions import Transition
from durafold_projections import flow_graph
from durafold_projections.history.stages import Stage, stage_of
from durafold_projections.terminal import plain
from durafold_projections.words import words_for

MOST_STAGES = 60
_FEW_LOOPS = 10

# Anything that Mermaid, or the HTML and Markdown within its labels, could take for syntax.
_SPECIAL = re.compile(r"[^A-Za-z0-9 ,.()_-]|(?<![A-Za-z0-9])_|(?i:d(?=irection\s))")


class Node(Struct, frozen=True):
    name: str
    effects: list[str]
    """Those that can be pending in it."""


class Edge(Struct, frozen=True, rename={"source": "from", "target": "to"}):
    source: str
    target: str
    events: list[str]
    """Of each decision that goes this way, the event that made the last change of stage; or, if
    the stage is the same afterwards, the first."""
    commands: list[str]


class Diagram(Struct, frozen=True):
    machine: str
    initial: str
    stages: list[Node]
    transitions: list[Edge]
    unreached: list[str]
    """The events, or a flow's steps, that the survey could not bring about."""


def diagram(
    machine: AnyMachine,
    by: Sequence[str] = (),
    examples: Sequence[Command] = (),
    tick: Callable[[int], object] = lambda decisions: None,
) -> Diagram:
    if isinstance(machine, Flow):
        if by:
            raise UsageError(f"--by is not for a flow: {machine.name} is drawn by where it waits")
        return _of_flow(machine, examples, tick)
    words = words_for(machine)
    part = None if by else words.example_part
    stage = _bounded(stage_of(machine, by, part), machine)
    found = survey(machine, stage, lambda state: [*words.examples(state), *examples], tick)
    return _drawn(machine, stage, found, part)


def _of_flow(
    flow: Flow[..., Any, Any], examples: Sequence[Command], tick: Callable[[int], object]
) -> Diagram:
    playing = flow_graph.Playing(flow, examples)
    ways: dict[tuple[str, str], tuple[set[str], set[str]]] = {}
    for it in playing.ways(tick):
        outcomes, commands = ways.setdefault((it.source, it.target), (set(), set()))
        outcomes.add(it.outcome)
        commands.add(it.command)
    order = _by_distance(flow_graph.START, ways)
    unreached = [it.name for it in flow.steps if it.name not in playing.steps]
    nodes = [Node(name, []) for name in order]
    return Diagram(flow.name, flow_graph.START, nodes, _edges(order, ways), unreached)


def _edges(order: list[str], ways: dict[tuple[str, str], tuple[set[str], set[str]]]) -> list[Edge]:
    return [
        Edge(source, target, *map(sorted, ways[source, target]))
        for source in order
        for target in order
        if (source, target) in ways
    ]


def _drawn(
    machine: AnyMachine, stage: Stage, found: Iterable[Transition], part: str | None
) -> Diagram:
    initial = stage(machine.state())
    effects: dict[str, set[str]] = {initial: set()}
    ways: dict[tuple[str, str], tuple[set[str], set[str]]] = {}
    reached = set[type]()
    for it in found:
        source, target = stage(it.before), stage(it.after)
        events, commands = ways.setdefault((source, target), (set(), set()))
        events.add(_turning_point(it, stage) if source != target else it.events[0].__stored_name__)
        commands.add(it.command)
        reached.update(map(type, it.events))
        pending = machine.pending(machine._copy(it.after)) if machine.pending else ()
        effects.setdefault(target, set()).update(
            _effect_name(effect) for effect in pending if part in (None, _release_of(effect))
        )
    order = _by_distance(initial, ways)
    return Diagram(
        machine.name,
        initial,
        [Node(name, sorted(effects[name])) for name in order],
        _edges(order, ways),
        [it.__stored_name__ for it in machine.events if it not in reached],
    )


def _bounded(stage: Stage, machine: AnyMachine) -> Stage:
    seen = set()

    def bounded(state: object) -> str:
        seen.add(name := stage(state))
        if len(seen) > MOST_STAGES:
            raise LimitExceeded(
                f"{machine.name} has more than {MOST_STAGES} stages, which no diagram can show: "
                "name a field with fewer values with --by"
            )
        return name

    return bounded


def _turning_point(transition: Transition, stage: Stage) -> str:
    machine, events, target = transition.machine, transition.events, stage(transition.after)
    state, last = machine._copy(transition.before), 0
    for index, event in enumerate(events[:-1]):
        try:
            if stage(state := machine.evolve(state, event)) != target:
                last = index + 1
        except Exception:  # Within a decision, a state need not make sense to `pending`.
            last = index + 1
    return events[last].__stored_name__


def _effect_name(effect: Effect) -> str:
    if isinstance(effect, Timer):
        return f"Timer({effect.command.__stored_name__})"
    return effect.__stored_name__


def _release_of(effect: Effect) -> str | None:
    return getattr(effect.command if isinstance(effect, Timer) else effect, "release", None)


def _by_distance(initial: str, ways: Iterable[tuple[str, str]]) -> list[str]:
    """An order that does not depend on the one in which they were found."""
    order, ways = [initial], sorted(ways)
    for name in order:
        order += [target for source, target in ways if source == name and target not in order]
    return order


def mermaid_lines(diagram: Diagram, loops: bool | None = None) -> Iterator[str]:
    """`loops` are the events that leave the stage as it is. By default, a few are drawn."""
    if loops is None:
        staying = sum(len(it.events) for it in diagram.transitions if it.source == it.target)
        loops = staying <= _FEW_LOOPS or len(diagram.stages) == 1
    ids = {node.name: f"s{index}" for index, node in enumerate(diagram.stages)}
    yield "stateDiagram-v2"
    for node in diagram.stages:
        yield f'    state "{_text(node.name)}" as {ids[node.name]}'
        if node.effects:
            yield f"    {ids[node.name]} : {_listed(node.effects, 2)}"
    yield f"    [*] --> {ids[diagram.initial]}"
    for edge in diagram.transitions:
        if loops or edge.source != edge.target:
            yield f"    {ids[edge.source]} --> {ids[edge.target]} : {_listed(edge.events, 1)}"
    if diagram.unreached:
        yield f"    %% not reached: {', '.join(map(_text, diagram.unreached))}"


def _listed(names: Iterable[str], a_line: int) -> str:
    texts = list(map(_text, names))
    return "<br>".join(", ".join(texts[i : i + a_line]) for i in range(0, len(texts), a_line))


def _text(text: str) -> str:
    return _SPECIAL.sub(lambda match: f"#{ord(match[0])};", plain(text))
