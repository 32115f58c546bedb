"""The parts of the server's functions that put a reaction's effect to sleep, and wake it.

One that has said "not yet" has no holder and is never due, so it costs a poll nothing. Its row
names what it read. The commit that changes any of that makes it due, under the same lock. So does
the end of the session that judged it, since other code may judge otherwise.
"""

from durafold.log.postgres.functions import PLANNED_ONCE

_NEVER = (1 << 63) - 1
_NOW = "(1e6 * extract(epoch FROM now()))::bigint"

INDEXES = (
    f"CREATE INDEX effects_asleep ON effects (sleeper) WHERE due = {_NEVER}",
    "CREATE INDEX effects_awaiting ON effects USING gin (awaits) WITH (fastupdate = off) "
    "WHERE awaits IS NOT NULL",
)

# Only a bitmap scan can use the index of `awaits`. `+ 0` keeps the planner from the other one.
_WAKE = f"""
CREATE FUNCTION wake(machines text, keys bigint[]) RETURNS boolean {PLANNED_ONCE}
SET enable_bitmapscan = on AS $$
DECLARE
    topics CONSTANT text[] := ARRAY(
        SELECT DISTINCT unnest(ARRAY[m, m || ' ' || k])
        FROM unnest(string_to_array(machines, E'\\n'), keys) given (m, k)
    );
BEGIN
    UPDATE effects SET due = {_NOW}, awaits = NULL WHERE awaits && topics AND due + 0 = {_NEVER};
    RETURN FOUND;
END $$"""

ALL = (_WAKE,)

WAKE = f"""
    IF (SELECT sleeper FROM effects WHERE due = {_NEVER} ORDER BY sleeper LIMIT 1) IS NOT NULL THEN
        has_woken := wake(event_machine, event_key);
    END IF;
"""

SLEEP = f"""
    IF more ? 'waits' THEN
        UPDATE effects SET due = {_NEVER}, holder = NULL, note = '', sleeper = holder,
            awaits = ARRAY(SELECT jsonb_array_elements_text(more->'waits'->id->1))
        WHERE id = ANY (ARRAY(SELECT jsonb_object_keys(more->'waits')))
        AND holder = (more->'waits'->id->>0)::bigint AND due IS NOT NULL;
    END IF;
"""

WAKE_THOSE_OF_THE_ENDED = f"""
        UPDATE effects SET due = {_NOW}, awaits = NULL
        WHERE due = {_NEVER} AND sleeper = ANY (ended);
"""

# A place in line may be for all of a machine, or its writers could keep its reader out for ever.
QUEUE_FOR_WHOLES = """
            UPDATE turns SET names = names || ARRAY(
                SELECT it->>0 FROM jsonb_array_elements(more->'wholes') it
            ) WHERE engine = me AND more ? 'wholes';
"""

# A machine that was read whole counts against the instance for which it was.
CHECK_WHOLES = """
    IF more ? 'wholes' THEN
        stale := stale || ARRAY(
            SELECT (it->>2)::integer FROM jsonb_array_elements(more->'wholes') it
            WHERE (SELECT last FROM table_machines WHERE id = (it->>0)::bigint) > (it->>1)::bigint
        );
    END IF;
"""
