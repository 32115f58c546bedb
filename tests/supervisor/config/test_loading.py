from pathlib import Path

import pytest

from durafold.supervisor.config import loading
from durafold.supervisor.config.file import MOST_BYTES, ConfigError, find_data_dir
from durafold.supervisor.config.plan import Settings
from durafold.supervisor.process.specs import Spec
from durafold.supervisor.process.vocabulary import Backoff, Policy

WEBSITE = Path(__file__).parents[3] / "fixtures/projects/website/durafold.toml"
WEB = '[process.web]\ncommand = "serve"\n'


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(content):
        data = content if isinstance(content, bytes) else content.encode()
        Path("durafold.toml").write_bytes(data)
        return loading.load(None)

    return load


def test_the_example_project_reads_as_written():
    loaded, folder = loading.load(str(WEBSITE)), WEBSITE.parent.resolve()
    assert loaded.data_dir == str(folder / ".durafold")
    assert loaded.plan.settings == Settings("control.sock", 0o600, 64 << 20)
    web, clock = loaded.plan.services.values()
    assert (web.spec.env, web.policy) == ({"PYTHONUNBUFFERED": "1"}, Policy("always", "SIGINT", 5))
    assert clock.spec == Spec(["/bin/sh", "-c", "while date; do sleep 1; done"], str(folder))
    assert clock.policy.backoff == Backoff(delay=0.5, max_delay=60, reset_after=30)


def test_every_table_is_optional(load):
    plan = load("").plan
    assert (plan.services, plan.settings.history_limit) == ({}, 256 << 20)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(load, encoding):
    assert load(WEB.replace("\n", "\r\n").encode(encoding)) == load(WEB)


@pytest.mark.parametrize(
    ("written", "seconds"),
    [('"500ms"', 0.5), ('"1m30s"', 90), ('"1.5 h"', 5400), ("2", 2), ("0.25", 0.25), ('"0s"', 0)],
)
def test_durations(load, written, seconds):
    policy = load(f"{WEB}stop.timeout = {written}").plan.services["web"].policy
    assert policy.stop_timeout == seconds


@pytest.mark.parametrize(
    ("written", "size"),
    [('"1GiB"', 1 << 30), ('"1.5 gb"', 1_500_000_000), ("2000000", 2e6), ('"unlimited"', None)],
)
def test_sizes(load, written, size):
    assert load(f"history_limit = {written}").plan.settings.history_limit == size


def test_all_mistakes_are_reported_at_once_each_with_file_key_and_fix(load):
    with pytest.raises(ConfigError) as raised:
        load('datadir = "x"\n[process.a]\ncomand = "x"\nrestart = "on_failure"\n[process.b]\n')
    assert str(raised.value).splitlines() == [
        "the config has 4 mistakes:",
        'durafold.toml: datadir: unknown key: did you mean "data_dir"?',
        'durafold.toml: process.a.comand: unknown key: did you mean "command"?',
        'durafold.toml: process.a.restart: use "always" or "on-failure" or "never", '
        'not "on_failure" (did you mean "on-failure"?)',
        'durafold.toml: process.b.command: this key is missing: add command = "python3 app.py"',
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[process", "not valid TOML"),
        (b"# \n# caf\xe9", "line 2 is not UTF-8"),
        (b"\xef\xbb\xbf# \n#\xe9", "line 2 is not UTF-8"),
        pytest.param("#" * (MOST_BYTES + 1), "at most 1,048,576 bytes", id="huge"),
        pytest.param("a = " + "[" * 5000, "nested too deeply|not valid TOML", id="deep"),
        ('[program.web]\ncommand = "x"', 'program: unknown key: did you mean "process"'),
        ('[process]\ncommand = "x"', r"process.command: give each process its own \[process.NAME"),
        ('[[process]]\ncommand = "x"', "process: make it a table"),
        ('[process."../x"]\ncommand = "x"', 'process."../x": use 1 to 64'),
        ('[process."a\\n"]\ncommand = "x"', "use 1 to 64"),
        ("[process.web]\ncommand = []", "command: give a line for /bin/sh"),
        ('[process.web]\ncommand = "a\\u0000"', "remove the NUL"),
        ('[process.web]\ncommand = "sleep\xa01"', "command: it has a no-break space"),
        (WEB + 'cwd =\xa0"x"', "line 3.*has a no-break space"),
        (WEB + 'data_dir = "x"', "move it to the top of the file"),
        (WEB + "env = { DEBUG = true }", "env.DEBUG: put the value in quotes"),
        (WEB + 'stop = { signal = "SIGFOO" }', "stop.signal: give a signal"),
        (WEB + 'stop = { timeout = "10" }', "stop.timeout: give a duration"),
        (WEB + "stop = { timeout = nan }", "stop.timeout: give a duration"),
        (WEB + "stop = { timeout = -1 }", "stop.timeout: give a duration"),
        (WEB + "backoff = { delay = 0 }", 'at least "1ms"'),
        (WEB + "backoff = { delay = 2, max_delay = 1 }", "at least as long as delay"),
        (WEB + "backoff = { attempts = 0 }", "attempts: give a whole number"),
        ("[control]\nmode = 600", "control.mode: give octal digits in quotes"),
        ('history_limit = "1kB"', 'at least "1MiB"'),
        ('data_dir = "postgresql://host/db"', "a URL is not supported"),
        ("[proxy]\nlisten = true", "proxy.listen: give an IP address and a port"),
        ('[instance.a]\ncommand = "x"\nport = 1', "instance.a.port: unknown key"),
        (WEB + 'after = ["web"]', "web.after: this makes a cycle, web after web"),
        (WEB + 'after = ["wbe"]', 'there is no .wbe.: did you mean "web"'),
        (WEB + "after = [1]", "after: give a list of process names"),
        (WEB + 'depends_on = ["db"]', 'did you mean "after"'),
        (WEB + "replicas = 0", "replicas: give a whole number from 1 to 2000"),
        (WEB + 'replicas = 2000\n[process.b]\ncommand = "x"', "at most 2,000 processes and"),
        (WEB + "port = 0", 'port: use "auto"'),
        (WEB + 'port = "9-1"', 'port: use "auto"'),
        (WEB + 'port = "80-81"\nreplicas = 3', "port: each replica needs a port"),
        (WEB + 'port = 80\nreplicas = 2\n[process.b]\ncommand = "x"\nport = 81', "web has port 81"),
        (WEB + 'ready = { http = "/" }', "ready.http: this needs the process's port"),
        (WEB + 'ready = { http = "health" }', "ready.http: give a path"),
        (WEB + "ready = { tcp = false }", "ready.tcp: use true"),
        (WEB + 'live = { tcp = 80, command = "x" }', "live: give exactly one of"),
        (WEB + 'ready = { timeout = "1s" }', "ready: give exactly one of"),
        (WEB + "ready = { tcp = 80, timeout = 0 }", "ready.timeout: give it some time"),
        (WEB + 'task = true\nrestart = "always"', "a task must be able to end"),
        (WEB + "task = true\nready = { tcp = 80 }", "a task is ready once it has succeeded"),
        (WEB + 'stop = { drain_timeout = "never" }', 'drain_timeout: .* or use "unlimited"'),
        (WEB + 'user = "a b"', "user: give a name or a number"),
        (WEB + "memory = 512", 'memory: give a size of at least "1MiB"'),
        (WEB + 'env_file = "."', "env_file: .*Is a directory"),
        ('[proxy]\npurge = "true"', "proxy.purge: use true or false"),
        (WEB + 'policy = "proxyed"', 'did you mean "proxied"?'),
    ],
)
def test_a_mistake_is_named(load, content, message):
    with pytest.raises(ConfigError, match=message) as raised:
        load(content)
    assert str(raised.value).startswith("durafold.toml: ")


def test_a_cycle_is_named_in_full(load):
    tables = (f'[process.{a}]\ncommand = "x"\nafter = ["{b}"]\n' for a, b in ("ab", "bc", "ca"))
    with pytest.raises(ConfigError, match="a after b after c after a"):
        load("".join(tables))


@pytest.mark.parametrize(
    ("keys", "task", "restart"),
    [
        ("task = true", True, "never"),
        ('task = true\nrestart = "on-failure"', True, "on-failure"),
        ('restart = "never"', True, "never"),
        ('restart = "never"\ntask = false', False, "never"),
        ('restart = "never"\nport = 80', False, "never"),
        ('restart = "never"\nlive.command = "true"', False, "never"),
        ('restart = "on-failure"', False, "on-failure"),
    ],
)
def test_what_counts_as_a_task(load, keys, task, restart):
    policy = load(WEB + keys).plan.services["web"].policy
    assert (policy.task, policy.restart) == (task, restart)


def test_a_hook_has_the_stop_timeout_unless_it_has_its_own(load):
    stop = 'stop = { command = "c", drain = "d", quiet = "q", timeout = 7, '
    stop += 'drain_timeout = "unlimited" }'
    hooks = load(WEB + stop).plan.services["web"].policy.hooks
    assert [(it.name, it.timeout) for it in hooks] == [("quiet", 7), ("drain", None), ("stop", 7)]


def test_a_procfile_is_read_only_where_there_is_no_toml(load):
    Path("Procfile").write_text("other: serve")
    assert list(loading.load(None).plan.services) == ["other"]
    assert list(load(WEB).plan.services) == ["web"]
    assert list(loading.load("Procfile").plan.services) == ["other"]


def test_no_message_quotes_a_command_or_a_value(load):
    with pytest.raises(ConfigError, match="4 mistakes") as raised:
        load(
            '[process.a]\ncommand = ["s3cret", 1.5]\nenv = { "A=s3cret" = "", B = ["s3cret"] }\n'
            '[process.b]\ncommand = "x"\nenv = "A=s3cret"'
        )
    assert "s3cret" not in str(raised.value)


@pytest.mark.parametrize(
    ("content", "folder"),
    [
        ('data_dir = "state"\nnonsense = 1', "state"),
        ('data_dir = "state" # here\r\n[broken', "state"),
        ("[broken", ".durafold"),
    ],
)
def test_the_data_folder_is_found_despite_other_mistakes(tmp_path, content, folder):
    (tmp_path / "app.toml").write_text(content)
    assert find_data_dir(str(tmp_path / "app.toml")) == str(tmp_path / folder)


def test_a_broken_data_dir_line_is_not_taken_for_the_default(tmp_path):
    (tmp_path / "app.toml").write_text('data_dir = "state\n')
    with pytest.raises(ConfigError, match="not valid TOML"):
        find_data_dir(str(tmp_path / "app.toml"))


def test_a_changed_reference_in_the_env_file_is_a_changed_config(load, tmp_path):
    def spec(line):
        (tmp_path / ".env").write_text(line)
        return load(WEB + 'env_file = ".env"').plan.services["web"].spec

    lines = ["A=${B}", "A=${C}", "A='${B}'", "A=${B:-1}", "A=1", "A="]
    assert len({spec(line).env_file_digest for line in lines}) == len(lines)
    assert spec('A="${B}"  # Only the look has changed.') == spec("A=${B}")


def test_a_variable_that_builds_on_itself_in_env_gets_a_warning_without_its_value(load):
    (warning,) = load(WEB + 'env = { PATH = "/s3cret:$PATH", A = "$AB" }').warnings
    assert "does not expand $PATH" in warning and "s3cret" not in warning
