import contextlib
import os
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from durafold import UsageError
from durafold.kits.session import subprocess_provider
from durafold.session import (
    CancelToken,
    ClientFailed,
    OpenCancelled,
    Session,
    StartFailed,
    Status,
    SubprocessProvider,
)
from tests.kits.cleanup.crashes import processes_in
from tests.kits.cleanup.support import stored
from tests.kits.session.support import ANALYSER, failing
from tests.support.programs import eventually


@pytest.fixture
def runs(tmp_path):
    (tmp_path / "runs").mkdir()
    return tmp_path / "runs"


@pytest.fixture
def target(tmp_path):
    (tmp_path / "target").write_bytes(bytes(42))
    return tmp_path / "target"


@pytest.fixture
def running(engine, runs):
    """Makes the session, and sees that nothing is left of it in the end."""

    def make(argv=ANALYSER, **options):
        argv = ["sh", "-c", argv] if isinstance(argv, str) else argv
        return Session(engine, "main", SubprocessProvider(argv, runtime_root=runs, **options))

    descriptors = pipes()
    yield make
    Session(engine, "main").close()
    assert (os.listdir(runs), processes_in(runs)) == ([], [])
    eventually(lambda: pipes() <= descriptors)


def pipes():
    links = []
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):  # Another thread has closed it.
            links.append(os.readlink(f"/proc/self/fd/{descriptor}"))
    return sum("pipe:" in link for link in links)


def test_the_program_runs_in_a_private_folder_with_a_known_lineage(running, runs, target):
    main = running()
    status = main.open(target)
    assert main.execute("size") == "42"
    folder = Path(main.execute("cwd"))
    assert (folder.parent, stat.S_IMODE(folder.stat().st_mode)) == (runs, 0o700)
    assert main.execute("env TMPDIR") == str(folder)
    assert main.execute("env DURAFOLD_RUN_ID") == status.run_id
    [pid] = processes_in(runs)
    assert (status.lineage.launcher_pid, status.lineage.process_group) == (pid, os.getpgid(pid))


def test_a_relative_path_object_is_found_from_the_runtime_folder(running, target, monkeypatch):
    monkeypatch.chdir(target.parent)
    assert running().open(Path("target")).target == str(target)


def test_documents_are_deleted_on_close_unless_retained(running, target, tmp_path):
    (tmp_path / "kept").mkdir()
    main = running(documents_root=tmp_path / "kept")
    for retain in False, True:
        main.open(target)
        main.execute("report")
        retained = main.close(retain_documents=retain).retained
    assert [str(it) for it in (tmp_path / "kept").iterdir()] == list(retained)
    assert Path(retained[0], "report").read_text() == "42 bytes"


def test_a_program_may_finish_its_documents_once_its_input_ends(running, tmp_path):
    script = 'echo ready; cat; head -c 300000 /dev/zero; echo done > "$DURAFOLD_DOCUMENTS/last"'
    main = running(script, documents_root=tmp_path, exit_timeout=30)
    main.open("a")
    [documents] = main.close(retain_documents=True).retained
    assert Path(documents, "last").read_text() == "done\n"


def test_a_program_that_stays_and_its_escaped_child_are_ended(running, runs):
    main = running("(setsid sleep 300 &); echo ready; exec sleep 300", exit_timeout=0)
    main.open("a")
    assert len(processes_in(runs)) == 2
    main.close()
    assert processes_in(runs) == []


def test_a_failed_start_quotes_the_program_but_stores_neither_that_nor_its_command(
    running, tmp_path
):
    main = running('echo "bad key $KEY" >&2; exit 3 # swordfish', env={"KEY": "hunter2"})
    error = failing(StartFailed, main.open, "a")
    assert str(error).endswith("exited with status 3. It said: bad key hunter2")
    assert b"hunter2" not in stored(tmp_path) and b"swordfish" not in stored(tmp_path)
    assert main.status() == Status()


def test_a_program_that_does_not_exist_fails_the_start(running):
    assert "can't be executed" in str(failing(StartFailed, running(["no-such-program"]).open, "a"))


@pytest.mark.parametrize("script", ["exec sleep 300", "exec yes"])
def test_a_program_that_is_never_ready_fails_in_bounded_time(running, script):
    error = failing(StartFailed, running(script, start_timeout=0.05).open, "a")
    assert "did not print 'ready' within 0.05 s" in str(error)


def test_a_start_is_cancelled_while_it_waits(running):
    main, token = running("exec sleep 300"), CancelToken()
    with ThreadPoolExecutor() as pool:
        opening = pool.submit(main.open, "a", cancel=token)
        eventually(lambda: main.status().lineage not in (None, "not_observed"))
        token.cancel("enough")
        assert failing(OpenCancelled, opening.result).reason == "enough"


def test_a_program_that_dies_is_unhealthy_until_its_target_is_opened_again(running, target):
    main = running()
    main.open(target)
    assert "It said: out of memory" in str(
        failing(ClientFailed, main.execute, "crash out of memory")
    )
    assert main.status().health == "unhealthy"
    main.open(target)
    assert main.execute("size") == "42"


def test_a_late_reply_is_never_taken_for_the_next_one(running):
    main = running("read a; read b; echo late", ready=None, execute_timeout=0.05)
    main.open("a")
    assert "did not answer" in str(failing(ClientFailed, main.execute, "one"))
    assert "open its target again" in str(failing(ClientFailed, main.execute, "two"))


def test_a_surplus_line_is_never_taken_for_the_next_reply(running):
    main = running(r'while read a; do printf "%s\nmore\n" "$a"; done', ready=None)
    main.open("a")
    assert main.execute("one") == "one"
    assert "no request had asked for" in str(failing(ClientFailed, main.execute, "two"))
    assert main.status().health == "unhealthy"


def test_any_amount_of_stderr_takes_no_disk_and_its_end_is_quoted(running, runs):
    noise = "head -c 20000000 /dev/zero >&2"
    main = running(f"{noise}; echo ready; read a; {noise}; echo the end >&2; exit 1")
    main.open("a")
    message = str(failing(ClientFailed, main.execute, "x"))
    assert message.endswith("the end") and len(message) < 1100
    assert not [it for it in runs.rglob("*") if it.is_file()]


def test_a_target_is_never_taken_for_an_option(running):
    script = ["sh", "-c", 'read a; echo "$1"']
    assert "option" in str(failing(StartFailed, running(script, ready=None).open, "--delete"))
    main = running([*script, "--"], ready=None)
    main.open("--delete")
    assert main.execute("") == "--delete"


def test_a_close_interrupts_a_request(running, runs, target):
    main = running(exit_timeout=0)
    main.open(target)
    with ThreadPoolExecutor() as pool:
        call = pool.submit(main.execute, "hang")
        eventually(lambda: list(runs.glob("*/hanging")))
        main.close()
        assert "interrupted" in str(failing(ClientFailed, call.result))


def test_lines_longer_than_a_pipe_pass_up_to_the_limit(running, monkeypatch):
    monkeypatch.setattr(subprocess_provider, "MOST_LINE_BYTES", 1 << 20)
    main = running("exec cat", ready=None, exit_timeout=0)
    main.open("a")
    assert main.execute("é" * 400_000) == "é" * 400_000
    assert main.execute("") == ""
    assert "a line of more than" in str(failing(ClientFailed, main.execute, "x" * (2 << 20)))


def test_a_bad_request_or_option_is_refused(running, tmp_path):
    main = running("exec cat", ready=None)
    main.open("a")
    for request in "two\nlines", b"bytes", "\udcff":
        failing(UsageError, main.execute, request)
    assert main.execute("fine") == "fine"
    failing(UsageError, SubprocessProvider, "cat file")
    failing(UsageError, SubprocessProvider, map(str, ["cat"]))  # Or it would run the target.
    for options in {"runtime_root": tmp_path / "absent"}, {"ready": 1}, {"start_timeout": -1}:
        failing(UsageError, SubprocessProvider, ["cat"], **options)
