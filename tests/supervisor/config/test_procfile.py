import pytest

from durafold.supervisor.config import procfile
from durafold.supervisor.config.file import ConfigError

PLAIN = "web: python3 -m http.server $PORT\nworker: echo 'café: #1'\n"
DOCUMENT = {
    "process": {
        "web": {"command": "python3 -m http.server $PORT", "env_file": ".env", "port": "5000-5099"},
        "worker": {"command": "echo 'café: #1'", "env_file": ".env", "port": "auto"},
    }
}
SAVED = {
    "plain": PLAIN.encode(),
    "with a byte order mark": PLAIN.encode("utf-8-sig"),
    "by PowerShell": PLAIN.replace("\n", "\r\n").encode("utf-16"),
    "with carriage returns only": PLAIN.replace("\n", "\r").encode(),
    "by DOS": PLAIN.replace("\n", "\r\n").encode() + b"\x1a",
    "without a last newline": PLAIN.strip().encode(),
    "with comments and gaps": ("# app \\\n\n" + PLAIN.replace("\n", " \t\n\n  # x\n  ")).encode(),
    "with other spacing": PLAIN.replace("web: ", "web :\t").replace("r: ", "r:\xa0").encode(),
    "without spacing": PLAIN.replace("web: ", "web:").encode(),
    "with a continued line": PLAIN.replace(" $PORT", " \\\r\n$PORT").encode(),
}


@pytest.fixture(autouse=True)
def _no_inherited_port(monkeypatch):
    monkeypatch.delenv("PORT", raising=False)


def load(folder, content, env=None):
    (folder / "Procfile").write_bytes(content if isinstance(content, bytes) else content.encode())
    if env is not None:
        (folder / ".env").write_text(env)
    return procfile.load(str(folder / "Procfile"))


@pytest.mark.parametrize("way", SAVED)
def test_a_procfile_reads_the_same_however_it_was_saved(tmp_path, way):
    assert load(tmp_path, SAVED[way]) == DOCUMENT


def test_the_port_in_the_env_file_goes_to_web_or_else_to_the_first_process(tmp_path):
    def ports(text):
        processes = load(tmp_path, text, "PORT=3000")["process"]
        return [process["port"] for process in processes.values()]

    assert ports("a: x\nweb: x") == ["auto", 3000]
    assert ports("a: x\nb: x") == [3000, "auto"]
    with pytest.raises(ConfigError, match=r"\.env: PORT: give a number"):
        load(tmp_path, PLAIN, "PORT=http")


def test_web_gets_the_port_of_the_shell_unless_the_env_file_has_one(tmp_path, monkeypatch):
    monkeypatch.setenv("PORT", "8080")
    assert load(tmp_path, PLAIN)["process"]["web"]["port"] == 8080
    assert load(tmp_path, PLAIN, "PORT=3000")["process"]["web"]["port"] == 3000
    monkeypatch.setenv("PORT", "/dev/ttyUSB0")
    assert load(tmp_path, PLAIN, "") == DOCUMENT


def test_release_is_a_task_that_the_others_wait_for(tmp_path):
    processes = load(tmp_path, "release: migrate\napp: serve")["process"]
    assert processes["release"] == {"command": "migrate", "env_file": ".env", "restart": "never"}
    assert processes["app"]["after"] == ["release"]


def test_a_virtual_environment_called_dot_env_is_not_an_env_file(tmp_path):
    (tmp_path / ".env").mkdir()
    assert "env_file" not in load(tmp_path, PLAIN)["process"]["web"]


def test_all_mistakes_are_reported_by_line_without_quoting_a_command(tmp_path):
    with pytest.raises(ConfigError) as caught:
        load(tmp_path, "web: a \\\n b\nrun --key hunter2\nweb: hunter2\nidle:\nhttp://hunter2\n")
    assert [line.split(": ", 1)[1][:28] for line in str(caught.value).splitlines()] == [
        "line 3: write `name: command",
        "line 4: line 1 has the same ",
        "line 5: put the command on t",
        "line 6: write `name: command",
    ]
    assert "hunter2" not in str(caught.value)


def test_a_procfile_without_a_process_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="it names no process"):
        load(tmp_path, "# nothing yet\n")


def test_a_procfile_is_known_by_its_name(tmp_path):
    assert all(map(procfile.is_procfile, ["a/Procfile", "Procfile.dev", "dev.procfile"]))
    assert not any(map(procfile.is_procfile, ["durafold.toml", "procfile.toml", "Procfile/x"]))
    assert procfile.find(str(tmp_path)) is None
    (tmp_path / "Procfile.txt").touch()
    assert procfile.find(str(tmp_path)) == str(tmp_path / "Procfile.txt")
