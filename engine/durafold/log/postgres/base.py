"""The base in PostgreSQL: its parts are rows, and the table `log` has the list of them."""

import zlib
from collections.abc import Callable, Iterator
from typing import TypeVar

import msgspec
from msgspec import Raw, Struct

from durafold.log.base import (
    Base,
    BaseReplaced,
    FirstBase,
    Listed,
    Manifest,
    NewBase,
    WholeBase,
    parse_as,
)
from durafold.log.location import Address
from durafold.log.postgres.connection import Row, Statement, number
from durafold.log.postgres.schema import Damage, new_append_id

_encode = msgspec.json.Encoder().encode


class _Stored(Struct):
    id: int
    """Of its parts."""
    seq: int
    manifest: Manifest


_Whole = TypeVar("_Whole", _Stored, FirstBase)


def _seed(id: int, place: int) -> int:
    """So a part fails its checksum in any row but its own."""
    return zlib.crc32(b"%d %d" % (id, place))


def drafting(base: NewBase) -> Iterator[Statement]:
    """The last one installs it."""
    id, manifest = new_append_id(), Manifest(base.makers)
    for place, part in enumerate(base.parts):
        data = bytes(part.table)
        manifest.add(part, place, len(data))
        crc = zlib.crc32(data, _seed(id, place))
        yield (
            "INSERT INTO base_parts VALUES ($1, $2, $3, $4) ON CONFLICT DO NOTHING",
            id,
            place,
            crc,
            data,
        )
    data = _encode(_Stored(id, base.seq, manifest))
    sql = "UPDATE log SET first_seq = $1, base_crc = $2, base = $3, base_id = $4"
    yield sql, base.seq + 1, zlib.crc32(data), data, id


def stamp_of(ask: Callable[..., list[Row]]) -> tuple[int, int] | None:
    """Its `seq` and its checksum."""
    rows = ask(("SELECT first_seq - 1, base_crc FROM log WHERE first_seq > 1",))
    return (number(rows[0][0]), number(rows[0][1])) if rows else None


def read_base(ask: Callable[..., list[Row]], address: Address, stamp: tuple[int, int]) -> Base:
    seq, crc = stamp

    def checked(data: bytes, crc: int, seed: int = 0) -> bytes:
        if data and zlib.crc32(data, seed) == crc:
            return data
        if (now := stamp_of(ask)) != stamp:
            raise BaseReplaced(now[0] + 1 if now else 1)
        raise Damage(address, seq, "the base snapshot fails its checksum")

    def whole(shape: type[_Whole]) -> _Whole:
        found = parse_as(shape, Raw(checked(ask(("SELECT base FROM log",))[0][0], crc)), seq)
        if found.seq != seq:
            raise Damage(address, seq, f"the base snapshot is that of event {found.seq}")
        return found

    if ask(("SELECT substring(base FOR 6) FROM log",))[0][0] == b'{"seq"':
        return WholeBase(seq, lambda: whole(FirstBase).machines)
    stored = whole(_Stored)

    def part(listed: Listed) -> Raw:
        sql = "SELECT crc, data FROM base_parts WHERE base = $1 AND place = $2"
        its_crc, data = next(iter(ask((sql, stored.id, listed.place))), [b"", b""])
        return Raw(checked(data, number(its_crc), _seed(stored.id, listed.place)))

    return Base(seq, lambda: stored.manifest, part)
