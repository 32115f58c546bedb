"""Secrets go into a real supervisor by every route. They arrive, and show nowhere else.

Each supervisor has a process named after the canary `tracer`, which every search must find.
"""

import contextlib
import json
import os
import socket
import subprocess
from pathlib import Path

import pytest

from durafold.os import sockets
from durafold.supervisor.builtin import MACHINES
from tests.end_to_end.project import PATIENCE, SLEEP, kill, program, running_in, until
from tests.privacy import looking
from tests.privacy.canaries import stored
from tests.privacy.looking import said
from tests.privacy.modes import open_to_others
from tests.supervisor.instance.site import require_litestream
from tests.support.invoking import invoke

PROXY = '[proxy]\nlisten = "127.0.0.1:0"\n'
KEEPERS = ("specs/", "output/", "workspaces/")


class Search:
    def __init__(self, project, canaries):
        self._project, self._canaries = project, canaries
        self.shown = {}
        self.kept = {}
        """The routes whose secrets have been seen in each of `KEEPERS`."""

    def _add(self, name, text):
        self.shown[f"{name} ({len(self.shown)})"] = text

    def run(self, *arguments, **options):
        self._add(arguments[0], text := said(*arguments, **options))
        return text

    def arrived(self, *routes):
        """Waits until the processes have written those secrets to the file `arrived`."""
        file = self._project.folder / "arrived"
        until(lambda: file.exists() and {*routes} <= self._canaries.found(file.read_text()), routes)

    def look(self, doctor_status=0):
        project = self._project
        for verb in (["status"], ["status", "--json"], ["top", "--once"], ["metrics"]):
            assert self._canaries["tracer"] in self.run(*verb)
        for verb in ("check", "systemd"):
            self.run(verb)
        self.run("doctor", "--json", status=doctor_status)
        for it in running_in(project.data):
            with contextlib.suppress(OSError):
                self._add("ps", Path(f"/proc/{it.pid}/cmdline").read_bytes())
        self._read_disk()

    def _read_disk(self):
        assert open_to_others(self._project.data) == {}
        for name, content in stored(self._project.data).items():
            if name in KEEPERS:
                self.kept.setdefault(name, set()).update(self._canaries.found(content) - {"tracer"})
            else:
                self._add(name, content)

    def conclude(self):
        """The leaks, and the routes that `why` shows as a command and as output."""
        project, found = self._project, self._canaries.found
        commands, output = set(), set()
        for name, explanation in looking.explanations().items():
            run = explanation.get("run") or {}
            commands |= found(json.dumps(run.pop("command", None)))
            output |= found(json.dumps(run.pop("output", None)))
            self._add(f"why {name}", json.dumps(explanation))
        self.run("down")
        self._read_disk()
        whole = looking.views(project.folder) | looking.folded(project.data, MACHINES)
        assert open_to_others(project.data) == {}
        assert [name for name, text in whole.items() if "tracer" not in found(text)] == []
        leaks = self._canaries.leaks(self.shown | whole)
        leaks = {name: rest for name, routes in leaks.items() if (rest := routes - {"tracer"})}
        return leaks, commands, output


@pytest.fixture
def search(project, canaries, monkeypatch):
    monkeypatch.chdir(project.folder)
    return Search(project, canaries)


def tell(*words):
    return f"echo {' '.join(words)} >> arrived"


def send(port, request):
    with socket.create_connection(("127.0.0.1", port), PATIENCE) as connection:
        connection.sendall(request.encode())
        return connection.makefile("rb").readline().decode()


def request(c, host="a.test", extra=""):
    return (
        f"POST /{c['request path']}?key={c['query string']} HTTP/1.1\r\nHost: {host}\r\n"
        f"Authorization: Bearer {c['request header']}\r\nCookie: a={c['cookie']}\r\n{extra}"
        f"Content-Length: {len(c['request body'])}\r\n\r\n{c['request body']}"
    )


def test_secrets_of_processes_probes_hooks_and_sinks(
    project, search, canaries, gossip, monkeypatch
):
    c, file = canaries, project.folder / "app.env"
    file.write_text(f"FROM_FILE={c['env file']}\nA={c['shadowing value']}")
    (project.folder / "words").write_text(f"{c['output']}\n")
    monkeypatch.setenv("INHERITED", c["inherited"])
    monkeypatch.setenv("DURAFOLD_OUTPUT_TOKEN", c["token variable"])
    variables = {"env": {"A": c["shadowed value"], "B": c["env"]}, "env_file": "app.env"}
    rests = {"backoff": {"delay": "1h"}}

    def probed(how):
        url = f"http://u:{c['probe password']}@{gossip.address}/{how}?key={c['probe url']}"
        if how == "accept":
            return {"command": SLEEP, "ready": {"http": url}}
        return {"command": SLEEP, "live": {"http": url, "interval": "10ms", "failures": 1}, **rests}

    def sink(how):
        return f'[output]\nurl = "http://{gossip.address}/{how}?key={c["sink url"]}"\n'

    words = "$B $FROM_FILE $INHERITED $DURAFOLD_OUTPUT_TOKEN"
    processes = {
        c["tracer"]: {
            "command": f"{tell(c['command'], words)}; cat words; cat words >&2; exec sleep 600",
            "ready": {"command": tell(c["probe command"])},
            "stop": {
                "quiet": tell(c["quiet hook"]),
                "drain": f"{tell(c['drain hook'])}; exit 1",
                "command": f"{tell(c['stop hook'])}; kill $DURAFOLD_PID",
            },
            **variables,
        },
        "fails": {"command": ["sh", "-c", f"{tell('$0')}; cat words; exit 3", c["argument"]]}
        | variables
        | rests,
        "unsplit": {"command": [f"app --key {c['unsplit command']}"], **rests},
        "assigns": {"command": [f"KEY=/{c['assignment']}/", "app"], **rests},
        "unprobed": {"command": SLEEP, "ready": {"command": [f"ask {c['unsplit probe']}"]}},
        **{how: probed(how) for how in ("accept", "refuse", "garble")},
    }
    processes["unprobed"]["ready"] |= {"timeout": "1ms"}
    processes["unprobed"] |= rests
    project.configure(sink("refuse"), **processes)
    assert "can't be executed: app ...: No such file" in search.run("up", "-d")
    search.arrived("command", "argument", "env", "env file", "inherited", "probe command")
    for name in ("fails", "refuse", "garble", "unprobed"):
        project.row(name, state="backoff")
    project.row("accept", ready=True)
    until(lambda: "status 403" in json.dumps(project.client.status()), "a refused delivery")
    search.run("env", "fails", "--json")
    search.look()

    project.keeps_owner = True
    project.apply(sink("garble") + f'token = "{c["token"]}"', **processes)
    until(lambda: "ProtocolError" in json.dumps(project.client.status()), "a garbled answer")
    search.look()
    password = sink("accept").replace("//", f"//u:{c['sink password']}@")
    project.apply(password, **processes)
    until(lambda: "sink password" in c.found(gossip.heard), "a delivery")
    sent = {"probe url", "probe password", "sink url", "token", "token variable", "output"}
    assert sent <= c.found(gossip.heard)

    file.write_text(f"A='{c['broken env file']}")
    assert "line 1" in search.run("restart", "fails", status=1)
    file.write_text("")
    search.run("stop", c["tracer"])
    search.arrived("quiet hook", "drain hook", "stop hook")
    assert "token variable" not in c.found((project.folder / "arrived").read_text())

    leaks, commands, output = search.conclude()
    assert leaks == {}
    assert commands == {"command", "argument", "unsplit command", "assignment"}
    assert output == search.kept["output/"] == {"output"}
    never_stored = {"env file", "shadowing value", "broken env file", "inherited", "output"}
    assert search.kept["specs/"] == c.keys() - never_stored - {"tracer"}


def test_secrets_of_deploys_and_of_proxied_requests(project, search, canaries):
    c, app = canaries, project.folder / "app.py"
    app.write_text(
        "import os, socket\n"
        "server = socket.create_server(('127.0.0.1', int(os.environ['PORT'])))\n"
        "while True:\n"
        "    with server.accept()[0] as client, open(os.environ['ARRIVED'], 'ab', 0) as arrived:\n"
        "        heard = b''\n"
        "        while not heard.partition(b'\\r\\n\\r\\n')[2] and (more := client.recv(999)):\n"
        "            heard += more\n"
        "            if b'durafold-probe' in heard:\n"
        "                break\n"
        "        arrived.write(heard + os.environ['KEY'].encode())\n"
        "        if heard and b'Drop:' not in heard:\n"
        "            head = heard if b'Garble:' in heard else b'HTTP/1.0 200 OK'\n"
        "            client.sendall(head + b'\\r\\n\\r\\n')\n"
    )
    env = {"ARRIVED": str(project.folder / "arrived"), "KEY": c["release env"]}
    step = f"echo {c['deploy step']} $KEY >> $ARRIVED; test ! -e broken || ! cat broken"
    project.configure(
        PROXY,
        web={"policy": "proxied", "command": [*program("")[:3], str(app)], "env": env},
        **{c["tracer"]: {"policy": "companion", "task": True, "command": step, "env": env}},
    )
    for name in ("v1", "v2"):
        (project.folder / name).mkdir()
    (project.folder / "v2/broken").write_text(c["output"])
    search.run("up", "-d")
    search.run("deploy", "v1")
    assert c.found(said("deploy", "v2", status=1)) == {"tracer", "output"}  # It quotes the end.
    port = project.client.status()["proxy"]["port"]
    answers = [
        send(port, request(c, extra=extra))
        for extra in ("", "Drop: 1\r\n", "Garble: 1\r\n", f"Bad {c['malformed header']}\r\n")
    ]
    assert [it.split()[1] for it in answers] == ["200", "502", "502", "400"]
    search.arrived(*c.keys() - {"tracer", "output", "malformed header"})
    search.look()

    leaks, commands, output = search.conclude()
    assert (leaks, commands) == ({}, {"deploy step"})
    assert output == search.kept["output/"] == {"output"}
    assert search.kept["specs/"] == {"release env", "deploy step"}


def test_secrets_of_a_procfile_jobs_an_adopted_process_and_control_requests(
    project, search, canaries
):
    c, arrived = canaries, project.folder / "arrived"
    (project.folder / ".env").write_text(f"KEY={c['.env']}")
    procfile = project.folder / "Procfile"
    procfile.write_text(f"{c['tracer']}: {tell(c['Procfile'], '$KEY')}; exec sleep 600\n")
    search.run("up", "-d")

    def job(capability, target, *more, **options):
        return search.run(
            "job", capability, target, "--server=s", "--workspace=w", *more, **options
        )

    script = f"#!/bin/sh\necho {c['job file']} $1 $KEY >> {arrived}\nexit 1"
    action = {"version": 1, "executable_key": "app", "arguments": [c["job argument"]]}
    action |= {"environment": {"KEY": c["job env"]}}
    job("files.write", "app", "--executable", given=script)
    job("config.write", "run.json", "--content", json.dumps(action))
    job("process.start", "run.json")
    search.arrived("Procfile", ".env", "job file", "job argument", "job env")
    refused = c["refused job content"]
    job("files.write", "app", "--expected-version=9", "--content", refused, status=1)
    for mistake in (
        json.dumps(action)[:-3],
        json.dumps(action | {"arguments": c["job argument"]}),
        json.dumps(action | {"environment": [f"KEY={c['job env']}"]}),
        json.dumps(action | {"environment": {f"KEY={c['job env']}": ""}}),
    ):
        job("config.write", "bad.json", given=mistake)
        assert "no sound action file" in job("process.start", "bad.json", status=1)
    write = {"id": "j", "scope": {"server": "s", "workspace": "w"}, "capability": "files.write"}
    write |= {"target": "f", "content": refused}
    for mistake in (write | {"content": [refused]}, write | {"data": refused + "!"}):
        search.run("job", "run", given=json.dumps(mistake), status=2)
    with sockets.connect(str(project.data / "control.sock")) as connection:
        connection.settimeout(PATIENCE)
        whole = json.dumps({"v": 1, "command": "job", "job": write, "token": c["control field"]})
        connection.sendall(f"{whole[:-2]}\n{whole}\n".encode())
        replies = connection.makefile()
        search.shown["control"] = replies.readline() + replies.readline()
    assert search.shown["control"].count("bad_request") == 2

    procfile.write_text(procfile.read_text() + "old: sleep 600\n")
    argv = ["sh", "-c", "read never", c["adopted argument"]]
    env = {**os.environ, "KEY": c["adopted env"]}
    quiet = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(argv, env=env, cwd=project.folder, **quiet) as old:
        search.run("adopt", "old", "--pid", old.pid, "--port", 1)
        assert project.environment("old")["KEY"] == c["adopted env"]
        kill(project.owner)
        project.adopted("old")
        search.look()
        leaks, commands, output = search.conclude()
    assert (leaks, commands, output) == ({}, {"Procfile", "job argument"}, set())
    assert search.kept["specs/"] == {"Procfile", "job argument", "job env"}
    assert search.kept["workspaces/"] == {"job file", "job argument", "job env"}


@pytest.mark.thorough
def test_secrets_of_instances_and_of_their_stores(project, search, canaries, gossip, monkeypatch):
    pytest.importorskip("obstore")
    require_litestream()
    c, store = canaries, project.folder / "new/store"
    gossip.knows = c["s3 secret key"]
    monkeypatch.setenv("LITESTREAM_ACCESS_KEY_ID", c["s3 key id"])
    monkeypatch.setenv("LITESTREAM_SECRET_ACCESS_KEY", c["s3 secret key"])
    usual = f'command = {json.dumps(program("notes"))}\nenv.LAST_WORDS = "{c["instance env"]}"\n'
    project.configure(
        f'{PROXY}[instance."a.test"]\n{usual}replica = "{store}"\n'
        f'[instance."b.test"]\n{usual}replica = "s3://bucket/x?endpoint=http://{gossip.address}"',
        **{c["tracer"]: {"command": SLEEP}},
    )
    search.run("up", "-d")
    port = project.client.status()["proxy"]["port"]
    assert " 200 " in send(port, request(c))
    assert " 200 " not in send(port, request(c, "b.test"))
    assert "[key]" in search.run("instance", "wake", "b.test", status=1)
    assert "s3 key id" in c.found(gossip.heard)
    search.look()
    database = c.found(stored(project.data)["instances/"])
    assert database == {"request body"}
    search.run("instance", "park", "a.test")
    search.run("instance", "list", "--json")
    assert open_to_others(project.folder / "new") == {}

    leaks, commands, output = search.conclude()
    assert set().union(*leaks.values()) <= {"request body", "instance env"}  # The app's own rows.
    assert {name.split()[0] for name in leaks} == {"instances/"}
    assert commands == output == search.kept.get("output/", set()) == set()
    assert search.kept["specs/"] == {"instance env", "s3 key id", "s3 secret key"}


def test_the_text_of_a_sinks_exception_is_only_in_the_diagnostics(project, search, canaries):
    secret = canaries["sink exception"]
    (project.folder / "sinks.py").write_text(f"def keep(batch):\n    raise KeyError({secret!r})")
    talker = {canaries["tracer"]: {"command": "echo hello; exec sleep 600"}}
    project.configure('output.sink = "sinks:keep"', **talker)
    search.run("up", "-d")
    until(lambda: "KeyError" in invoke("status").out, "the failure")
    search.look()
    leaks = search.conclude()[0]
    assert {name.split()[0] for name in leaks} == {"run/"}
    assert secret in (project.data / "run/diagnostics.txt").read_text()
