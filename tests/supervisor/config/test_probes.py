import pytest

from durafold.supervisor.config import loading
from durafold.supervisor.config.file import ConfigError


def load(folder, lines):
    text = f'[proxy]\nlisten = 0\n[process.web]\ncommand = "run"\nport = "auto"\n{lines}\n'
    (file := folder / "durafold.toml").write_text(text.replace("= 0", '= "127.0.0.1:0"'))
    return loading.load(str(file)).plan.services["web"]


@pytest.mark.parametrize(
    ("headers", "fix"),
    [
        ('"Authorization: s3cret"', "make it a table"),
        ('{ "Authorization: s3cret" = "" }', "in the name of a header"),
        ('{ Token = "s3cret\\r\\nX: 1" }', "give Token one line of ASCII text"),
        ('{ Token = "s3creté" }', "give Token one line of ASCII text"),
        ("{ Token = 1 }", "in quotes"),
        ('{ Host = "https://s3cret.example/" }', "no scheme or path"),
        ('{ Content-Length = "5" }', "remove Content-Length"),
        ('{ Host = "a", host = "b" }', "each header once"),
        pytest.param(f'{{ Token = "{"s3cret" * 3000}" }}', "at most 16 KiB", id="long"),
    ],
)
def test_a_bad_header_is_refused_without_being_quoted(tmp_path, headers, fix):
    with pytest.raises(ConfigError, match=f"process.web.ready.headers: .*{fix}") as raised:
        load(tmp_path, f'ready = {{ http = "/", headers = {headers} }}')
    assert "s3cret" not in str(raised.value)


@pytest.mark.parametrize("kind", ["tcp = true", 'command = "true"'])
def test_headers_are_refused_where_they_would_not_be_sent(tmp_path, kind):
    with pytest.raises(ConfigError, match="only a probe with http"):
        load(tmp_path, f'ready = {{ {kind}, headers = {{ Host = "a" }} }}')


def test_the_default_probe_of_the_proxied_process_takes_a_timeout_and_headers(tmp_path):
    web = load(tmp_path, 'policy = "proxied"\nready = { timeout = "5m", headers = { Host = "a" } }')
    assert (web.policy.ready.kind, web.policy.ready.patience) == ("tcp", 300)
    assert web.errands["ready"].env == {"Host": "a"}


def test_a_change_of_headers_or_of_the_stop_order_leaves_the_launch_spec_alone(tmp_path):
    before = load(tmp_path, 'live = { http = "/" }')
    after = load(
        tmp_path, 'live = { http = "/", headers = { Host = "a" } }\nstop.order = "at-once"'
    )
    assert (before.policy.stop_order, after.policy.stop_order) == ("top-down", "at-once")
    assert after.spec == before.spec
