"""Writes the diagrams of docs/diagrams.md anew: `python -m tests.docs.diagrams`."""

from pathlib import Path

from durafold.supervisor.builtin import MACHINES
from durafold_projections.graph import diagram, mermaid_lines

COMMAND = "python -m tests.docs.diagrams"
PAGE = Path(__file__).parents[2] / "docs" / "diagrams.md"
_MARK = f"<!-- The rest of this page is written by `{COMMAND}`. -->\n"


def survey_all():
    return [diagram(machine) for machine in sorted(MACHINES, key=lambda it: it.name)]


def page(diagrams):
    parts = [PAGE.read_text().partition(_MARK)[0] + _MARK]
    for it in diagrams:
        parts += [f"### {it.machine}", "", "```mermaid", *mermaid_lines(it), "```", ""]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(survey_all()))
