"""The config is found from a folder below it."""

import os

import pytest

from durafold.blocking import open_engine
from durafold.supervisor.config import file as config_file
from durafold.supervisor.config import loading
from tests.support.invoking import invoke

CONFIG = '[process.web]\ncommand = "sleep 600"\ncwd = "site"\n'


@pytest.fixture
def root(tmp_path, monkeypatch):
    (tmp_path / "app/src/deep").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "app/src/deep")
    return tmp_path / "app"


def test_paths_in_a_config_above_start_at_its_folder_and_those_given_start_here(root):
    (root / "durafold.toml").write_text(CONFIG)
    config = loading.load(None)
    assert config.data_dir == config_file.find_data_dir(None) == str(root / ".durafold")
    assert config.plan.services["web"].spec.cwd == str(root / "site")
    found = invoke("check", "--json", "--data-dir", "mine").json
    assert (found["data_dir"], found["processes"]) == (str(root / "src/deep/mine"), ["web"])
    assert "no config file" in invoke("check", "-c", "durafold.toml", status=2).err


def test_the_nearest_config_counts_even_if_it_is_a_procfile(root):
    (root / "durafold.toml").write_text(CONFIG)
    (root / "src/Procfile").write_text("clock: date\n")
    assert list(loading.load(None).plan.services) == ["clock"]
    assert config_file.find_data_dir(None) == str(root / "src/.durafold")


def test_a_supervisor_that_has_lost_its_config_is_not_taken_for_the_one_above(root):
    (root / "durafold.toml").write_text(CONFIG)
    (root / "src/.durafold").mkdir()
    assert config_file.find_data_dir(None) == str(root / "src/.durafold")
    assert "no config file" in invoke("check", status=2).err


def test_the_data_folder_stays_beside_a_link_from_a_folder_below_it(tmp_path, monkeypatch):
    (tmp_path / "releases/1/src").mkdir(parents=True)
    (tmp_path / "releases/1/durafold.toml").write_text(CONFIG)
    (tmp_path / "live").symlink_to("releases/1")
    monkeypatch.chdir(tmp_path / "live/src")
    monkeypatch.setenv("PWD", str(tmp_path / "live/src"))
    assert config_file.find_data_dir(None) == str(tmp_path / ".durafold-live")


@pytest.mark.parametrize("name", ["durafold.toml", "Procfile"])
def test_another_users_config_above_is_used_only_if_it_is_named(root, monkeypatch, name):
    (root / name).write_text(CONFIG if name.endswith("toml") else "web: date\n")
    if os.geteuid() == 0:
        os.chown(root / name, 4242, 4242)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: 4242)
    for verb in ("check", "status"):
        assert f"If you trust it, give -c {root / name}" in invoke(verb, status=2).err
    assert list(loading.load(str(root / name)).plan.services) == ["web"]


def test_a_verb_that_may_mean_a_programs_own_log_does_not_take_the_supervisors(root, monkeypatch):
    (root / "durafold.toml").write_text(CONFIG)
    with open_engine(root / ".durafold", []), open_engine("orders", []):
        pass
    invoke("tail")
    for verb in (["compact"], ["repair"], ["tail", "--app", "tests.cli.tickets:ticket"]):
        assert "give -c ../../durafold.toml" in invoke(*verb, status=2).err
    invoke("tail", "--data-dir", "orders")
    monkeypatch.chdir("orders")
    assert "name the log with --data-dir" in invoke("tail", status=2).err
