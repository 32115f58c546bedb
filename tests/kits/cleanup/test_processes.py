import io
import signal
import subprocess

import pytest

from durafold import Refused, UsageError, cleanup
from durafold.os.processes import holders, leased
from tests.kits.cleanup.support import logged, opened, stored, tracked
from tests.support.programs import hear, program, started

PIPE = subprocess.PIPE


@pytest.fixture
def engine(tmp_path):
    with opened(tmp_path) as engine:
        yield engine
        cleanup.release(engine, "scope")


def shell(engine, script, **options):
    return cleanup.spawn(engine, "scope", "job", ["sh", "-c", script], stdout=PIPE, **options)


def test_a_release_ends_descendants_that_left_the_family(engine):
    report = "sh -c 'echo $$; exec sleep 300'"
    script = f"{report} & (setsid {report} &); (env -i setsid {report} &)"
    process = shell(engine, script)
    with process, tracked(*(process.stdout.readline() for _ in range(3))) as running:
        assert process.wait() == 0
        cleanup.release(engine, "scope")
        assert running() == []


def test_a_process_is_asked_to_end_before_it_is_killed(engine):
    with shell(engine, "trap 'exit 7' TERM; echo ready; sleep 300 & wait") as process:
        process.stdout.readline()
        cleanup.release(engine, "scope")
        assert process.wait() == 7


def test_a_process_that_will_not_end_is_killed(engine, monkeypatch):
    monkeypatch.setattr(leased, "TERM_SECONDS", 0.05)
    with shell(engine, "trap '' TERM; echo ready; while :; do sleep 1; done") as process:
        process.stdout.readline()
        cleanup.release(engine, "scope")
        assert process.wait() == -signal.SIGKILL


def test_a_pid_that_now_means_another_process_is_never_signalled(engine):
    with started(["sleep", "300"]) as stranger:
        place, pid, start = holders.parse(cleanup.process_tree(stranger.pid).identity)
        earlier = [f"{pid}@{start - 1}@{place}", f"{pid}@{start}@an-earlier-boot"]
        for identity in earlier:
            cleanup.hold(
                engine, "scope", "job", cleanup.Resource("process_tree", str(pid), identity)
            )
            cleanup.release(engine, "scope")
        bare = cleanup.Resource("process_tree", str(pid))
        engine.send(cleanup.machine, "scope", cleanup.Hold("job", (bare,)))
        with pytest.raises(cleanup.CleanupIncomplete, match="bare pid"):
            cleanup.release(engine, "scope")
        cleanup.release(engine, "scope", keep=["process_tree"])
        assert stranger.poll() is None


def test_a_process_that_was_started_otherwise_can_be_leased(engine):
    argv = ["sh", "-c", "sleep 300 & echo $!; wait"]
    with started(argv) as process, tracked(process.pid, hear(process)) as running:
        cleanup.hold(engine, "scope", "job", cleanup.process_tree(process.pid))
        cleanup.release(engine, "scope")
        assert running() == []


def test_a_command_gets_just_its_environment_folder_and_streams(engine, tmp_path):
    script = "pwd; ls /proc/$$/fd; cat /proc/$$/environ; echo; cat; grep SigIgn /proc/$$/status"
    with shell(engine, script, cwd=tmp_path, env={"odd.name": "1"}) as process:
        *lines, ignored = process.stdout.read().decode().splitlines()
    assert lines == [str(tmp_path), "0", "1", "2", "odd.name=1\0"]
    assert not int(ignored.split()[1], 16) & 1 << signal.SIGPIPE - 1


def test_neither_a_command_nor_its_environment_is_stored(engine, tmp_path):
    with shell(engine, "true hunter2", env={"TOKEN": "swordfish"}) as process:
        assert process.wait() == 0
    with pytest.raises(cleanup.AcquireFailed, match="can't be executed: No such file") as caught:
        cleanup.spawn(engine, "scope", "job", ["/nowhere/hunter2"], stdout=PIPE)
    cleanup.release(engine, "scope")
    assert "hunter2" not in str(caught.value)
    assert b"hunter2" not in stored(tmp_path) and b"swordfish" not in stored(tmp_path)


@pytest.mark.parametrize("stream", ["out.txt", io.BytesIO()])
def test_a_stream_that_is_no_open_file_is_refused(engine, stream):
    with pytest.raises(UsageError, match="stdout must be an open file"):
        cleanup.spawn(engine, "scope", "job", ["true"], stdout=stream)
    assert not engine.state(cleanup.machine, "scope").leases


def test_a_missing_working_folder_is_named(engine, tmp_path):
    with pytest.raises(cleanup.AcquireFailed, match="absent: No such file"):
        cleanup.spawn(engine, "scope", "job", ["true"], cwd=tmp_path / "absent")


HOLDER = """
    from durafold import cleanup
    os.chdir(sys.argv[1])
    with open_engine("data", [cleanup.machine], handlers=cleanup.HANDLERS) as engine:
        outlive = sys.argv[2] == "True"
        cleanup.make_directory(engine, "scope", "job", "scratch", outlive=outlive)
        say(cleanup.spawn(engine, "scope", "job", ["sleep", "300"], outlive=outlive).pid)
        time.sleep(300)
"""


def test_a_running_engine_releases_what_a_killed_process_held(engine, tmp_path):
    with program(HOLDER, tmp_path, False) as holder, tracked(hear(holder)) as running:
        cleanup.finish(engine, "scope")
        assert running() and (tmp_path / "scratch").is_dir()
        holder.kill()
        engine.wait(cleanup.machine, "scope", lambda scope: not scope.leases, timeout=30)
        assert running() == [] and not (tmp_path / "scratch").exists()
    assert logged(tmp_path, "ReleaseBegun") == [{"lease": "job", "reason": "holder_gone"}]


def test_a_successor_takes_the_same_lease_and_path_at_once(engine, tmp_path, monkeypatch):
    monkeypatch.setattr("durafold.runtime.effects.comparing._ASK_AGAIN_SECONDS", 300)
    with program(HOLDER, tmp_path, False) as holder, tracked(hear(holder)) as running:
        (tmp_path / "scratch" / "old").touch()
        with pytest.raises(Refused, match="another holder"):
            cleanup.make_directory(engine, "scope", "job", tmp_path / "other")
        holder.kill()
        holder.wait()
        cleanup.make_directory(engine, "scope", "job", tmp_path / "scratch")
        assert running() == [] and list((tmp_path / "scratch").iterdir()) == []


def test_a_lease_that_is_to_outlive_its_process_stays_until_it_is_released(tmp_path):
    with program(HOLDER, tmp_path, True) as holder, tracked(hear(holder)) as running:
        holder.kill()
        holder.wait()
        with opened(tmp_path) as engine:
            cleanup.make_directory(engine, "scope", "other", tmp_path / "other")
            assert running() and len(engine.state(cleanup.machine, "scope").leases) == 2
            cleanup.release(engine, "scope")
        assert running() == []
