"""`[alert.NAME]`."""

import subprocess
import sys

import pytest

from durafold.supervisor.alert import config
from durafold.supervisor.config import loading
from durafold.supervisor.config.file import ConfigError
from durafold.supervisor.config.values import Mistake

HOOK = 'webhook = "https://hooks.test/s3cret"\n'


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "durafold.toml").write_text(text)
        return loading.load(str(tmp_path / "durafold.toml"))

    return load


@pytest.mark.parametrize(
    ("table", "fix"),
    [
        ("", "either a `webhook` or a `command`"),
        (HOOK + 'command = "mail"', "either a `webhook` or a `command`"),
        ('webhook = "hooks.test/s3cret"', "give an address"),
        ('webhook = "https://hooks.test/s3cret x"', "give an address"),
        ('webhook = "$HOOK"', "write a variable as ${NAME}"),
        ('webhook = "https://hooks.test/${A:-s3cret}"', "write a variable as ${NAME}"),
        (HOOK + 'headers = { A = "s3cret\\nB: c" }', "one line of ASCII"),
        (HOOK + 'headers = { "A: s3cret" = "" }', "in the name of a header"),
        (HOOK + 'headers = { Content-Length = "1" }', "which durafold sets"),
        (HOOK + 'on = ["crashloop"]', 'did you mean "crash_loop"'),
        (HOOK + "on = []", "at least one kind"),
        (HOOK + 'timeout = "1h"', 'at most "10m"'),
        ('command = "mail"\nheaders = { A = "s3cret" }', "only a `webhook` is sent headers"),
        ('command = ["mail", "${DURAFOLD_ALERT_TEXT}"]', "never put into arguments"),
    ],
)
def test_a_mistake_is_named_and_no_secret_is_quoted(load, table, fix):
    with pytest.raises(ConfigError) as raised:
        load(f"[alert.ops]\n{table}\n")
    assert fix in str(raised.value) and "s3cret" not in str(raised.value)


def test_an_alert_needs_a_name_and_there_are_at_most_sixteen(load):
    with pytest.raises(ConfigError, match=r"such as \[alert.ops\]"):
        load(f"[alert]\n{HOOK}")
    with pytest.raises(ConfigError, match="at most 16"):
        load("".join(f"[alert.a{number}]\n{HOOK}" for number in range(17)))


def test_a_variable_that_is_not_set_is_named(load, tmp_path):
    text = 'env_file = "f"\nwithhold = ["HOOK*"]\n[alert.ops]\nwebhook = "${HOOK_URL}"\n'
    assert "alert ops: the variable HOOK_URL is not set" in "".join(load(text).warnings)
    (tmp_path / "f").write_bytes("HOOK_URL=https://hooks.test/a\r\n".encode("utf-16"))
    assert load(text).warnings == ()


@pytest.mark.parametrize(
    "variables", [{"U": "s3cret", "T": "a"}, {"U": "http://a", "T": "s3cret\nb"}]
)
def test_a_variable_can_break_neither_the_address_nor_a_header(load, variables):
    receiver = load('[alert.a]\nwebhook = "${U}"\nheaders = { A = "${T}" }').plan.alerts["a"]
    with pytest.raises(Mistake) as raised:
        config.filled_in(receiver, variables)
    assert "s3cret" not in str(raised.value)


@pytest.mark.thorough
def test_an_owner_imports_nothing_of_alerts_without_one_and_neither_httpx_nor_why_with_one(
    tmp_path,
):
    code = """if True:
        import sys, trio, durafold.supervisor.owner.__main__
        from durafold.supervisor.config.plan import Settings
        from durafold.supervisor.owner import launching, machines, serving, wiring

        async def main(settings):
            async with trio.open_nursery() as nursery:
                wiring.Wiring(nursery, launching.Orders(settings, 1024))
                machines.needed(settings)
            print(*sys.modules)

        trio.run(main, Settings())
        trio.run(main, Settings(has_alerts=True))
    """
    said = subprocess.check_output([sys.executable, "-c", code], text=True, cwd=tmp_path)
    without, with_one = said.splitlines()
    assert "supervisor.alert" not in without and "supervisor.alert.wiring" in with_one
    assert "httpx" not in with_one and "durafold_projections" not in with_one
