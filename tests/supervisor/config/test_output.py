import pytest

from durafold.supervisor.config import loading
from durafold.supervisor.config.file import ConfigError
from durafold.supervisor.output.config import Destination, Streams


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "durafold.toml").write_text(text)
        return loading.load(str(tmp_path / "durafold.toml")).plan.output

    return load


def test_the_default_is_the_spool_and_256_mib_a_process(load):
    plan = load("")
    assert (plan.destination, plan.usual) == (Destination(), Streams(256 << 20, "stdout", "stderr"))


def test_a_process_overrides_the_shared_settings_and_the_token_may_be_a_variable(load, monkeypatch):
    monkeypatch.setenv("DURAFOLD_OUTPUT_TOKEN", "s3cret")
    plan = load("""
        output = { limit = "2MiB", stderr_key = "err", url = "https://example.com/logs" }
        process.web = { command = "x", output = { limit = "unlimited", stdout_key = "web.out" } }
    """)
    assert plan.usual == Streams(2 << 20, "stdout", "err")
    assert plan.processes == {"web": Streams(None, "web.out", "err")}
    assert plan.destination == Destination(url="https://example.com/logs", token="s3cret")


@pytest.mark.parametrize(
    ("table", "fix"),
    [
        ('url = "ftp://s3cret@example.com"', "output.url: give an address"),
        ('url = "http://example.com:s3cret/"', "output.url: give an address"),
        ('token = "s3cret\\nX-Evil: 1"', "output.token: give at most"),
        ('sink = "https://example.com/s3cret"', "an HTTP address goes in `url`"),
        ('sink = "no_such_module:keep"', "there is no module no_such_module"),
        ('sink = "json:dumps", url = "http://example.com/s3cret"', "keep one"),
        ('limit = "1KiB"', 'output.limit: give a size of at least "1MiB"'),
        ('stdout_key = "stderr"', "different values"),
        ('stdout_key = "a b"', "output.stdout_key: give 1 to 128"),
        ('tokn = "s3cret"', 'did you mean "token"'),
    ],
)
def test_a_mistake_names_its_key_and_fix_but_no_secret(load, table, fix):
    with pytest.raises(ConfigError) as caught:
        load(f"output = {{ {table} }}")
    assert fix in str(caught.value) and "s3cret" not in str(caught.value)
