"""`durafold init`, and the real supervisord beside what it writes."""

import json
import os
import shutil
import subprocess
import tomllib

import pytest

from durafold.supervisor.config import loading
from tests.end_to_end.project import Project, kill_all_in, until
from tests.support.invoking import invoke

BACKOFF = {"delay": "1s", "reset_after": "1s", "attempts": 4}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PORT", raising=False)


def save(name, text):
    os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
    with open(name, "wb") as file:
        file.write(text if isinstance(text, bytes) else text.encode())


def convert(text):
    """The config's document, and what was not carried over."""
    save("supervisord.conf", text)
    found = invoke("init", "-o", "-", "--json").json
    notes = {it["place"]: it["text"] for it in found["not_carried_over"]}
    return tomllib.loads(found["config"]), notes


def program(*lines):
    document, notes = convert("\n".join(["[program:a]", "command=run", *lines]))
    return document["process"]["a"], notes


REPORT = """#!/bin/sh
name=$1
{ grep -E 'open files|processes' /proc/self/limits
pwd; umask; printf '<%s>\\n' "$@"; env | grep -E '^(T_|PORT=)' | sort; } > "$OUT/.$name"
mv "$OUT/.$name" "$OUT/$name"
exec sleep 600
"""
MAIN = """
[supervisord]
nodaemon=true
minfds=1025
minprocs=2000
environment=T_SHARED="a,b",T_BOTH=top,T_MADE="%(ENV_GIVEN)s/x",PORT=7000
[include]
files = conf.d/*.conf
[DEFAULT]
umask=027
[program:quoting]
command=%(here)s/report quoting "a b" 'c"d' e\\ f "" $HOME * && 100%% a;b a#b ; a comment
  continued
environment=T_BOTH="own",T_RAW="a\\b 'c'",T_BARE=/x:y,
  T_EMPTY="",PORT="7001"
[program:inherited]
COMMAND: %(here)s/report inherited x%(ENV_GIVEN)s "y%(ENV_GIVEN)s" %(ENV_T_OWN)s %(ENV_T_SHARED)s
  '%(host_node_name)s' "%(ENV_T_PATH)s" %(ENV_STAR)s
environment=T_OWN=mine,T_PATH="/bin:%(ENV_T_PATH)s",T_WAS="%(ENV_T_OWN)s"
directory=%(ENV_OUT)s
[group:pool]
programs=plain,padded
"""
INCLUDED = """
[program:plain]
command=%(here)s/../report %(program_name)s%(process_num)d %(group_name)s %(numprocs)d
process_name=plain%(process_num)d
environment=T_NUMBER=%(process_num)s
numprocs=2
directory=%(here)s
[program:padded]
command=%(here)s/../report padded%(process_num)02d
process_name=%(program_name)s_%(process_num)02d
numprocs=2
numprocs_start=9
[program:quoting]
umask=077
"""


@pytest.mark.thorough
@pytest.mark.skipif(not shutil.which("supervisord"), reason="supervisord is not installed")
def test_children_get_the_arguments_variables_folder_and_umask_that_supervisord_gives(tmp_path):
    save("report", REPORT)
    os.chmod("report", 0o755)
    save("supervisord.conf", MAIN)
    save("conf.d/pool.conf", INCLUDED)
    invoke("init")
    out = tmp_path / "out"
    env = {**os.environ, "OUT": str(out), "GIVEN": "1 2", "T_PATH": "/p", "T_OWN": "outer"}
    env["STAR"] = "/*"

    def reports():
        until(lambda: len(list(out.glob("[!.]*"))) == 6, "each program's report")
        return {it.name: it.read_text() for it in out.iterdir()}

    try:
        out.mkdir()
        with subprocess.Popen(["supervisord", "-s", "-c", "supervisord.conf"], env=env) as real:
            try:
                wanted = reports()
            finally:
                real.terminate()
        shutil.rmtree(out)
        out.mkdir()
        Project(tmp_path).run("up", "-d", env=env)
        assert reports() == wanted
    finally:
        kill_all_in(tmp_path)
    assert "1 2" not in (tmp_path / "durafold.toml").read_text()


@pytest.mark.parametrize(
    ("lines", "table"),
    [
        ([], {"restart": "on-failure", "backoff": BACKOFF}),
        (["autorestart=true"], {"backoff": BACKOFF}),
        (["exitcodes="], {"backoff": BACKOFF}),
        (["autorestart=false"], {"restart": "never", "task": False}),
        (["autorestart=no", "startsecs=0", "autostart=off"], {"task": True, "autostart": False}),
        (
            ["autorestart=true", "startsecs=5", "startretries=999999999"],
            {"backoff": {"delay": "1s", "reset_after": "5s"}},
        ),
        (
            ["autorestart=0", "startsecs=0", "stopsignal=quit", "stopwaitsecs=60", "stopasgroup=1"],
            {"task": True, "stop": {"signal": "SIGQUIT", "timeout": "60s", "order": "at-once"}},
        ),
        (
            ["autorestart=1", "user=app", "numprocs=3", "stdout_logfile_maxbytes=1MB"],
            {"user": "app", "replicas": 3, "backoff": BACKOFF, "output": {"limit": "11MiB"}},
        ),
        (["autorestart=1", "stdout_logfile=/dev/stdout"], {"backoff": BACKOFF}),
    ],
)
def test_a_programs_keys_are_carried_over(lines, table):
    assert program(*lines) == ({"command": ["run"], **table}, {})


def test_the_daemons_settings_reach_every_process():
    text = "[supervisord]\nuser=app\numask=7\ndirectory=/srv\nminfds=4096\n[program:a]\ncommand=x"
    document, _ = convert(text + "\ndirectory=a")
    assert (document["umask"], document["limits"]) == ("007", {"open_files": {"at_least": 4096}})
    assert (document["process"]["a"]["user"], document["process"]["a"]["cwd"]) == ("app", "/srv/a")


def test_priority_becomes_after_but_nothing_waits_for_what_may_never_run():
    ranks = {"db": "1", "manual": "2\nautostart=false", "once": "3\nautorestart=false", "web": "4"}
    text = "".join(f"[program:{name}]\ncommand=x\npriority={it}\n" for name, it in ranks.items())
    document, notes = convert(
        text + "[program:first]\ncommand=x\n[group:g]\nprograms=first\npriority=0"
    )
    after = {name: table.get("after") for name, table in document["process"].items()}
    assert after == {
        "first": None,
        "db": ["first"],
        "manual": ["db"],
        "once": ["db"],
        "web": ["db"],
    }
    assert {"priority", "the priority of once", "[group:g]"} == notes.keys()


def test_what_is_not_carried_over_is_on_the_terminal_and_in_the_file_without_any_value():
    save(
        "supervisord.conf",
        "[inet_http_server]\npassword=hunter2\n[eventlistener:mail]\ncommand=hunter2\n"
        "[program:bad]\ncommand=date +%Y hunter2\n"
        "[program:a b\x1b[31m]\ncommand=x\nexitcodes=0,2\nstdout_logfile=/x\ncolour=hunter2\n",
    )
    said = invoke("init").out
    with open("durafold.toml") as file:
        written = " ".join(file.read().replace("#  ", "").split())
    for text in (said, written):
        assert "hunter2" not in text and "\x1b" not in text
        for words in ("[inet_http_server]", "[eventlistener:mail]", "write %%", "colour"):
            assert words in text
        assert "an exit with 2" in text and "stdout_logfile" in text
    assert list(loading.load("durafold.toml").plan.services) == ["a_b__31m"]


def test_a_process_whose_user_is_not_known_does_not_start_by_itself(monkeypatch):
    table, notes = program("user=%(ENV_WHO)s")
    assert table["autostart"] is False and "$WHO" in notes["[program:a] user"]
    monkeypatch.setenv("WHO", "app")
    assert program("user=%(ENV_WHO)s")[0]["user"] == "app"


def test_quotes_in_a_variable_that_is_split_into_arguments_are_listed(monkeypatch):
    monkeypatch.setenv("OPTS", '--name "my app"')
    notes = convert("[program:a]\ncommand=run %(ENV_OPTS)s")[1]
    assert "quotes" in notes["[program:a] %(ENV_OPTS)s"] and "my app" not in str(notes)
    assert not convert("[program:a]\ncommand=run '%(ENV_OPTS)s'")[1]


def test_a_port_that_was_inherited_is_asked_for():
    assert "port = " in program('environment=PORT="%(ENV_PORT)s"')[1]["[program:a] %(ENV_PORT)s"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_reads_like_a_clean_one(encoding):
    text = '[program:a]\ncommand=run "café" ; why\nenvironment=A="1",\n  B="2"\n'
    assert convert(text.replace("\n", "\r\n").encode(encoding)) == convert(text)


def test_a_procfile_gives_the_same_processes_from_any_folder():
    save("app/Procfile", 'web: serve "$PORT" \\\n  --fast\nrelease: migrate\nwork.er: it\'s\n')
    save("app/.env", "PORT=8123\n")
    assert "8123" in invoke("init", "app/Procfile").out
    services = loading.load("durafold.toml").plan.services
    assert services == loading.load("app/Procfile").plan.services


def test_nothing_is_overwritten_and_a_private_source_gives_a_private_config():
    save("Procfile", "web: serve\n")
    os.chmod("Procfile", 0o640)
    assert invoke("init", "--json").json["processes"] == ["web"]
    assert os.stat("durafold.toml").st_mode & 0o777 == 0o600
    save("durafold.toml", "# mine")
    os.symlink("nowhere", "link.toml")
    for output in ("durafold.toml", "link.toml"):
        error = json.loads(invoke("init", "-o", output, "--json", status=1).out)["error"]
        assert error["code"] == "config_exists"
    assert os.path.getsize("durafold.toml") == 6 and not os.path.exists("nowhere")


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({}, "there is no supervisord.conf or Procfile here"),
        ({"Procfile": "a: b", "supervisord.conf": ""}, "name the one to read"),
        ({"supervisord.conf": "[include]\nfiles=conf.d/*"}, "no file matches conf.d/*"),
        ({"supervisord.conf": "[program:a]\nhunter2\n"}, "line 2 is neither"),
        ({"supervisord.conf": "hunter2=x\n"}, "line 1 comes before any [section]"),
        ({"supervisord.conf": "[program:a]\ncommand=x\nnumprocs=99999"}, "from 1 to 2,000"),
        ({"supervisord.conf": '[program:a]\ncommand=x\nenvironment=A="hunter2'}, "not closed"),
    ],
)
def test_a_source_that_gives_no_config_is_refused_with_the_cause(files, words):
    for name, text in files.items():
        save(name, text)
    said = invoke("init", status=2).err
    assert words in said and "hunter2" not in said and not os.path.exists("durafold.toml")
