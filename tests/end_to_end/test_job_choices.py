"""What a start file chooses for its process, within what the config allows."""

import json
import os

import pytest

from durafold import Refused
from tests.end_to_end.project import Project, kill, kill_all_in, until
from tests.end_to_end.test_jobs import Workspace

pytestmark = pytest.mark.thorough

CONFIG = """
[jobs]
root = "work"
tiers = ["small"]
users = ["nobody"]
stream_keys = ["jobs.*"]
max_stop_timeout = "1h"

[tier.small]
pids = 500

[tier.large]
pids = 5000
"""


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("choices")
    try:
        project = Project(folder)
        project.up(CONFIG)
        yield project
    finally:
        kill_all_in(folder)


@pytest.fixture
def space(shared):
    return Workspace(shared, os.urandom(4).hex())


def test_a_process_has_the_stop_timeout_the_tier_and_the_keys_of_its_start_file(shared, space):
    script = "trap '' TERM; echo $$ >> pids; while :; do sleep 1; done"
    space.install(script, stop_timeout="50ms", tier="small", stdout_key="jobs.out")
    name = space.run("process.start").process
    (row,) = shared.client.ask("preflight", name=name)["processes"]
    assert row["limits"] == {"pids.max": "500"} and space.pids()
    kill(shared.owner)
    assert space.run("process.start").generation == 1
    assert shared.state(name).policy.stop_timeout == 0.05
    assert space.run("process.stop").exit.signal == "SIGKILL"

    space.install("exit 0")
    space.run("process.start")
    space.status("exited")
    assert shared.state(name).policy.stop_timeout == 10
    opened = [it for it in shared.history(name, machine="output") if it.type == "LogSessionOpened"]
    keys = [json.loads(bytes(it.data)) for it in opened]
    assert [(it["stdout_key"], it["stderr_key"]) for it in keys] == [
        ("jobs.out", "stderr"),
        ("stdout", "stderr"),
    ]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can run a process as another user")
def test_a_process_runs_as_an_allowed_user_in_a_root_that_is_closed_to_it(shared, space):
    space.install('id -un; cat "$(dirname "$0")/neighbour"', user="nobody")
    space.run("files.write", "bin/neighbour", content="here\n")
    name = space.run("process.start").process
    until(lambda: shared.output(name) == b"nobody\nhere\n", "its output")


@pytest.mark.parametrize(
    ("chosen", "code", "words"),
    [
        ({"user": "root"}, "not_allowed", "jobs.users"),
        ({"user": "nobody:root"}, "not_allowed", "jobs.users"),
        ({"user": 0}, "not_allowed", "jobs.users"),
        ({"tier": "large"}, "not_allowed", "jobs.tiers"),
        ({"stop_timeout": 3601}, "not_allowed", "jobs.max_stop_timeout"),
        ({"stop_timeout": "unlimited"}, "not_allowed", "jobs.max_stop_timeout"),
        ({"stderr_key": "web.error"}, "not_allowed", "jobs.stream_keys"),
        ({"stop_timeout": -1}, "bad_action", "stop_timeout: give a duration"),
        ({"stdout_key": "a b"}, "bad_action", "stdout_key: give 1 to 128"),
        ({"stdout_key": "jobs.a", "stderr_key": "jobs.a"}, "bad_action", "different values"),
    ],
)
def test_a_refusal_names_the_key_that_would_allow_it(space, chosen, code, words):
    space.install("touch ran", **chosen)
    with pytest.raises(Refused, match=words) as raised:
        space.run("process.start")
    assert raised.value.code == code and space.run("process.status").generation == 0
