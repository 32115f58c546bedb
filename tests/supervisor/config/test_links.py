"""The data folder of a config that is reached through a link."""

import os
import re
import subprocess

import pytest

from durafold.supervisor import presence
from durafold.supervisor.config import loading
from durafold.supervisor.config.file import ConfigError, find_data_dir

CONFIG = '[process.clock]\ncommand = "sleep 600"\n'


class Tree:
    def __init__(self, root):
        self.root = root
        self.locks = []

    def write(self, *folders, text=CONFIG):
        for folder in folders:
            (self.root / folder).mkdir(parents=True, exist_ok=True)
            (self.root / folder / "durafold.toml").write_text(text)

    def point(self, link, target):
        (self.root / link).parent.mkdir(exist_ok=True)
        (self.root / link).unlink(missing_ok=True)
        (self.root / link).symlink_to(self.root / target)

    def run_in(self, data_dir):
        (self.root / data_dir).mkdir(exist_ok=True)
        self.locks.append(presence.take(str(self.root / data_dir), "owner"))

    def data_of(self, folder):
        file = str(self.root / folder / "durafold.toml")
        assert loading.load(file).data_dir == find_data_dir(file)
        return os.path.relpath(find_data_dir(file), self.root)


@pytest.fixture
def tree(tmp_path, monkeypatch):
    (root := tmp_path / "srv").mkdir()
    monkeypatch.chdir(root)
    tree = Tree(root)
    tree.write("releases/1", "releases/2")
    tree.point("current", "releases/1")
    yield tree
    for lock in tree.locks:
        os.close(lock)


def test_the_data_folder_is_beside_the_link_wherever_that_leads(tree):
    assert tree.data_of("current") == ".durafold-current"
    tree.run_in(".durafold-current")
    tree.point("current", "releases/2")
    assert tree.data_of("current") == tree.data_of("releases/2") == ".durafold-current"


def test_the_link_that_the_shell_went_through_counts(tree, monkeypatch):
    monkeypatch.chdir("current")
    monkeypatch.setenv("PWD", str(tree.root / "current"))
    assert find_data_dir(None) == str(tree.root / ".durafold-current")


def test_a_release_that_the_link_does_not_lead_to_starts_no_second_supervisor(tree):
    tree.run_in(".durafold-current")
    with pytest.raises(ConfigError, match=f"use -c {tree.root}/current/durafold.toml"):
        tree.data_of("releases/2")


def test_each_config_and_data_dir_inside_a_release_has_its_own(tree):
    tree.write("releases/1/ops")
    tree.write("releases/1", text=f'data_dir = "var/state"\n{CONFIG}')
    assert tree.data_of("current/ops") == ".durafold-current+ops%2F.durafold"
    assert tree.data_of("current") == ".durafold-current+var%2Fstate"


@pytest.mark.parametrize("path", ["../../state", "ROOT/state"])
def test_a_data_dir_outside_the_release_is_left_where_it_is(tree, path):
    tree.write("releases/1", text=f'data_dir = "{path.replace("ROOT", str(tree.root))}"')
    assert tree.data_of("current") == "state"


def test_a_data_folder_that_is_in_the_release_already_is_used(tree):
    (tree.root / "releases/1/.durafold").mkdir()
    assert tree.data_of("current") == "releases/1/.durafold"


def test_a_link_to_a_folder_that_was_moved_changes_nothing(tree):
    tree.write("disk/shop")
    tree.point("shop", "disk/shop")
    tree.point("www/site", "disk/shop")
    assert tree.data_of("shop") == tree.data_of("www/site") == "disk/shop/.durafold"


@pytest.mark.parametrize("copied", [False, True], ids=["fresh", "with a copy of the data"])
@pytest.mark.parametrize(
    ("link", "inside"), [("current", ""), ("www/html", ""), ("app", "/app")], ids=str
)
def test_a_supervisor_in_the_former_release_is_named_with_the_way_to_it(tree, link, inside, copied):
    (tree.root / "current").unlink()
    tree.write(f"releases/1{inside}", f"releases/2{inside}")
    tree.run_in(running := f"releases/1{inside}/.durafold")
    tree.point(link, f"releases/2{inside}")
    if copied:
        (tree.root / f"releases/2{inside}/.durafold").mkdir()
    with pytest.raises(ConfigError, match=f"is running in {tree.root / running}") as raised:
        tree.data_of(link)
    subprocess.run(re.search("`(ln .*?)`", str(raised.value))[1], shell=True, check=True)
    assert os.path.realpath(tree.data_of(link)) == str(tree.root / running)


def test_a_link_to_the_previous_release_does_not_hide_its_supervisor(tree):
    tree.run_in("releases/1/.durafold")
    tree.point("previous", "releases/1")
    tree.point("current", "releases/2")
    with pytest.raises(ConfigError, match="a supervisor is running in") as raised:
        tree.data_of("current")
    subprocess.run(re.search("`(mkdir .*?)`", str(raised.value))[1], shell=True, check=True)
    assert tree.data_of("current") == ".durafold-current"


def test_another_application_next_door_is_no_obstacle(tree):
    tree.write("releases/2", text='[process.mail]\ncommand = "sleep 600"\n')
    tree.run_in("releases/2/.durafold")
    assert tree.data_of("current") == ".durafold-current"


def test_two_links_into_the_same_releases_have_a_supervisor_each(tree):
    tree.run_in(".durafold-current")
    for release in ("releases/2", "releases/1"):
        tree.point("staging", release)
        assert tree.data_of("staging") == ".durafold-staging"
        (tree.root / ".durafold-staging").mkdir(exist_ok=True)


def test_a_link_named_current_counts_even_if_the_path_does_not_show_it(tree):
    assert tree.data_of("releases/1") == ".durafold-current"


def test_a_link_that_was_not_used_leaves_neighbouring_projects_alone(tree):
    tree.write("a", "b")
    tree.point("latest", "b")
    tree.run_in("a/.durafold")
    assert tree.data_of("b") == "b/.durafold"
