import fcntl
import os
import subprocess
import sys

from durafold.supervisor import presence

CONTEND = """
import sys
from durafold.supervisor import presence
print(flush=True)
sys.stdin.readline()
print(presence.take(sys.argv[1], "owner") is not None, flush=True)
sys.stdin.read()
"""


def test_one_of_many_contenders_wins_and_its_death_frees_the_role(tmp_path):
    argv = [sys.executable, "-c", CONTEND, tmp_path]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    contenders = [subprocess.Popen(argv, **pipes) for _ in range(5)]
    try:
        for contender in contenders:
            contender.stdout.readline()
        for contender in contenders:
            contender.stdin.write(b"\n")
        [winner] = [c for c in contenders if c.stdout.readline() == b"True\n"]
        assert presence.holder(tmp_path, "owner") == winner.pid
        assert presence.holder(tmp_path, "guardian") is None

        log_lock = os.open(tmp_path, os.O_RDONLY)
        fcntl.flock(log_lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.close(log_lock)

        winner.kill()
        os.waitid(os.P_PID, winner.pid, os.WEXITED | os.WNOWAIT)
        assert presence.holder(tmp_path, "owner") is None  # Although its zombie is still there.
        assert os.listdir(tmp_path) == []
    finally:
        for contender in contenders:
            contender.kill()
            contender.communicate()
