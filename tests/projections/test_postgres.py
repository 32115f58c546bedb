"""A projection that keeps a table in PostgreSQL. The table has no key, so a repeat would show."""

import contextlib
import signal
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest

from durafold import HistoryCompacted, LockTimeout, Refused, Send, StorageError, UsageError
from durafold.blocking import open_engine
from durafold.core.errors import Unreachable
from durafold.log.projections import projecting
from durafold.projections import InPostgres, Projection, ProjectionFailed, follow, project
from tests.support import postgres
from tests.support.machines import Written, journal, write
from tests.support.postgres import PASSWORD, pooler, relay
from tests.support.programs import eventually, hear, program, tell
from tests.support.viewing import anywhere, record

psycopg = pytest.importorskip("psycopg")

__all__ = ["anywhere", "pooler", "relay"]

RESET = """
    DROP TABLE IF EXISTS lines;
    CREATE TABLE lines (n serial, key text, line text DEFAULT '100%;') -- no key
"""


def insert(db, record):
    db.execute("INSERT INTO lines (key, line) VALUES (%s, %s)", (record.key, record.event.line))
    return db


def lines(fold=insert, name="lines", **options):
    return Projection(name, psycopg.Connection, fold, [journal], **options)


def append(location, *words, compact=False):
    with open_engine(location, [journal]) as engine:
        for word in words:
            engine.send(journal, "k", write(word))
        if compact:
            engine.compact()
    return location


def long_log(location, count):
    words = [str(number) for number in range(count)]
    record(location, [(0, "journal", "k", Written(word)) for word in words])
    return words


class Database:
    """A new one, for the tables."""

    def __init__(self, server):
        self.server, self.name = server, postgres.fresh_schema()
        server.sql(f"CREATE DATABASE {self.name}")
        self.url = self.at()

    def at(self, relay=None, **parameters):
        return self.server.url(relay and relay.port, self.name, **parameters)

    def sql(self, statement):
        return self.server.sql(statement, database=self.name)

    def rows(self):
        return [line for (line,) in self.sql("SELECT line FROM lines ORDER BY n")]

    def project(self, projection, location, url=None, reset=RESET, **options):
        with InPostgres(url or self.url, reset=reset) as keeper:
            project(projection, location, keeper, **options)
        return self.rows()

    @contextlib.contextmanager
    def following(self, projection, location, url=None, **options):
        with (
            InPostgres(url or self.url, reset=RESET) as keeper,
            contextlib.closing(follow(projection, location, keeper, **options)) as results,
        ):
            yield results


@pytest.fixture
def database():
    it = Database(postgres.shared())
    yield it
    it.server.sql(f"DROP DATABASE {it.name} WITH (FORCE)")


@pytest.fixture
def data(tmp_path):
    return append(tmp_path / "data", "one", "two")


@pytest.fixture
def short_transactions(monkeypatch):
    for name in ("_TRANSACTION_SECONDS", "_WORK_PER_COMMIT", "_PORTION_SECONDS"):
        monkeypatch.setattr(projecting, name, 0)


def test_the_result_is_a_connection_and_a_later_run_folds_only_what_is_new(anywhere, database):
    seen = []
    spy = lines(lambda db, it: seen.append(it.seq) or insert(db, it), name="it's 100%")
    with InPostgres(database.url, reset=RESET) as keeper:
        with project(spy, append(anywhere, "one", "two"), keeper) as db:
            assert isinstance(db, psycopg.Connection)
            assert db.execute("SELECT count(*) FROM lines").fetchone() == (2,)
        db = project(spy, append(anywhere, "three"), keeper)
        db.row_factory, db.autocommit = psycopg.rows.dict_row, False
        assert project(spy, append(anywhere, "four"), keeper) is db
    assert db.closed and seen == [1, 2, 3, 4] and database.rows() == ["one", "two", "three", "four"]


@pytest.mark.parametrize("schema", ["durafold", "other"])
def test_in_the_logs_own_database_a_table_named_like_one_of_the_logs_is_another(database, schema):
    """The role is named durafold, so the default search path begins with that schema."""
    url = append(database.at(schema=schema, options=f"-csearch_path%3D{schema},public"), "one")
    reset = f"DROP TABLE IF EXISTS events; CREATE TABLE events (); {RESET}"
    assert database.project(lines(), url, url, reset) == ["one"]
    assert database.project(lines(), append(url, "two"), url, reset) == ["one", "two"]
    assert database.sql("SELECT projection FROM public.durafold_positions") == [("lines",)]


def test_another_version_or_another_log_rebuilds_the_table(data, database, tmp_path):
    database.project(lines(), data)
    database.sql("DELETE FROM lines WHERE line = 'one'")
    assert database.project(lines(), data) == ["two"]
    with database.following(lines(), data) as old:
        next(old)
        assert database.project(lines(version=2), append(data, "three")) == ["one", "two", "three"]
        with pytest.raises(Refused, match="another run has rebuilt projection 'lines'"):
            next(old)
    assert database.project(lines(version=2), append(tmp_path / "other", "a")) == ["a"]


def test_compaction_past_the_position_needs_a_seed_and_loses_nothing(data, database):
    def seed(db, key, state):
        with db.cursor().copy("COPY lines (line) FROM STDIN") as copy:
            for line in state.lines:
                copy.write_row([line])
        return db

    database.project(lines(), data)
    append(append(data, "three", compact=True), "four")
    with pytest.raises(HistoryCompacted, match="give it seed="):
        database.project(lines(), data)
    assert database.rows() == ["one", "two"]
    assert database.project(lines(seed=seed), data) == ["one", "two", "three", "four"]


def test_an_erasure_is_given_to_erase(anywhere, database):
    def erase(db, record):
        db.cursor().executemany("DELETE FROM lines WHERE key = %s", [(record.key,)])
        return db

    with open_engine(anywhere, [journal]) as engine:
        engine.send_all([Send(journal, key, write(key)) for key in "ab"])
        assert database.project(lines(erase=erase), anywhere) == ["a", "b"]
        engine.erase(journal, "a")
    assert database.project(lines(erase=erase), anywhere) == ["b"]
    with pytest.raises(ProjectionFailed, match="give it erase="):
        database.project(lines(version=2), anywhere)
    assert database.project(lines(erase=erase, version=2), anywhere) == ["b"]


def sql(*statements):
    def run(db):
        for statement in statements:
            with contextlib.suppress(psycopg.Error):
                db.execute(statement)

    return run


def leave_a_block(db):
    with db:
        pass


def commit_in_a_pipeline(db):
    with db.pipeline():
        db.execute("COMMIT")
        db.execute(STRAY)


STRAY = "INSERT INTO lines (line) VALUES ('stray')"
LEAVE_IT, WENT_ON = "leave PostgreSQL's transaction to its keeper", r"failed \(division by zero\)"
ESCAPES = [
    (lambda db: db.commit(), LEAVE_IT),
    (lambda db: db.rollback(), LEAVE_IT),
    (lambda db: db.close(), LEAVE_IT),
    (leave_a_block, LEAVE_IT),
    (commit_in_a_pipeline, LEAVE_IT),
    (lambda db: db.execute("COMMIT"), LEAVE_IT),
    (sql("COMMIT", STRAY), LEAVE_IT),
    (sql(f"END; {STRAY}"), LEAVE_IT),
    (sql("COMMIT AND CHAIN", STRAY, "COMMIT"), LEAVE_IT),
    (sql("SET CONSTRAINTS ALL IMMEDIATE; COMMIT; BEGIN"), LEAVE_IT),
    (sql("ROLLBACK", STRAY), LEAVE_IT),
    (sql("ROLLBACK AND CHAIN", STRAY, "COMMIT"), LEAVE_IT),
    (sql("SELECT 1 / 0", "ROLLBACK; BEGIN", STRAY), LEAVE_IT),
    (sql("SELECT 1 / 0"), WENT_ON),
    (sql("SAVEPOINT it", "SELECT 1 / 0"), WENT_ON),
]


@pytest.mark.parametrize("pooled", [False, True], ids=["direct", "pooled"])
def test_a_fold_that_ends_the_transaction_or_hides_a_failure_is_refused_and_keeps_nothing(
    data, database, pooled, request
):
    def escaping(escape, at):
        def fold(db, record):
            insert(db, record)
            if record.seq == at:
                escape(db)
            return db

        return lines(fold)

    url = database.at(request.getfixturevalue("pooler") if pooled else None)
    with InPostgres(url, reset=RESET) as keeper:
        project(lines(), append(data, "three"), keeper, until=1)
        for escape, words in ESCAPES:
            for at in (2, 3):  # Before another event, and before the commit.
                with pytest.raises(UsageError, match=words):
                    project(escaping(escape, at), data, keeper)
                assert database.rows() == ["one"]
        project(lines(), data, keeper)
    assert database.rows() == ["one", "two", "three"]


def test_a_reset_cannot_commit(data, database):
    database.project(lines(), data)
    with pytest.raises(UsageError, match=LEAVE_IT):
        database.project(lines(version=2), data, reset=f"BEGIN; {RESET}\n; COMMIT")
    assert database.project(lines(), data) == ["one", "two"]


def test_a_statement_may_fail_within_a_savepoint(data, database):
    def fold(db, record):
        with contextlib.suppress(psycopg.DataError), db.transaction():
            db.execute(STRAY)
            db.execute("SELECT 1 / 0")
        with db.transaction():
            return insert(db, record)

    assert database.project(lines(fold), data) == ["one", "two"]


def test_a_fold_that_raises_names_the_event_and_keeps_nothing_of_its_transaction(data, database):
    def fold(db, record):
        db.cursor().executemany("SELECT 1 / %s", [(3 - record.seq,)])
        return insert(db, record)

    database.project(lines(), append(data, "three"), until=1)
    with pytest.raises(ProjectionFailed, match=r"event 3 \(Written\): DivisionByZero"):
        database.project(lines(fold), data)
    assert database.rows() == ["one"]


KILLED = """
    import signal
    from durafold.log.projections import projecting
    from durafold.projections import InPostgres, project
    from tests.projections.test_postgres import RESET, insert, lines
    projecting._TRANSACTION_SECONDS = projecting._WORK_PER_COMMIT = projecting._PORTION_SECONDS = 0
    def mortal(db, record):
        insert(db, record)
        if record.seq == last:
            os.kill(os.getpid(), signal.SIGKILL)
        return db
    for last in (1, 64, 65, 199, 200):
        if not (child := os.fork()):
            project(lines(mortal), sys.argv[1], InPostgres(sys.argv[2], reset=RESET))
        say(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


@pytest.mark.thorough
def test_after_sigkill_it_resumes_without_skipping_or_repeating(tmp_path, database):
    words, seen = long_log(tmp_path / "data", 200), []
    with program(KILLED, tmp_path / "data", database.url) as killed:
        assert [hear(killed) for _ in range(5)] == ["-9"] * 5
    spy = lines(lambda db, it: seen.append(it.seq) or insert(db, it))
    assert database.project(spy, tmp_path / "data") == words
    assert 65 < seen[0] <= 200, "it is resumed, and not rebuilt"


@pytest.mark.parametrize("how", ["drop_request", "drop_reply"])
def test_a_lost_commit_neither_skips_nor_repeats(data, database, relay, how):
    database.project(lines(), data, until=1)
    relay.strike(b"CLOSE durafold_guard", how)
    with pytest.raises(Unreachable, match="was lost"):
        database.project(lines(), data, database.at(relay))
    assert database.rows() == (["one", "two"] if how == "drop_reply" else ["one"])
    with database.following(lines(), data, database.at(relay)) as results:
        next(results)
        relay.strike(b"CLOSE durafold_guard", how)
        append(data, "three")
        assert next(results).execute("SELECT count(*) FROM lines").fetchone() == (3,)
    assert relay.struck.is_set() and database.rows() == ["one", "two", "three"]


def test_a_commit_that_arrives_late_is_waited_for(data, database, relay, caplog):
    url = database.at(relay, lease=0.5)
    with database.following(lines(), data, url) as results, ThreadPoolExecutor() as pool:
        relay.strike(b"CLOSE durafold_guard", "hold_request")
        result = pool.submit(next, results)
        eventually(lambda: database.sql("SELECT 1 FROM pg_locks WHERE NOT granted"))
        relay.heal()
        result.result()
    assert database.rows() == ["one", "two"] and "'lines' is waiting" in caplog.text


@pytest.mark.thorough
@pytest.mark.parametrize("pooled", [False, True], ids=["direct", "pooled"])
def test_follow_outlasts_kills_of_the_server(short_transactions, pooled):
    def fold(db, record):
        if record.seq in fatal:
            fatal.remove(record.seq)
            server.kill()
            restarts.append(pool.submit(server.start))
        return insert(db, record)

    with contextlib.ExitStack() as stack:
        server = stack.enter_context(postgres.Server(synchronous_commit="off"))
        front = stack.enter_context(postgres.Pooler(server)) if pooled else None
        pool, database = stack.enter_context(ThreadPoolExecutor(1)), Database(server)
        url, fatal, restarts = database.at(front), {1, 150}, []
        words = long_log(url, 200)
        results = stack.enter_context(database.following(lines(fold), url, url))
        next(results)
        assert [it.result() for it in restarts] == [[(1,)]] * 2
        server.kill()  # What was given is durable, whatever the server's setting.
        server.start()
        assert database.rows() == words
        append(database.url, "more")
        next(results)
        assert database.rows() == [*words, "more"]


RACING = """
    from durafold.log.projections import projecting
    from durafold.projections import InPostgres, project
    from tests.projections.test_postgres import RESET, insert, lines
    projecting._TRANSACTION_SECONDS = projecting._WORK_PER_COMMIT = projecting._PORTION_SECONDS = 0
    with InPostgres(sys.argv[2], reset=RESET) as keeper:
        say("ready")
        input()
        project(lines(), sys.argv[1], keeper)
"""


@pytest.mark.thorough
def test_runs_that_start_at_once_take_turns(tmp_path, database, pooler):
    words = long_log(tmp_path / "data", 600)
    database.sql(f"ALTER DATABASE {database.name} SET default_transaction_isolation = serializable")
    with contextlib.ExitStack() as stack:
        urls = [database.url, database.at(pooler), database.at(pooler)]
        runs = [stack.enter_context(program(RACING, tmp_path / "data", it)) for it in urls]
        assert [hear(it) for it in runs] == ["ready"] * 3
        for it in runs:
            tell(it)
        assert [it.wait() for it in runs] == [0] * 3
    assert database.rows() == words


STUCK = """
    import signal
    from durafold.projections import InPostgres, project
    from tests.projections.test_postgres import RESET, insert, lines
    def fold(db, record):
        insert(db, record)
        say("folding")
        os.kill(os.getpid(), signal.SIGSTOP)
    project(lines(fold), sys.argv[1], InPostgres(sys.argv[2], reset=RESET))
"""


@pytest.mark.thorough
def test_a_stuck_run_times_project_out_and_a_follower_takes_over_from_it(data, database, caplog):
    url = database.at(lease=0.5)
    with program(STUCK, data, url) as stuck, ThreadPoolExecutor() as pool:
        assert hear(stuck) == "folding"
        with pytest.raises(LockTimeout, match="another run has had its turn for 1 s"):
            database.project(lines(), data, url)
        with database.following(lines(), data, url) as results:
            result = pool.submit(next, results)
            eventually(lambda: "'lines' is waiting" in caplog.text)
            stuck.send_signal(signal.SIGKILL)
            result.result()
    assert database.rows() == ["one", "two"]


def test_a_projection_does_not_wait_for_one_of_another_name(data, database):
    def fold(db, record):
        with InPostgres(database.url, reset="") as keeper:
            project(lines(lambda db, it: db, name=f"inner {record.seq}"), data, keeper)
        return insert(db, record)

    assert database.project(lines(fold), data) == ["one", "two"]


def test_it_leaves_nothing_with_the_session_that_a_pooler_shares(tmp_path, database):
    def look():
        with psycopg.connect(url, autocommit=True, prepare_threshold=None) as db:
            return [db.execute(it).fetchall() for it in questions]

    questions = [
        "SELECT pg_backend_pid()",
        "SELECT name, setting FROM pg_settings",
        "SELECT name FROM pg_prepared_statements UNION SELECT name FROM pg_cursors",
        "SELECT 1 FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()",
    ]
    words = long_log(tmp_path / "data", 20)
    with postgres.Pooler(database.server, size=1) as pooler:
        url = database.at(pooler, application_name="shop")
        before = look()
        with InPostgres(url, reset=RESET) as keeper:
            with pytest.raises(ProjectionFailed):
                project(lines(lambda db, it: 1 / 0), tmp_path / "data", keeper)
            assert look() == before
            project(lines(), tmp_path / "data", keeper)
            assert look() == before
    assert database.rows() == words


def test_an_interrupt_is_not_taken_for_a_lost_connection(data, database, relay):
    def fold(db, record):
        relay.cut()
        sql("SELECT 1")(db)
        raise KeyboardInterrupt

    following = database.following(lines(fold), data, database.at(relay))
    with following as results, pytest.raises(KeyboardInterrupt):
        next(results)


def test_stop_ends_a_follower_whose_table_is_away(data, database, relay):
    stop = threading.Event()

    def fold(db, record):
        relay.cut()
        stop.set()
        return insert(db, record)

    with database.following(lines(fold), data, database.at(relay), stop=stop) as results:
        assert list(results) == []


def test_each_trouble_is_named_and_no_message_has_the_password(data, database, relay):
    def run(url=database.url, reset=RESET):
        return lambda: database.project(lines(), data, url, reset)

    def in_a_transaction():
        with InPostgres(database.url, reset=RESET) as keeper:
            db = project(lines(), data, keeper)
            assert PASSWORD not in repr([db, keeper, vars(keeper)])
            db.execute("BEGIN")
            project(lines(), data, keeper)

    relay.refuse()
    deferred = f"{RESET}\n; ALTER TABLE lines ADD UNIQUE (key) DEFERRABLE INITIALLY DEFERRED"
    for error, words, call in [
        (Unreachable, "can't connect", run(database.at(relay))),
        (Unreachable, "password authentication", run(database.url.replace("@", "x@"))),
        (UsageError, "libpq can't read", run(database.at(colour="red"))),
        (UsageError, "takes a postgresql:// URL", run("lines.db")),
        (UsageError, "takes a postgresql:// URL", run(object())),
        (UsageError, "takes a postgresql:// URL", run(reset=None)),
        (UsageError, "looks like a connection string", run(f"host=h password={PASSWORD}")),
        (UsageError, "names a log's schema", run(database.at(schema="reports"))),
        (UsageError, "has no schema for the tables", run(database.at(options="-csearch_path%3Dx"))),
        (UsageError, "a str is not a keeper", lambda: project(lines(), data, database.url)),
        (StorageError, "reset the tables of 'lines': syntax error", run(reset="CREATE TABEL it")),
        (StorageError, "commit 'lines': duplicate key", run(reset=deferred)),
        (UsageError, "is in a transaction", in_a_transaction),
    ]:
        with pytest.raises(error, match=words) as raised:
            call()
        assert PASSWORD not in "".join(traceback.format_exception(raised.value))


def test_psycopg_is_needed_only_once_the_keeper_is_made():
    code = """
        sys.modules["psycopg"] = None
        from durafold import UsageError
        from durafold.projections import InPostgres
        try:
            InPostgres("postgresql://127.0.0.1:1/none", reset="")
        except UsageError as error:
            say(error)
    """
    with program(code) as without:
        assert "pip install 'durafold[postgres]'" in hear(without)
