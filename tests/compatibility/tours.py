"""Runs every verb that has `--json`, to learn the fields, metrics and exit statuses."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

from durafold import box
from durafold.supervisor.control.client import Client
from tests.compatibility.recordings import copy_of, recordings
from tests.end_to_end.project import PROGRAMS, Project, kill_all_in
from tests.support.invoking import invoke

CONFIG = """\
data_dir = "data"
region = "eu-west"

[proxy]
listen = "127.0.0.1:0"

[process.greeter]
command = "echo hello, $WHO; echo a warning >&2; exec sleep 600"
env = { WHO = "world" }
env_file = ".env"
ready = { command = "true" }
stop = { quiet = "true" }

[process.worker]
command = ["sleep", "600"]
replicas = 1
after = ["greeter"]

[process.cued]
command = "until [ -e cue ]; do sleep 0.05; done; echo last words; exit 7"
restart = "never"

[process.broken]
command = "echo no luck; exit 3"
backoff = { delay = "10ms", attempts = 2 }

[process.web]
policy = "proxied"
command = "exec python3 release_web.py"

[instance."notes.example.com"]
command = "exec python3 notes.py"
"""
HOST = "notes.example.com"
_SILENT = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
SCOPE = ("--server", "s1", "--workspace", "main")

_FREE = ("data", "state", "before", "after", "labels", "limits", "wanted")
"""These hold a machine's own values, or are keyed by the user's names."""


class Tour:
    def __init__(self):
        self.facts = {}

    def run(self, verb, *arguments, status=0, keyed=0):
        """`keyed` is how many levels of names the result has, if it has no fields."""
        said = invoke(*verb.split(), "--json", *arguments, status=status).out
        try:
            results = [json.loads(said)]
        except ValueError:
            results = [json.loads(line) for line in said.splitlines()]
        name = verb + "".join(f" {it}" for it in arguments if it == "--step")
        self.facts[f"{name} --json"] = ""
        for result in results:
            self.note(f"{name} --json ", result, keyed)
        return results[0] if results else None

    def note(self, name, value, keyed=0):
        if isinstance(value, list):
            for item in value:
                self.note(f"{name}[]", item, keyed)
        elif isinstance(value, dict):
            for key, inner in value.items():
                field = f"{name}.{'*' if keyed else key}"
                self.facts[field] = ""
                if keyed > 1 or not (keyed or key in _FREE):
                    self.note(field, inner, max(keyed - 1, 0))

    def metrics(self):
        self.run("metrics")
        for line in invoke("metrics").out.splitlines():
            if found := re.match(r"# TYPE (\w+) (\w+)", line):
                self.facts[f"metric {found[1]}"] = found[2]
            elif found := re.match(r"(\w+)\{(.*)\}", line):
                for label in re.findall(r'(\w+)="', found[2]):
                    self.facts[f"metric {found[1]} label {label}"] = ""

    def exit_status(self, case, *arguments):
        invoke(*arguments, status=(status := _AnyStatus()))
        self.facts[f"exit status when {case}"] = str(status.seen)


class _AnyStatus:
    """Equals whatever status it is compared with, and remembers that."""

    def __eq__(self, status):
        self.seen = status
        return True


def of_a_log():
    """The verbs that need no supervisor, on the oldest recording."""
    tour = Tour()
    with tempfile.TemporaryDirectory() as scratch:
        with contextlib.chdir(copy_of(recordings("every-event")[0], Path(scratch))):
            _use_a_library_log(tour)
        with contextlib.chdir(copy_of(recordings("supervisor")[0], Path(scratch))):
            _read(tour)
            _damage(tour)
    return tour.facts


def _read(tour):
    kept = tour.run("verify")
    for verb in ("status", "check", "instance list"):
        tour.run(verb)
    tour.run("systemd")
    tour.run("env", "greeter")
    tour.run("logs", "greeter")
    tour.run("tail", "-n", 1000)
    tour.run("top", "--once")
    tour.run("replay", keyed=2)
    tour.run("replay", "--step", "--machine", "release")
    tour.run("diff", kept["first_seq"], kept["last_seq"])
    for name in ("broken", "greeter", "v2", HOST):
        tour.run("why", name)
    tour.run("why", "nobody", status=1)
    tour.run("graph", "box-id")
    tour.metrics()
    tour.exit_status("done", "verify")
    tour.exit_status("refused", "why", "nobody")
    tour.exit_status("the usage is wrong", "verify", "--no-such-flag")
    Path("wrong.toml").write_text("comand = 1")
    tour.exit_status("the config is wrong", "check", "-c", "wrong.toml")


def _use_a_library_log(tour):
    data, app = ("--data-dir", "imported"), ("--app", "tests.compatibility.kettle:kettle")
    tour.run("export", "again.jsonl", "--data-dir", "data")
    tour.run("import", "again.jsonl", *data)
    tour.run("box list", *data)
    tour.run("retry", "tea", *data)
    tour.run("send", "kettle", "tea", "Want", '{"degrees": 1}', *data, *app)
    tour.run("compact", *data, *app)


def _damage(tour):
    segment = max(Path("data/log").glob("*.log"), key=os.path.getsize)
    content = segment.read_bytes()
    segment.write_bytes(content[:2000] + b"\1" + content[2001:])
    tour.exit_status("the log is damaged", "verify")
    tour.run("repair", "--dry-run")


def of_a_supervisor():
    tour = Tour()
    with tempfile.TemporaryDirectory() as scratch, supervised(Path(scratch), tour):
        _adoption(tour)
        tour.metrics()
        tour.run("status")
        tour.run("doctor", status=mock.ANY)
        invoke("down")
        _boxes(tour)
    return tour.facts


@contextlib.contextmanager
def supervised(folder, tour):
    """Puts a supervisor in `folder` through its verbs, and leaves it up within the block."""
    project = Project(folder)
    project.data = folder / "data"
    project.client = Client(str(project.data))
    project.config.write_text(CONFIG)
    (folder / ".env").write_text("WHO=everybody\n")
    for release in (".", "v1", "v2"):
        (folder / release).mkdir(exist_ok=True)
        shutil.copy(PROGRAMS / "release_web.py", folder / release)
    shutil.copy(PROGRAMS / "notes.py", folder)
    try:
        with contextlib.chdir(folder):
            invoke("up", "-d")
            tour.run("wait", "greeter", "worker", "web")
            project.row("broken", state="failed")
            invoke("compact")
            for steps in (_processes, _jobs, _releases, _instances):
                steps(tour, project)
            yield project
    finally:
        kill_all_in(folder)


def _processes(tour, project):
    invoke("start", "broken", status=mock.ANY)
    project.row("broken", state="failed")
    for verb in ("stop", "start", "restart"):
        tour.run(verb, "greeter")
    tour.run("signal", "greeter", "CONT")
    tour.run("scale", "worker", 2)
    for request in ("meter", "preflight"):
        tour.note(f'reply to "{request}" ', project.client.ask(request))


def _adoption(tour):
    invoke("stop", "cued")
    with subprocess.Popen(["sleep", "600"], start_new_session=True, **_SILENT) as foreign:
        try:
            tour.run("adopt", "cued", "--pid", foreign.pid)
        finally:
            foreign.kill()


def _releases(tour, project):
    tour.run("deploy", "v1", "--id", "v1", "--revision", "abc123")
    tour.run("deploy", "v2", "--id", "v2")
    project.row("web", release="v2", state="running")
    tour.run("rollback")
    project.config.write_text(f"{CONFIG}\n[releases]\nkeep = 9\n")
    tour.run("up", "-d")  # It replaces the owner.


def _jobs(tour, project):
    action = '{"version": 1, "executable_key": "app"}'
    script = "#!/bin/sh\nexec sleep 600\n"
    tour.run("job capabilities")
    tour.run("job files.write", "app", *SCOPE, "--executable", "--content", script)
    tour.run("job config.write", "run.json", *SCOPE, "--content", action, "--command-id", "first")
    tour.run("job files.read", "run.json", *SCOPE)
    tour.run("job files.read", "missing", *SCOPE, status=1)
    tour.run("job files.list", ".", *SCOPE)
    for capability in ("start", "status", "stop"):
        tour.run(f"job process.{capability}", "run.json", *SCOPE)
    tour.run("job cancel", "nothing")
    scope = {"server": "s1", "workspace": "main"}
    job = {"id": "j", "scope": scope, "capability": "files.read", "target": "run.json"}
    with tempfile.NamedTemporaryFile("w") as file:
        print(json.dumps(job), file=file, flush=True)
        tour.run("job run", file.name)


def _instances(tour, project):
    for verb in ("wake", "park"):
        tour.run(f"instance {verb}", HOST)
    tour.run("instance move", HOST, "--cancel")  # It prints what a move does, and needs no target.
    tour.run("instance list")


def _boxes(tour):
    with (
        box.Simulator() as boat,
        mock.patch.dict(os.environ, BOAT_BASE_URL=boat.base_url, BOAT_API_KEY=boat.api_key),
    ):
        tour.run("box ensure", "ada")
        tour.run("box exec", "ada", "echo hello")
        tour.run("box list")
        stray = boat.add_box("stray")
        tour.run("box resolve", "bob")
        tour.run("box adopt", "bob", stray)
        tour.run("box forget", "bob")
        tour.run("box stop", "ada")
        tour.run("box delete", "ada")
    with Project(Path.cwd()).begin("box", "simulate", "--port", "0", "--json") as simulator:
        try:
            tour.facts["box simulate --json"] = ""
            tour.note("box simulate --json ", json.loads(simulator.stdout.readline()))
        finally:
            simulator.kill()
