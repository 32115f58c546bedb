"""The server's functions for sessions, and for the effects that they hold."""

from durafold.log.postgres.functions import PLANNED_ONCE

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

# It waits for no row, so it can't deadlock with a commit. What it passes over is asked for again.
_TRADE_EFFECTS = f"""
CREATE FUNCTION trade_effects(session bigint, horizon bigint, asked jsonb) RETURNS json
{PLANNED_ONCE} AS $$
DECLARE
    it jsonb;
    one effects;
    done text[] := '{{}}';
    taken json[] := '{{}}';
BEGIN
    IF NOT EXISTS (SELECT FROM sessions WHERE id = session) THEN
        RETURN NULL;
    END IF;
    FOR it IN SELECT jsonb_array_elements(asked->'returned') LOOP
        SELECT * INTO one FROM effects WHERE id = it->>0 FOR UPDATE SKIP LOCKED;
        CONTINUE WHEN one.id IS NULL AND EXISTS (SELECT FROM effects WHERE id = it->>0);
        done := done || (it->>0);
        IF one.holder = session AND one.due IS NULL THEN
            DELETE FROM effects WHERE id = one.id;
        ELSIF one.holder = session THEN
            -- It is declined only if its instance is still as it was judged.
            UPDATE effects SET holder = NULL, tried = (it->>1)::boolean, note = it->>2,
                declined = CASE WHEN (it->>3)::bigint = (
                    SELECT seq FROM table_instances WHERE machine = one.machine AND key = one.key
                ) THEN ARRAY(SELECT id FROM sessions WHERE id = ANY (declined)) || session
                ELSE declined END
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
    FOR it IN SELECT jsonb_array_elements(asked->'wanted') LOOP
        FOR one IN
            SELECT * FROM effects e
            WHERE holder IS NULL AND machine = (it->>0)::bigint AND effect = it->>1
            AND due <= greatest(horizon, (1e6 * extract(epoch FROM now()))::bigint)
            AND (session = ANY (declined)) IS NOT true
            AND (
                SELECT true FROM effects o WHERE o.due IS NULL AND o.machine = e.machine
                AND o.key = e.key AND o.effect = e.effect AND o.holder <> session LIMIT 1
            ) IS NULL
            ORDER BY due LIMIT (it->>2)::integer FOR UPDATE SKIP LOCKED
        LOOP
            UPDATE effects SET holder = session, tried = true WHERE id = one.id;
            taken := taken || json_build_array(
                one.id, one.machine, one.name, one.effect, one.tried, one.note
            );
        END LOOP;
    END LOOP;
    RETURN json_build_array(done, taken);
END $$"""

ALL = (_END_SESSIONS, _REQUIRE_SESSION, _TRADE_EFFECTS)
