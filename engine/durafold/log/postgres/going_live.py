"""Ends the filling of a machine's rows: lists its effects, and lets commits write from then on.

Nobody commits to the machine meanwhile, and every step can be repeated, by several at once.
"""

from collections.abc import Callable, Iterable

from durafold.core.indexing import spell_text
from durafold.log.location import Address
from durafold.log.postgres import older_engines, schema
from durafold.log.postgres.connection import Row, Statement
from durafold.log.server import Busy
from durafold.log.table import rows
from durafold.log.table.reading import Seat, as_json
from durafold.log.table.rows import Facts
from durafold.log.table.schema import LIVE

_NOW = "(1e6 * extract(epoch FROM now()))::bigint"
_IS_FILLING = f"""
    EXISTS (SELECT FROM table_machines WHERE id = $1 AND name IS NOT NULL AND upto < {LIVE})
"""
_SOON = 60 * 10**6
"""No engine takes an effect so many microseconds before it is due."""

_UNKNOWN_HOLDER = 2
"""The id of a session that stands for all whose claims were deleted. A real one's is odd."""

# Sessions beside a list without marks: it was emptied, and nobody knows who is running what. So
# they end, and the effects are held for them until they have had a lease in which to find that out.
_END_UNKNOWN_CLAIMS = f"""
    WITH ended AS (
        DELETE FROM sessions WHERE upkeep IS NULL AND id <> {_UNKNOWN_HOLDER}
        AND NOT EXISTS (SELECT FROM effects WHERE due IS NULL AND key = '')
        RETURNING lease
    )
    INSERT INTO sessions (id, name, seen, lease)
    SELECT {_UNKNOWN_HOLDER}, 'the rebuilding of the table', clock_timestamp(), max(lease)
    FROM ended HAVING count(*) > 0
    ON CONFLICT (id) DO UPDATE
    SET seen = excluded.seen, lease = greatest(sessions.lease, excluded.lease)
"""

# An effect that is listed already keeps its holder, who may be running it.
_LIST_EFFECTS = f"""
    INSERT INTO effects (id, machine, key, name, effect, due, tried, holder, note, is_retry)
    SELECT given.id, $1, key, given.name, effect, due, true, s.id,
        CASE WHEN s.id IS NULL THEN '' ELSE '{{}}' END, is_retry
    FROM (
        SELECT it->>0 AS id, it->>1 AS key, it->>2 AS name, it->>3 AS effect,
            least((it->>4)::bigint, {_NOW} + (it->>5)::bigint) AS due,
            (it->>6)::boolean AS is_retry
        FROM jsonb_array_elements($2::jsonb) it
    ) given LEFT JOIN sessions s ON s.id = {_UNKNOWN_HOLDER} AND due < {_NOW} + {_SOON}
    WHERE {_IS_FILLING}
    ON CONFLICT (id) DO UPDATE SET machine = excluded.machine, due = excluded.due,
        holder = coalesce((SELECT id FROM sessions WHERE id = effects.holder), excluded.holder)
"""

# Each machine has a row that is no effect, so that emptying the list does not go unnoticed.
_MARK = f"""
    INSERT INTO effects (id, machine, key, name, effect, tried, note)
    SELECT $1::bigint::text, $1, '', $2, '', false, gen_random_uuid() WHERE {_IS_FILLING}
    ON CONFLICT DO NOTHING
"""
_STAMP = "SELECT note FROM effects WHERE id = $1::bigint::text"
"""It is another if the list has been emptied since."""
_EARLIER = """ARRAY(
    SELECT machine FROM effects WHERE due IS NULL AND key = '' AND name = $2 AND machine <> $1
)"""
"""The ids that this machine had in tables that were lost."""
_TAKE_OVER = f"""
    UPDATE effects SET machine = $1 WHERE due IS NULL AND machine = ANY ({_EARLIER})
    AND holder IN (SELECT id FROM sessions) AND {_IS_FILLING}
"""
_DROP_THE_REST = f"""
    DELETE FROM effects WHERE holder IS NULL AND machine = ANY ({_EARLIER}) AND {_IS_FILLING}
"""

_GO_LIVE = f"""
    UPDATE table_machines m SET upto = {LIVE}, proof = id + {LIVE}, since = upto, last = upto,
        writer = $2
    WHERE id = $1 AND upto >= (SELECT first_seq - 1 FROM log) AND upto < {LIVE}
    AND NOT EXISTS (SELECT FROM events WHERE seq > m.upto AND machine = $3)
    AND ({_STAMP}) = $4
"""


def go_live(
    ask: Callable[..., list[Row]],
    address: Address,
    name: str,
    seat: Seat,
    owing: Iterable[list[Facts]],
) -> None:
    if ask(older_engines.with_claims(address)):
        raise Busy(f"an older engine is still ending its handlers in {address}: try again")
    lock, mark = schema.locking(address), (_MARK, seat.machine, name)
    for (stamp,) in ask(lock, (_END_UNKNOWN_CLAIMS,), mark, (_STAMP, seat.machine)):
        for page in owing:
            ask(lock, _listing(seat, page))
        earlier = [(it, seat.machine, name) for it in (_TAKE_OVER, _DROP_THE_REST)]
        ask(lock, *earlier, (_GO_LIVE, *seat, name, stamp))


def _listing(seat: Seat, page: list[Facts]) -> Statement:
    listed = [
        [
            *(id, spell_text(it.key), rows.seal((0, it.key)), spell_text(rows.class_of(owed))),
            *(rows.due_at(owed), rows.longest_wait(owed), owed.retry_at is not None),
        ]
        for it in page
        for id, owed in (it.owed or {}).items()
        if not owed.parked
    ]
    return _LIST_EFFECTS, seat.machine, as_json(listed)
