import re
from pathlib import Path

import pytest

from durafold.supervisor.config import loading
from durafold.supervisor.config.file import ConfigError
from durafold.supervisor.proxy.config import ProxyConfig
from durafold.supervisor.proxy.program.routes import Settings

MANUAL = (Path(__file__).parents[3] / "docs" / "proxy.md").read_text()


def load(folder, text, table="[proxy]\n"):
    (folder / "durafold.toml").write_text(table + text)
    return loading.load(str(folder / "durafold.toml")).plan.proxy


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("8182", "127.0.0.1:8182"),
        ('"localhost:0"', "127.0.0.1:0"),
        ('"0.0.0.0:80"', "0.0.0.0:80"),
        ('"[0::1]:80"', "[::1]:80"),
        ('"unix:a/web.sock"', "unix:FOLDER/a/web.sock"),
    ],
)
def test_an_address_has_one_spelling(tmp_path, written, meant):
    assert load(tmp_path, f"listen = {written}").listen == meant.replace("FOLDER", str(tmp_path))


@pytest.mark.parametrize(
    "written",
    ['":80"', '"example.com:80"', '"http://127.0.0.1:80"', '"::1:80"', "65536", "true", '"unix:"'],
)
def test_a_bad_address_is_told_how_to_look(tmp_path, written):
    with pytest.raises(ConfigError, match=r"proxy\.listen: give an IP address and a port"):
        load(tmp_path, f"listen = {written}")


def test_limits_are_read_with_their_units(tmp_path):
    text = """
        drain_timeout = "unlimited"
        stall_timeout = "unlimited"
        wait_timeout = 0
        max_header_size = "8 KiB"
        trusted = ["10.1.2.3/8", "::1"]
    """
    limits = {"wait_timeout": 0, "stall_timeout": None, "max_header_size": 8192}
    settings = Settings(**limits, trusted=("10.0.0.0/8", "::1/128"))
    assert load(tmp_path, text) == ProxyConfig(drain_timeout=None, settings=settings)


def test_every_mistake_is_named_at_once(tmp_path):
    text = """
        listen = 80
        mode = "660"
        idle_timeout = 0
        max_header_size = "1GiB"
        trusted = [1]
        drain_timout = "1s"
    """
    with pytest.raises(ConfigError, match="5 mistakes") as raised:
        load(tmp_path, text)
    assert 'did you mean "drain_timeout"' in str(raised.value)


def test_the_manual_gives_the_real_defaults_and_a_sound_example(tmp_path):
    rows = re.findall(r"^\| `(\w+)` \| `(.+?)` \|", MANUAL, re.MULTILINE)
    assert {name for name, _ in rows} >= {*Settings.__struct_fields__, "drain_timeout", "mode"}
    text = "".join(f"{name} = {value}\n" for name, value in rows)
    read = load(tmp_path, f'listen = "unix:/a"\n{text}')
    assert read == ProxyConfig("unix:/a")
    assert load(tmp_path, re.search("```toml\n(.*?)```", MANUAL, re.DOTALL)[1], "").listen


def test_the_budgets_for_bodies_are_sizes_that_one_body_fits_in(tmp_path):
    text = 'max_collected_body = "1.5GiB"\ncollect_memory = "1MB"\ncollect_disk = "1TiB"'
    sizes = {"max_collected_body": 3 << 29, "collect_memory": 10**6, "collect_disk": 1 << 40}
    assert load(tmp_path, text).settings == Settings(**sizes)
    with pytest.raises(ConfigError, match="max_collected_body: one body must fit"):
        load(tmp_path, 'max_collected_body = "3GiB"')
    with pytest.raises(ConfigError, match='collect_memory: give a size from "1KiB"'):
        load(tmp_path, "collect_memory = true")


def routes(folder, *written, more=""):
    """Each process has the `route` that is given, as TOML, or none."""
    table = '[process.p{}]\npolicy = "proxied"\ncommand = "true"\n{}\n'
    text = "".join(table.format(n, it and f"route = {it}") for n, it in enumerate(written))
    (folder / "durafold.toml").write_text(text + more)
    return [
        it.policy.routes
        for it in loading.load(str(folder / "durafold.toml")).plan.services.values()
    ]


def test_a_route_has_one_spelling(tmp_path):
    written = ('"Example.COM."', '["/api/", "//api", "*.a.test/caf%c3%a9/é"]', '"[::1]"', "")
    meant = [("example.com/",), ("*.a.test/caf%C3%A9/%C3%A9", "/api"), ("[::1]/",), ()]
    assert routes(tmp_path, *written) == meant


@pytest.mark.parametrize(
    ("written", "fix"),
    [
        ('"https://example.com"', "leave out the scheme"),
        ('"example.com:443/a"', "leave out the port"),
        ('"/api/*"', "leave out the '\\*'"),
        ('"/a?b=1"', "a route has no query"),
        ('"/a/%2E./b"', "write the path without"),
        ('"bücher.example"', "write the host as browsers"),
        ('"a.test,b.test"', "give one route"),
        ('""', "give one route"),
        ('"a.*.test"', "give a host such as"),
        ("[]", "give a host, a path or both"),
        ("80", "give a host, a path or both"),
        (f'"/{"a" * 300}"', "keep a route to at most 300"),
        (str([f"/{n}" for n in range(257)]), "keep to at most 256"),
    ],
    ids=lambda it: it[:20],
)
def test_a_bad_route_is_told_how_to_look_and_makes_no_second_mistake(tmp_path, written, fix):
    with pytest.raises(ConfigError, match=rf"process\.p0\.route: {fix}") as raised:
        routes(tmp_path, written, "")
    assert "p1" not in str(raised.value)


@pytest.mark.parametrize(
    ("written", "more", "fix"),
    [
        (('"A.test/x/"', '["/", "a.test./%78"]'), "", 'p1.route: p0 has "a.test/x" too'),
        (("", '"/"'), "", "p1.route: p0 takes all other requests already"),
        (('"a.test/x"',), '[instance."A.test"]\ncommand = "true"', "the instance a.test takes all"),
        ((), '[process.a]\ncommand = "true"\nroute = "/a"', 'this is for policy = "proxied"'),
        ((str([f"/{n}" for n in range(256)]), ""), "", "at most 256 routes in all"),
    ],
    ids=["same", "the rest", "instance", "service", "many"],
)
def test_routes_that_leave_a_doubt_are_refused(tmp_path, written, more, fix):
    with pytest.raises(ConfigError, match=fix):
        routes(tmp_path, *written, more=more)


@pytest.mark.parametrize(
    ("content", "fix"),
    [
        (None, "can't be read: No such file"),
        ("folder", "is not a file"),
        (b" \n", "is empty"),
        (b"caf\xe9", "is not UTF-8"),
        (b"a" * (257 << 10), "is too large"),
    ],
    ids=lambda it: str(it)[:10],
)
def test_a_maintenance_page_that_could_not_be_sent_is_a_mistake(tmp_path, content, fix):
    if content == "folder":
        (tmp_path / "page").mkdir()
    elif content:
        (tmp_path / "page").write_bytes(content)
    with pytest.raises(ConfigError, match=f"proxy.maintenance_page: .*/page {fix}"):
        load(tmp_path, 'maintenance_page = "page"')


def test_an_access_log_that_is_given_a_path_is_told_where_its_lines_are(tmp_path):
    with pytest.raises(ConfigError, match=r"access_log: use true.*durafold logs proxy"):
        load(tmp_path, 'access_log = "/var/log/access.log"')
