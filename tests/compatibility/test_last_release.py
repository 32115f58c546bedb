"""Real processes of the last release, beside today's on one log."""

import json
import os
import signal
import subprocess

import pytest

from durafold import Refused
from durafold.blocking import open_engine
from durafold.log.reading import open_source, read_log
from durafold.supervisor.builtin import MACHINES
from durafold.supervisor.control.client import Client
from durafold_projections.cli.outdated import current_status
from tests.end_to_end.project import SLEEP, Project, alive, freeze, kill_all_in, program, until
from tests.support.invoking import invoke
from tests.support.last_release import last_release  # noqa: F401
from tests.support.machines import Finish, Work, everything, is_done, journal, task, write
from tests.support.postgres import PASSWORD, USER, place  # noqa: F401
from tests.support.programs import PRELUDE, contents, hear, started, tell

pytestmark = pytest.mark.thorough

WORKER = (
    PRELUDE
    + """
def work(effect: Work, attempt):
    say(attempt.idempotency_key)
    while not attempt.cancelled:
        time.sleep(0.01)
with open_engine(sys.argv[1], [journal, task], handlers=[work]) as engine:
    engine.send(task, "k", Want())
    for line in sys.stdin:
        try:
            say(engine.send(journal, "k", write(line.strip())).version)
        except Exception as error:
            say(type(error).__name__, error)
"""
)
SEND = ["send", "journal", "k", "Write", '{"lines": ["by the command"]}']
SEND += ["--app", "tests.support.machines:journal"]


@pytest.fixture(params=["folder", "postgresql"])
def location(request, tmp_path):
    return (
        str(tmp_path / "data")
        if request.param == "folder"
        else request.getfixturevalue("place").url
    )


def test_a_released_engine_stops_at_the_migration_and_its_effect_keeps_its_key(
    last_release,  # noqa: F811
    location,
):
    attempts = []

    def work(effect: Work, attempt):
        attempts.append((attempt.idempotency_key, attempt.uncertain))
        return Finish()

    with started([*last_release.python(WORKER), location]) as old:
        key = hear(old)
        is_refused = "://" in location  # A server takes today's commits only in today's schema.
        for verb in (["retry"], SEND):
            said = invoke(*verb, "--data-dir", location, status=int(is_refused))
            assert ("upgrade that first" in said.err) == is_refused
        first = () if is_refused else ("by the command",)
        tell(old, "before")
        assert hear(old) == str(len(first) + 1), "the command migrates nothing"
        with open_engine(location, [journal, task], handlers=[work]) as engine:
            tell(old, "after")
            # On a server, it may have stopped by itself already.
            assert hear(old).endswith(("upgrade durafold", "a later durafold wrote it: upgrade"))
            engine.wait(task, "k", is_done, timeout=100)
            lines = engine.send(journal, "k", write("new")).state.lines
    assert (lines, attempts) == ((*first, "before", "new"), [(key, True)])

    before = contents(f"{location}/log"), open_source(location).last_seq()
    with started([*last_release.python(WORKER), location], stderr=subprocess.PIPE) as restarted:
        complaint = restarted.communicate()[1]
    assert "UnsupportedFormat" in complaint and "upgrade durafold" in complaint
    assert (contents(f"{location}/log"), open_source(location).last_seq()) == before


def test_a_role_that_could_read_a_released_schema_can_read_the_migrated_one(last_release, place):  # noqa: F811
    with started([*last_release.python(WORKER), place.url]) as old:
        assert hear(old)
    place.sql(f"CREATE ROLE {{}} LOGIN PASSWORD '{PASSWORD}'")
    place.sql("GRANT USAGE ON SCHEMA {} TO {}; GRANT SELECT ON ALL TABLES IN SCHEMA {} TO {}")
    reader = place.url.replace(f"{USER}:", f"{place.schema}:")
    with open_engine(place.url, everything) as engine:
        engine.send(journal, "k", write("a"))
        assert read_log(reader, [journal]).state(journal, "k").lines == ("a",)
        assert open_source(reader).attendance(0)


def test_a_released_supervisor_upgrades_in_place_and_is_migrated_only_once_it_is_gone(
    last_release,  # noqa: F811
    tmp_path,
):
    project = Project(tmp_path / "project")
    project.configure(one={"command": SLEEP}, two={"command": program("counter", "two")})
    today, project.command = project.command, last_release.command
    try:
        project.run("up", "-d")
        project.run("wait", "one", "two")
        project.command = today
        before = json.loads(project.run("status", "--json").stdout)
        for verb in ("retry", "doctor", "verify"):
            project.begin(verb).communicate()
        assert open_source(project.data).folder.chain()[-1].durafold == 1

        after = json.loads(project.run("up", "-d", "--json").stdout)
        assert after["owner_transition"]["mode"] == "atomic" and not alive(before["owner"]["pid"])
        assert open_source(project.data).folder.chain()[-1].durafold == 2
        pids = [{it["name"]: it["pid"] for it in status["processes"]} for status in (before, after)]
        assert pids[0] == pids[1] and all(map(alive, pids[1].values()))

        project.run("restart", "one")
        assert not alive(pids[0]["one"]) and alive(pids[0]["two"])
        assert list(read_log(project.data, MACHINES).stranded()) == []
        project.run("down")
        until(lambda: not alive(pids[0]["two"]))
    finally:
        kill_all_in(tmp_path)


def test_a_released_supervisor_is_never_given_keys_that_it_would_ignore(last_release, tmp_path):  # noqa: F811
    project = Project(tmp_path / "project")
    project.configure(one={"command": SLEEP})
    today, project.command = project.command, last_release.command
    foreigner = subprocess.Popen(SLEEP, cwd=project.folder)

    class Thawing(Client):
        def holder(self, role):
            if len(tries) > 1:  # The first request has timed out.
                os.kill(owner, signal.SIGCONT)
            return super().holder(role)

        def ask_once(self, command, timeout=None, **arguments):
            tries.append(command)
            return super().ask_once(command, timeout, **arguments)

    try:
        project.run("up", "-d")
        project.command = today
        worker = {"command": SLEEP, "policy": "companion"}
        project.configure('umask = "077"', two={"command": SLEEP}, worker=worker)
        for verb in (["adopt", "two", "--pid", str(foreigner.pid)], ["deploy", "."]):
            assert "would ignore newer keys" in project.run(*verb, status=1).stderr
        assert project.rows().keys() == {"one"}

        owner, tries = project.owner, []
        freeze(owner)
        with pytest.raises(Refused, match="would ignore newer keys"):
            current_status(Thawing(str(project.data)), "")
    finally:
        kill_all_in(tmp_path)
        foreigner.wait()
