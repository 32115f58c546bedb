"""`schedule` and `autostart` in the config."""

import shutil
import subprocess
import sys
import zoneinfo
from pathlib import Path

import pytest

from durafold.supervisor.config import loading
from durafold.supervisor.config.file import ConfigError
from durafold.supervisor.schedule.zone import local_zone

DAILY = 'schedule = "@daily"\n'
WEB = '[process.web]\ncommand = "true"\npolicy = "proxied"\n'


def policy(folder, text):
    (file := folder / "durafold.toml").write_text(f'[process.job]\ncommand = "true"\n{text}')
    return loading.load(str(file)).plan.services["job"].policy


@pytest.mark.parametrize(
    ("text", "role"),
    [
        (DAILY, "service"),
        (DAILY + WEB, "companion"),
        (DAILY + 'policy = "singleton"', "companion"),
        (DAILY + 'policy = "service"\n' + WEB, "service"),
    ],
)
def test_a_scheduled_task_runs_in_the_release_if_there_are_releases(tmp_path, text, role):
    read = policy(tmp_path, text)
    assert (read.role, read.task, read.restart, read.autostart) == (role, True, "never", False)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('schedule = "0 25 * * *"', "job.schedule: '0 25 \\* \\* \\*' is not a cron expression"),
        ('schedule = "0 0 31 2 *"', "job.schedule: "),
        ('schedule = "@reboot"', "task = true"),
        ("schedule = 5", "give a cron expression"),
        ('schedule = { zone = "UTC" }', "schedule.cron: this key is missing"),
        ('schedule = { cron = "@daily", zone = "Berlin" }', "schedule.zone: 'Berlin' is not a"),
        ('schedule = { cron = "@daily", overlaps = true }', 'did you mean "overlap"'),
        (DAILY + "replicas = 2", "job.replicas"),
        (DAILY + "autostart = true", "job.autostart"),
        (DAILY + 'restart = "always"', "must be able to end"),
        (DAILY + "task = false", "job.task"),
        (DAILY + 'policy = "proxied"', "a proxied process can't have one"),
        (DAILY + WEB + 'after = ["job"]', "nothing can come after a scheduled task"),
        ('autostart = false\npolicy = "proxied"', "switch the traffic to nothing"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, words):
    with pytest.raises(ConfigError, match=words):
        policy(tmp_path, text)


def test_the_default_zone_is_the_local_one_however_that_is_given(tmp_path, monkeypatch):
    files = (Path(it, "Asia/Kathmandu") for it in zoneinfo.TZPATH)
    if (file := next(filter(Path.exists, files), None)) is None:
        pytest.skip("this host has no time zone files")
    (link := tmp_path / "link").symlink_to(file)
    for given in ("Asia/Kathmandu", f":{link}", shutil.copy(file, tmp_path / "copy")):
        monkeypatch.setenv("TZ", str(given))
        assert local_zone() == "Asia/Kathmandu"
    monkeypatch.setenv("TZ", "CET-1CEST")
    with pytest.raises(ConfigError, match="TZ=CET-1CEST names no IANA time zone"):
        policy(tmp_path, DAILY)


@pytest.mark.thorough
def test_an_owner_without_schedules_loads_no_cron_library():
    code = "import sys, durafold.supervisor.owner.serving; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert not {"cronsim", "zoneinfo"} & {*loaded.stdout.split()}
