import os
import re
import shutil
import signal
import subprocess

import pytest

from durafold.os.processes import identity, tree
from durafold.os.processes.identity import Identity


@pytest.fixture
def sleeper(tmp_path):
    awkward = tmp_path / "a) Z 1 (b"
    awkward.symlink_to(shutil.which("sh"))
    with subprocess.Popen(
        [awkward, "-c", "read line; exit 7"], stdin=subprocess.PIPE, start_new_session=True
    ) as child:
        yield child
        child.kill()


def test_a_process_is_known_by_realm_pid_and_start_whatever_its_name(sleeper):
    stat = identity.read_stat(sleeper.pid)
    assert (stat.parent, stat.session, stat.dead) == (os.getpid(), sleeper.pid, False)
    real = Identity("here", sleeper.pid, stat.start_ticks)
    impostor = real._replace(start_ticks=stat.start_ticks - 1)
    assert identity.is_running(real, "here") and not identity.is_running(real, "elsewhere")
    assert not identity.is_running(impostor, "here")
    assert (tree.Census().tree(impostor), len(tree.Census().tree(real))) == ([], 1)


def test_a_signal_for_an_earlier_holder_of_the_pid_is_not_sent(sleeper):
    stat = identity.read_stat(sleeper.pid)
    for number in (signal.SIGTERM, signal.SIGKILL):
        tree.send([stat._replace(start_ticks=stat.start_ticks - 1)], number)
    sleeper.stdin.close()
    assert sleeper.wait() == 7


def test_a_zombie_is_not_running_and_tells_its_status(sleeper):
    start_ticks = identity.read_stat(sleeper.pid).start_ticks
    pidfd = identity.open_pidfd(sleeper.pid, start_ticks)
    sleeper.stdin.close()
    os.waitid(os.P_PID, sleeper.pid, os.WEXITED | os.WNOWAIT)
    assert not identity.is_running(Identity("here", sleeper.pid, start_ticks), "here")
    assert identity.wait_status_of_stranger(pidfd, sleeper.pid, start_ticks) == 7 << 8

    sleeper.wait()
    kernel = tuple(int(part) for part in re.findall(r"\d+", os.uname().release)[:2])
    reaped = identity.wait_status_of_stranger(pidfd, sleeper.pid, start_ticks)
    assert reaped == 7 << 8 or (reaped is None and kernel < (6, 15))
    os.close(pidfd)
