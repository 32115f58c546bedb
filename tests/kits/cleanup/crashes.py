"""Runs a program once for each instant around its commits, and kills it there with SIGKILL."""

import contextlib
import itertools
import os
import signal
from pathlib import Path

from tests.support.programs import hear, program, tell

# One interpreter forks for each run, since importing takes longer than a run does.
FORKER = """
import itertools
from durafold import cleanup, session
from durafold.log.file.store import FileStore

for line in sys.stdin:
    instant, folder = line.rstrip().split(" ", 1)
    if (pid := os.fork()) == 0:
        passed, append = itertools.count(), FileStore.append

        def maybe_die():
            if next(passed) == int(instant):
                os.kill(os.getpid(), 9)

        def dying(*arguments):
            maybe_die()
            append(*arguments)
            maybe_die()

        FileStore.append = dying
        work(folder)
        os._exit(0)
    say(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
"""


def at_every_commit(work, tmp_path, at_least):
    """`work` defines `work(folder)`. Yields the folder of each run, the last of which ends well."""
    with program(work + FORKER) as forker:
        try:
            for instant in itertools.count():
                folder = tmp_path / str(instant)
                folder.mkdir()
                tell(forker, f"{instant} {folder}")
                status = hear(forker)
                assert status in ("0", "-9")
                yield folder
                if status == "0":
                    assert instant >= at_least
                    return
        finally:
            for pid in processes_in(tmp_path):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)


def processes_in(folder):
    """Those that work in a test's own folder, and so were started by it."""
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            if Path(os.readlink(f"/proc/{pid}/cwd")).is_relative_to(folder):
                found.append(int(pid))
    return found
