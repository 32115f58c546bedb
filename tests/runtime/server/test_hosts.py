"""Leases and sessions on a log that engines of several hosts, or containers, have open."""

import contextlib
import functools
import shlex
import signal
import subprocess
import sys
import textwrap
from unittest import mock

import pytest

from durafold import Refused, box, cleanup, session
from durafold.blocking import open_engine
from durafold.session import Session, Status
from tests.kits.box.boat.loopback import only_loopback, sim
from tests.kits.box.site import KEY
from tests.kits.session.support import Scripted, failing
from tests.support.invoking import invoke
from tests.support.last_release import last_release
from tests.support.postgres import PASSWORD
from tests.support.programs import ENVIRONMENT, PRELUDE, eventually, hear, program, started, tell

__all__ = ["last_release", "only_loopback", "sim"]

CONTAINER = ["unshare", "--map-root-user", "--pid", "--fork", "--kill-child", "--mount-proc"]
GUEST = """
    from pathlib import Path
    from durafold import Refused, cleanup, session
    from tests.kits.session.support import Scripted, failing
    location, folder = sys.argv[1], Path(sys.argv[2])
    with open_engine(location, session.MACHINES, handlers=session.HANDLERS) as engine:
        provider = Scripted(folder / "runs")
        main = session.Session(engine, "main", provider)
        say(cleanup.this_host())
        for line in sys.stdin:
            say(eval(line))
"""


@functools.cache
def containers_work():
    return subprocess.run([*CONTAINER, "true"], capture_output=True).returncode == 0


@pytest.fixture
def guest(tmp_path):
    """Starts an engine in a container of its own, or with a host id, "" for the usual one."""

    def start(location, host=None):
        if host is None and not containers_work():
            pytest.skip("the kernel allows no pid namespace here")
        prefix = CONTAINER if host is None else ["env", f"DURAFOLD_HOST_ID={host}"]
        code = PRELUDE + textwrap.dedent(GUEST)
        argv = [*prefix, sys.executable, "-c", code, str(location), str(tmp_path)]
        process = stack.enter_context(started(argv))
        process.host = hear(process)
        return process

    with contextlib.ExitStack() as stack:
        yield start


def ask(process, code):
    tell(process, code)
    return hear(process)


def kill(process):
    process.kill()
    process.wait()


def opened(location):
    return open_engine(location, session.MACHINES, handlers=session.HANDLERS)


def leases(engine, scope):
    return engine.state(cleanup.machine, scope).leases


def hold_from_before_a_reboot(engine, scope, path):
    path.mkdir()
    holder = f"1@1@an-earlier-boot@{cleanup.this_host()}"
    engine.send(cleanup.machine, scope, cleanup.Hold("old", (cleanup.directory(path),), holder))


def look_for_the_dead(engine, tmp_path):
    """Returns once the engine has judged a lease that is newer than all others."""
    hold_from_before_a_reboot(engine, "canary", tmp_path / "canary")
    eventually(lambda: not leases(engine, "canary"))
    assert not (tmp_path / "canary").exists()


@pytest.mark.parametrize("store", ["server", "folder"])
def test_a_live_holder_in_another_container_keeps_its_lease_and_its_session(
    store, place, guest, tmp_path
):
    location = place.url if store == "server" else tmp_path / "data"
    other = guest(location)
    ask(other, "cleanup.make_directory(engine, 'builds', 'job', folder / 'scratch')")
    ask(other, "(child := cleanup.spawn(engine, 'builds', 'job', ['sleep', '300'])).pid")
    ask(other, "main.open('a').open")
    with opened(location) as engine:
        look_for_the_dead(engine, tmp_path)
        cleanup.make_directory(engine, "builds", "mine", tmp_path / "mine")
        assert [it.releasing for it in leases(engine, "builds")] == [False, False]
        main = Session(engine, "main", Scripted(tmp_path / "runs"))
        assert main.status().open
        for call in main.close, lambda: main.open("b"), lambda: main.execute("x"):
            error = failing(Refused, call)
            assert error.code == "session_in_use" and f"on host {other.host}" in str(error)
        assert ask(other, "main.execute('x'), child.poll()") == "('client of a: x', None)"

        cleanup.release(engine, "builds", "job")
        assert ask(other, "child.wait(30)") == "-15"
        assert not (tmp_path / "scratch").exists()


def test_a_restarted_container_releases_what_it_held_in_a_folder(guest, tmp_path):
    first = guest(tmp_path / "data")
    ask(first, "cleanup.make_directory(engine, 'builds', 'job', folder / 'scratch')")
    ask(first, "main.open('a').open")
    kill(first)
    assert first.stdout.read() == ""  # The container's first process outlives `unshare` a moment.
    second = guest(tmp_path / "data")
    eventually(lambda: not (tmp_path / "scratch").exists())
    assert ask(second, "main.close() and provider.on_disk()") == "[]"


def test_another_process_of_the_same_host_cleans_up_after_a_killed_holder(place, guest, tmp_path):
    other = guest(place.url, "")
    assert other.host == cleanup.this_host()
    ask(other, "cleanup.make_directory(engine, 'builds', 'job', folder / 'scratch')")
    ask(other, "main.open('a').open")
    kill(other)
    with opened(place.url) as engine:
        Session(engine, "main").close()
        eventually(lambda: not (tmp_path / "scratch").exists())
        assert not list((tmp_path / "runs").iterdir())


def test_a_silent_host_keeps_its_leases_until_an_engine_with_its_id_opens(place, guest, tmp_path):
    other = guest(place.url, "north")
    ask(other, "cleanup.make_directory(engine, 'builds', 'job', folder / 'scratch')")
    ask(other, "cleanup.make_directory(engine, 'jobs', 'job', folder / 'work')")
    ask(other, "main.open('a').open")
    kill(other)
    with opened(place.url) as engine:
        look_for_the_dead(engine, tmp_path)
        assert [it.releasing for it in leases(engine, "jobs")] == [False]
        provider = Scripted(tmp_path / "runs")
        main = Session(engine, "main", provider)
        assert failing(Refused, main.close).code == "session_in_use"
        error = failing(cleanup.CleanupIncomplete, cleanup.release, engine, "builds", timeout=0.1)
        assert "on host north" in str(error) and (tmp_path / "scratch").exists()

        heir = guest(place.url, "north")
        eventually(lambda: not leases(engine, "builds") and not leases(engine, "jobs"))
        ask(heir, "main.close()")
        assert main.status() == Status()
        assert not (tmp_path / "scratch").exists() and provider.on_disk() == []
        assert main.open("b").open
        main.close()


def test_a_malformed_host_id_is_refused_before_anything_is_created(tmp_path):
    code = PRELUDE + "open_engine(sys.argv[1], []).__enter__()"
    ended = subprocess.run(
        [sys.executable, "-c", code, tmp_path / "data"],
        env={**ENVIRONMENT, "DURAFOLD_HOST_ID": "a@b"},
        capture_output=True,
        text=True,
    )
    assert "DURAFOLD_HOST_ID can't be 'a@b'" in ended.stderr
    assert not (tmp_path / "data").exists()


def run(location, *arguments, status=0):
    said = invoke(arguments[0], "--data-dir", location, *arguments[1:], status=status)
    assert PASSWORD not in said.out + said.err
    return said


def await_silence(place, host):
    """Sooner than the next poll of `doctor` would tell, which reads the whole log."""
    sql = "SELECT 1 FROM {}.engines WHERE host = %s AND seen + lease > clock_timestamp()"
    eventually(lambda: not place.sql(sql, [host]))
    return eventually(lambda: [it for it in listed(place) if it["host"] == host])[0]


def doctor(place, *options):
    """A host that has just stopped may hold up an effect too, which sets the exit status."""
    return run(place.url, "doctor", *options, status=mock.ANY)


def listed(place):
    return doctor(place, "--json").json["hosts"]


def hold_there(engine, host, scope, *resources, lease="job"):
    """As a process of a host that the log has never heard from."""
    directory = cleanup.Resource("directory", f"/{scope}", "1:2", host)
    hold = cleanup.Hold(lease, (*resources, directory), f"1@1@boot@{host}")
    engine.send(cleanup.machine, scope, hold)


@pytest.mark.thorough
def test_doctor_lists_what_a_killed_host_held_and_reclaim_releases_it(place, guest, sim, tmp_path):
    boat, box_id = box.Boat(KEY, sim.base_url), sim.add_box("by hand", api_key=KEY)
    machines, handlers = box.MACHINES + session.MACHINES, box.handlers(boat) + session.HANDLERS
    north, south = guest(place.at(lease=1), "north"), guest(place.at(lease=60), "south")
    with open_engine(place.url, machines, handlers=handlers) as engine:
        leased = box.Boxes(engine, boat).resource(box_id)
        ask(north, f"cleanup.hold(engine, 'builds', 'job', cleanup.{leased!r})")
        ask(north, "cleanup.make_directory(engine, 'builds', 'job', folder / 'scratch')")
        ask(north, "cleanup.spawn(engine, 'trees', 'job', ['true']).wait()")
        ask(north, "cleanup.make_directory(engine, 'kept', 'job', folder / 'kept', outlive=True)")
        ask(north, "main.open('a').open")
        ask(south, "cleanup.make_directory(engine, 'builds', 'south', folder / 'south')")
        kill(north)
        failing(cleanup.CleanupIncomplete, cleanup.release, engine, "trees", timeout=0.01)

        found = await_silence(place, "north")
        assert [it["host"] for it in listed(place)] == ["north"] and found["silent_seconds"] >= 1
        assert [it["name"] for it in found["sessions"]] == ["main"]
        assert {
            it["scope"]: ([r["kind"] for r in it["on_host"] + it["others"]], it["blocks_scope"])
            for it in found["leases"]
        } == {
            "builds": (["directory", "box"], False),
            "kept": (["directory"], False),
            "session/main": (["client", "directory", "documents"], False),
            "trees": (["process_tree"], True),
        }
        text = doctor(place).out
        assert "north has been silent for" in text and "holds session 'main' and 4 leases" in text
        assert "box: 1" in text and "blocks scope 'trees'" in text and found["command"] in text
        assert shlex.split(found["command"])[:4] == ["durafold", "reclaim", "north", "--data-dir"]
        assert box_id in sim.boxes()

        said = run(place.url, "reclaim", "north").out
        assert "session main: closed" in said and f"is to release box {box_id}" in said
        assert f"wrote off directory {tmp_path / 'scratch'}" in said
        assert said.endswith("reclaimed 1 session and 4 leases from north\n")
        eventually(lambda: [it.name for it in leases(engine, "builds")] == ["south"])
        assert not sim.boxes() and listed(place) == []
        assert not any(leases(engine, it) for it in ("kept", "trees", "session/main"))
        assert (tmp_path / "scratch").exists(), "a path means nothing on another host"
        assert session.MACHINES[0].final(engine.state(session.MACHINES[0], "main"))

        seq = engine.seq
        assert run(place.url, "reclaim", "north").out == "north holds nothing\n"
        main = Session(engine, "main", Scripted(tmp_path / "runs"))
        assert main.status() == Status() and engine.seq == seq
        assert main.open("b").open
        cleanup.make_directory(engine, "trees", "job", tmp_path / "new")
        main.close()


def test_a_host_that_is_heard_from_is_not_listed_and_is_reclaimed_only_by_force(place, guest):
    other = guest(place.at(lease=60), "north")
    ask(other, "cleanup.make_directory(engine, 'builds', 'job', folder / 'scratch')")
    assert listed(place) == []
    assert "no silent host holds anything" in doctor(place).out
    refusal = run(place.url, "reclaim", "east", "north", "--json", status=1).json["error"]
    assert refusal["code"] == "host_present" and "north was heard from" in refusal["message"]
    [done] = run(place.url, "reclaim", "north", "--force", "--json").json["reclaimed"]
    assert [(it["scope"], it["state"]) for it in done["leases"]] == [("builds", "ended")]


@pytest.mark.thorough
def test_a_host_that_comes_back_harms_no_successor_and_closes_its_client(place, guest, tmp_path):
    north = guest(place.at(lease=1), "north")
    ask(north, "cleanup.make_directory(engine, 'builds', 'job', folder / 'scratch')")
    ask(north, "main.open('a').open")
    north.send_signal(signal.SIGSTOP)
    await_silence(place, "north")
    run(place.url, "reclaim", "north")
    with opened(place.url) as engine:
        main = Session(engine, "main", Scripted(tmp_path / "mine"))
        main.open("b")
        cleanup.make_directory(engine, "builds", "job", tmp_path / "new")
        north.send_signal(signal.SIGCONT)
        taken = "lambda it: it.run.target == 'b'"
        ask(north, f"engine.wait(session.MACHINES[0], 'main', {taken}).run.id")
        for call, code in [
            ("main.execute, 'x'", "session_in_use"),
            ("main.close", "session_in_use"),
            ("cleanup.make_directory, engine, 'builds', 'job', folder / 'more'", "lease_conflict"),
        ]:
            assert ask(north, f"failing(Refused, {call}).code") == code
        assert ask(north, "provider.calls") == "['start a', 'close a']"
        assert main.execute("x") == "client of b: x" and (tmp_path / "new").exists()
        main.close()
        assert ask(north, "main.open('c').open, main.close().retained") == "(True, ())"


def test_what_a_host_takes_after_it_was_looked_at_is_left_alone(place, monkeypatch):
    from durafold_projections.cli import reclaim

    with open_engine(place.url, cleanup.MACHINES) as engine:

        def come_back(source, hosts):
            engine.send(cleanup.machine, "builds", cleanup.Disown("job"))
            engine.send(cleanup.machine, "builds", cleanup.Hold("job", (new,), "2@2@boot@north"))

        new = cleanup.Resource("directory", "/builds", "1:3", "north")
        hold_there(engine, "north", "builds")
        monkeypatch.setattr(reclaim, "_require_silence", come_back)
        assert "0 sessions and 0 leases" in run(place.url, "reclaim", "north").out
        [lease] = engine.send(cleanup.machine, "builds", cleanup.RequireClear()).state.leases
        assert (lease.resources, lease.releasing) == ((new,), False)


KILLED = """
    import signal
    from durafold.runtime.front_ends.engine import Engine
    from durafold_projections.cli.main import main
    send_all = Engine.send_all
    async def mortal(*arguments, **options):
        await send_all(*arguments, **options)
        os.kill(os.getpid(), signal.SIGKILL)
    Engine.send_all = mortal
    import psycopg, durafold_projections.cli.reclaim
    for _ in sys.stdin:
        if not (child := os.fork()):
            sys.stdout = sys.stderr
            main()
        say(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


@pytest.mark.thorough
def test_a_reclaim_that_is_killed_after_any_commit_is_finished_by_the_next(place, guest):
    north = guest(place.at(lease=1), "north")
    ask(north, "cleanup.make_directory(engine, 'builds', 'job', folder / 'scratch')")
    ask(north, "main.open('a').open")
    kill(north)
    await_silence(place, "north")
    left = []
    with program(KILLED, "reclaim", "north", "--data-dir", place.url) as command:
        for _ in range(4):
            status = int(ask(command, "again"))
            left += [(status, [(len(it["sessions"]), len(it["leases"])) for it in listed(place)])]
    assert left == [(-9, [(0, 2)]), (-9, [(0, 1)]), (-9, []), (0, [])]
    with opened(place.url) as engine:
        assert Session(engine, "main").status() == Status()


def test_a_lease_that_has_no_holder_there_loses_only_what_is_on_that_host(place):
    table, there = cleanup.Resource("table", "t"), cleanup.Resource("directory", "/d", "1", "-a")
    with open_engine(place.url, cleanup.MACHINES) as engine:
        engine.send(cleanup.machine, "s", cleanup.Hold("job", (table, there)))
        engine.compact()
    [found] = listed(place)
    assert found["silent_seconds"] is None and found["command"].endswith(" -- -a")
    assert "-a has not been heard from" in run(place.url, "doctor").out
    said = run(place.url, "reclaim", "--", "-a").out
    assert "lease job of s: wrote off directory /d; it still holds table t" in said
    assert listed(place) == []


def test_the_silence_of_a_host_is_known_after_its_engines_are_forgotten(place):
    with open_engine(place.url, cleanup.MACHINES) as engine:
        for number in range(5):
            hold_there(engine, "north", f"scope\x1b{number}")
    place.sql("UPDATE {}.engines SET host = 'north', seen = seen - interval '50 hours'")
    with open_engine(place.url, cleanup.MACHINES):
        assert place.sql("SELECT count(*) FROM {}.engines WHERE host = 'north'") == [(0,)]
        text = run(place.url, "doctor").out
    assert "north has been silent for 2d2h, and holds 5 leases" in text and "and 2 more" in text
    assert "\x1b" not in text + run(place.url, "reclaim", "north").out


def test_this_host_is_told_to_release_its_own(place):
    with open_engine(place.url, cleanup.MACHINES) as engine:
        hold_there(engine, cleanup.this_host(), "builds")
    assert listed(place) == [], "an engine that has just closed may be about to start again"
    place.sql("DELETE FROM {}.engines")
    assert "It is this host" in run(place.url, "doctor").out
    assert "is this host" in run(place.url, "reclaim", cleanup.this_host(), status=1).err


def test_reclaim_refuses_a_folder_a_malformed_id_and_a_missing_log(place, tmp_path):
    assert "is for a log in PostgreSQL" in run(tmp_path, "reclaim", "north", status=2).err
    assert "no host's id" in run(place.url, "reclaim", place.url, status=2).err
    assert "there is no durafold log" in run(place.url, "reclaim", "north", status=1).err
    assert listed(place) == [] and place.sql("SELECT to_regnamespace('{}')") == [(None,)]


RELEASED = """
import os, signal, sys
from durafold import cleanup
from durafold.blocking import open_engine
with open_engine(sys.argv[1], cleanup.MACHINES, handlers=cleanup.HANDLERS) as engine:
    cleanup.make_directory(engine, "builds", "job", sys.argv[2])
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.thorough
def test_what_a_host_of_the_last_release_held_needs_force(place, last_release, tmp_path):
    argv = [*last_release.python(RELEASED), place.url, tmp_path / "scratch"]
    assert subprocess.run(argv, env={**ENVIRONMENT, "DURAFOLD_HOST_ID": "north"}).returncode == -9
    assert "does not record when a host is heard from" in doctor(place).out
    assert "schema is of version 1" in run(place.url, "reclaim", "north", status=1).err
    assert place.sql("SELECT version FROM {}.log") == [(1,)]
    assert "1 lease from north" in run(place.url, "reclaim", "north", "--force").out
    assert "no silent host holds anything" in doctor(place).out


def test_hosts_are_listed_and_reclaimed_through_a_pooler(place, pooler):
    with open_engine(url := place.at(pooler), cleanup.MACHINES) as engine:
        hold_there(engine, "north", "builds")
    assert "north has not been heard from" in run(url, "doctor").out
    assert "1 lease from north" in run(url, "reclaim", "north").out
