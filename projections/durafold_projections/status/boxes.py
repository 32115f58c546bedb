"""Boxes as text."""

from collections.abc import Sequence

from durafold.kits.box.view import BoxRecord
from durafold_projections.text.terminal import plain

_WIDEST = 48
"""One long name does not push every row out."""


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    cells = [[plain(cell) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), _WIDEST) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def record_lines(records: Sequence[BoxRecord]) -> list[str]:
    if not records:
        return ["no owner has a box"]
    rows = [(it.owner, it.box_id or "-", it.state, it.problem or "") for it in records]
    return table([("OWNER", "BOX", "STATE", ""), *rows])


def left_behind(before: BoxRecord) -> str:
    """What an operator should know of a record that was dropped."""
    if before.state == "creating":
        return (
            "the unresolved create is given up. If it made a box, that is not deleted: "
            "`durafold box resolve` lists the boxes that no owner has"
        )
    if before.state == "deleting":
        return f"the deletion of {before.box_id} is given up, unconfirmed"
    return f"{before.box_id} is no longer recorded, and is not deleted"


def terminal_output(text: str) -> str:
    """A command's output, with its lines and tabs, and nothing else that could drive a terminal."""
    lines = text.replace("\r\n", "\n").split("\n")
    return "\n".join("\t".join(map(plain, line.split("\t"))) for line in lines)
