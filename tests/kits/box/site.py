"""A data folder and a simulator, reached through the library or through the command."""

import contextlib
import json
import os
import subprocess
import time

import pytest

from durafold import Error, Retry, box
from durafold.blocking import open_engine
from durafold.log.reading import open_source
from tests.support.programs import DURAFOLD

KEY = "boat_7Qx2LmN9pR4sT6vW8yZ1aB3c"
OTHER_KEY = "boat_other5Jk8Hg2Fd4Sa6Zx9Cv"
ATTEMPTS = 3
QUICK = Retry(attempts=ATTEMPTS, delay=0.001)
BODY = b'{"ttlSeconds": 28800, "noEnv": true, "visibility": "private"}'


class Site:
    def __init__(self, data, sim):
        self.data = data
        self.sim = sim

    def open(self, key=KEY, serve=True, **options):
        return self.serve(box.Boat(key, self.sim.base_url, **options), serve)

    @contextlib.contextmanager
    def serve(self, provider, serve=True):
        handlers = box.handlers(provider, retry=QUICK, delete_retry=QUICK) if serve else ()
        with open_engine(self.data, box.MACHINES, handlers=handlers) as engine:
            yield box.Boxes(engine, provider)

    def leave_uncertain(self, boxes, owner="ada"):
        """Have a create make a box whose id never arrives. Returns that id."""
        before = set(self.sim.boxes())
        self.sim.fail("create", "lose_reply", ATTEMPTS)
        fails("provider_unavailable", boxes.ensure, owner)
        [box_id] = set(self.sim.boxes()) - before
        return box_id

    def keys(self):
        return [call.headers["idempotency-key"] for call in self.sim.calls("create")]

    def events(self, machine="box"):
        chunks = open_source(self.data).reader(0).chunks()
        entries = [entry for chunk in chunks for entry in chunk if entry.machine == machine]
        return [(entry.type, json.loads(bytes(entry.data))) for entry in entries]

    def types(self, machine="box"):
        return [name for name, _ in self.events(machine)]

    def stored(self):
        return b"".join(path.read_bytes() for path in self.data.rglob("*") if path.is_file())

    @contextlib.contextmanager
    def start(self, *arguments, env=None, prelude="", **options):
        verb, *rest = arguments
        argv = [*DURAFOLD[:-1], prelude + DURAFOLD[-1], "box", verb, "--data-dir", self.data, *rest]
        env = {**os.environ, "BOAT_API_KEY": KEY, "BOAT_BASE_URL": self.sim.base_url, **(env or {})}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
        with subprocess.Popen(argv, env=env, text=True, cwd=self.data.parent, **pipes) as process:
            try:
                yield process
            finally:
                process.kill()

    def run(self, *arguments, status=0, **options):
        with self.start(*arguments, **options) as process:
            out, err = process.communicate(timeout=60)
        assert process.returncode == status, err
        assert "Traceback" not in err
        return subprocess.CompletedProcess(arguments, status, out, err)

    def json(self, *arguments, **options):
        return json.loads(self.run(arguments[0], "--json", *arguments[1:], **options).stdout)


def fails(code, function, *arguments, **options):
    """The message of the error that the call raises."""
    with pytest.raises(Error) as raised:
        function(*arguments, **options)
    assert raised.value.code == code, str(raised.value)
    return str(raised.value)


def move_clock(monkeypatch, seconds):
    """For the engine, the handlers and the service alike."""
    now, now_ns = time.time, time.time_ns
    monkeypatch.setattr(time, "time", lambda: now() + seconds)
    monkeypatch.setattr(time, "time_ns", lambda: now_ns() + int(seconds * 1e9))
