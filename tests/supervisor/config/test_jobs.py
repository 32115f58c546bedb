import pytest

from durafold.supervisor.config import loading
from durafold.supervisor.config.file import ConfigError
from durafold.supervisor.job.config import JobsConfig


def load(folder, text):
    (folder / "durafold.toml").write_text(text)
    return loading.load(str(folder / "durafold.toml")).plan.settings.jobs


def test_folders_start_at_the_config_and_everything_is_optional(tmp_path):
    assert load(tmp_path, "") == JobsConfig()
    text = """
        [jobs]
        root = "work"
        server_roots = { games = "srv/games" }
        capabilities = ["files.list", "files.read"]
    """
    assert load(tmp_path, text) == JobsConfig(
        str(tmp_path / "work"), {"games": str(tmp_path / "srv/games")}, ("files.read", "files.list")
    )


def test_every_mistake_is_named_at_once(tmp_path):
    text = """
        [jobs]
        rot = "work"
        capabilities = ["file.read"]
        server_roots = { all = ".", "a/b" = "x", outer = "srv", inner = "srv/games", five = 5 }
    """
    with pytest.raises(ConfigError) as caught:
        load(tmp_path, text)
    for expected in (
        "6 mistakes",
        'jobs.rot: unknown key: did you mean "root"?',
        'did you mean "files.read"?',
        "jobs.server_roots.all: give a folder that neither holds the data folder",
        'jobs.server_roots."a/b": use 1 to 64',
        "jobs.server_roots.inner: give a folder that overlaps neither",
        "jobs.server_roots.five: give a path",
    ):
        assert expected in str(caught.value)


def test_a_finished_job_is_kept_for_a_week_unless_the_config_says_otherwise(tmp_path):
    assert load(tmp_path, "").keep_for == 7 * 86_400
    assert load(tmp_path, '[jobs]\nkeep_for = "2h"').keep_for == 7200
    assert load(tmp_path, '[jobs]\nkeep_for = "unlimited"').keep_for is None
    with pytest.raises(ConfigError, match=r"jobs\.keep_for"):
        load(tmp_path, '[jobs]\nkeep_for = "soon"')


def test_jobs_get_no_other_user_or_tier_unless_the_config_lists_them(tmp_path):
    assert (load(tmp_path, "[tier.big]").users, load(tmp_path, "[tier.big]").tiers) == ((), {})
    allowed = load(tmp_path, '[jobs]\nusers = ["app", 7]\ntiers = ["big"]\n[tier.big]\npids = 9')
    assert (allowed.users, allowed.tiers) == (("7", "app"), {"big": {"pids.max": "9"}})
    with pytest.raises(ConfigError, match=r"jobs\.tiers: there is no tier 'bog'.*\n?"):
        load(tmp_path, '[jobs]\ntiers = ["bog"]\n[tier.big]')
