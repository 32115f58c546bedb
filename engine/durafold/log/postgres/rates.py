"""Rates, and the reasons why handlers hold effects back, on the server's clock.

log/rates.py has the rules. Each call is one transaction, and keeps nothing in its session.
"""

from collections.abc import Callable, Mapping

import msgspec

from durafold.log.location import Address
from durafold.log.postgres.connection import WITHOUT_WAITING, Row, lock_key
from durafold.log.postgres.functions import PLANNED_ONCE
from durafold.log.rates import Asking, Grant

Ask = Callable[..., list[Row]]

TABLES = (
    """
CREATE TABLE rates (
    name text,
    until bigint,
    span bigint NOT NULL,
    starts bigint NOT NULL,
    is_pause boolean,
    PRIMARY KEY (name, is_pause, until)
)""",
    """
CREATE TABLE held_back (
    kind text PRIMARY KEY,
    reason text NOT NULL,
    until timestamptz NOT NULL
)""",
)

TAKE_STARTS = f"""
CREATE FUNCTION take_starts(
    lock_id bigint, rate text, most bigint, lasting bigint, step bigint, wanted bigint, pause bigint
) RETURNS json {PLANNED_ONCE} AS $$
DECLARE
    present bigint;
    ending bigint;
    granted bigint;
BEGIN
    PERFORM pg_advisory_xact_lock(lock_id);
    present := 1e6 * extract(epoch FROM clock_timestamp());
    DELETE FROM rates WHERE name = rate AND until <= present;
    IF EXISTS (SELECT FROM rates WHERE name = rate AND until > present + span) THEN
        WITH late AS (DELETE FROM rates WHERE name = rate AND until > present + span RETURNING *)
        INSERT INTO rates
        SELECT rate, present + span, span, sum(starts), is_pause FROM late GROUP BY span, is_pause
        ON CONFLICT (name, is_pause, until) DO UPDATE SET starts = rates.starts + excluded.starts;
    END IF;
    ending := (SELECT max(until) FROM rates WHERE name = rate AND is_pause);
    IF present + pause > coalesce(ending, present) THEN
        ending := present + pause;
        DELETE FROM rates WHERE name = rate AND is_pause;
        INSERT INTO rates VALUES (rate, ending, pause, 0, true);
    END IF;
    IF ending IS NOT NULL THEN
        RETURN json_build_array(0, ending - present, true);
    END IF;
    SELECT greatest(least(wanted, most - coalesce(sum(starts), 0)), 0) INTO granted
    FROM rates WHERE name = rate;
    IF granted > 0 THEN
        INSERT INTO rates VALUES (rate, (present + lasting) / step * step, lasting, granted, false)
        ON CONFLICT (name, is_pause, until) DO UPDATE SET starts = rates.starts + granted;
    END IF;
    ending := (SELECT min(until) FROM rates WHERE name = rate AND granted < wanted);
    RETURN json_build_array(granted, coalesce(ending - present, 0), false);
END $$"""

_NOTE = """
    INSERT INTO held_back VALUES ($1, $2, clock_timestamp() + make_interval(secs => $3))
    ON CONFLICT (kind) DO UPDATE SET reason = excluded.reason, until = excluded.until
"""


def take_starts(ask: Ask, address: Address, it: Asking) -> Grant:
    name = it.name.encode().hex()  # The database's encoding may lack some of its characters.
    terms = (lock_key(address, "rate", name), name, it.limit, it.span, it.step, it.wanted, it.pause)
    answer = ask(WITHOUT_WAITING, ("SELECT take_starts($1, $2, $3, $4, $5, $6, $7)", *terms))
    return msgspec.json.decode(answer[0][0], type=Grant)


def note_held_back(ask: Ask, reasons: Mapping[tuple[str, str], str], seconds: float) -> None:
    notes = [
        (_NOTE, msgspec.json.encode(kind).hex(), reason.encode().hex(), str(seconds))
        for kind, reason in sorted(reasons.items())
    ]
    ask(WITHOUT_WAITING, *notes)


def held_back(ask: Ask) -> dict[tuple[str, str], str]:
    rows = ask(("SELECT kind, reason FROM held_back WHERE until > clock_timestamp()",))
    found = [[bytes.fromhex(it.decode()) for it in row] for row in rows]
    return {msgspec.json.decode(kind, type=tuple[str, str]): why.decode() for kind, why in found}
