"""Which changes to real files count."""

import os
import shutil
import time

import pytest
import trio

from durafold import AttemptFailed
from durafold.supervisor.config.values import Mistake
from durafold.supervisor.watch import config, echoes, files, watcher


@pytest.fixture
def app(tmp_path, monkeypatch):
    """The owner works in the data folder."""
    (tmp_path / "app/data").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "app/data")
    monkeypatch.setattr(watcher, "QUIET", 0.05)
    monkeypatch.setattr(watcher, "_STEP_MILLISECONDS", 10)
    monkeypatch.setattr(watcher, "_POLL_SECONDS", 0.05)
    return tmp_path / "app"


def write(app, *names, text="x"):
    for name in names:
        (app / name).parent.mkdir(parents=True, exist_ok=True)
        (app / name).write_text(text)


def placed(app, patterns, cwd=""):
    return str(app / cwd), config.placed(str(app / "durafold.toml"), str(app / cwd), patterns)


def watched(app, *patterns, cwd=""):
    survey = files.Survey(*placed(app, patterns, cwd), ".")
    return {os.path.relpath(it, app) for it in survey.files}


def test_what_editors_tools_and_the_supervisor_write_is_not_watched(app):
    write(app, "a.py", ".env", "src/[id].js", "data/x", ".git/index", "node_modules/a/b.js")
    write(app, "src/__pycache__/a.pyc", "env/pyvenv.cfg", "target/CACHEDIR.TAG", "db.sqlite3")
    write(app, ".a.py.swp", "a.py~", "4913", ".#a.py", "#a.py#", "a.py___jb_tmp___", "log/dev.log")
    (app / "src/circle").symlink_to(app)
    assert watched(app, ".") == {"a.py", ".env", "src/[id].js"}
    assert watched(app, "*.log", ".git", "src/[id].js") == {
        *("log/dev.log", ".git/index", "src/[id].js")
    }


def test_patterns_start_at_the_configs_folder_and_a_bare_one_matches_at_any_depth(app):
    write(app, "a.py", "a.js", "src/b.py", "src/b.js", "src/gen/c.py", "web/dist/d.js")
    assert watched(app, "*.py") == {"a.py", "src/b.py", "src/gen/c.py"}
    assert watched(app, "./*.py", "src/*.js", cwd="web") == {"a.py", "src/b.js"}
    assert watched(app, "src/**/*.py", "!src/gen") == {"src/b.py"}
    assert watched(app, ".", "!*.py", "!dist", cwd="src") == {"a.js", "src/b.js"}


@pytest.mark.parametrize("value", [True, [""], ["!"], ["!dist"], ["*.{js,ts}"], ["a"] * 101])
def test_a_list_that_would_watch_nothing_or_too_much_is_refused(value):
    with pytest.raises(Mistake):
        config.read(value)


def test_too_many_files_are_refused(app, monkeypatch):
    write(app, *(f"src/{n}.py" for n in range(30)))
    monkeypatch.setattr(files, "MOST_ENTRIES", 29)
    with pytest.raises(AttemptFailed, match="more than 29 files"):
        watched(app, "src")


@pytest.mark.thorough
@pytest.mark.parametrize("polling", ["", "1"])
async def test_each_way_of_changing_files_is_seen(app, nursery, monkeypatch, polling):
    monkeypatch.setenv("WATCHFILES_FORCE_POLLING", polling)
    write(app, "src/a.py", "app.ini", "../elsewhere/real")
    (app / "src/link").symlink_to("../../elsewhere/real")
    where = placed(app, ["src", "app.ini", "later/on"])
    nursery.start_soon(watcher.changed_since, float("inf"), *where)  # Another replica.
    assert len(await watcher.changed_since(0, *where)) == 3  # From before anybody watched.

    async def seen(change):
        since = time.time()
        await trio.sleep(0.03)  # The times of files are coarser than the clock.
        write(app, "src/.a.py.swp", "src/__pycache__/a.pyc", "other")
        change()
        with trio.fail_after(60):
            return {os.path.relpath(it, app) for it in await watcher.changed_since(since, *where)}

    def save_atomically():
        write(app, "draft")
        os.replace(app / "draft", app / "app.ini")

    def replace_folder():
        write(app, "new/a.py", text="new")
        os.rename(app / "src", app / "old")
        os.rename(app / "new", app / "src")

    def make_folder_anew():
        shutil.rmtree(app / "src")
        write(app, "src/a.py", text="anew")

    assert await seen(save_atomically) == await seen(save_atomically) == {"app.ini"}
    assert await seen(lambda: write(app, "../elsewhere/real", text="more")) == {"src/link"}
    assert await seen(replace_folder) == {"src/a.py", "src/link"}
    assert await seen(make_folder_anew) == {"src/a.py"}
    assert await seen(lambda: write(app, "src/a.py", text="in place")) == {"src/a.py"}
    assert await seen(lambda: write(app, "later/on/b.py")) == {"later/on/b.py"}
    assert await seen(lambda: write(app, "src/\udcff.py")) == {"src/\udcff.py"}
    assert await seen((app / "src/a.py").unlink) == {"src/a.py"}


def restart_until_it_is_its_own(known, gaps, waits_out=True):
    """The pauses, for starts after which "out" changes at those moments."""
    pauses = []
    for start, gap in enumerate(gaps, 1):
        known.begin(1000.0 * start)
        pauses.append(pause := known.pause("out", 1000.0 * start + gap))
        if pause is not None and (waits_out or not pause):
            known.note_restart("out")
    return pauses


def test_a_file_that_moves_with_each_start_is_the_processs_own_until_it_changes_much_later():
    known = echoes.Echoes()
    assert restart_until_it_is_its_own(known, [2, 2.2] * 4) == [*echoes.PAUSES, None, None]
    assert known.pause("out", 8005) is None and known.pause("other", 8005) == 0
    assert known.pause("out", 8060) == 0


def test_a_file_that_keeps_its_own_time_or_is_never_left_alone_is_not_the_processs_own():
    each_minute = [60, 60, 60, 60, 58, 60, 60, 60, 60, 58]
    assert None not in restart_until_it_is_its_own(echoes.Echoes(), each_minute)
    assert None not in restart_until_it_is_its_own(echoes.Echoes(), [1] * 20, waits_out=False)


async def test_a_process_that_writes_what_it_watches_comes_to_rest_and_still_sees_edits(
    app, monkeypatch
):
    monkeypatch.setattr(echoes, "PAUSES", (0.0, 0.05))
    monkeypatch.setattr(echoes, "ALIKE", 600)
    known, where = echoes.Echoes(), placed(app, ["."])

    async def start(*written):
        await trio.sleep(0.03)  # The times of files are coarser than the clock.
        since = time.time()
        await trio.sleep(0.03)
        write(app, *written)
        return since

    with trio.fail_after(60):
        for _ in echoes.PAUSES:
            assert await watcher.changed_since(await start("out"), *where, known) == [f"{app}/out"]
        with pytest.raises(watcher.OwnFiles):
            await watcher.changed_since(since := await start("out"), *where, known)
        write(app, "a.py")
        assert await watcher.changed_since(since, *where, known) == [f"{app}/a.py"]
