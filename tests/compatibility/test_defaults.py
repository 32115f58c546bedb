"""A config that leaves a key out goes on meaning what it meant."""

from pathlib import Path

from durafold.supervisor.config import loading

SPELLED_OUT = Path(__file__).with_name("defaults.toml")
LEFT_OUT = """
[proxy]
listen = "unix:web.sock"

[process.plain]
command = "run"

[process.task]
command = "run"
task = true

[process.web]
command = "run"
policy = "proxied"
live = { tcp = true }
stop = { quiet = "quiet", drain = "drain" }

[instance.host]
command = "run"
"""


def test_the_defaults_of_the_config_are_the_recorded_ones(tmp_path):
    def load(text):
        (tmp_path / "durafold.toml").write_text(text)
        return loading.load(str(tmp_path / "durafold.toml"))

    assert load(LEFT_OUT) == load(SPELLED_OUT.read_text())
