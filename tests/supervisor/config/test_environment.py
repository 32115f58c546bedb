"""`env`, `env_file`, `withhold`, `umask` and `limits`, from the file to what a child is given."""

import subprocess
import sys

import pytest

from durafold.supervisor.config import loading
from durafold.supervisor.config.file import ConfigError
from durafold.supervisor.process.launch import Launcher, Place
from durafold.supervisor.process.specs import Spec

WEB = '\n[process.web]\ncommand = ["app"]\n'


@pytest.fixture
def load(tmp_path):
    def load(text, **files):
        for name, lines in {"durafold.toml": text, **files}.items():
            (tmp_path / name).write_text(lines)
        return loading.load(str(tmp_path / "durafold.toml"))

    return load


def orders(config):
    return Launcher(64, "socket").orders(config.plan.services["web"].spec, Place(name="web"))


def setting(names, value):
    return "".join(f'{name} = "{value}"\n' for name in names)


def test_the_top_comes_before_a_process_and_in_each_the_files_come_after_env(load, monkeypatch):
    for name in "ABCDEFG":
        monkeypatch.setenv(name, "inherited")
    top = 'env_file = ["a", "b"]\n[env]\n' + setting("BCDEFG", "top ${DURAFOLD_PROCESS}")
    own = 'env_file = ["c", "d"]\n[process.web.env]\n' + setting("EFG", "own")
    files = {"a": setting("CDEFG", "a"), "b": setting("DEFG", "${C}b"), "c": setting("FG", "c")}
    env = orders(load(top + WEB + own, **files, d="G=${D}${F}d"))["env"]
    assert [env[it] for it in "ABCDEFG"] == ["inherited", "top web", "a", "ab", "own", "c", "abcd"]


@pytest.mark.parametrize(
    ("top", "own", "left"),
    [
        ('"X_*"', "[]", {"X_SHARED", "X_OWN"}),
        ('["X_*", "!X_REGION"]', "[]", {"X_REGION", "X_SHARED", "X_OWN"}),
        ('["X_*"]', '["!X_K?Y"]', {"X_KEY", "X_SHARED", "X_OWN"}),
        ("[]", '["X_*"]', {"X_OWN"}),
        ("[]", '["x_key", "X"]', {"X_KEY", "X_REGION", "X_SHARED", "X_OWN"}),
    ],
)
def test_a_table_withholds_from_what_comes_before_it(load, monkeypatch, top, own, left):
    monkeypatch.setenv("X_KEY", "s3cret")
    monkeypatch.setenv("X_REGION", "eu")
    text = f'withhold = {top}\nenv_file = "a"{WEB}withhold = {own}\nenv.X_OWN = "1"'
    env = orders(load(text, a="X_SHARED=1\nCOPY=${X_KEY}"))["env"]
    assert {name for name in env if name.startswith("X_")} == left
    assert env["COPY"] == ("s3cret" if "X_KEY" in left else "")


def test_withholding_everything_leaves_what_durafold_gives(load):
    env = orders(load(f'withhold = ["*", "!PATH"]{WEB}'))["env"]
    ours = {"PWD", "PYTHONUNBUFFERED", "DURAFOLD_PROCESS", "DURAFOLD_CONTROL_SOCKET"}
    assert env.keys() == {"PATH", *ours}


def test_a_process_overrides_the_umask_and_single_limits(load):
    top = 'umask = "027"\nlimits = { open_files = 99, stack_size = "8MiB", cpu_time = "1m" }'
    own = 'umask = "000"\nlimits = { open_files.soft = 50, core_size = "unlimited" }'
    given = orders(load(top + WEB + own))
    assert given["own_umask"] == 0
    assert given["own_limits"] == {
        "open_files": (50, None),
        "stack_size": (8 << 20, 8 << 20),
        "cpu_time": (60, 60),
        "core_size": (-1, -1),
    }


def test_a_config_without_these_keys_has_the_spec_that_it_always_had(load, tmp_path):
    digest = "1ffee5b634b5a0b4df5f52d911037e07a4edf0da1a3da886ffb44e1fb4ed4839"
    for written in '"a"', '["a"]':
        spec = load(f"{WEB}env_file = {written}", a="A=1").plan.services["web"].spec
        assert spec == Spec(["app"], str(tmp_path), {}, str(tmp_path / "a"), digest)


def test_a_change_in_any_env_file_is_a_changed_process(load):
    text = f'env_file = "a"{WEB}env_file = ["b", "c"]'
    loaded = [load(text, **{name: "A=1"}).plan.services["web"].spec for name in "abc"]
    assert len({spec.env_file_digest for spec in loaded}) == 3


def test_what_is_wrong_at_the_top_is_said_once(load):
    two = WEB + WEB.replace("web", "worker")
    with pytest.raises(ConfigError, match=r"^[^\n]*durafold.toml: env_file: .*line 1[^\n]*$"):
        load(f'env_file = "a"{two}', a="A='")
    [warning] = load(f'env.DURAFOLD_REVISION = "1"{two}').warnings
    assert warning.startswith("every process: DURAFOLD_REVISION is ignored")


MISTAKES = {
    "umask = 27": "umask: give three octal digits in quotes",
    'umask = "089"': "umask: give three octal",
    "limits = 5": "limits: make it a table",
    "limits.nofile = 99": 'limits.nofile: unknown key: did you mean "open_files"',
    "limits.open_file = 99": 'did you mean "open_files"',
    "limits.open_files = 3": "at least 16",
    'limits.open_files = "unlimited"': "Linux always limits open files",
    "limits.processes = true": "give a whole number",
    "limits.processes = { soft = 2, hard = 1 }": "no higher than",
    'limits.processes = { soft = "unlimited", hard = 1 }': "no higher than",
    "limits.processes = { max = 1 }": "`soft`, `hard` or both",
    "limits.stack_size = 8192": "too few bytes to run in",
    "limits.address_space = 1048576": "too few bytes to run in",
    'limits.core_size = "lots"': "give a size",
    'limits.cpu_time = "1500ms"': "give whole seconds",
    'withhold = ["KEY=s3cret"]': "give a list of names",
    'withhold = "A, B"': "give a list of names",
    f"withhold = {['A'] * 257}": "at most 256",
    f"env_file = {['a'] * 17}": "at most 16",
    'env_file = ["a", 1]': "give a path",
    "env.A = 1.5": "env.A: put the value in quotes",
}


@pytest.mark.parametrize("line", MISTAKES, ids=lambda it: it[:40])
def test_a_mistake_is_named_at_the_top_and_in_a_process(load, line):
    for text in line + WEB, WEB + line:
        with pytest.raises(ConfigError, match=MISTAKES[line]) as raised:
            load(text)
        assert "s3cret" not in str(raised.value)


@pytest.mark.parametrize(("inherited", "given"), [(50, 100), (200, 200)])
def test_a_minimum_raises_a_lower_limit_and_keeps_a_higher_one(load, inherited, given):
    wanted = orders(load("limits.open_files.at_least = 100" + WEB))["own_limits"]
    script = f"""
from resource import *
from durafold.supervisor.guardian import limits
setrlimit(RLIMIT_NOFILE, ({inherited}, 300))
limits.require({wanted})
print(*getrlimit(RLIMIT_NOFILE))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == f"{given} 300\n"
