"""Records a release's data folders: `python -m tests.compatibility.recorder NAME`."""

import contextlib
import json
import logging
import os
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec
import trio

from durafold import AttemptFailed, Handler, Retry, box, cleanup, session
from durafold.blocking import open_engine
from durafold.log.reading import read_log
from durafold.projections import InFile, InSQLite, project
from durafold.runtime.front_ends.engine import open_with
from durafold.runtime.front_ends.wiring import Options
from durafold.runtime.host import Host
from tests.compatibility import kettle, tours
from tests.compatibility.driving import bring_about
from tests.compatibility.recordings import MACHINES, RECORDINGS, contents, events_in, steps_in
from tests.compatibility.stored import event_types
from tests.end_to_end.project import freeze, kill_all_in, until
from tests.support.invoking import invoke

REPOSITORY = Path(__file__).parents[2]

_LEFT_OUT = (
    *("runtimes", "v1", "v2", "notes.py", "release_web.py"),
    *(".gitignore", "locks", "counts.json.lock", "diagnostics.txt", "steps", "cue"),
)
"""Copies of the code, and what is not data."""


class _EagerHost(Host):
    save_every = 10


def _quiet_engine(data):
    """It runs no effect, and leaves a table."""
    return open_with(Options(data, MACHINES, host=_EagerHost(), run_effects=False))


def _supervise(folder):
    """Ends with an exit of which only the guardian's receipt knows, and a power cut."""
    with tours.supervised(folder, tours.Tour()) as it:
        until(lambda: all(row["state"] != "stopping" for row in it.rows().values()), "the stops")
        freeze(it.owner)
        it.cue()
        until(lambda: list(it.data.glob("children/*/exited.json")), "the receipt")
        freeze(it.guardian)
        kill_all_in(folder)


def _use_kettles(data):
    def heat(effect: kettle.Heat, attempt):
        raise AttemptFailed("the fuse is out")

    def parked(_):
        return any(it.parked for it in engine.pending_effects(machine, "tea"))

    handlers = [Handler(heat, retry=Retry(attempts=2, delay=0))]
    for machine in (kettle.define(kettle.without_a_timer), kettle.kettle):
        with open_engine(data, [machine], handlers=handlers) as engine:
            engine.send(machine, "tea", kettle.Want(80), command_id="first")
            engine.send(machine, "tea", kettle.Want(80), command_id="idle")
            engine.wait(machine, "tea", parked, timeout=60)
            engine.retry(machine)
            engine.wait(machine, "tea", parked, timeout=60)


def _use_boxes(data):
    with box.Simulator() as simulator:
        boat = box.Boat(simulator.api_key, simulator.base_url)
        with open_engine(data, box.MACHINES, handlers=box.handlers(boat)) as engine:
            boxes = box.Boxes(engine, boat)
            simulator.fail("create", "lose_reply")
            simulator.fail("delete", "rate_limited", retry_after=1)
            for step in (boxes.ensure, boxes.stop, boxes.ensure, boxes.delete):
                step("ada")
            boxes.adopt("bob", simulator.add_box("stray"))
            boxes.forget("bob")
            boxes.ensure("cy")


def _use_sessions(data, folder):
    script = 'echo ready; while read word; do echo "$word"; done'
    provider = session.SubprocessProvider(["sh", "-c", script])
    with open_engine(data, session.MACHINES, handlers=session.HANDLERS) as engine:
        echo = session.Session(engine, "echo", provider)
        for target in ("one", "two"):
            echo.open(target)
            echo.execute("hello")
        echo.close()
        cleanup.make_directory(engine, "builds", "job-1", folder / "scratch")
        cleanup.release(engine, "builds")
        cleanup.hold(engine, "import", "run-7", cleanup.Resource("table", "t7"), outlive=True)


async def _complete(data):
    missing = event_types() - events_in(data)
    print(f"real runs gave {len(event_types()) - len(missing)} of {len(event_types())} event types")
    async with _quiet_engine(data) as engine:
        for machine in MACHINES:
            if names := {name for owner, name in missing if owner == machine.name}:
                await bring_about(engine, machine, names)
    if missing := event_types() - events_in(data):
        sys.exit(f"nothing brought about {sorted(missing)}: add a run, or an example command")


async def _leave_a_table(data):
    async with _quiet_engine(data):
        pass


def _keep(folder, target, **more):
    data = folder / "data"
    trio.run(_leave_a_table, data)
    (folder / "export.jsonl").unlink(missing_ok=True)
    invoke("export", folder / "export.jsonl", "--data-dir", data)
    expected = contents(read_log(data, MACHINES, use_table=False)) | more
    (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")

    def left_out(inside, names):
        special = [
            it for it in names if not (Path(inside, it).is_file() or Path(inside, it).is_dir())
        ]
        return [*_LEFT_OUT, *special]

    shutil.copytree(folder, target, ignore=left_out)


def _note_steps(folder):
    """The state after the first event of each type that changes each set of its fields."""
    steps = {}
    for entry, before, after in steps_in(folder / "data"):
        changed = [
            it for it in after.__struct_fields__ if getattr(before, it) != getattr(after, it)
        ]
        step = {"seq": entry.seq, "state_version": after.__stored_version__, "state": after}
        steps.setdefault((entry.machine, entry.type, *changed), step)
    (folder / "steps.jsonl").write_bytes(msgspec.json.Encoder().encode_lines(steps.values()))


def _project(folder):
    counts = project(kettle.counting([]), folder / "data", InFile(folder / "counts.json"))
    with contextlib.closing(sqlite3.connect(folder / "seqs.sqlite")) as db:
        project(kettle.listing([]), folder / "data", InSQLite(db, reset=kettle.RESET))
    return counts


def _specs(data):
    """The digests that still hold. The proxy's spec names the real interpreter, and is changed."""
    for file in sorted(data.glob("specs/*.json")):
        if (interpreter := os.path.realpath(sys.executable)) in (text := file.read_text()):
            file.write_text(text.replace(interpreter, "/usr/bin/python3"))
        else:
            yield file.stem


def _record_in(scratch):
    logging.disable(logging.WARNING)  # The failures are meant.
    first, second = scratch / "project", scratch / "library"
    _supervise(first)
    with contextlib.chdir(first):
        output = {it: invoke("logs", it, "--json").out.splitlines() for it in ("greeter", "broken")}
    output = {name: list(map(json.loads, lines)) for name, lines in output.items()}
    _keep(first, scratch / "kept" / "supervisor", output=output, specs=list(_specs(first / "data")))
    data = Path(shutil.copytree(first / "data" / "log", second / "data" / "log")).parent
    _use_kettles(data)
    _use_boxes(data)
    _use_sessions(data, second)
    trio.run(_complete, data)
    _note_steps(second)
    _keep(second, scratch / "kept" / "every-event", counts=_project(second))


def _traces_of_this_machine(folder):
    traces = {str(REPOSITORY), sys.prefix, sys.base_prefix, str(Path.home())} - {"/", "/usr"}
    traces |= {f"{socket.gethostname()}-", "/site-packages"}
    files = (it for it in folder.rglob("*") if it.is_file())
    return [
        (str(it), trace) for it in files for trace in traces if trace.encode() in it.read_bytes()
    ]


def record(name):
    """In a process that knows neither this host's name nor where its Python is installed."""
    with tempfile.TemporaryDirectory(prefix="recording-", dir="/tmp") as scratch:
        scratch = Path(scratch)
        (scratch / "venv").symlink_to(sys.prefix)
        environment = {"PATH": os.defpath, "DURAFOLD_HOST_ID": "example", "LANG": "C.UTF-8"}
        command = [scratch / "venv/bin/python", "-m", __spec__.name, "--in", scratch]
        subprocess.run(command, env=environment, cwd=REPOSITORY, check=True)
        if traces := _traces_of_this_machine(scratch / "kept"):
            sys.exit(f"the recording holds traces of this machine: {traces}")
        shutil.rmtree(RECORDINGS / name, ignore_errors=True)
        shutil.copytree(scratch / "kept", RECORDINGS / name)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--in", scratch]:
            _record_in(Path(scratch))
        case [name] if not (RECORDINGS / name).exists() and not name.startswith("-"):
            record(name)
        case _:
            sys.exit("give a NAME that fixtures/data/ does not have: a recording is never replaced")
