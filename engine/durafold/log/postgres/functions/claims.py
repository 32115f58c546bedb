"""The server's functions for sessions, and for the effects that they hold."""

from durafold.log.postgres.functions import PLANNED_ONCE, waits
from durafold.log.server import LOOK_AHEAD

# While the server was down nobody could be heard from, so that time does not count.
HAS_LAPSED = "greatest(seen, pg_postmaster_start_time()) + lease < clock_timestamp()"

# Under the lock, so that a commit which has found a session alive is over before it ends.
_END_SESSIONS = f"""
CREATE FUNCTION end_sessions(lock_id bigint, own bigint) RETURNS void {PLANNED_ONCE} AS $$
DECLARE
    ended bigint[];
BEGIN
    IF own <> 0 OR EXISTS (SELECT FROM sessions WHERE {HAS_LAPSED}) THEN
        PERFORM pg_advisory_xact_lock(lock_id);
        WITH gone AS (DELETE FROM sessions WHERE id = own OR {HAS_LAPSED} RETURNING id)
        SELECT ARRAY(SELECT id FROM gone) INTO ended;
        DELETE FROM effects WHERE holder = ANY (ended) AND due IS NULL;
        UPDATE effects SET holder = NULL,
            note = CASE WHEN note = '' AND holder <> own THEN '{{"holder":"gone"}}' ELSE note END
        WHERE holder = ANY (ended);
        {waits.WAKE_THOSE_OF_THE_ENDED}
    END IF;
END $$"""

_REQUIRE_SESSION = """
CREATE FUNCTION require_session(session bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM sessions WHERE id = session FOR KEY SHARE;
    IF NOT FOUND THEN
        RAISE 'this process was silent for a whole lease, and another may have taken over';
    END IF;
END $$"""

_MAY_TAKE = """
    e WHERE holder IS NULL AND machine = (it->>0)::bigint AND effect = it->>1
    AND (session = ANY (declined)) IS NOT true
    AND (
        SELECT true FROM effects o WHERE o.due IS NULL AND o.machine = e.machine
        AND o.key = e.key AND o.effect = e.effect AND o.holder <> session LIMIT 1
    ) IS NULL
"""

# Before the first change. The row's lock also keeps the session from ending until the commit.
_COUNT_THE_TRADE = """
    IF NOT is_counted THEN
        UPDATE sessions SET trades = number WHERE id = session AND trades < number;
        IF NOT FOUND THEN
            RETURN '[[], [], null]';
        END IF;
        is_counted := true;
    END IF;
"""

_TAKE = f"""
    {_COUNT_THE_TRADE}
    UPDATE effects SET holder = session, tried = true WHERE id = one.id;
    taken := taken || json_build_array(
        one.id, one.machine, one.name, one.effect, one.tried, one.note, one.due, one.due - present
    );
    room := room - 1;
"""

_MOST_NAMED = 256

# It waits for no row that a commit locks, so the two can't deadlock. What it passes over is asked
# for again. A call that is late or repeated changes nothing, and one that finds nothing to do
# writes nothing.
_TRADE_EFFECTS = f"""
CREATE FUNCTION trade_effects(session bigint, number bigint, horizon bigint, asked jsonb)
RETURNS json {PLANNED_ONCE} AS $$
DECLARE
    present CONSTANT bigint := 1e6 * extract(epoch FROM now());
    last bigint := (SELECT trades FROM sessions WHERE id = session);
    is_counted boolean := false;
    it jsonb;
    one effects;
    room integer;
    done text[] := '{{}}';
    taken json[] := '{{}}';
    crowded boolean[] := '{{}}';
BEGIN
    IF last IS NULL THEN
        RETURN NULL;
    ELSIF last >= number THEN
        RETURN '[[], [], null]';
    ELSIF asked ? 'held' OR asked->'returned' <> '[]' THEN
        {_COUNT_THE_TRADE}
    END IF;
    FOR it IN SELECT jsonb_array_elements(asked->'returned') LOOP
        SELECT * INTO one FROM effects WHERE id = it->>0 FOR UPDATE SKIP LOCKED;
        CONTINUE WHEN one.id IS NULL AND EXISTS (SELECT FROM effects WHERE id = it->>0);
        done := done || (it->>0);
        IF one.holder = session AND one.due IS NULL THEN
            DELETE FROM effects WHERE id = one.id;
        ELSIF one.holder = session THEN
            -- It is declined only if its instance is as it was judged, and no commit is at it.
            IF it->>3 IS NOT NULL THEN
                PERFORM FROM table_instances
                WHERE machine = one.machine AND key = one.key AND seq = (it->>3)::bigint
                FOR SHARE SKIP LOCKED;
                IF FOUND THEN
                    one.declined := session
                        || ARRAY(SELECT id FROM sessions WHERE id = ANY (one.declined));
                END IF;
            END IF;
            UPDATE effects
            SET holder = NULL, tried = (it->>1)::boolean, note = it->>2, declined = one.declined
            WHERE id = one.id;
        END IF;
    END LOOP;
    IF asked ? 'held' THEN  -- An answer may have been lost.
        UPDATE effects SET holder = NULL WHERE id = ANY (ARRAY(
            SELECT id FROM effects WHERE holder = session AND due IS NOT NULL
            AND NOT asked->'held' ? id FOR UPDATE SKIP LOCKED
        ));
        DELETE FROM effects WHERE id = ANY (ARRAY(
            SELECT id FROM effects WHERE holder = session AND due IS NULL
            AND NOT asked->'held' ? id FOR UPDATE SKIP LOCKED
        ));
    END IF;
    room := {_MOST_NAMED};
    FOR it IN SELECT jsonb_array_elements(asked->'named') LOOP
        EXIT WHEN room = 0;
        -- By its key alone, or the plan may go through all that wait in its class.
        SELECT * INTO one FROM effects WHERE id = it->>2;
        CONTINUE WHEN one.holder IS NOT NULL OR (one.due <= present) IS NOT true;
        SELECT * INTO one FROM effects WHERE id = it->>2 FOR UPDATE SKIP LOCKED;
        IF EXISTS (SELECT FROM (SELECT one.*) {_MAY_TAKE} AND due <= present) THEN
            {_TAKE}
        END IF;
    END LOOP;
    FOR it IN SELECT jsonb_array_elements(asked->'wanted') LOOP
        room := it->>2;
        IF it->>3 IS NOT NULL THEN  -- Retries are few, and first attempts go past them.
            FOR one IN
                SELECT * FROM effects {_MAY_TAKE} AND NOT is_retry
                AND due <= greatest(horizon, present + {LOOK_AHEAD * 1e6:.0f})
                ORDER BY due LIMIT room FOR UPDATE SKIP LOCKED
            LOOP
                {_TAKE}
            END LOOP;
        END IF;
        FOR one IN
            SELECT * FROM effects {_MAY_TAKE}
            AND due <= greatest(horizon, present + {LOOK_AHEAD * 1e6:.0f})
            ORDER BY due LIMIT least(room, (it->>3)::integer) FOR UPDATE SKIP LOCKED
        LOOP
            {_TAKE}
        END LOOP;
        crowded := crowded || (
            room = 0
            AND (SELECT due FROM effects {_MAY_TAKE} AND due <= present ORDER BY due LIMIT 1)
            IS NOT NULL
        );
    END LOOP;
    -- The oldest first, since several classes may share a handler.
    taken := ARRAY(SELECT t FROM unnest(taken) t ORDER BY (t->>6)::bigint);
    RETURN json_build_array(done, taken, crowded);
END $$"""

ALL = (_END_SESSIONS, _REQUIRE_SESSION, _TRADE_EFFECTS)
