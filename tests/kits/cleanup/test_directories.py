import os
import shutil
import stat
import subprocess
import sys

import pytest

from durafold import Refused, cleanup
from durafold.os import directories
from tests.kits.cleanup.support import opened
from tests.support.programs import hear, program


@pytest.fixture
def engine(tmp_path):
    with opened(tmp_path) as engine:
        yield engine


@pytest.fixture
def scratch(engine, tmp_path):
    cleanup.make_directory(engine, "scope", "job", tmp_path / "scratch")
    return tmp_path / "scratch"


@pytest.fixture
def precious(tmp_path):
    (tmp_path / "precious").mkdir()
    (tmp_path / "precious" / "file").write_text("mine")
    yield tmp_path / "precious"
    assert (tmp_path / "precious" / "file").read_text() == "mine"


def test_a_directory_is_recorded_before_it_is_created(engine, tmp_path, monkeypatch):
    recorded, mkdir = [], os.mkdir

    def watched(path, mode):
        recorded.extend(engine.state(cleanup.machine, "scope").leases[0].resources)
        mkdir(path, mode)

    monkeypatch.setattr(os, "mkdir", watched)
    made = cleanup.make_directory(engine, "scope", "job", tmp_path / "scratch")
    path = str(tmp_path / "scratch")
    assert recorded == [cleanup.Resource("directory", path, host=cleanup.this_host())]
    assert engine.state(cleanup.machine, "scope").leases[0].resources == (made,)
    assert stat.S_IMODE(os.stat(made.name).st_mode) == 0o700


def test_a_directory_is_removed_with_all_that_is_in_it(engine, scratch):
    (scratch / "a" / "b").mkdir(parents=True)
    (scratch / "a" / "b" / "file").touch()
    (scratch / "a" / "\udcff\n").touch()
    (scratch / "empty").mkdir()
    os.mkfifo(scratch / "fifo")
    cleanup.release(engine, "scope")
    assert not scratch.exists()


def test_symlinks_in_a_directory_are_not_followed(engine, scratch, precious):
    (scratch / "deep").mkdir()
    for link in ("link", "deep/link"):
        (scratch / link).symlink_to(precious)
    (scratch / "dangling").symlink_to("nowhere")
    cleanup.release(engine, "scope")
    assert not scratch.exists()


def test_a_symlink_that_took_its_place_is_left_alone(engine, scratch, precious):
    scratch.rmdir()
    scratch.symlink_to(precious)
    cleanup.release(engine, "scope")
    assert scratch.is_symlink()


@pytest.mark.parametrize("filled", [False, True])
def test_a_directory_that_took_its_place_is_left_alone(engine, scratch, filled):
    scratch.rmdir()
    scratch.mkdir()  # On ext4, with the same inode number.
    if filled:
        (scratch / "file").touch()
    cleanup.release(engine, "scope")
    assert os.listdir(scratch) == ["file"] * filled


def test_a_parent_that_became_a_symlink_leads_to_no_removal(engine, tmp_path, precious):
    (tmp_path / "parent").mkdir()
    cleanup.make_directory(engine, "scope", "job", tmp_path / "parent" / "precious")
    shutil.rmtree(tmp_path / "parent")
    (tmp_path / "parent").symlink_to(tmp_path)
    cleanup.release(engine, "scope")
    assert precious.is_dir()


def test_a_directory_that_is_gone_counts_as_released(engine, tmp_path):
    (tmp_path / "parent").mkdir()
    for path in ("parent/inner", "outer"):
        cleanup.make_directory(engine, "scope", "job", tmp_path / path)
    shutil.rmtree(tmp_path / "parent")
    (tmp_path / "outer").rmdir()
    cleanup.release(engine, "scope")
    assert engine.state(cleanup.machine, "scope").leases == ()


def test_without_an_identity_only_an_empty_directory_is_removed(engine, tmp_path, precious):
    (tmp_path / "empty").mkdir()
    (tmp_path / "link").symlink_to(precious)
    paths = [precious, tmp_path / "empty", tmp_path / "link", tmp_path / "absent"]
    unidentified = tuple(cleanup.Resource("directory", str(it)) for it in paths)
    engine.send(cleanup.machine, "scope", cleanup.Hold("job", unidentified))
    cleanup.release(engine, "scope")
    assert [os.path.lexists(it) for it in paths] == [True, False, True, False]


def test_a_path_that_exists_is_never_leased(engine, precious):
    with pytest.raises(Refused) as caught:
        cleanup.make_directory(engine, "scope", "job", precious)
    assert caught.value.code == "already_exists"
    assert engine.states(cleanup.machine) == {}


def test_a_directory_that_could_not_be_created_leaves_no_lease(engine, tmp_path):
    with pytest.raises(cleanup.AcquireFailed, match="No such file or directory"):
        cleanup.make_directory(engine, "scope", "job", tmp_path / "absent" / "scratch")
    assert engine.state(cleanup.machine, "scope").leases == ()


def test_a_directory_made_while_its_lease_was_released_is_taken_back(engine, tmp_path, monkeypatch):
    mkdir = os.mkdir

    def overtaken(path, mode):
        cleanup.release(engine, "scope")
        mkdir(path, mode)

    monkeypatch.setattr(os, "mkdir", overtaken)
    with pytest.raises(Refused):
        cleanup.make_directory(engine, "scope", "job", tmp_path / "scratch")
    assert not (tmp_path / "scratch").exists()


def test_an_existing_directory_can_be_leased_but_not_through_a_symlink(engine, tmp_path, precious):
    (tmp_path / "link").symlink_to(precious)
    with pytest.raises(cleanup.AcquireFailed):
        cleanup.directory(tmp_path / "link")
    (tmp_path / "old" / "inner").mkdir(parents=True)
    cleanup.hold(engine, "scope", "job", cleanup.directory(tmp_path / "old"))
    cleanup.release(engine, "scope")
    assert not (tmp_path / "old").exists()


def test_no_tree_is_too_deep(engine, scratch):
    here = os.open(scratch, os.O_RDONLY)
    for _ in range(1050):  # Past PATH_MAX, the recursion limit and the usual 1,024 descriptors.
        os.mkdir("deep", dir_fd=here)
        here, above = os.open("deep", os.O_RDONLY, dir_fd=here), here
        os.close(above)
    os.close(here)
    cleanup.release(engine, "scope")
    assert not scratch.exists()


def test_a_subdirectory_that_is_moved_out_in_mid_removal_leads_nowhere_else(tmp_path, precious):
    inner = tmp_path / "scratch" / "inner"
    inner.mkdir(parents=True)
    (inner / "file").touch()
    looks = []

    def move_it_once_inside():
        looks.append(None)
        if len(looks) == 2:
            inner.rename(precious / "inner")
        return False

    path = str(inner.parent)
    with pytest.raises(OSError, match="was moved"):
        directories.remove(path, directories.identify(path), move_it_once_inside)
    assert (precious / "inner").is_dir()


def test_an_ordinary_user_removes_folders_without_permissions_or_is_told_why_not(tmp_path):
    code = """
        from durafold.os import directories
        os.chdir(sys.argv[1])
        if os.getuid() == 0:
            os.chown(".", 65534, 65534)
            os.setuid(65534)
        os.makedirs("parent/top/sealed/read-only")
        open("parent/top/sealed/read-only/file", "w").close()
        identity = directories.identify("parent/top")
        for path, mode in ("top/sealed/read-only", 0o500), ("top/sealed", 0), ("top", 0):
            os.chmod("parent/" + path, mode)
        os.chmod("parent", 0o500)
        try:
            directories.remove("parent/top", identity)
        except PermissionError:
            say("refused with", os.listdir("parent/top"))
        os.chmod("parent", 0o700)
        directories.remove("parent/top", identity)
        say(os.listdir("parent"))
    """
    with program(code, tmp_path) as process:
        assert (hear(process), hear(process)) == ("refused with []", "[]")


@pytest.mark.parametrize(
    "mount", ["--bind precious scratch/inner", "--bind precious scratch", "-t tmpfs none scratch"]
)
def test_a_mount_point_fails_the_removal_and_is_not_entered(tmp_path, precious, mount):
    private = ["unshare", "--mount", "--map-root-user"]
    if subprocess.run([*private, "mount", "-t", "tmpfs", "none", tmp_path]).returncode:
        pytest.skip("the kernel gives this user no mount namespace")
    (tmp_path / "scratch" / "inner").mkdir(parents=True)
    code = "import sys, durafold.os.directories as d; d.remove('./scratch', sys.argv[1])"
    identity = directories.identify(str(tmp_path / "scratch"))
    script = ["sh", "-c", f'mount {mount} && exec "$@"', "sh", sys.executable, "-c", code, identity]
    done = subprocess.run([*private, *script], cwd=tmp_path, capture_output=True, text=True)
    assert "[Errno 16]" in done.stderr
