"""Inputs that once broke a parser, and inputs past each limit.

Those that took long took from minutes to years, so the suite's timeout is their only clock.
"""

from pathlib import Path

import pytest

from durafold import UsageError
from durafold.supervisor.config import loading
from tests.fuzz import logs, proxy
from tests.fuzz.targets import TARGETS

DEEP = b"[" * 30_000
TRAILED = b"\r\n" + proxy.CHUNKED + b"\r\n0\r\nTransfer-Encoding: a\r\n\r\n"
WEB = '[process.web]\ncommand = "x"\n'


def stored(name, old, new):
    """An input for `log_content`, with a change to the first file whose path ends so."""
    number = next(n for n, path in enumerate(logs.PATHS) if path.endswith(name))
    seed = logs.log_content.seeds[number]
    assert old in seed
    return seed.replace(old, new, 1)


# Up to 0.20 at least, msgspec raises UnicodeDecodeError where later ones raise their own error.
FOUND = {
    "deep line to the guardian": ("guardian_requests", b'{"a":' + DEEP[:5000] + b"\n"),
    "deep line to the proxy": ("proxy_control", b'{"a":' + DEEP + b"\n"),
    "deep reply": ("owner_replies", DEEP),
    "reply whose code is a list": (
        "owner_replies",
        b'{"ok":false,"error":{"code":[],"message":1}}',
    ),
    "reply with another result": ("owner_replies", b'{"ok":true,"result":null}'),
    "not UTF-8 to the proxy": ("proxy_control", b'{"op":"\xff"}\n'),
    "framing in a request's trailer": ("proxy_requests", b"PUT / HTTP/1.1\r\nHost: a" + TRAILED),
    "framing in a response's trailer": ("proxy_responses", b"HTTP/1.1 200 OK" + TRAILED),
    "malformed base": ("log_content", stored("base", b'"makers":', b'"makers":1,"a":')),
    "malformed table": ("log_content", stored("base", b'"instances"', b'"a"')),
    "deep base": ("log_content", stored("base", b'"makers":', b'"a":' + DEEP + b',"makers":')),
    "base not UTF-8": ("log_content", stored("base", b'"reducer":"', b'"reducer":"\xff')),
    "malformed seal": ("log_content", stored(".log", b'{"next":', b'{"next":[')),
    "header not UTF-8": ("log_content", stored(".log", b'"log":"', b'"log":"\xff')),
    "deep event": ("log_content", stored("3.log", b'"data":', b'"data":' + DEEP)),
    "control characters in a mistake": ("config_text", WEB.encode() + rb'restart = "\u009b2J"'),
}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("case", FOUND)
def test_what_once_broke_a_property_keeps_it(case):
    name, data = FOUND[case]
    with TARGETS[name].opened() as check:
        check(data)


def numbered(line, count):
    return "".join(line.replace("#", str(number)) + "\n" for number in range(count))


PAST_A_LIMIT = {
    "dotted key": ("a." * 400_000 + "a = 1", "nested too deeply"),
    "dotted table": ("[" + '"a" . ' * 150_000 + "a]", "nested too deeply"),
    "tables in tables": (WEB + "port = " + "{a.a.a = " * 30 + "1" + "}" * 30, "nested too deeply"),
    "long key": ("k" * 1025 + " = 1", "keep to 1,024 characters"),
    "huge number": (WEB + "restart = 0x" + "f" * 4000, "'restart' does not fit in 64 bits"),
    "huge negative duration": (WEB + "stop.timeout = -" + "9" * 400, "does not fit in 64 bits"),
    "spaced duration": (WEB + 'stop.timeout = "' + "1s   " * 60 + 'x"', "give a duration"),
    "long path": ('jobs.root = "' + "a/" * 3000 + '"', "at most 4,096 characters"),
    "mistakes": (WEB + numbered("k# = 1", 101), "more than 100 mistakes"),
    "processes": (numbered("process.p# = 1", 2001), "at most 2,000 processes"),
    "server roots": (numbered('jobs.server_roots.r# = "r#"', 1001), "at most 1,000 folders"),
}


@pytest.mark.parametrize("case", PAST_A_LIMIT)
def test_a_config_past_a_limit_is_refused_with_that_limit(case):
    text, cause = PAST_A_LIMIT[case]
    Path("durafold.toml").write_text(text)
    with pytest.raises(UsageError, match=cause):
        loading.load(None)


@pytest.mark.parametrize(
    ("command", "warned"),
    [
        ('["app", "--bind", "0.0.0.0:$PORT"]', True),
        ('["app", "${PORT}", "$PORTS"]', False),
        ('["bash", "-ec", "app $PORT"]', False),
        ('"app $PORT"', False),
    ],
)
def test_a_variable_that_a_list_would_not_expand_gets_a_warning(command, warned):
    Path("durafold.toml").write_text(f"process.web.command = {command}")
    warning = "web: a command that is a list does not expand $PORT: write ${PORT}"
    assert loading.load(None).warnings == (warning,) * warned
