import pytest

from durafold.supervisor.config import loading
from durafold.supervisor.config.file import ConfigError


def load(tmp_path, lines):
    (file := tmp_path / "durafold.toml").write_text(f"[control]\n{lines}")
    return loading.load(str(file)).plan.settings


def test_the_sockets_owner_and_group_are_names_or_numbers(tmp_path):
    settings = load(tmp_path, 'owner = "root"\ngroup = 12\nreplace_timeout = "1m"')
    assert (settings.control_uid, settings.control_gid, settings.replace_timeout) == (0, 12, 60)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('owner = "nobody here"', "control.owner: there is no user named 'nobody here'"),
        ('group = "a\\u0000"', "control.group: there is no group named"),
        ("group = -1", "control.group: give the name or the number of a group"),
        ("owner = true", "control.owner: give the name or the number of a user"),
        ('replace_timeout = "10ms"', 'control.replace_timeout: give from "1s" to "1h"'),
    ],
)
def test_a_mistake_is_named(tmp_path, line, message):
    with pytest.raises(ConfigError, match=message):
        load(tmp_path, line)
