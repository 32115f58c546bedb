"""Real workers and servers finish the work in hand when they are stopped."""

import contextlib
import http.client
import json
import os
import shlex
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from durafold.log.reading import read_log
from durafold.supervisor.builtin import MACHINES
from durafold.supervisor.owner.model import KEY, owner
from durafold.supervisor.process.model import process
from tests.end_to_end.project import PATIENCE, kill, until
from tests.support import postgres
from tests.support.ports import free_port

pytestmark = pytest.mark.thorough

PYTHON = shlex.quote(sys.executable)
WORK = """
import os, pathlib, time

def work():
    pathlib.Path("begun").touch()
    while not os.path.exists("cue"):
        time.sleep(0.05)
    print("finishing", flush=True)
    pathlib.Path("finished").touch()
"""
CELERY = """
import os, celery, work
app = celery.Celery("jobs", broker=os.environ["BROKER"])
app.task(name="work")(work.work)
"""
# A race in RQ's listener for remote commands often holds up its exit for a minute.
RQ = """
import rq
class Worker(rq.Worker):
    def subscribe(self): ...
"""
WSGI = """
import work
def app(environ, start_response):
    work.work()
    start_response("200 OK", [])
    return [b"finished"]
"""
NODE = """
const fs = require("fs");
const server = require("http").createServer((request, response) => {
  fs.writeFileSync("begun", "");
  const wait = setInterval(() => {
    if (fs.existsSync("cue")) { clearInterval(wait); response.end("finished"); }
  }, 50);
}).listen(process.env.PORT, "127.0.0.1");
// With `once`, a second signal ends it on the spot.
for (const name of ["SIGTERM", "SIGINT"])
  process.once(name, () => { console.log("closing"); server.close(); });
"""
# How operators start a program, with {} for its command.
WAYS = {
    "bare": "{}",
    "list": ["sh", "-c", "{}; echo over"],
    "trap": ["bash", "-c", "trap 'echo over' TERM; {}; :"],
    "forwarded": ["bash", "-c", "trap 'kill $!' TERM; {} & wait; wait"],
    "piped": ["sh", "-c", "{} 2>&1 | tee copy.log"],
}


def started_as(way, line):
    shape = WAYS[way]
    return shape.format(line) if isinstance(shape, str) else [*shape[:-1], shape[-1].format(line)]


def require(program):
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed")


def said(project, name):
    return (project.output(name) + project.output(name, "stderr")).decode()


def is_at_work(project, name):
    fold = read_log(project.data, MACHINES)
    run, supervisor = fold.state(process, name).run, fold.state(owner, KEY)
    return supervisor.pid == project.owner and (run.over or run.watcher.epoch == supervisor.epoch)


@contextlib.contextmanager
def stopping(project, name, sign, kills_owner=False):
    """The block runs once the program has said `sign`. Then its work may end, and the stop too."""
    until((project.folder / "begun").exists, "the work to begin")
    first = project.owner
    with ThreadPoolExecutor() as pool:
        stop = pool.submit(project.client.ask, "stop", name=name)
        try:
            until(lambda: sign in said(project, name), sign)
            if kills_owner:
                kill(first)
                until(lambda: project.owner not in (None, first), "another owner")
                until(lambda: is_at_work(project, name), "the next owner to take up the stop")
            until(lambda: project.state(name).run.stopping.sent_at, "the record of the signal")
            yield
        finally:
            project.cue()
        assert stop.result(PATIENCE)["state"] == "stopped"
    assert "StopTimedOut" not in [it.type for it in project.history(name)]


def with_redis(project, command):
    """Returns the broker's URL."""
    require("redis-server")
    (project.folder / "work.py").write_text(WORK)
    url = f"redis://127.0.0.1:{(port := free_port())}"
    server = ["redis-server", "--bind", "127.0.0.1", "--port", "${PORT}", "--save", ""]
    project.apply(
        redis={"command": server, "port": port, "ready": {"tcp": True}},
        worker={
            "command": command,
            "after": ["redis"],
            "env": {"BROKER": url, "C_FORCE_ROOT": "1"},
            "stop": {"timeout": "1h"},
        },
    )
    project.row("redis", state="running")
    return url


@pytest.mark.parametrize(("way", "kills_owner"), [("bare", False), ("piped", True)])
def test_celery_finishes_the_task_in_hand(project, way, kills_owner):
    celery = pytest.importorskip("celery")
    (project.folder / "jobs.py").write_text(CELERY)
    line = f"{PYTHON} -m celery -A jobs worker -c 1 --without-mingle --without-gossip"
    with celery.Celery(broker=with_redis(project, started_as(way, line))) as app:
        app.send_task("work")
    with stopping(project, "worker", "Warm shutdown", kills_owner):
        assert not (project.folder / "finished").exists()
    assert (project.folder / "finished").exists()
    assert said(project, "worker").count("Warm shutdown") == 1
    assert "WorkerLostError" not in said(project, "worker")


@pytest.mark.parametrize(
    ("way", "kills_owner"), [("bare", True), ("list", False), ("trap", True), ("forwarded", False)]
)
def test_rq_finishes_the_job_in_hand_though_a_second_signal_would_end_it(project, way, kills_owner):
    redis, rq = pytest.importorskip("redis"), pytest.importorskip("rq")
    (project.folder / "jobs.py").write_text(RQ)
    line = f"{PYTHON} -m rq.cli worker --url $BROKER --worker-class jobs.Worker"
    url = with_redis(project, started_as(way, line))
    with redis.Redis.from_url(url) as connection:
        job = rq.Queue(connection=connection).enqueue("work.work")
        with stopping(project, "worker", "warm shut down", kills_owner):
            assert job.get_status() == "started"
        assert job.get_status() == "finished"


def get(port):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, PATIENCE)) as connection:
        connection.request("GET", "/")
        return connection.getresponse().read()


def assert_answers_the_request_in_hand(project, table, sign, kills_owner=False):
    project.apply(web={**table, "port": "auto", "ready": {"tcp": True}})
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(get, project.row("web", state="running")["port"])
        with stopping(project, "web", sign, kills_owner):
            assert not answer.done()
        assert answer.result() == b"finished"
    assert said(project, "web").count(sign) == 1


@pytest.mark.parametrize(("way", "kills_owner"), [("bare", False), ("forwarded", True)])
def test_gunicorn_answers_the_request_in_hand(project, way, kills_owner):
    pytest.importorskip("gunicorn")
    (project.folder / "work.py").write_text(WORK)
    (project.folder / "wsgi.py").write_text(WSGI)
    line = f"{PYTHON} -m gunicorn -b 127.0.0.1:$PORT -w 2 -t 600 wsgi:app"
    table = {"command": started_as(way, line), "env": {"HOME": str(project.folder)}}
    table["stop"] = {"timeout": "1h"}
    assert_answers_the_request_in_hand(project, table, "Handling signal: term", kills_owner)


@pytest.mark.parametrize(
    ("shell", "signal", "timeout", "kills_owner"),
    [
        ("sh", "TERM", "1h", True),  # dash dies of what npm passes it, and leaves node behind.
        ("bash", "TERM", "1h", False),  # bash becomes node.
        ("sh", "INT", "16s", False),  # dash keeps it to itself, so node gets it at half time.
    ],
)
def test_npm_start_answers_the_request_in_hand(project, shell, signal, timeout, kills_owner):
    require("npm")
    (project.folder / "server.js").write_text(NODE)
    (project.folder / "package.json").write_text(
        json.dumps({"scripts": {"start": "node server.js"}})
    )
    env = {
        "npm_config_script_shell": shutil.which(shell),
        "npm_config_update_notifier": "false",
        "npm_config_offline": "true",
        "npm_config_cache": str(project.folder / "cache"),
    }
    table = {"command": "npm start", "env": env, "stop": {"signal": signal, "timeout": timeout}}
    assert_answers_the_request_in_hand(project, table, "closing", kills_owner)


@pytest.fixture
def database(project):
    """A function that runs PostgreSQL under the supervisor, and connects to it."""
    postgres.require()
    import psycopg

    files, port = postgres.Server(), free_port()
    command = [str(postgres.programs() / "postgres"), "-D", "data", "-p", "${PORT}"]
    command += ["-k", str(files.folder), "-h", "127.0.0.1"]
    table = {"command": command, "cwd": str(files.folder), "port": port}
    table["ready"] = {"command": [str(postgres.programs() / "pg_isready"), "-h", "127.0.0.1"]}
    table["env"] = {"PGPORT": "${PORT}"}
    table |= {} if os.geteuid() else {"user": "nobody"}

    def start(**stop):
        project.apply(db={**table, "stop": {"timeout": "1h", **stop}})
        project.client.ask("start", name="db")
        project.row("db", state="running")
        return psycopg.connect(files.url(port))

    try:
        yield start
    finally:
        files.close()


def test_postgresql_lets_an_open_transaction_commit(project, database):
    with database() as connection:
        connection.execute("CREATE TABLE orders AS SELECT 1 AS id")
        project.cue("begun")
        with stopping(project, "db", "received smart shutdown request", kills_owner=True):
            connection.commit()
            connection.close()
    with database() as connection:
        assert connection.execute("SELECT id FROM orders").fetchall() == [(1,)]
    assert said(project, "db").count("shutdown request") == 1
    project.run("down")


def test_postgresql_shuts_down_cleanly_on_sigint_though_a_client_stays(project, database):
    with contextlib.closing(database(signal="SIGINT")):
        assert project.client.ask("stop", name="db")["last_exit"]["code"] == 0
    assert said(project, "db").count("received fast shutdown request") == 1
    assert said(project, "db").rstrip().endswith("database system is shut down")
