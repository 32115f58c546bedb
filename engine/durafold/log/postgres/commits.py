"""A proposal, as the parameters of `commit_batch`."""

import struct
import zlib
from collections.abc import Sequence
from typing import Any

import msgspec

from durafold.core.indexing import spell_text
from durafold.log.entry import Entry
from durafold.log.postgres.connection import Value
from durafold.log.postgres.schema import key_crc
from durafold.log.server import Proposal
from durafold.log.table import rows
from durafold.log.table.rows import PROVISIONAL
from durafold.log.table.schema import FIELDS

_TEXT = 25
"""The type's number."""
_NULL = struct.pack(">i", -1)
_START = len(b'{"seq":0')
_ROW_BYTES = 100
"""What an event takes besides its JSON."""

_encode = msgspec.json.Encoder().encode
_length = struct.Struct(">i").pack


def numbers(values: Sequence[int | bool | None]) -> str:
    return "{" + _encode(values).decode()[1:-1] + "}"


def texts(values: Sequence[str | None]) -> bytes:
    """An array in binary form, in which no character is special."""
    if not values:
        return struct.pack(">iii", 0, 0, _TEXT)
    parts = [_NULL if it is None else _length(len(data := it.encode())) + data for it in values]
    return struct.pack(">iiiii", 1, 1, _TEXT, len(values), 1) + b"".join(parts)


def _lines(values: list[str]) -> bytes:
    """Quicker than an array, for what has no line break."""
    return "\n".join(values).encode()


def places_of(entries: list[Entry]) -> list[int]:
    """How far each is behind the first of its commit."""
    return [it.commit and it.seq - it.commit for it in entries]


def renumber(entries: list[Entry], places: list[int], after: int) -> None:
    for seq, (entry, place) in enumerate(zip(entries, places, strict=True), after + 1):
        entry.seq, entry.commit = seq, place and seq - place


def parameters(proposal: Proposal, places: list[int]) -> list[Value]:
    """From `seat_m` on. It leaves the entries without numbers."""
    reads, written, ids = proposal.reads, proposal.written, proposal.ids
    facts, states = [it.facts for it in written], [it.state for it in written]
    changed = [it.seat for it in reads[: len(written)]]
    seats = dict.fromkeys([*(it.seat for it in reads), *(it[0] for it in ids)], 0)
    for seat, revision in set(zip(changed, [it.revision for it in facts], strict=True)):
        seats[seat] = max(seats[seat], revision, 1)
    reviews = {seat for seat, it in zip(changed, states, strict=True) if it and it.review}
    indexed = max([len(it.fields) for it in states if it], default=0)
    kept = [it.kept for it in written]
    return [
        numbers([it.machine for it in seats]),
        numbers([it.edition for it in seats]),
        numbers(list(seats.values())),
        numbers([it in reviews for it in seats]),
        numbers([it.seat.machine for it in reads]),
        texts([spell_text(it.name[1]) for it in reads]),
        numbers([it.seq for it in reads]),
        numbers([it[0].machine for it in ids]),
        texts([rows.receipt_name(it[1], it[2]) for it in ids]),
        numbers([it[3] for it in ids]),
        numbers([it.trace.seq - PROVISIONAL for it in facts]),
        numbers([it.trace.born for it in facts]),
        numbers([it.flags for it in written]),
        _lines([rows.seal(it) for it in facts]),
        numbers([it.edition for it in changed]),
        numbers([it.listed if it else None for it in states]),
        numbers([it.review if it else None for it in states]),
        numbers([it.ended if it else None for it in states]),
        _lines([it.data if it else "-" for it in states]),
        texts(kept if any(it is not None for it in kept) else []),
        *(
            texts([it.fields[n] if it and n < len(it.fields) else None for it in states])
            if n < indexed
            else "{}"
            for n in range(len(FIELDS))
        ),
        *_events(proposal.entries, places),
        _more(proposal),
    ]


def _events(entries: list[Entry], places: list[int]) -> list[Value]:
    rests = []
    for entry in entries:
        entry.seq = entry.commit = 0
        rests.append(_encode(entry)[_START:])
    return [
        numbers([key_crc(it.key) for it in entries]),
        numbers([zlib.crc32(rest) ^ place for rest, place in zip(rests, places, strict=True)]),
        numbers(places),
        _lines([it.machine for it in entries]),
        b"\n".join(rests),
        sum(map(len, rests)) + (_ROW_BYTES + _START) * len(rests),
    ]


def _more(proposal: Proposal) -> str | None:
    more: dict[str, Any] = {}
    for seat, it in proposal.receipts:
        name = rows.receipt_name(it.key, it.id)
        row = [seat.machine, name, it.commit - PROVISIONAL, it.at, rows.seal(it)]
        more.setdefault("receipts", []).append(row)
    for n, one in enumerate(proposal.written, 1):
        if not one.flags and not one.closed and one.apart is None:
            continue
        key = one.facts.key
        for id, effect, *rest in one.due:
            row = [id, n, rows.seal((0, key)), spell_text(effect), *rest]
            more.setdefault("effects", []).append(row)
        if one.closed:
            more.setdefault("closed", []).extend(one.closed)
        if one.apart is not None:
            more.setdefault("apart", []).append([n, *one.apart])
        if (one.facts.apart or len(one.facts.owed or ())) > sum(it.is_new for it in one.due):
            more.setdefault("owing", []).append(n)
        if not one.facts.trace.born:  # A batch that erases does nothing else, to one machine.
            more.setdefault("erased", []).append([n, rows.receipts_of(key)])
            more |= {"erased_machine": proposal.reads[n - 1].seat.machine}
            more |= {"scrub_due": proposal.scrub_due}
    if proposal.waits:
        more["waits"] = {it.id: [it.session, it.topics] for it in proposal.waits}
    if proposal.wholes:
        places = {it.name: n for n, it in enumerate(proposal.reads, 1)}
        more["wholes"] = [[it.machine, seq, places[name]] for it, seq, name in proposal.wholes]
    if "closed" in more:
        more["finished"] = dict.fromkeys(proposal.finished)
    return _encode(more).decode() if more else None
