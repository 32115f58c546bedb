"""Several real processes on one log, and real SIGKILL."""

import contextlib
import fcntl
import json
import os
import shutil
import signal
import threading
import time

import pytest
import trio

import durafold
from durafold.blocking import open_engine
from durafold.log.file.disk import Disk
from durafold.log.reading import read_log
from tests.support.hosts import read_lines
from tests.support.machines import Finish, Want, Work, is_done, journal, task, write
from tests.support.programs import contents, eventually, hear, program, tell

HOLDER = """
    from durafold import Machine
    def decide(state, command: Write, ctx):
        say("holding")
        sys.stdin.readline()
        return decide_journal(state, command, ctx)
    slow = Machine("journal", Journal, decide, evolve_journal)
    with open_engine(sys.argv[1], [slow]) as engine:
        engine.send(slow, "k", write("holder"))
    say("done")
"""


def test_two_processes_that_send_the_same_command_make_one_event_and_know_who_did(tmp_path):
    code = """
        with open_engine(sys.argv[1], [journal]) as engine:
            say("open")
            for key in sys.stdin:
                by_rule = engine.send(journal, key, WriteOnce("by rule"))
                by_id = engine.send(journal, key, write("by id"), command_id="1")
                say(len(by_rule.events), int(not by_id.duplicate))
    """
    with program(code, tmp_path / "new") as one, program(code, tmp_path / "new") as other:
        assert hear(one) == hear(other) == "open"
        for key in range(100):
            tell(one, str(key)), tell(other, str(key))
            answers = zip(hear(one).split(), hear(other).split(), strict=True)
            assert [sorted(pair) for pair in answers] == [["0", "1"]] * 2
    assert read_log(tmp_path / "new", []).seq == 200


def test_lock_holders_killed_one_after_another_block_nobody(tmp_path):
    with open_engine(tmp_path, [journal], lock_timeout=0) as engine:
        for number in range(1, 5):
            with program(HOLDER, tmp_path) as holder:
                assert hear(holder) == "holding"
            assert holder.returncode == -signal.SIGKILL
            assert engine.send(journal, "k", write("mine")).state.lines == ("mine",) * number


@pytest.mark.parametrize("meddling", ["none", "delete", "replace"])
def test_a_live_holder_is_never_bypassed_and_waiters_give_up_naming_it(tmp_path, meddling):
    with open_engine(tmp_path, [journal], lock_timeout=0.2) as engine:
        engine.send(journal, "k", write("first"))
        with program(HOLDER, tmp_path) as holder:
            assert hear(holder) == "holding"
            files = [*(tmp_path / "locks").iterdir(), tmp_path / "log/watermark"]
            for file in files if meddling != "none" else ():
                file.unlink()
                if meddling == "replace":
                    file.write_text("12345\n")
            with pytest.raises(durafold.LockTimeout, match=rf"after 0.2 s: process {holder.pid}\b"):
                engine.send(journal, "k", write("refused"))
            tell(holder)
            assert hear(holder) == "done"
        assert engine.send(journal, "k", write("last")).state.lines == ("first", "holder", "last")


@contextlib.contextmanager
def locked(folder):
    fd = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX)
        yield
    finally:
        os.close(fd)


def test_creating_a_log_gives_up_on_a_live_holder_too(tmp_path):
    with (
        locked(tmp_path),
        pytest.raises(durafold.LockTimeout, match=str(os.getpid())),
        open_engine(tmp_path, [journal], lock_timeout=0.05),
    ):
        pass
    assert not list(tmp_path.glob("log/*"))


async def test_a_send_that_waits_for_the_lock_can_be_cancelled(tmp_path):
    async with durafold.open_engine(tmp_path, [journal]) as engine:
        with locked(tmp_path):
            for _ in range(20):
                with trio.move_on_after(0.003) as scope:
                    await engine.send(journal, "k", write("cancelled"))
                assert scope.cancelled_caught
        assert (await engine.send(journal, "k", write("a"))).state.lines == ("a",)


def test_deleting_lock_files_under_busy_writers_loses_and_doubles_nothing(tmp_path):
    code = """
        with open_engine(sys.argv[1], [journal]) as engine:
            for number in range(300):
                engine.send(journal, "k", write(f"{os.getpid()} {number}"))
    """
    with program(code, tmp_path) as one, program(code, tmp_path) as other:
        while one.poll() is None or other.poll() is None:
            shutil.rmtree(tmp_path / "locks", ignore_errors=True)
            time.sleep(0.002)
        assert (one.returncode, other.returncode) == (0, 0)
    lines = read_lines(Disk(), tmp_path)
    assert len(lines) == len(set(lines)) == 600


UNUSABLE = {
    "folder": lambda path: path.mkdir(),
    "fifo": os.mkfifo,
    "link": lambda path: path.symlink_to(path.parent / "elsewhere"),
}


@pytest.mark.parametrize("kind", UNUSABLE)
@pytest.mark.parametrize("lock", ["turnstile", "effects-task-5"])
def test_a_lock_that_cannot_be_used_is_an_error_left_untouched(tmp_path, lock, kind):
    def work(effect: Work, attempt):
        return Finish()

    path = tmp_path / "locks" / lock
    with open_engine(tmp_path, [task], handlers=[work]) as engine:
        engine.send(task, "k", Finish())
        path.unlink(missing_ok=True)
        UNUSABLE[kind](path)
        before, inode = contents(tmp_path), path.lstat().st_ino
        with pytest.raises(durafold.LockUnusable, match=str(path)):
            engine.send(task, "k", Want())
        assert (contents(tmp_path), path.lstat().st_ino) == (before, inode)
        path.rmdir() if kind == "folder" else path.unlink()
        engine.send(task, "k", Want())
        engine.wait(task, "k", is_done)


def test_waiting_for_an_effect_whose_lock_cannot_be_used_is_an_error(tmp_path):
    def work(effect: Work, attempt):
        return Finish()

    with open_engine(tmp_path, [task]) as engine:
        engine.send(task, "k", Want())
    (tmp_path / "locks/effects-task-5").mkdir()
    with open_engine(tmp_path, [task], handlers=[work]) as engine:
        with pytest.raises(durafold.LockUnusable):
            engine.wait(task, "k", is_done)
        (tmp_path / "locks/effects-task-5").rmdir()
        eventually(lambda: is_done(engine.state(task, "k")))


def test_a_forked_child_holds_no_lock_and_cannot_use_its_parents_engine(tmp_path):
    code = """
        import durafold, warnings
        warnings.simplefilter("ignore")
        def work(effect: Work, attempt):
            say(attempt.idempotency_key)
            time.sleep(60)
        with open_engine(sys.argv[1], [task], handlers=[work]) as engine:
            engine.send(task, "k", Want())
            sys.stdin.readline()
            if os.fork():
                time.sleep(60)
            try:
                engine.send(task, "k", Drop())
            except durafold.EngineClosed as error:
                say(error)
            sys.stdin.readline()
        say("left")
    """
    keys = []

    def work(effect: Work, attempt):
        keys.append(attempt.idempotency_key)
        return Finish()

    with program(code, tmp_path) as parent:
        key = hear(parent)
        tell(parent)
        assert "before a fork" in hear(parent)
        with open_engine(tmp_path, [task], handlers=[work]) as engine:
            parent.kill()
            engine.wait(task, "k", is_done, timeout=30)
        tell(parent)
        assert (keys, hear(parent)) == ([key], "left")


# One warm parent forks the writers, since starting Python would take most of the time.
KILL_CYCLES = """
    import json, random, select, signal, trio
    from durafold import Send
    from durafold.runtime.front_ends.engine import open_with
    from durafold.runtime.host import Host
    from durafold.runtime.front_ends.wiring import Options
    Host.segment_bytes, Host.save_every = 20_000, 50

    async def work(effect: Work, attempt):
        say(json.dumps(["ran", attempt.key, attempt.idempotency_key, attempt.uncertain]))
        return Finish()

    async def writer(name, ready):
        async with open_with(Options(sys.argv[1], [journal, task], [work])) as engine:
            os.write(ready, b".")
            for number in range(1000):
                key = f"{name}-{number}"
                sends = [Send(journal, key, write("a" * 3000, "b")), Send(task, key, Want())]
                await engine.send_all(sends)
                say(json.dumps(["acknowledged", key]))
                await trio.sleep(0.002)

    def start(name):
        ours, theirs = os.pipe()
        if (pid := os.fork()) == 0:
            try:
                trio.run(writer, name, theirs)
            finally:
                os._exit(1)
        os.close(theirs)
        pids.append(pid)
        if not select.select([ours], [], [], 30)[0] or not os.read(ours, 1):
            raise SystemExit("a writer could not open the log")
        os.close(ours)

    def kill(pid):
        pids.remove(pid)
        os.kill(pid, signal.SIGKILL)
        say(json.dumps(["ended", os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])]))

    chance, pids = random.Random(int(sys.argv[2])), []
    try:
        start("first")
        for cycle in range(50):
            start(cycle)
            time.sleep(chance.uniform(0, 0.01))
            kill(chance.choice(pids))
    finally:
        for pid in list(pids):
            kill(pid)
"""


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.thorough
def test_200_sigkills_of_two_writing_processes_lose_and_double_nothing(tmp_path, seed):
    """Fifty kills for each of the four seeds."""
    with program(KILL_CYCLES, tmp_path, seed) as parent:
        told = [json.loads(line) for line in parent.stdout]
        assert parent.wait() == 0
    assert [it[1] for it in told if it[0] == "ended"] == [-signal.SIGKILL] * 51

    def work(effect: Work, attempt):
        told.append(["ran", attempt.key, attempt.idempotency_key, attempt.uncertain])
        return Finish()

    with open_engine(tmp_path, [journal, task], handlers=[work]) as engine:
        eventually(lambda: not engine.pending_effects())
        journals, tasks = engine.states(journal), engine.states(task)
    acknowledged = {it[1] for it in told if it[0] == "acknowledged"}
    assert len(acknowledged) >= 50 and acknowledged <= journals.keys() == tasks.keys()
    assert {state.lines for state in journals.values()} == {("a" * 3000, "b")}
    assert {state.done for state in tasks.values()} == {("it",)}
    assert read_log(tmp_path, [task], use_table=False).states(task) == tasks
    first_keys = {}
    for _, key, idempotency_key, uncertain in (it for it in told if it[0] == "ran"):
        assert key in tasks and (uncertain or key not in first_keys)
        assert first_keys.setdefault(key, idempotency_key) == idempotency_key


def test_moving_the_log_into_a_new_folder_of_the_same_name_gives_no_second_writer(tmp_path):
    data = tmp_path / "data"
    with open_engine(data, [journal], lock_timeout=0.05) as engine:
        engine.send(journal, "k", write("a"))
        (tmp_path / "new").mkdir()
        with engine._ledger.mutex:  # Keeps the poller from seeing the folder half empty.
            for path in data.iterdir():
                path.rename(tmp_path / "new" / path.name)
            (tmp_path / "new").rename(data)
        with locked(data):
            with pytest.raises(durafold.LockUnusable, match="was replaced"):
                engine.send(journal, "k", write("refused"))
            with pytest.raises(durafold.LockTimeout):
                engine.send(journal, "k", write("refused"))
        assert engine.send(journal, "k", write("b")).state.lines == ("a", "b")


def test_state_never_misses_a_commit_that_another_process_has_acknowledged(tmp_path):
    code = """
        with open_engine(sys.argv[1], [journal]) as engine:
            for key in sys.stdin:
                say(engine.send(journal, key.strip(), write("a")).version)
    """
    done = threading.Event()

    def read_all_the_time():
        while not done.is_set():
            engine.state(journal, "other")
            time.sleep(0)

    with open_engine(tmp_path, [journal]) as engine, program(code, tmp_path) as writer:
        (rival := threading.Thread(target=read_all_the_time)).start()
        try:
            for key in map(str, range(200)):
                tell(writer, key)
                assert int(hear(writer)) == engine.version(journal, key)
        finally:
            done.set()
            rival.join()
