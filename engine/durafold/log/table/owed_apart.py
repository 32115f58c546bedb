"""On a server, the effects of an instance that has many are kept beside its row, not in it.

Each commit writes the row, and would write them all again for each result. So the column `owed` has
them as they once were, and `owed_changes` what each commit has changed since, whoever made it.
"""

from typing import NamedTuple

from durafold.log.instances import Owed
from durafold.log.table import rows


class Tally(NamedTuple):
    """What this engine has written of one instance's effects, since it last wrote them all."""

    whole: int
    effects: int
    changes: int = 0
    spent: int = 0
    """The server copies the changes so far with each commit."""


def write(
    after: dict[str, Owed], changed: list[str] | None, tally: Tally | None
) -> tuple[tuple[str | None, str], Tally]:
    """All the effects, or None and the changes to add. They are written whole again once the
    changes have cost as much as that does, which makes a commit's share the square root."""
    if changed is not None and tally is not None and tally.spent < tally.whole:
        text = rows.APART + rows.seal({id: after.get(id) for id in changed}) if changed else ""
        size = tally.changes + len(text)
        return (None, text), tally._replace(changes=size, spent=tally.spent + size)
    text = rows.APART + rows.seal(after)
    return (text, ""), Tally(len(text), len(after))
