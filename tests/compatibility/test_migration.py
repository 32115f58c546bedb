"""A schema that the last release wrote, and its processes, meet today's code in PostgreSQL."""

import contextlib
import fcntl
import json
import signal
import subprocess
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

import durafold
from durafold import Send
from durafold.blocking import open_engine
from durafold.log.reading import read_log
from tests.support import dumps, postgres
from tests.support.invoking import invoke
from tests.support.last_release import last_release  # noqa: F401
from tests.support.machines import (
    Finish,
    Work,
    alarm,
    diary,
    everything,
    is_done,
    journal,
    task,
    write,
)
from tests.support.postgres import place  # noqa: F401
from tests.support.programs import PRELUDE, eventually, hear, program, started, tell
from tests.support.stored import entries_in

pytestmark = pytest.mark.thorough

KEYS = [f"k{number}" for number in range(300)]

STOPPING = """
def until_it_stops(work):
    try:
        work()
    except Exception as error:
        say("stopped:", error)
"""

WRITER = """
    import msgspec
    from durafold import AttemptFailed, Send
    from durafold.log.reading import read_log

    def work(effect: Work, attempt):
        raise AttemptFailed("no", park=effect.name == "parked", retry_after=3000)

    url, *keys = sys.argv[1:]
    for half in ("base", "kept"):
        with open_engine(url, everything, handlers=[work]) as engine:
            for name in ("parked", "failing"):
                engine.send(task, f"{name} {half}", Want(name))
            engine.send(alarm, f"far {half}", Arm(1e5))
            for start in range(0, len(keys), 50):
                sends = [Send(journal, key, write(half)) for key in keys[start : start + 50]]
                engine.send_all(sends, command_id=half)
            while not all(it.failures for it in engine.pending_effects(task)):
                time.sleep(0.01)
            if half == "base":
                engine.send(diary, "only in the base", write("canary"), command_id="an id")
                engine.compact()
    with open_engine(url, everything) as engine:
        engine.send(task, "pending", Want())
        engine.send(alarm, "near", Arm(1))
    fold = read_log(url, everything)
    states = {it.name: fold.states(it) for it in everything}
    say(msgspec.json.encode([fold.seq, states, fold.pending_effects()]).decode())
"""


@pytest.fixture(scope="module")
def released(last_release):  # noqa: F811
    def start(code, *arguments, **options):
        argv = last_release.python(PRELUDE + STOPPING + textwrap.dedent(code))
        return started([*argv, *map(str, arguments)], **options)

    return start


@pytest.fixture(scope="module")
def recording(released):
    """A dump of a log with all that one can hold, and what the release makes of it."""
    source = postgres.Place(postgres.shared())
    with released(WRITER, source.url, *KEYS) as writer:
        expected = json.loads(hear(writer))
    return dumps.dump(source), expected


def restored(recording):
    return dumps.restore(recording[0])


def by_key(pending):
    return sorted(json.loads(msgspec.json.encode(pending)), key=lambda it: it["key"])


def assert_whole(url, expected):
    seq, states, pending = expected
    with open_engine(url, [journal, diary, task]) as engine:
        assert engine.seq == seq
        for it in (journal, diary, task):
            assert json.loads(msgspec.json.encode(engine.states(it))) == states[it.name]
        assert by_key(engine.pending_effects()) == by_key(
            [it for it in pending if it["machine"] == "task"]
        )
        assert engine.send(diary, "only in the base", write("canary"), command_id="an id").duplicate
        for half in ("base", "kept"):
            sends = [Send(journal, key, write(half)) for key in KEYS[-50:]]
            assert all(it.duplicate for it in engine.send_all(sends, command_id=half))
    runs = []

    def work(effect: Work, attempt):
        runs.append((attempt.key, attempt.idempotency_key, attempt.uncertain))
        return Finish(effect.name)

    keys = {it["key"]: it["idempotency_key"] for it in pending}
    with open_engine(url, everything, handlers=[work]) as engine:
        engine.wait(task, "pending", is_done, timeout=100)
        assert len(engine.wait(alarm, "near", lambda it: it.rang_at, timeout=100).rang_at) == 1
        left = [it for it in pending if it["key"] not in ("pending", "near")]
        assert by_key(engine.pending_effects()) == by_key(left) and len(left) == 6
        assert runs == [("pending", keys["pending"], True)]
        engine.retry(task)
        eventually(lambda: not engine.pending_effects(task))
    assert sorted(it[:2] for it in runs) == sorted(
        (it["key"], it["idempotency_key"]) for it in pending if it["machine"] == "task"
    )


def test_a_released_schema_is_migrated_whole(recording):
    url = restored(recording).url
    assert_whole(url, recording[1])
    invoke("verify", "--data-dir", url, "--app", "tests.support.machines:everything")


def test_looking_at_a_released_schema_leaves_it_as_it_is(recording):
    log, app = restored(recording), ["--app", "tests.support.machines:everything"]
    for verb in (["status"], ["tail"], ["export"], ["why", "journal", "k1"], ["verify", *app]):
        assert invoke(*verb, "--data-dir", log.url).out
    assert "k299" in invoke("list", "journal", "--limit", 300, *app, "--data-dir", log.url).out
    assert log.sql("SELECT version FROM {}.log") == [(1,)]


def test_the_command_migrates_a_schema_that_no_released_engine_has_open(recording):
    log = restored(recording)
    invoke("retry", "--data-dir", log.url)
    assert log.sql("SELECT version FROM {}.log") == [(2,)]
    assert not any(it.parked for it in read_log(log.url, everything).pending_effects())
    with open_engine(log.url, [journal]) as engine:  # The command had no code to fold states with.
        assert engine.send(journal, "k1", write("new")).state.lines == ("base", "kept", "new")
        assert len(engine.states(journal)) == len(KEYS)


def test_an_erasure_reaches_into_the_base_that_the_release_wrote(recording):
    log, secret = restored(recording), b"canary".hex().encode()
    assert secret in dumps.dump(log)
    invoke("erase", "diary", "only in the base", "--data-dir", log.url)
    assert secret not in (left := dumps.dump(log)) and b"canary" not in left
    assert len(read_log(log.url, everything, use_table=False).states(journal)) == len(KEYS)


VICTIM = """
    import signal, threading
    from durafold.log.postgres.connection import Connection

    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    def counting(*arguments, call=Connection.call, **options):
        global left
        if (left := left - 1) == 0:
            threading.Timer(0.002, die).start()  # While the server is at it, if that takes long.
        return call(*arguments, **options) if left >= 0 else die()

    Connection.call = counting
    for line in sys.stdin:
        url, left = line.split()[0], int(line.split()[1])
        if not (child := os.fork()):
            with open_engine(url, [journal, diary, task], cache_bytes=1 << 16):
                os._exit(0)
        say(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


@pytest.mark.parametrize("step", [23, pytest.param(1, marks=pytest.mark.soak)])
def test_a_migration_that_is_killed_at_any_call_goes_on_and_ends_whole(recording, step):
    stages = set()
    with program(VICTIM) as victim:
        for call in range(6, 10_000, step):
            log = restored(recording)
            tell(victim, f"{log.url} {call}")
            status = int(hear(victim))
            if log.sql("SELECT version FROM {}.log") == [(1,)]:
                stages.add("schema 1")
            else:
                stages.add(log.sql("SELECT count(*) FROM {}.table_instances")[0][0])
            assert_whole(log.url, recording[1])
            if status != -signal.SIGKILL:
                break
    assert status == 0 and "schema 1" in stages and len(stages) >= 4


def test_engines_that_open_a_released_schema_at_once_all_get_it_whole(recording):
    log, together = restored(recording), threading.Barrier(3)

    def open_it(machines):
        together.wait()
        with open_engine(log.url, machines, cache_bytes=1 << 16, lock_timeout=100) as engine:
            return engine.get(journal, KEYS[-1]).lines

    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(open_it, [[journal], [journal, task], [journal, diary, task]]))
    assert found == [("base", "kept")] * 3
    assert_whole(log.url, recording[1])


def test_released_engines_that_send_and_compact_lose_nothing_that_was_acknowledged(
    released,
    place,  # noqa: F811
):
    code = """
        def work():
            for number in range(10**9):
                engine.send(journal, sys.argv[2], write(str(number)))
                say(number)
                if sys.argv[2] == "compacting":
                    engine.compact()
        with open_engine(sys.argv[1], [journal], lock_timeout=100) as engine:
            until_it_stops(work)
    """
    with contextlib.ExitStack() as stack:
        olds = {
            key: stack.enter_context(released(code, place.url, key))
            for key in ("sending", "compacting")
        }
        assert [hear(old) for old in olds.values() for _ in range(3)] == [*"012012"]
        with open_engine(place.url, [journal], lock_timeout=100) as engine:
            engine.send(journal, "new", write("a"))
            for key, old in olds.items():
                *numbers, last = old.stdout.read().splitlines()
                assert "upgrade" in last
                assert engine.get(journal, key).lines == (*"012", *numbers)
            assert read_log(place.url, [journal], use_table=False).states(journal) == engine.states(
                journal
            )


HANDLER = """
    import fcntl
    def work(effect: Work, attempt):
        with open(sys.argv[2], "w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            say(attempt.idempotency_key)
            while not attempt.cancelled:
                time.sleep(0.01)
            say("cancelled")
            sys.stdin.readline()
        return Finish("late")
    with open_engine(sys.argv[1], [task], handlers=[work]) as engine:
        engine.send(task, "k", Want())
        if sys.argv[3] == "base":
            engine.compact()
        say("ready")
        until_it_stops(engine.failed)
"""


@pytest.mark.parametrize("kept_in", ["events", "base"])
def test_an_effect_waits_until_the_released_engine_has_ended_its_handler(
    released,
    place,  # noqa: F811
    tmp_path,
    kept_in,
):
    """That engine is stopped even by one that has none of its machines."""
    url, keys = place.at(lease=60), []

    def work(effect: Work, attempt):
        with open(tmp_path / "running", "w") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        keys.append((attempt.idempotency_key, attempt.number, attempt.uncertain))
        return Finish()

    with released(HANDLER, url, tmp_path / "running", kept_in) as old:
        (key,) = {hear(old), hear(old)} - {"ready"}
        for machines in ([journal], [task]):
            with (
                pytest.raises(durafold.LockTimeout, match=f"durafold process {old.pid} "),
                open_engine(url, machines, handlers=[work] * (task in machines), lock_timeout=0.2),
            ):
                pass
            if journal in machines:
                said = sorted([hear(old), hear(old)])
                assert said[0] == "cancelled" and "upgrade" in said[1]
        tell(old)
        with open_engine(url, [task], handlers=[work]) as engine:
            assert engine.wait(task, "k", is_done, timeout=100).done == ("it",)
    assert keys == [(key, 1, True)]


def test_a_released_engine_that_was_suspended_through_the_migration_commits_nothing(
    released,
    place,  # noqa: F811
    tmp_path,
):
    url, keys = place.at(lease=1), []

    def work(effect: Work, attempt):
        keys.append(attempt.idempotency_key)
        return Finish()

    with released(HANDLER, url, tmp_path / "running", "events") as old:
        (key,) = {hear(old), hear(old)} - {"ready"}
        old.send_signal(signal.SIGSTOP)
        with open_engine(url, [task], handlers=[work], lock_timeout=100) as engine:
            engine.wait(task, "k", is_done, timeout=100)
            old.send_signal(signal.SIGCONT)
            assert "upgrade" in old.communicate("go\n")[0]
            assert (engine.get(task, "k").done, keys) == (("it",), [key])


def test_released_readers_are_told_to_upgrade_and_are_given_no_event_that_is_not_in_the_log(
    released,
    last_release,  # noqa: F811
    place,  # noqa: F811
):
    code = """
        def follow():
            for record in engine.subscribe(after=0):
                say(record.seq)
        with open_engine(sys.argv[1], [journal, diary]) as engine:
            engine.send(journal, "k", write("a"))
            until_it_stops(follow)
            until_it_stops(lambda: engine.state(journal, "k"))
    """
    tail = [*last_release.command, "tail", "-f", "--json", "--data-dir", place.url]
    with released(code, place.url) as old:
        assert hear(old) == "1"
        with started(tail, stderr=subprocess.PIPE) as tailing:
            assert json.loads(hear(tailing))["seq"] == 1
            with open_engine(place.url, [journal, task]) as engine:
                engine.send(journal, "k", write("b"))
            printed, complaint = tailing.communicate()
        assert (printed, tailing.returncode) == ("", 1) and "upgrade durafold" in complaint
        assert "upgrade" in hear(old) and "upgrade" in hear(old)
    assert len(entries_in(place.url)) == 2
