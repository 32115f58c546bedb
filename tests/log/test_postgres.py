"""What only the store in PostgreSQL has: URLs, secrets, the schema, and damage to rows."""

import contextlib
import functools
import json
import logging
import pathlib
import traceback
import zlib
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

import durafold
from durafold.blocking import open_engine
from durafold.log.base import PART_BYTES
from durafold.log.entry import Entry
from durafold.log.location import find, shown
from durafold.log.postgres import connection
from durafold.log.reading import locate, open_source, open_store, read_log
from tests.support import dumps, postgres
from tests.support.invoking import invoke
from tests.support.machines import everything, journal, write
from tests.support.postgres import PASSWORD, USER, place, relay
from tests.support.programs import REPOSITORY, eventually, hear, program

__all__ = ["place", "relay"]

WITH_A_SPACE = "postgresql://u:SECRET SECRET@{at}/db"


def libpq_takes_a_space():
    """Older versions do."""
    import psycopg

    with contextlib.suppress(psycopg.ProgrammingError):
        return bool(psycopg.conninfo.conninfo_to_dict("postgresql://u:a b@host"))
    return False


def fill(url, lines="abc"):
    with open_engine(url, [journal]) as engine:
        for line in lines:
            engine.send(journal, "k", write(line))


def all_that_shows(error):
    """With the errors that it hides, too."""
    texts = traceback.format_exception(error)
    while error is not None:
        texts += [repr(error), repr(vars(error))]
        error = error.__cause__ or error.__context__
    return "".join(texts)


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("postgresql://u:SECRET@{at}/postgres", "password authentication failed"),
        ("postgres://u@{at}/postgres?password=SECRET&sslpassword=SECRET", "authentication"),
        ("postgresql://u@{at}/postgres?pass%77ord=SECRET", "authentication"),
        ("postgresql://{us}@{at}/nothing", 'database "nothing" does not exist'),
        ("postgresql://u:SECRET@{closed}/db", "can't connect to postgresql://u@127.0.0.1:"),
        ("postgresql://u:a@SECRET@{at}/db", "write @ as %40"),
        ("postgresql://u:SECRET/SECRET@{at}/db", "write @ as %40"),
        ("postgresql://u:SECRET?SECRET@{at}/db", "write @ as %40"),
        ("postgresql://{at}?password=a@SECRET", "write @ as %40"),
        ("postgresql://u:SECRET", "port in this PostgreSQL URL is not a number"),
        ("postgresql://u:SECRET%zz@{at}/db", "libpq can't read"),
        ("postgresql://u:SECRET%ff@{at}/db", "libpq can't read"),
        ("postgresql://u:SECRET\udcff@{at}/db", "libpq can't read"),
        (WITH_A_SPACE, "libpq can't read"),
        ("postgresql://{at}/db?password=a&SECRET", "libpq can't read"),
        ("postgresql://u:SECRET@{at}/db?connect_timeout=soon", "libpq can't read"),
        ("postgresql://u:SECRET@{at}/db?sslmode=maybe", "sslmode"),
        ("postgresql://u:SECRET@{at}/db?schema=a%22b", "lower-case letters"),
        ("postgresql://u:SECRET@{at}/db?schema=pg_catalog", "lower-case letters"),
        ("postgresql://u:SECRET@{at}/db?lease=nan", "0.5 to 3600 seconds"),
        ("postgresql://u:SECRET@{at}/db?lease=5s", "0.5 to 3600 seconds"),
        ("postgresql://u:SECRET@{at}/db\0", "NUL"),
        ("postgresql+psycopg://u:SECRET@{at}/db", "no store for postgresql+psycopg:// URLs"),
        ("u:SECRET@postgresql://{at}", "no store for such a URL"),
        ("postgresql://{at}/db&password=SECRET", "out of place"),
        ("postgresql://{at}/db?user=u?password=SECRET", "out of place"),
        ("postgresql://{at}/db?dbname=password%3DSECRET", "out of place"),
        ("postgresql://u%3ASECRET@{at}/db", "out of place"),
        ("postgresql://u:SECRET@{at}/db\n", "a line break"),
        ("postgresql//u:SECRET@{at}/db", "starts with postgresql://"),
        ("postgresql:u:SECRET@{at}/db", "starts with postgresql://"),
        ("u:SECRET@{at}/db", "starts with postgresql://"),
        ("host=127.0.0.1 dbname=db", "starts with postgresql://"),
        ("host=127.0.0.1 password=SECRET", "starts with postgresql://"),
        (pathlib.Path("postgresql://u:SECRET@127.0.0.1/db"), "starts with postgresql://"),
        (b"postgresql://u:SECRET@127.0.0.1/db", "not bytes"),
    ],
)
def test_a_url_that_does_not_work_gets_a_clear_error_without_its_password(
    url, message, relay, caplog, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.DEBUG)
    relay.refuse()
    if url == WITH_A_SPACE and libpq_takes_a_space():
        message = "password authentication failed"
    if isinstance(url, str):
        at, closed = (f"127.0.0.1:{it.port}" for it in (postgres.shared(), relay))
        url = url.format(at=at, closed=closed, us=f"{USER}:{PASSWORD}")
    for attempt in (open_source, fill):
        with pytest.raises(durafold.Error) as raised:
            attempt(url)
        assert message in str(raised.value)
        for secret in ("SECRET", PASSWORD):
            assert secret not in all_that_shows(raised.value) + caplog.text
    assert not list(tmp_path.iterdir())


def test_a_location_is_shown_without_its_secrets():
    url = "postgresql://u:SECRET@[::1]:1,b/db?password=SECRET&schema=s&sslkey=SECRET&lease=9"
    assert shown(url) == str(find(url)) == "postgresql://u@[::1]:1,b/db?schema=s"
    for folder in "a/folder", "postgres/data", "host=a/log", "./a:b@c", "/srv/app@1:2":
        assert shown(folder) == folder
    with pytest.raises(durafold.UsageError, match=r"needs a log in a folder, and postgresql://u@"):
        locate(url)


def test_without_psycopg_a_url_says_what_to_install_and_a_folder_works(tmp_path):
    code = """
        import durafold
        sys.modules["psycopg"] = None
        for location in sys.argv[1:]:
            try:
                with open_engine(location, [journal]):
                    say("open")
            except durafold.UsageError as error:
                say(error)
    """
    with program(code, tmp_path, "postgresql://127.0.0.1:1/db") as process:
        assert hear(process) == "open"
        assert hear(process).endswith("pip install 'durafold[postgres]'")


def test_a_unix_socket_works_and_each_schema_is_a_log_of_its_own(place):
    server = place.server
    fill(f"postgresql://{USER}@/postgres?host={server.folder}&port={server.port}&schema=order")
    fill(place.url, "z")
    assert [read_log(it, []).seq for it in (server.url(schema="order"), place.url)] == [3, 1]


def test_engines_that_wait_while_another_creates_the_schema_all_open(place):
    import psycopg

    lock = connection.lock_key(find(place.url), "append")
    waiting = "SELECT count(*) FROM pg_locks WHERE NOT granted AND objid = %s"

    def open_and_send(line):
        with open_engine(place.at(lease=120), [journal], lock_timeout=60) as engine:
            return engine.send(journal, "k", write(line)).version

    with contextlib.ExitStack() as stack, ThreadPoolExecutor(4) as pool:
        # The server tells one session at a time to catch up on the catalog, and idle ones first.
        holder, *_ = (stack.enter_context(psycopg.connect(place.server.url())) for _ in range(30))
        holder.execute("SELECT pg_advisory_xact_lock(%s)", (lock,))
        opening = [pool.submit(open_and_send, line) for line in "abcd"]
        eventually(lambda: place.sql(waiting, (lock & 0xFFFFFFFF,)) == [(4,)])
        holder.rollback()
        assert sorted(it.result() for it in opening) == [1, 2, 3, 4]


@pytest.mark.parametrize("table", ["log", "events"])
def test_a_schema_with_an_applications_table_of_the_same_name_is_refused(place, table):
    place.sql(f"CREATE SCHEMA {{}}; CREATE TABLE {{}}.{table} (line text)")
    with pytest.raises(durafold.UsageError, match=f"table '{table}'.*another `schema`"):
        open_engine(place.url, [journal]).__enter__()


@pytest.mark.parametrize("tables", ["table_states", "table_head", "effects, {}.table_instances"])
def test_a_derived_table_that_was_dropped_is_made_again_and_rebuilt(place, tables):
    def objects():
        sql = "SELECT relname, reloptions FROM pg_class WHERE relnamespace = '{}'::regnamespace"
        return sorted(place.sql(sql))

    with open_engine(place.url, [journal]) as engine:
        engine.send(journal, "k", write("a"), command_id="first")
    before = objects()
    place.sql(f"DROP TABLE {{}}.{tables}")
    with open_engine(place.url, [journal]) as engine:
        assert engine.send(journal, "k", write("a"), command_id="first").duplicate
        assert engine.send(journal, "k", write("b")).state.lines == ("a", "b")
    assert objects() == before


def test_reading_creates_nothing(place):
    with pytest.raises(durafold.LogMissing, match=f"no durafold log in .*schema={place.schema}"):
        open_source(place.url)
    assert place.sql("SELECT to_regnamespace('{}')") == [(None,)]


def test_a_role_needs_only_a_schema_to_write_and_only_select_to_read(place):
    def url_of(role):
        return place.url.replace(f"{USER}:", f"{place.schema}_{role}:")

    for role in ("writer", "reader"):
        place.sql(f"CREATE ROLE {{}}_{role} LOGIN PASSWORD '{PASSWORD}'")
    with pytest.raises(durafold.StorageError, match="permission denied for database"):
        fill(url_of("writer"))
    place.sql("CREATE SCHEMA {} AUTHORIZATION {}_writer")
    fill(url_of("writer"))
    with pytest.raises(durafold.StorageError, match="permission denied for schema"):
        read_log(url_of("reader"), [])
    place.sql("GRANT USAGE ON SCHEMA {} TO {}_reader")
    place.sql("GRANT SELECT ON ALL TABLES IN SCHEMA {} TO {}_reader")
    assert read_log(url_of("reader"), []).seq == 3
    invoke("verify", "--data-dir", url_of("reader"), "--app", "tests.support.machines:journal")
    with pytest.raises(durafold.StorageError, match="permission denied for table events"):
        fill(url_of("reader"))
    fill(url_of("writer"))


def test_settings_that_would_lose_or_misread_commits_are_overridden(place):
    options = "-c synchronous_commit=off -c default_transaction_isolation=serializable"
    address = find(place.at(options=options.replace(" ", "%20").replace("=", "%3D")))
    with contextlib.closing(connection.Connection(address, writable=True)) as session:
        found = session.call(("SHOW synchronous_commit",), ("SHOW transaction_isolation",))
    assert found == [[b"on"], [b"read committed"]]


def test_an_old_server_and_another_encoding_are_refused(place, monkeypatch):
    place.sql("CREATE DATABASE {} ENCODING 'LATIN1' TEMPLATE template0")
    with pytest.raises(durafold.UsageError, match="encoded in LATIN1: use one in UTF8"):
        fill(place.server.url(database=place.schema))
    monkeypatch.setattr(connection, "OLDEST_SERVER", 99)
    with pytest.raises(durafold.UsageError, match="older than PostgreSQL 99"):
        fill(place.url)


def test_a_later_schema_version_is_refused_and_left_alone(place):
    fill(place.url)
    place.sql("UPDATE {}.log SET version = version + 1")
    for attempt in (open_source, fill):
        with pytest.raises(durafold.UnsupportedFormat, match=r"schema version 3.*upgrade durafold"):
            attempt(place.url)
    assert place.sql("SELECT count(*) FROM {}.events") == [(3,)]


def restore_recording(version):
    return dumps.restore((REPOSITORY / f"fixtures/logs/postgresql-{version}.sql").read_bytes())


@pytest.mark.parametrize("version", [1])
def test_a_recorded_schema_opens_whole_and_can_be_appended_to(version):
    """It holds the recorded log of format 1. Restoring it under another name works too."""
    recordings = REPOSITORY / "fixtures/logs"
    place = restore_recording(version)
    fold = read_log(place.url, everything)
    found = {
        "last_seq": fold.seq,
        "states": {machine.name: fold.states(machine) for machine in everything},
        "pending": fold.pending_effects(),
    }
    expected = json.loads((recordings / "format-1.json").read_text())
    assert json.loads(msgspec.json.encode(found)) == expected
    with open_engine(place.url, everything) as engine:
        for key in ("compacted", "kept"):
            assert engine.send(journal, key, write("again"), command_id="first").duplicate
            assert engine.send(journal, key, write("new")).version == 3


def test_only_the_owner_may_migrate_and_then_all_have_the_rights_that_they_had():
    place = restore_recording(1)
    place.sql(f"""
        CREATE ROLE {{}} LOGIN PASSWORD '{PASSWORD}'; GRANT USAGE ON SCHEMA {{}} TO {{}};
        GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA {{}} TO {{}}
    """)
    url = place.url.replace(f"{USER}:", f"{place.schema}:")
    with pytest.raises(durafold.StorageError, match="permission denied for schema"):
        fill(url)
    fill(place.url, "")
    with open_engine(url, everything) as engine:
        assert engine.send(journal, "kept", write("new")).version == 3
        assert engine.erase(journal, "compacted") and engine.compact() == engine.seq + 1


def test_a_migration_that_meets_an_applications_table_says_so_and_changes_nothing():
    old = restore_recording(1)
    old.sql("CREATE TABLE {}.sessions (who text)")
    with pytest.raises(durafold.UsageError, match=r"table 'sessions'.*`export`"):
        open_engine(old.url, everything).__enter__()
    assert old.sql("SELECT version FROM {}.log") == [(1,)] and read_log(old.url, everything).seq


def test_a_migrated_schema_is_the_one_that_is_created(place):
    def definitions(it):
        bodies = "SELECT prosrc FROM pg_proc WHERE pronamespace = '{}'::regnamespace"
        columns = (
            "SELECT table_name, column_name, data_type FROM information_schema.columns "
            "WHERE table_schema = '{}'"
        )
        return sorted(it.sql(bodies)), sorted(it.sql(columns)), it.sql("SELECT version FROM {}.log")

    fill(place.url, "")
    migrated = restore_recording(1)
    assert definitions(migrated) != definitions(place)
    with open_engine(migrated.url, everything):
        assert definitions(migrated) == definitions(place)


@pytest.mark.parametrize(
    ("meddling", "message"),
    [
        ("UPDATE {}.events SET entry = replace(entry, '\"b\"', '\"B\"')", "2: its row fails its"),
        ("DELETE FROM {}.events WHERE seq = 2", "2: its row is missing"),
        ("DELETE FROM {}.events WHERE seq = 3", "3: its row is missing"),
        ("DELETE FROM {}.events", "1: its row is missing"),
        ("DELETE FROM {}.appends WHERE last_seq = 3", "3: rows of the table `appends`"),
        ("DELETE FROM {}.appends", "1: rows of the table `appends`"),
        ("DELETE FROM {}.log", "0: the table `log` has lost its row"),
        ("UPDATE {}.log SET first_seq = 2", "1: the base snapshot fails its checksum"),
    ],
)
def test_a_changed_or_missing_row_is_damage_and_never_another_history(place, meddling, message):
    """Whoever has the table need not read the events, and then has the true state."""
    fill(place.url)
    place.sql(meddling)
    damage = functools.partial(
        pytest.raises, durafold.CorruptLog, match=f"at event {message}.* from a backup"
    )
    with damage():
        read_log(place.url, [journal], use_table=False)
    with damage(), open_engine(place.url, [journal]) as engine:
        assert ".events" in meddling and engine.get(journal, "k").lines == ("a", "b", "c")
        next(engine.subscribe(after=0))
    place.sql("DELETE FROM {}.table_instances")
    with damage():
        fill(place.url)


@pytest.mark.parametrize(
    "meddling",
    [
        "UPDATE {}.base_parts SET data = data || ' '",
        "DELETE FROM {}.base_parts WHERE place = 1",
        "UPDATE {}.base_parts SET (crc, data) = (SELECT crc, data FROM {}.base_parts LIMIT 1)",
        "UPDATE {}.log SET base = base || ' '",
        "UPDATE {}.log SET first_seq = 3; INSERT INTO {}.appends VALUES (2, 1, 1)",
    ],
)
def test_a_changed_or_missing_part_of_the_base_is_damage(place, meddling):
    with open_engine(place.url, [journal]) as engine:
        for key in "abc":
            engine.send(journal, key, write(key * PART_BYTES))
        engine.compact()
    place.sql(meddling)
    with pytest.raises(durafold.CorruptLog, match="the base snapshot"):
        read_log(place.url, [journal], use_table=False)


def test_after_the_migration_there_is_no_snapshot_and_no_place_for_one():
    place = restore_recording(1)
    with open_engine(place.url, everything):
        assert place.sql("SELECT to_regclass('{}.snapshots')") == [(None,)]


def test_a_reader_notices_that_the_server_has_gone_back_to_another_history(place):
    fill(place.url, "ab")
    backup = dumps.dump(place)
    fill(place.url, "c")
    with contextlib.closing(open_source(place.url)) as source:
        reader = source.reader(0)
        assert sum(map(len, reader.chunks())) == 3
        fill((other := dumps.restore(backup)).url, "xy")
        place.sql(f"DROP SCHEMA {{}} CASCADE; ALTER SCHEMA {other.schema} RENAME TO {{}}")
        with pytest.raises(durafold.CorruptLog, match=r"event 3: .* it was restored"):
            list(reader.chunks())


def test_a_selection_checks_the_rows_that_it_gives(place):
    fill(place.url)
    place.sql("UPDATE {}.events SET crc = 0 WHERE seq = 3")
    with (
        contextlib.closing(open_source(place.url)) as source,
        pytest.raises(durafold.CorruptLog, match="at event 3"),
    ):
        list(source.select(0, "journal", "k").chunks())


def test_a_sound_row_that_is_no_event_is_unreadable_and_not_damage(place):
    fill(place.url)
    place.sql("UPDATE {}.events SET entry = '[]', crc = %s WHERE seq = 2", [zlib.crc32(b"[]")])
    with pytest.raises(durafold.UnreadableEvent, match=r"event 2 .* its envelope is wrong"):
        read_log(place.url, [], use_table=False)


def test_a_refusal_of_the_server_appends_nothing_and_the_same_engine_goes_on(place):
    with open_engine(place.url, [journal]) as engine:
        place.sql("""
            CREATE FUNCTION {}.no_room() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN RAISE disk_full; END';
            CREATE TRIGGER no_room AFTER INSERT ON {}.appends EXECUTE FUNCTION {}.no_room()
        """)
        with pytest.raises(durafold.DiskFull):
            engine.send(journal, "k", write("refused"))
        place.sql("DROP TRIGGER no_room ON {}.appends")
        assert engine.send(journal, "k", write("a")).state.lines == ("a",)
        place.sql("DROP SCHEMA {} CASCADE")
        with pytest.raises(durafold.LogMissing, match="is gone"):
            engine.send(journal, "k", write("refused"))


def test_an_import_and_an_engine_keep_each_other_out(place):
    def chunks():
        with ThreadPoolExecutor() as pool, pytest.raises(durafold.LockTimeout, match="an import"):
            pool.submit(open_engine(place.url, [], lock_timeout=0).__enter__).result()
        yield [Entry(1, 5, "m", "k", "T", msgspec.Raw(b"{}"))]

    store = open_store(place.url)
    with open_engine(place.url, [journal]), pytest.raises(durafold.Refused, match="stop it first"):
        store.load("its identity", None, [])
    store.load("its identity", None, chunks())
    with open_engine(place.url, []) as engine:
        assert (engine.log_id, engine.seq) == ("its identity", 1)


def test_one_who_had_the_empty_log_open_unseen_is_told_that_an_import_has_replaced_it(place):
    with open_engine(place.url, []) as engine, contextlib.closing(open_source(place.url)) as source:
        open_store(place.url).load("its identity", None, [])
        with pytest.raises(durafold.LogMissing, match="another has taken its place"):
            source.last_seq()
        with pytest.raises(durafold.Error):
            engine.compact()


def test_an_import_whose_commit_gets_no_answer_says_so(place, relay):
    relay.strike(b"COMMIT\0", "drop_reply")
    with pytest.raises(durafold.OutcomeUnknown, match="whole or not at all"):
        open_store(place.at(relay)).load("its identity", None, [])
    assert read_log(place.url, []).seq == 0
