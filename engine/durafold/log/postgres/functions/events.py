"""The server's functions that read and import events, and turn engines of schema 1 away."""

_IS_OLDER = "current_setting('durafold.schema', true) IS DISTINCT FROM '2'"
"""An engine of schema 1 that is still running does not look at the version again."""

_UPGRADE = "RAISE 'this log has schema version 2: upgrade durafold'"

_APPEND_EVENTS = f"""
CREATE OR REPLACE FUNCTION append_events(
    after bigint, append_id bigint, machines text, key_crcs bigint[], crcs bigint[], lines text
) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    head appends;
    size bigint := octet_length(lines) + 100 * cardinality(crcs);  -- With rows and indexes.
BEGIN
    IF {_IS_OLDER} THEN
        {_UPGRADE};
    END IF;
    SELECT * INTO head FROM appends ORDER BY last_seq DESC LIMIT 1;
    IF head.last_seq IS DISTINCT FROM after THEN
        RAISE 'the log ends at event %, not at %', head.last_seq, after;
    END IF;
    INSERT INTO events (seq, key_crc, crc, machine, entry)
    SELECT after + n, k, c, m, e
    FROM unnest(key_crcs, crcs, string_to_array(machines, E'\\n'), string_to_array(lines, E'\\n'))
        WITH ORDINALITY AS given (k, c, m, e, n);
    INSERT INTO appends VALUES (after + cardinality(crcs), head.bytes + size, append_id);
    RETURN size;
END $$"""

_TAKE_LOCK = f"""
CREATE OR REPLACE FUNCTION take_lock(
    main bigint, turnstile bigint, INOUT first_in_line boolean, impatient boolean, OUT held boolean
) LANGUAGE plpgsql AS $$
BEGIN
    {_UPGRADE};
END $$"""

_CRC32 = """
CREATE FUNCTION checksum_of(line text) RETURNS bigint LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    data bytea := convert_to(line, 'UTF8');
    crc bigint := 4294967295;
BEGIN
    FOR place IN 0 .. length(data) - 1 LOOP
        crc := crc # get_byte(data, place);
        FOR bit IN 1 .. 8 LOOP
            crc := (crc >> 1) # (3988292384 * (crc & 1));
        END LOOP;
    END LOOP;
    RETURN crc # 4294967295;
END $$"""

_READ_EVENTS = f"""
CREATE OR REPLACE FUNCTION read_events(
    after bigint, of_machine text, of_key bigint,
    OUT first_kept bigint, OUT newest bigint, OUT kept_bytes bigint, OUT strays boolean,
    OUT after_id bigint, OUT upto bigint, OUT upto_id bigint, OUT crcs bytea, OUT lines text
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    most_rows CONSTANT integer := 2000;
    most_bytes CONSTANT integer := 262144;
    cut bigint;
BEGIN
    SELECT l.first_seq, head.last_seq, head.bytes - tail.bytes,
        (SELECT max(seq) FROM events) > head.last_seq,
        (SELECT id FROM appends WHERE last_seq = after)
    INTO first_kept, newest, kept_bytes, strays, after_id
    FROM log l
    JOIN appends tail ON tail.last_seq = l.first_seq - 1,
    (SELECT * FROM appends ORDER BY last_seq DESC LIMIT 1) head;

    -- An engine of schema 1 outlasts any error of the server's. What stops it, and has it say
    -- "upgrade", is one of durafold's own events that it does not know, for a machine that it has.
    -- Only the session on which it writes has locks. No other reader may see that made-up event,
    -- or it would go on, once upgraded, from a `seq` that it has not reached.
    IF {_IS_OLDER} THEN
        IF after > newest OR current_setting('durafold.schema', true) = 'told' OR NOT EXISTS (
            SELECT FROM pg_locks WHERE pid = pg_backend_pid() AND locktype = 'advisory'
        ) THEN
            {_UPGRADE};
        END IF;
        PERFORM set_config('durafold.schema', 'told', false);
        SELECT string_agg(int8send(checksum_of(line)), ''), string_agg(line, E'\\n'),
            after + count(*)
        INTO crcs, lines, upto FROM (
            SELECT format(
                '{{"seq":%s,"at":0,"machine":%s,"key":"-","type":"durafold.Schema2","data":{{}}}}',
                after + row_number() OVER (), to_json(name)
            ) AS line
            FROM (
                SELECT entry::json->>'machine' AS name FROM revisions
                UNION SELECT name::json#>>'{{}}' FROM table_names
                UNION SELECT DISTINCT machine FROM events
                UNION SELECT json_object_keys(
                    replace(convert_from(base, 'UTF8'), '\\u0000', '\\u0001')::json->'machines'
                ) FROM log
                UNION SELECT '-'
            ) named
        ) made;
        SELECT after, upto, 0 INTO first_kept, newest, upto_id;
        RETURN;
    END IF;
    IF newest IS NULL OR after >= newest OR after < first_kept - 1 THEN
        RETURN;
    END IF;

    -- A page ends with the append in which it grows too long, so it splits no commit.
    IF of_key IS NOT NULL THEN
        SELECT min(seq) INTO cut FROM (
            SELECT seq, row_number() OVER w AS n, sum(octet_length(entry)) OVER w AS size
            FROM (
                SELECT seq, entry FROM events WHERE key_crc = of_key AND seq > after
                ORDER BY seq LIMIT most_rows
            ) found WINDOW w AS (ORDER BY seq)
        ) sized WHERE n = most_rows OR size > most_bytes;
    ELSE
        SELECT last_seq INTO cut FROM appends
        WHERE bytes > most_bytes * CASE WHEN of_machine IS NULL THEN 2 ELSE 16 END
            + (SELECT bytes FROM appends WHERE last_seq <= after ORDER BY last_seq DESC LIMIT 1)
        ORDER BY bytes LIMIT 1;
    END IF;
    SELECT last_seq, id INTO upto, upto_id FROM appends
    WHERE last_seq >= least(cut, newest) ORDER BY last_seq LIMIT 1;

    IF of_key IS NOT NULL THEN
        SELECT string_agg(int8send(crc), ''), string_agg(entry, E'\\n') INTO crcs, lines FROM (
            SELECT crc, entry FROM events WHERE key_crc = of_key AND seq > after AND seq <= upto
            ORDER BY seq
        ) page;
    ELSE
        SELECT string_agg(int8send(crc), ''), string_agg(entry, E'\\n') INTO crcs, lines FROM (
            SELECT crc, entry FROM events
            WHERE seq > after AND seq <= upto AND machine = coalesce(of_machine, machine)
            ORDER BY seq
        ) page;
    END IF;
END $$"""

# Under the lock. A call that is still on its way names its batch, and the `seq` that its engine had
# `seen`. Once the log has grown past that, the row 0 can stand for the batch's own: it turns away
# every call that has seen no more, and an engine that is alive just asks again.
_VOID_BATCH = """
CREATE FUNCTION void_batch(batch bigint, after bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO voids VALUES (batch, after) ON CONFLICT (id) DO UPDATE SET seen = after;
    WITH passed AS (
        DELETE FROM voids WHERE id <> 0 AND seen < (SELECT max(last_seq) FROM appends)
        RETURNING seen
    )
    INSERT INTO voids SELECT 0, max(seen) FROM passed HAVING count(*) > 0
    ON CONFLICT (id) DO UPDATE SET seen = greatest(voids.seen, excluded.seen);
END $$"""

IS_VOID = """EXISTS (
    SELECT FROM voids WHERE id = ANY (ARRAY[batch, 0]) AND (id = batch OR voids.seen >= after)
)"""

ALL = (_VOID_BATCH, _CRC32, _APPEND_EVENTS, _TAKE_LOCK, _READ_EVENTS)
