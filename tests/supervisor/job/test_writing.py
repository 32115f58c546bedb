import asyncio
import errno
import hashlib
import itertools
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import trio

import durafold
from durafold import Refused, UsageError, aio, blocking, jobs
from durafold.jobs import Scope
from durafold.os import workspace as disk
from durafold.supervisor.job.job import MOST_FILE_BYTES
from tests.supervisor.job.site import Site, checksum, job, refused
from tests.support.programs import contents, eventually, program


def around(monkeypatch, step, before=lambda: None, after=lambda: None):
    real = getattr(disk, step)

    def wrapped(*arguments):
        before()
        result = real(*arguments)
        after()
        return result

    monkeypatch.setattr(disk, step, wrapped)


def test_writes_are_versioned_from_one_for_each_file(site):
    first = site.write("etc/app.ini", "one")
    assert (first.id, first.state, first.version, first.size) == ("job-1", "done", 1, 3)
    assert first.checksum == checksum(b"one")
    assert site.write("./etc//app.ini", "two").version == 2
    assert site.jobs.run(job("config.write", "etc/app.ini", content="")).version == 3
    assert site.write("other", "x").version == 1
    assert (site.folder / "etc/app.ini").read_bytes() == b""
    assert site.is_at_rest()


def test_each_server_and_workspace_has_a_folder_of_its_own(site):
    for scope in (Scope("a", "b"), Scope("a", "c"), Scope("b", "b")):
        assert site.write("f", scope.server + scope.workspace, scope=scope).version == 1
    assert [(site.root / it / "f").read_text() for it in ("a/b", "a/c", "b/b")] == [
        "ab",
        "ac",
        "bb",
    ]


def test_a_job_may_name_only_a_server_root_that_is_allowed(site):
    site.write("motd", "hello", scope=Scope(server_root="games"))
    assert (site.games / "motd").read_text() == "hello"
    with refused("scope_not_allowed"):
        site.read("motd", scope=Scope(server_root="other"))
    with refused("bad_scope"):
        site.read("motd", scope=Scope(server_root=str(site.games)))
    site.games.rename(site.top / "moved")
    with refused("scope_unavailable"):
        site.write("motd", "hello", scope=Scope(server_root="games"))


def test_a_stale_version_or_checksum_conflicts_and_changes_nothing(site):
    with refused("file_version_conflict"):
        site.write("f", "x", expected_checksum=checksum(b""))
    one = site.write("f", "one", expected_version=0)
    site.write("f", "two", expected_version=1, expected_checksum=one.checksum)
    for stale in (
        {"expected_version": 0},
        {"expected_version": 1},
        {"expected_version": 3},
        {"expected_checksum": one.checksum},
        {"expected_version": 2, "expected_checksum": one.checksum},
    ):
        with refused("file_version_conflict"):
            site.write("f", "three", **stale)
    found = site.read("f")
    assert (found.content, found.version) == ("two", 2)
    assert site.on_disk() == {"s1", "s1/w1", "s1/w1/f"}
    assert site.is_at_rest()


def test_the_checksum_notices_an_edit_that_no_job_made(site):
    one = site.write("f", "one")
    (site.folder / "f").write_text("by hand")
    with refused("file_version_conflict"):
        site.write("f", "two", expected_version=1, expected_checksum=one.checksum)
    found = site.read("f")
    assert (found.content, found.version, found.checksum) == ("by hand", 1, checksum(b"by hand"))
    assert site.write("f", "two", expected_checksum=found.checksum).version == 2


def test_an_edit_after_the_comparison_fails_the_write_and_its_repeat(site, monkeypatch):
    one = site.write("f", "one")

    def edit():
        (site.folder / "new").write_text("by hand")
        (site.folder / "new").rename(site.folder / "f")

    with monkeypatch.context() as patch, refused("file_version_conflict"):
        around(patch, "rename_draft", before=edit)
        site.write("f", "two", expected_checksum=one.checksum, command_id="c")
    assert site.read("f").content == "by hand"
    assert site.write("f", "three").version == 2
    with refused("file_version_conflict"):
        site.write("f", "two", expected_checksum=one.checksum, command_id="c")
    eventually(site.is_at_rest)
    assert site.on_disk() == {"s1", "s1/w1", "s1/w1/f"}


@pytest.mark.parametrize("guard", ["expected_version", "expected_checksum"])
def test_of_racing_writers_on_two_engines_exactly_one_wins(site, guard):
    one = site.write("f", "one")
    expected = {guard: one.version if guard == "expected_version" else one.checksum}

    def write(number):
        try:
            runners[number % 2].run(job("files.write", "f", content=str(number), **expected))
        except Refused as refusal:
            return refusal.code
        return str(number)

    with (
        blocking.open_engine(site.top / "data", jobs.MACHINES, handlers=jobs.HANDLERS) as second,
        ThreadPoolExecutor(6) as pool,
    ):
        runners = [site.jobs, jobs.Jobs(second, site.root)]
        winner, *losers = sorted(pool.map(write, range(6)))
    assert losers == ["file_version_conflict"] * 5
    assert (site.read("f").content, site.read("f").version) == (winner, 2)
    assert site.on_disk() == {"s1", "s1/w1", "s1/w1/f"}


def test_a_reader_among_writers_gets_whole_content_with_its_own_version(site):
    site.write("f", "first")
    with ThreadPoolExecutor(4) as pool:
        writes = [pool.submit(site.write, "f", str(n) * 5000) for n in range(12)]
        reads = [site.read("f")]
        while not all(it.done() for it in writes):
            reads.append(site.read("f"))
    written = {it.result().version: it.result().checksum for it in writes}
    assert sorted(written) == list(range(2, 14))
    assert all(it.checksum == written.get(it.version, checksum(b"first")) for it in reads)


def test_the_id_is_only_a_label_and_reads_are_always_fresh(site):
    for number in (1, 2):
        assert site.write("f", str(number), id="same").version == number
        assert site.read("f", id="same", command_id="same").content == str(number)
        site.plant(f"new{number}")
        assert len(site.paths(id="same", command_id="same")) == number + 1


def test_a_command_id_gives_the_first_result_again_after_a_restart(tmp_path):
    site = Site(tmp_path)
    with site.opened():
        first = site.write("f", "one", command_id="c", expected_version=0)
        site.write("f", "two")
    with site.opened():
        again = site.write("f", "one", command_id="c", expected_version=0, id="other", timeout=0)
        assert (first.duplicate, again.duplicate, again.id) == (False, True, "other")
        assert (again.version, again.checksum) == (1, first.checksum)
        with refused("command_id_reused"):
            site.write("f", "something else", command_id="c")
        assert (site.read("f").content, site.read("f").version) == ("two", 2)


def test_a_write_that_times_out_changes_nothing_and_leaves_its_command_id_free(site):
    with refused("file_cancelled"):
        site.write("a/f", "one", timeout=0, command_id="c")
    assert site.on_disk() == set()
    assert site.write("a/f", "one", command_id="c").duplicate is False


@pytest.mark.parametrize("target", ["f", "new/folder/f"])
def test_a_write_that_is_cancelled_after_its_draft_changes_nothing(site, monkeypatch, target):
    site.write("f", "one")
    found = []
    around(monkeypatch, "write_draft", after=lambda: found.append(site.jobs.cancel("doomed")))
    with refused("file_cancelled"):
        site.write(target, "two", id="doomed")
    assert found == [1]
    assert (site.read("f").content, site.read("f").version) == ("one", 1)
    assert site.on_disk() == {"s1", "s1/w1", "s1/w1/f"}
    assert site.is_at_rest()


def test_a_cancel_that_comes_too_late_leaves_the_write_to_succeed(site, monkeypatch):
    around(monkeypatch, "rename_draft", before=lambda: site.jobs.cancel("late"))
    assert site.write("f", "one", id="late").version == 1
    assert site.jobs.cancel("late") == 0


async def test_a_cancelled_trio_task_leaves_no_draft(tmp_path, monkeypatch):
    site = Site(tmp_path)
    async with durafold.open_engine(tmp_path / "d", jobs.MACHINES, handlers=jobs.HANDLERS) as it:
        runner = jobs.Jobs(it, site.root)
        await runner.run(job("files.write", "f", content="one"))
        with trio.CancelScope() as scope:
            around(
                monkeypatch, "write_draft", after=lambda: trio.from_thread.run_sync(scope.cancel)
            )
            await runner.run(job("files.write", "f", content="two"))
        assert scope.cancelled_caught
        assert (await runner.run(job("files.read", "f"))).content == "one"
    assert site.on_disk() == {"s1", "s1/w1", "s1/w1/f"}


def test_jobs_are_awaited_with_an_asyncio_engine(tmp_path):
    async def main():
        async with aio.open_engine(tmp_path / "d", jobs.MACHINES, handlers=jobs.HANDLERS) as it:
            runner = jobs.Jobs(it, tmp_path / "w")
            writes = (runner.run(job("files.write", "f", data=b"\xff")) for _ in range(3))
            versions = sorted(result.version for result in await asyncio.gather(*writes))
            return versions, (await runner.run(job("files.read", "f"))).data

    assert asyncio.run(main()) == ([1, 2, 3], b"\xff")


def test_a_full_disk_fails_the_write_and_leaves_the_old_file(site, monkeypatch):
    def fill():
        raise OSError(errno.ENOSPC, "full", str(site.folder))

    site.write("f", "one")
    around(monkeypatch, "write_draft", after=fill)
    with refused("disk_full") as caught:
        site.write("f", "two")
    assert str(site.top) not in str(caught.value)
    assert (site.read("f").content, site.on_disk()) == ("one", {"s1", "s1/w1", "s1/w1/f"})


def test_a_draft_that_leaves_no_room_for_the_log_is_removed(site, monkeypatch):
    send_all = durafold.Engine.send_all

    async def unless_full(engine, sends, **options):
        if list(site.root.glob(".durafold-????????*")):
            raise durafold.DiskFull("the disk is full")
        return await send_all(engine, sends, **options)

    monkeypatch.setattr(durafold.Engine, "send_all", unless_full)
    with pytest.raises(durafold.DiskFull):
        site.write("f", "one")
    assert site.on_disk() == set()
    assert site.is_at_rest()


def test_a_rename_that_could_not_be_confirmed_at_once_counts_as_written(site, monkeypatch):
    def failing_on(call, number):
        calls = itertools.count(1)

        def fail():
            if next(calls) == call:
                raise OSError(number, os.strerror(number))

        return fail

    around(monkeypatch, "sync_rename", before=failing_on(1, errno.EIO))
    around(monkeypatch, "rename_draft", before=failing_on(2, errno.EMFILE))
    assert site.write("f", "one").version == 1
    assert site.read("f").content == "one"


DYING_WRITER = """
import signal
from durafold import jobs
from durafold.os import workspace as disk
top, step, when = sys.argv[1:]
real = getattr(disk, step)
def die(*arguments):
    if when == "after":
        real(*arguments)
    os.kill(os.getpid(), signal.SIGKILL)
setattr(disk, step, die)
with open_engine(top + "/data", jobs.MACHINES, handlers=jobs.HANDLERS) as engine:
    write = jobs.Job("j", jobs.Scope("s1", "w1"), "files.write", "f", "c", content="two")
    jobs.Jobs(engine, top + "/workspaces").run(write)
"""


@pytest.mark.parametrize(
    ("step", "when", "survivor"),
    [
        ("write_draft", "before", ("one", 1)),
        ("write_draft", "after", ("one", 1)),
        ("rename_draft", "before", ("two", 2)),
        ("rename_draft", "after", ("two", 2)),
    ],
)
def test_a_writer_that_is_killed_in_mid_write_converges(tmp_path, step, when, survivor):
    site = Site(tmp_path)
    with site.opened():
        site.write("f", "one")
    with program(DYING_WRITER, tmp_path, step, when) as writer:
        assert writer.wait() == -9
    assert (site.folder / "f").read_text() in ("one", "two")
    with site.opened():
        found = site.read("f")
        assert (found.content, found.version) == survivor
        eventually(site.is_at_rest)
        assert site.on_disk() == {"s1", "s1/w1", "s1/w1/f"}
        again = site.write("f", "two", command_id="c")
        assert (again.version, again.duplicate) == (2, survivor[0] == "two")


def test_a_file_keeps_its_mode_and_a_new_config_is_private(site):
    def mode(name):
        return (site.folder / name).stat().st_mode & 0o7777

    site.jobs.run(job("config.write", "secrets", content="x"))
    site.write("secrets", "y")
    assert mode("secrets") == 0o600
    site.write("run", "x", executable=True)
    assert os.access(site.folder / "run", os.X_OK)
    (site.folder / "run").chmod(0o4750)
    site.write("run", "y")
    assert mode("run") == 0o750
    site.write("run", "z", executable=False)
    assert mode("run") == 0o640


def test_the_log_holds_neither_content_nor_anything_to_test_a_guess_against(site):
    secret = b"hunter2-canary"
    site.write("f", secret.decode())
    site.write("f", secret.decode(), expected_checksum=checksum(secret))
    log = b"".join(contents(site.top / "data").values())
    key = (site.root / ".durafold-key").read_bytes()
    for telltale in (secret, hashlib.sha256(secret).hexdigest().encode(), key, key.hex().encode()):
        assert telltale not in log
    records = site.engine.subscribe(machine=jobs.MACHINES[0])
    first, _, second = (next(records).event for _ in range(3))
    assert first.draft.digest != second.draft.digest


def test_sizes_are_bounded(site):
    assert site.jobs.run(job("files.write", "f", data=bytes(MOST_FILE_BYTES))).version == 1
    assert site.read("f").size == MOST_FILE_BYTES
    with refused("file_write_too_large"):
        site.write("f", "é" * (MOST_FILE_BYTES // 2 + 1))
    os.truncate(site.folder / "f", 1 << 36)
    with refused("file_read_too_large"):
        site.read("f")
    site.write("f", "abc")
    assert site.read("f", max_bytes=3).content == "abc"
    with refused("file_read_too_large"):
        site.read("f", max_bytes=2)


def test_a_root_whose_name_is_not_utf_8_works(site):
    root = site.top / os.fsdecode(b"caf\xe9 100%41")
    jobs.Jobs(site.engine, root).run(job("files.write", "ü", content="x"))
    assert (root / "s1/w1/ü").read_text() == "x"


def test_the_library_says_what_it_lacks(site):
    assert site.jobs.capabilities() == {
        "capabilities": ["config.write", "files.read", "files.write", "files.list"],
        "server_roots": ["games"],
    }
    with refused("unsupported_capability"):
        site.jobs.run(job("process.start", "run.json"))
    with pytest.raises(UsageError, match="overlaps"):
        jobs.Jobs(site.engine, site.root, server_roots={"all": site.top})
    with (
        blocking.open_engine(site.top / "bare", jobs.MACHINES) as bare,
        pytest.raises(UsageError, match="HANDLERS"),
    ):
        jobs.Jobs(bare, site.root)
