"""The umask and the limits that a config asks for: each is set, or the child is not started."""

import os
import resource
import subprocess
import sys

import pytest
import trio

from durafold.supervisor import layout
from durafold.supervisor.guardian import daemons, limits
from durafold.supervisor.guardian.link import GuardianLink
from tests.end_to_end.project import kill_all_in, until
from tests.support.last_release import Release


@pytest.mark.thorough
def test_the_guardian_of_the_last_release_is_sent_no_spawn_that_it_would_misread(
    tmp_path, monkeypatch
):
    Release(str(tmp_path / "old"))
    boot = tmp_path / "old/engine/durafold/system/guardian/boot.py"
    monkeypatch.chdir(tmp_path)
    guardian = daemons.launch([sys.executable, "-I", "-S", boot], tmp_path)
    order = {"argv": ["/bin/sleep", "600"], "cwd": str(tmp_path), "env": {}, "open_files": 64}
    order |= {"generation": "g", "output": None, "streams": None}

    async def play():
        async with trio.open_nursery() as nursery:
            link = GuardianLink(nursery, [])
            link.begin(1)
            assert await link.establish() == guardian.pid
            refused = await link.call("spawn", **order, own_umask=0, own_limits={})
            assert "older version, which can't set its umask and limits" in refused["failed"]
            assert await link.call("find", generation="g") is None
            started = await link.call("spawn", **order)
            assert await link.call("spawn", **order, own_umask=0) == started
            nursery.cancel_scope.cancel()

    try:
        until(lambda: os.path.exists(layout.GUARDIAN_SOCKET))
        os.makedirs(layout.child_folder("g"))
        trio.run(play)
    finally:
        kill_all_in(tmp_path)
        guardian.wait()


@pytest.mark.parametrize(
    ("wanted", "result"), [((50, None), "50 200"), ((None, 150), "100 150"), ((None, 60), "60 60")]
)
def test_the_half_of_a_limit_that_is_not_given_stays_as_far_as_the_other_allows(wanted, result):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 200))
        limits.require({"open_files": wanted})

    argv = ["sh", "-c", "echo $(ulimit -Sn) $(ulimit -Hn)"]
    assert subprocess.check_output(argv, preexec_fn=limit, text=True).strip() == result


def test_a_limit_that_only_root_could_set_is_known_beforehand(monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    assert limits.out_of_reach({"open_files": (None, hard)}) is None
    assert "only root can raise" in limits.out_of_reach({"open_files": (hard + 1, None)})
