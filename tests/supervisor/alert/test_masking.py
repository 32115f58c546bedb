"""What is taken out of the output that goes with an alert."""

import base64
import json
import os
import time
from urllib.parse import quote

import pytest

from durafold.os import surroundings
from durafold.supervisor import layout
from durafold.supervisor.config import loading
from durafold.supervisor.process import specs
from durafold.words.base import Run
from durafold_projections.why import evidence, masking

KEY = "-----BEGIN KEY-----\nMIIEvQIBADANBg\nkqhkiG9w0BAQEF\n-----END KEY-----"
ODD = 'p@ss "wörd"/1'
INHERITED = {"INHERITED": "inherited-value", "MODE": "secret", "TAIL": "value-that-overlaps"}
CONFIG = f"""
env = {{ SHARED = "shared-value", HELD = "held-back", API_KEY = "Zq81mWx02LpRt6Yb3Nc" }}
withhold = ["HELD"]
[process.web]
command = ["app", "--token", "in-an-option", "postgres://me:in-an-address@db/shop",
    "--password", "two words", "mysqldump -u me -pglued-on; curl -u me:for-curl; A_KEY=inline"]
env = {{ ODD = {json.dumps(ODD)}, KEY = {json.dumps(KEY)}, PIN = "4711", WORKERS = "4" }}
env_file = ["app.env", "absent.env"]
"""


@pytest.fixture
def digest(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(surroundings, "own_variables", lambda: INHERITED)
    (tmp_path / "app.env").write_text("DATABASE_URL=postgres://app:hunter2@db/shop\n")
    (tmp_path / ".env").write_text("OWN=read-by-the-program\n")
    (tmp_path / "durafold.toml").write_text(CONFIG)
    return specs.store([loading.load("durafold.toml").plan.services["web"].spec])[0]


@pytest.mark.parametrize(
    ("line", "masked"),
    [
        ("shared-value, inherited-value", "${SHARED}, ${INHERITED}"),
        ("no postgres://app:hunter2@db/shop", "no ${DATABASE_URL}"),
        ("shared-value-that-overlaps secret=abc", "${SHARED} ${MODE}=***"),
        ("read-by-the-program", "${OWN}"),
        ("wrong password hunter2", "wrong password ${DATABASE_URL}"),
        (
            f"{ODD} {ODD!r} {json.dumps(ODD)} {quote(ODD, safe='')}",
            "${ODD} '${ODD}' \"${ODD}\" ${ODD}",
        ),
        ("kqhkiG9w0BAQEF", "${KEY}"),
        ("4711 with 4 workers", "${PIN} with 4 workers"),
        ("+ app in-an-option in-an-address", "+ app *** ***"),
        ("POST /T0/of-the-webhook", "POST /T0/***"),
        ("redis://:from-a-vault@cache api_key=abc", "redis://:***@cache api_key=***"),
        (
            '{"password": "a b"} Authorization: Bearer abc',
            '{"password": ***} Authorization: Bearer ***',
        ),
        ("shared\x1b[1m\x1b[K-value", "${SHARED}"),
        ("\x1b[36mpassword\x1b[0m=\x1b[35mabc\x1b[0m", "password=***"),
        (f"{ODD.encode()} {base64.b64encode(ODD.encode()).decode()}", "b'${ODD}' ${ODD}"),
        ("input_value='Zq81mWx02L...Rt6Yb3Nc'", "input_value='${API_KEY}...${API_KEY}'"),
        ("held-back", "${HELD}"),
        ("two words, glued-on, for-curl, inline", "***, ***, ***, ***"),
        (
            'SECRET_KEY  = "a b" AWS_ACCESS_KEY=abc',
            "SECRET_KEY  = *** AWS_ACCESS_KEY=***",
        ),
        ("{ password: 'a b', token: 'abcdefgh' }", "{ password: ***, token: *** }"),
        (r'{"password": "a\"b"} "{\"passwd\": \"a b\"}"', r'{"password": ***} "{\"passwd\": ***}"'),
        ("password=b'a b' Cookie: a=b; c=d", "password=*** Cookie: ***"),
        ("redis://:with/slash@cache", "redis://:***@cache"),
        ("sent Bearer abcdefgh12345678 eyJhbGci.eyJzdWIi.c2ln", "sent Bearer *** ***"),
        ("Ab1+" * 16, "***"),
        (
            r"-----BEGIN RSA PRIVATE KEY-----\nAb1\n-----END",
            "${KEY}RSA PRIVATE${KEY}***${KEY}",
        ),
        (
            "KeyError: 'id' primary_key=True http://a:80/@me",
            "KeyError: 'id' primary_key=True http://a:80/@me",
        ),
        ("SyntaxError: Unexpected token: '<'", "SyntaxError: Unexpected token: '<'"),
    ],
)
def test_values_are_masked_however_they_are_printed(digest, line, masked):
    mask = masking.mask_for(digest, time.time() + 1, ["https://hooks.test/T0/of-the-webhook"])
    assert mask(line) == masked


def test_nothing_goes_out_if_the_variables_of_the_run_are_no_longer_known(digest, tmp_path):
    assert masking.mask_for("0" * 24, time.time() + 1, []) is None
    assert masking.mask_for(digest, time.time() - 60, []) is None  # The file is newer than the run.
    (tmp_path / "app.env").unlink()
    assert masking.mask_for(digest, time.time() + 1, []) is None


@pytest.mark.parametrize("path", [".env", layout.SURROUNDINGS])
def test_nothing_goes_out_after_a_secret_may_have_been_replaced(digest, tmp_path, path):
    """In the program's own file, or by `up --update-env`."""
    started_at = os.stat("durafold.toml").st_ctime
    assert masking.mask_for(digest, started_at, [])
    (file := tmp_path / path).parent.mkdir(exist_ok=True)
    while not file.exists() or file.stat().st_ctime <= started_at:
        file.write_text("OWN=another\n")
    assert masking.mask_for(digest, started_at, []) is None


def test_a_line_that_might_begin_within_a_secret_is_left_out(tmp_path):
    (folder := tmp_path / "output" / "web" / "1").mkdir(parents=True)
    (folder / "stdout.0").write_text("x" * 10_000 + "\nlast\n")
    lines = evidence.last_lines(Run("web", 1), str(tmp_path), whole=True)
    assert [it.text for it in lines] == ["last"]
