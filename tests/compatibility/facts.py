"""A part of the surface as facts, its file in fixtures/surface/, and which changes break it.

The file has what the last release promised: the facts whose names its manual shows.

A fact is a name and what is promised of it. Most say a type, as `int | None`, and then perhaps
`required` or `= DEFAULT`.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
RECORDED = REPOSITORY / "fixtures" / "surface"
CHANGELOG = REPOSITORY / "docs" / "changelog.md"
COMMAND = "python -m tests.compatibility"

_FIELD = re.compile(r"(?P<type>.*?)(?: (?P<required>required)| = (?P<default>.*))?")


def field_change(old, new):
    """How `new` turns away what `old` took, or None."""
    old, new = _FIELD.fullmatch(old), _FIELD.fullmatch(new)
    if lost := set(old["type"].split(" | ")) - set(new["type"].split(" | ")):
        return f"no longer takes {' | '.join(sorted(lost))}"
    if new["required"] and not old["required"]:
        return "is now required"
    if old["default"] not in (None, new["default"]):
        return "has another default"
    return None


def required_addition(name, fact, recorded):
    """A required part may only come with the whole that it belongs to."""
    if fact.endswith(" required") and whole_of(name) in recorded:
        return "is new and required"
    return None


def whole_of(name):
    return re.sub(r"[ .][^ .]*$", "", name)


def manual():
    pages = [REPOSITORY / "README.md", *(REPOSITORY / "docs").glob("*.md")]
    return "\n".join(it.read_text() for it in pages if it != CHANGELOG)


def announced(changelog):
    """The facts that an upgrade step says it breaks, in a comment: `<!-- breaks: NAME -->`."""
    return set(re.findall(r"<!-- breaks: (.*?) -->", changelog))


@dataclass(frozen=True)
class Part:
    name: str
    about: str
    derive: Callable
    """Gives the facts, by name, from the code."""
    change: Callable = field_change
    addition: Callable = required_addition
    superseded: Callable = lambda name, present: False
    """Whether a fact that has gone is kept in another way."""
    is_data: bool = False
    """Stored data is promised whether or not the manual shows it, and no upgrade step ends that."""

    def read(self, folder=RECORDED):
        file = folder / f"{self.name}.txt"
        lines = file.read_text().splitlines() if file.exists() else []
        return dict(it.partition(": ")[::2] for it in lines if not it.startswith("#"))

    def write(self, facts, folder=RECORDED):
        lines = [f"{name}: {fact}" if fact else name for name, fact in sorted(facts.items())]
        heading = [f"# {self.about}", f"# Written by `{COMMAND}`."]
        folder.mkdir(exist_ok=True)
        (folder / f"{self.name}.txt").write_text("\n".join([*heading, *lines, ""]))

    def promised(self, facts, manual):
        """A name is shown if each of its words is. Arguments have numbers in place of names."""
        shown = set(re.findall(r"\w+", manual)) | {"argument", "metric", "label"}
        return {
            name: fact
            for name, fact in facts.items()
            if self.is_data or shown.issuperset(re.findall(r"(?<!\w)[A-Za-z]\w*", name))
        }

    def breaks(self, recorded, present, announced=()):
        found = {
            name: self.change(old, present[name]) if name in present else "is gone"
            for name, old in recorded.items()
            if present.get(name) != old and not self.superseded(name, present)
        }
        for name in present.keys() - recorded.keys():
            found[name] = self.addition(name, present[name], recorded)
        excused = () if self.is_data else announced
        return [
            f"{name} {how}" for name, how in sorted(found.items()) if how and name not in excused
        ]
