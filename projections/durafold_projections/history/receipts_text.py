"""What `send` prints."""

from collections.abc import Iterator
from typing import Any

import msgspec

from durafold import PendingEffect, Receipt
from durafold_projections.history.changes import as_data
from durafold_projections.history.events_text import fields_text, to_json
from durafold_projections.text.terminal import painter, plain, wants_colour


def receipt_json(receipt: Receipt[Any], pending: list[PendingEffect]) -> str:
    return to_json(
        {
            "events": [{"type": it.__stored_name__, "data": it} for it in receipt.events],
            "state": as_data(receipt.state),
            "version": receipt.version,
            "duplicate": receipt.duplicate,
            "pending": pending,
        }
    )


def receipt_lines(
    machine: str, key: str, receipt: Receipt[Any], pending: list[PendingEffect]
) -> Iterator[str]:
    paint = painter(wants_colour())
    if receipt.duplicate:
        yield "this id was sent before, and nothing was appended; its result was:"
    for event in receipt.events:
        yield f"{paint(event.__stored_name__, 'green')} {assignments(event)}".rstrip()
    if not receipt.events:
        yield "no event: the command changed nothing"
    yield f"{paint(plain(f'{machine} {key}'), 'cyan')}  (version {receipt.version})"
    for field in receipt.state.__struct_fields__:
        yield f"  {field} = {to_json(as_data(getattr(receipt.state, field)))}"
    for it in pending:
        word = "parked" if it.parked else "pending"
        yield f"  {word}: {plain(it.effect)} {assignments(it.data)}".rstrip()


def assignments(value: object) -> str:
    """The fields of an event or an effect, as `name=value`."""
    return fields_text(msgspec.json.decode(msgspec.json.encode(value)))
