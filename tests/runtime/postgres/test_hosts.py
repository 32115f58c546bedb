"""Leases and sessions on a log that engines of several hosts, or containers, have open."""

import contextlib
import functools
import subprocess
import sys
import textwrap

import pytest

from durafold import Refused, cleanup, session
from durafold.blocking import open_engine
from durafold.session import Session, Status
from tests.machines.session.support import Scripted, failing
from tests.support.programs import ENVIRONMENT, PRELUDE, eventually, hear, started, tell

CONTAINER = ["unshare", "--map-root-user", "--pid", "--fork", "--kill-child", "--mount-proc"]
GUEST = """
    from pathlib import Path
    from durafold import cleanup, session
    from tests.machines.session.support import Scripted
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
