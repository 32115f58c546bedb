"""The server's functions that check a batch and append it."""

from durafold.log.postgres.functions import PLANNED_ONCE, waits
from durafold.log.postgres.functions.events import IS_VOID
from durafold.log.table.rows import PROVISIONAL
from durafold.log.table.schema import FIELDS, LIVE

# In one snapshot: the log's end, and the keys of the events since `after`, unless they are many.
_OUTLOOK = f"""
CREATE FUNCTION outlook(after bigint, after_id bigint, most integer) RETURNS json
STABLE {PLANNED_ONCE} AS $$
BEGIN
    RETURN (
        SELECT json_build_array(
            head.last_seq, head.id,
            after < l.first_seq - 1 OR (SELECT id = after_id FROM appends WHERE last_seq = after),
            l.first_seq, head.bytes - (SELECT bytes FROM appends WHERE last_seq = l.first_seq - 1),
            coalesce((SELECT max(position) FROM revisions), 0),
            CASE WHEN head.last_seq = after THEN '{{}}'
            WHEN head.last_seq - after <= most AND after >= l.first_seq - 1 THEN ARRAY(
                SELECT key_crc FROM events WHERE seq > after AND seq <= head.last_seq ORDER BY seq
            ) END
        )
        FROM log l, (SELECT * FROM appends ORDER BY last_seq DESC LIMIT 1) head
    );
END $$"""

# Whether the table has all of a machine, and what an edition of it has yet to fold.
_STANDING = f"""
    SELECT e.upto, CASE WHEN m.writer = e.id THEN m.since ELSE m.last END AS needs, e.reviews
    FROM table_machines m LEFT JOIN table_editions e ON e.id = seat.e AND e.digest IS NOT NULL
    WHERE m.id = seat.m AND m.upto = {LIVE} AND m.name IS NOT NULL AND (e.id = seat.e OR seat.e = 0)
    AND (SELECT true FROM table_instances WHERE machine = seat.m AND key = '')
    AND (SELECT true FROM table_receipts WHERE machine = seat.m AND name = '')
    AND (SELECT true FROM effects WHERE id = seat.m::text)
"""

_STANDINGS = f"""
CREATE FUNCTION standings(seat_m bigint[], seat_e bigint[]) RETURNS json STABLE {PLANNED_ONCE} AS $$
BEGIN
    RETURN (
        SELECT json_agg(
            (SELECT json_build_array(upto, needs, reviews) FROM ({_STANDING}) it) ORDER BY n
        )
        FROM unnest(seat_m, seat_e) WITH ORDINALITY seat (m, e, n)
    );
END $$"""

_GIVEN_FACTS = """unnest(
    read_m[:written], read_key[:written], read_seq[:written], row_last, row_born, row_flags,
    string_to_array(row_facts, E'\\n')
) given (m, k, s, last, b, f, facts)"""
_FACT_COLUMNS = "seq, born, flags, data"
_FACTS = f"""head.last_seq + last,
    CASE WHEN b > {PROVISIONAL} THEN b - {PROVISIONAL} + head.last_seq ELSE b END, f, shift || facts
"""

_GIVEN_STATES = f"""unnest(
    state_e, read_key[:written], read_seq[:written], row_last, state_listed, state_review,
    state_ended, string_to_array(state_data, E'\\n', '-'), state_kept,
    {", ".join(f"state_{it}" for it in FIELDS)}
) given (e, k, s, last, l, r, t, d, c, {", ".join(f"given_{it}" for it in FIELDS)})"""
_STATE_COLUMNS = f"seq, listed, review, ended, data, kept, {', '.join(FIELDS)}"
_STATE = f"""head.last_seq + last, l, r, t, shift || d,
    CASE WHEN c = '' THEN c ELSE coalesce(shift || c, {{}}) END,
    {", ".join(f"given_{it}" for it in FIELDS)}
"""

MOST_NEWS = 50
_MOST_STALE = 64
"""A conflict brings the news of so many instances. It holds the lock meanwhile."""

# Once the table is emptied or dropped, a key that it lacks may well have events.
_NEWS = f"""
CREATE FUNCTION news(read_m bigint[], read_key text[], read_seq bigint[], checked bigint[])
RETURNS json STABLE {PLANNED_ONCE} AS $$
BEGIN
    RETURN to_json(ARRAY(
        SELECT json_build_array(
            n, present, after >= (SELECT first_seq - 1 FROM log), coalesce(encode(crcs, 'hex'), ''),
            coalesce(lines, '')
        ) FROM (
            SELECT s, n, greatest(s, c) AS after, coalesce(
                (SELECT seq FROM table_instances WHERE machine = m AND key = k),
                (
                    SELECT 0 FROM table_instances WHERE machine = m AND key = ''
                    AND (SELECT name FROM table_machines WHERE id = m) IS NOT NULL
                ), -1
            ) AS present
            FROM unnest(read_m, read_key, read_seq, checked) WITH ORDINALITY given (m, k, s, c, n)
            WHERE s > 0 OR c IS NOT NULL OFFSET 0
        ) asked, LATERAL (
            SELECT string_agg(int8send(crc), '') AS crcs, string_agg(entry, E'\\n') AS lines FROM (
                SELECT crc, entry FROM events
                WHERE key_crc = (SELECT key_crc FROM events WHERE seq = present) AND seq > after
                ORDER BY key_crc, seq LIMIT {MOST_NEWS}
            ) page
        ) found
        WHERE present <> s
    ));
END $$"""

_AHEAD = """
    SELECT unnest(names) FROM turns WHERE engine <> me AND until > clock_timestamp()
    AND since < coalesce(mine, 'infinity')
"""
_NONE = "'{}'::text[]"

# commits.py says what each parameter holds.
_COMMIT_BATCH = f"""
CREATE FUNCTION commit_batch(
    lock_id bigint, batch bigint, me bigint, turn_seconds float8, revisions_known integer,
    after bigint, after_id bigint, most integer, fences bigint[],
    seat_m bigint[], seat_e bigint[], seat_written integer[], seat_review boolean[],
    read_m bigint[], read_key text[], read_seq bigint[],
    id_m bigint[], id_name text[], id_seq bigint[],
    row_last integer[], row_born bigint[], row_flags integer[], row_facts text,
    state_e bigint[], state_listed integer[], state_review integer[], state_ended bigint[],
    state_data text, state_kept text[], {", ".join(f"state_{it} text[]" for it in FIELDS)},
    event_key bigint[], event_crc bigint[], event_place integer[],
    event_machine text, event_rest text, size bigint, more jsonb
) RETURNS json {PLANNED_ONCE} AS $$
DECLARE
    head appends;
    count integer := cardinality(event_crc);
    written integer := cardinality(row_last);
    seen json;
    stale integer[];
    stale_ids integer[];
    mine timestamptz;
    taken text[];
    shift text;
    piece jsonb;
    updated integer := 0;
    has_woken boolean := false;
BEGIN
    IF count > 0 OR turn_seconds > 0 OR more ? 'waits' THEN
        PERFORM pg_advisory_xact_lock(lock_id);
    END IF;
    seen := outlook(after, after_id, most);
    -- A state whose instance's row was deleted keeps that key from being taken for a new one.
    stale := ARRAY(
        SELECT n FROM unnest(read_m, read_key, read_seq, state_e) WITH ORDINALITY r (m, k, s, e, n)
        WHERE s <> coalesce(
            (SELECT seq FROM table_instances WHERE machine = m AND key = k),
            (SELECT -1 FROM table_states WHERE edition = e AND key = k), 0
        )
    );
    {waits.CHECK_WHOLES}
    IF cardinality(id_m) > 0 THEN
        stale_ids := ARRAY(
            SELECT n FROM unnest(id_m, id_name, id_seq) WITH ORDINALITY r (m, k, s, n)
            WHERE s <> coalesce((SELECT seq FROM table_receipts WHERE machine = m AND name = k), 0)
        );
    END IF;
    IF (seen->>2)::boolean IS NOT true OR (seen->>5)::integer <> revisions_known THEN
        RETURN json_build_array('outdated', seen);
    ELSIF EXISTS (
        SELECT FROM unnest(seat_m, seat_e) seat (m, e) WHERE NOT EXISTS ({_STANDING} OFFSET 0)
    ) THEN
        RETURN json_build_array('lost', seen);
    ELSIF {IS_VOID} THEN
        RETURN json_build_array('outdated', seen);
    ELSIF cardinality(fences) > 0 THEN
        IF cardinality(fences) <> (SELECT count(*) FROM sessions WHERE id = ANY (fences)) THEN
            RETURN json_build_array('fenced', seen);
        END IF;
    END IF;

    -- Whoever keeps losing an instance gets a place in line for it, and those behind wait.
    IF EXISTS (SELECT FROM turns WHERE engine > 0) THEN
        mine := (SELECT since FROM turns WHERE engine = me AND turn_seconds > 0);
        stale := stale || ARRAY(
            SELECT n FROM unnest(read_m[:written], read_key[:written]) WITH ORDINALITY r (m, k, n)
            WHERE m || ' ' || k IN ({_AHEAD}) OR m::text IN ({_AHEAD})
        )::integer[];
    END IF;
    IF cardinality(stale) > 0 OR cardinality(stale_ids) > 0 THEN
        IF turn_seconds > 0 THEN
            IF current_setting('synchronous_standby_names') = '' THEN
                PERFORM set_config('synchronous_commit', 'off', true);
            END IF;
            DELETE FROM turns WHERE until < clock_timestamp() - interval '10 seconds';
            INSERT INTO turns VALUES (
                me, clock_timestamp(), clock_timestamp() + make_interval(secs => turn_seconds),
                ARRAY(SELECT m || ' ' || k FROM unnest(read_m, read_key) r (m, k))
            ) ON CONFLICT (engine) DO UPDATE SET until = excluded.until, names = excluded.names;
            {waits.QUEUE_FOR_WHOLES}
        END IF;
        RETURN json_build_array(
            'conflict', seen, stale, coalesce(stale_ids, '{{}}'),
            '{{}}'::text[], CASE WHEN cardinality(stale) <= {_MOST_STALE}
                THEN news(read_m, read_key, read_seq, '{{}}') END
        );
    ELSIF turn_seconds > 0 THEN
        DELETE FROM turns WHERE engine = me;
    END IF;
    IF count = 0 THEN
        {waits.SLEEP}
        RETURN json_build_array('done', seen);
    END IF;

    SELECT * INTO head FROM appends ORDER BY last_seq DESC LIMIT 1;
    shift := '+' || head.last_seq || ' ';
    INSERT INTO events (seq, key_crc, crc, machine, entry)
    SELECT head.last_seq + n, k, c | (((head.last_seq + n) % 1073741824 + 1) << 32), m,
        '{{"seq":' || head.last_seq + n
        || CASE WHEN p > 0 THEN ',"commit":' || head.last_seq + n - p ELSE '' END || rest
    FROM unnest(
        event_key, event_crc, event_place, string_to_array(event_machine, E'\\n'),
        string_to_array(event_rest, E'\\n')
    ) WITH ORDINALITY given (k, c, p, m, rest, n);
    INSERT INTO appends VALUES (head.last_seq + count, head.bytes + size, batch);

    -- An update costs half of what an insert does that meets a conflict.
    IF 0 < ANY (read_seq[:written]) THEN
        UPDATE table_instances SET ({_FACT_COLUMNS}) = ({_FACTS})
        FROM {_GIVEN_FACTS} WHERE s > 0 AND machine = m AND key = k;
        UPDATE table_states SET ({_STATE_COLUMNS}) = ({_STATE.format("kept")})
        FROM {_GIVEN_STATES} WHERE s > 0 AND d IS NOT NULL AND edition = e AND key = k;
        GET DIAGNOSTICS updated = ROW_COUNT;
    END IF;
    IF updated < written THEN
        INSERT INTO table_instances (machine, key, {_FACT_COLUMNS})
        SELECT m, k, {_FACTS} FROM {_GIVEN_FACTS} WHERE s = 0;
        INSERT INTO table_states (edition, key, {_STATE_COLUMNS})
        SELECT e, k, {_STATE.format("NULL")} FROM {_GIVEN_STATES}
        WHERE d IS NOT NULL
        AND (s = 0 OR (SELECT true FROM table_states WHERE edition = e AND key = k) IS NULL);
    END IF;

    -- An edition that has had every commit to itself is complete, up to one that another makes.
    FOR n IN 1 .. cardinality(seat_m) LOOP
        CONTINUE WHEN seat_written[n] = 0;
        UPDATE table_machines
        SET last = head.last_seq + count, revision = greatest(revision, seat_written[n])
        WHERE id = seat_m[n] AND writer = seat_e[n];
        IF NOT FOUND THEN
            UPDATE table_editions e SET upto = head.last_seq, proof = e.id + head.last_seq
            FROM table_machines m WHERE m.id = seat_m[n] AND e.id = m.writer AND e.upto >= m.since;
            UPDATE table_machines
            SET writer = seat_e[n], since = last, last = head.last_seq + count,
                revision = greatest(revision, seat_written[n])
            WHERE id = seat_m[n];
        END IF;
        IF seat_review[n] THEN
            UPDATE table_editions SET reviews = reviews + 1 WHERE id = seat_e[n];
        END IF;
    END LOOP;
    {waits.WAKE}
    IF more IS NULL THEN
        RETURN json_build_array('done', seen, {_NONE}, {_NONE}, {_NONE}, NULL, has_woken);
    END IF;

    IF more ? 'receipts' THEN
        INSERT INTO table_receipts (machine, name, seq, at, data)
        SELECT (it->>0)::bigint, it->>1, head.last_seq + (it->>2)::bigint, (it->>3)::bigint,
            shift || (it->>4)
        FROM jsonb_array_elements(more->'receipts') it
        ON CONFLICT (machine, name) DO UPDATE
        SET seq = excluded.seq, at = excluded.at, data = excluded.data;
    END IF;

    IF more ? 'apart' THEN
        FOR piece IN SELECT jsonb_array_elements(more->'apart') LOOP
            UPDATE table_instances
            SET owed = coalesce(piece->>1, owed),
                owed_changes = CASE WHEN piece->>1 IS NULL THEN owed_changes ELSE '' END
                    || (piece->>2)
            WHERE machine = read_m[(piece->>0)::integer] AND key = read_key[(piece->>0)::integer];
        END LOOP;
    END IF;

    -- The row of an effect that is being run stays until that has stopped.
    IF more ? 'closed' THEN
        taken := ARRAY(SELECT jsonb_array_elements_text(more->'closed'));
        UPDATE effects SET due = NULL WHERE id = ANY (taken) AND NOT more->'finished' ? id;
        DELETE FROM effects
        WHERE id = ANY (taken) AND (holder IS NOT NULL AND due IS NULL) IS false;
    END IF;
    IF more ? 'owing' THEN
        UPDATE effects SET declined = NULL WHERE id = ANY (ARRAY(
            SELECT hit.id FROM jsonb_array_elements(more->'owing') it, LATERAL (
                SELECT id FROM effects WHERE declined IS NOT NULL
                AND machine = read_m[it::integer] AND key = read_key[it::integer] OFFSET 0
            ) hit
        ));
    END IF;
    taken := '{{}}';
    IF more ? 'effects' THEN
        WITH given AS (
            SELECT it->>0 AS id, read_m[(it->>1)::integer] AS m, read_key[(it->>1)::integer] AS k,
                it->>2 AS name, it->>3 AS effect, (it->>4)::bigint AS due,
                (it->>5)::bigint AS longest, (it->>6)::boolean AS is_new, (it->>7)::bigint AS taker,
                (it->>8)::boolean AS is_retry
            FROM jsonb_array_elements(more->'effects') it
        ), put AS (
            INSERT INTO effects (id, machine, key, name, effect, due, holder, tried, is_retry)
            SELECT id, m, k, name, effect,
                least(due, (1e6 * extract(epoch FROM now()))::bigint + longest),
                (SELECT s.id FROM sessions s WHERE s.id = taker AND (
                    SELECT true FROM effects o WHERE o.due IS NULL AND o.machine = m AND o.key = k
                    AND o.effect = given.effect AND o.holder <> taker LIMIT 1
                ) IS NULL),
                taker IS NOT NULL OR NOT is_new, is_retry
            FROM given
            ON CONFLICT (id) DO UPDATE
            SET due = excluded.due, effect = excluded.effect, is_retry = excluded.is_retry
            RETURNING id, holder
        )
        SELECT ARRAY(SELECT id FROM put WHERE holder IS NOT NULL) INTO taken;
    END IF;

    IF more ? 'erased' THEN
        DELETE FROM table_states
        WHERE edition = ANY (ARRAY(
            SELECT id FROM table_editions WHERE machine = (more->>'erased_machine')::bigint
        )) AND key = ANY (ARRAY(
            SELECT read_key[(it->>0)::integer] FROM jsonb_array_elements(more->'erased') it
        ));
        UPDATE table_receipts SET data = NULL
        WHERE machine = (more->>'erased_machine')::bigint AND name = ANY (ARRAY(
            SELECT hit.name FROM jsonb_array_elements(more->'erased') it, LATERAL (
                SELECT name FROM table_receipts WHERE machine = (more->>'erased_machine')::bigint
                AND name > it->>1 AND name < (it->>1) || 'z' OFFSET 0
            ) hit
        ));
        UPDATE log SET erasing_after = coalesce(erasing_after, head.last_seq),
            erasing_until = head.last_seq + count,
            erasing_due = least(erasing_due, (more->>'scrub_due')::bigint);
    END IF;
    {waits.SLEEP}
    RETURN json_build_array('done', seen, {_NONE}, {_NONE}, taken, NULL, has_woken);
END $$"""

ALL = (_OUTLOOK, _STANDINGS, _NEWS, _COMMIT_BATCH)
