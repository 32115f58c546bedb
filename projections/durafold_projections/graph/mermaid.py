"""A diagram in Mermaid's language."""

import re
from collections.abc import Iterable, Iterator

from durafold_projections.graph.diagram import Diagram
from durafold_projections.text.terminal import plain

_FEW_LOOPS = 10

# Anything that Mermaid, or the HTML and Markdown within its labels, could take for syntax.
_SPECIAL = re.compile(r"[^A-Za-z0-9 ,.()_-]|(?<![A-Za-z0-9])_|(?i:d(?=irection\s))")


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
