"""A real program is killed just before and just after each of its commits."""

import os

from durafold import cleanup
from tests.kits.cleanup.crashes import at_every_commit, processes_in
from tests.kits.cleanup.support import opened
from tests.support.programs import eventually

WORK = """
def work(folder):
    with open_engine(folder + "/data", [cleanup.machine], handlers=cleanup.HANDLERS) as engine:
        scratch = cleanup.make_directory(engine, "scope", "job", folder + "/scratch").name
        script = "mkdir -p scratch/not/empty; (setsid sleep 300 &); echo; sleep 300"
        argv = ["sh", "-c", script]
        cleanup.spawn(engine, "scope", "job", argv, cwd=folder, stdout=-1).stdout.readline()
        cleanup.release(engine, "scope")
"""


def test_a_kill_at_any_commit_leaks_no_directory_and_no_process(tmp_path):
    leaked_for_a_time = 0
    for folder in at_every_commit(WORK, tmp_path, at_least=12):
        leaked_for_a_time += bool(processes_in(folder)) and (folder / "scratch").exists()
        with opened(folder) as engine:
            engine.wait(cleanup.machine, "scope", lambda scope: not scope.leases, timeout=30)
        assert os.listdir(folder) == ["data"]
        assert eventually(lambda folder=folder: not processes_in(folder))
    assert leaked_for_a_time >= 2
