"""A real supervisor with a proxy, and the instances that tests add to it."""

import contextlib
import http.client
import itertools
import json
import os
import shutil
import sqlite3
import time

import certifi
import pytest

from durafold.log.reading import open_source
from durafold.supervisor.instance.replicas.address import keys_in
from durafold.supervisor.instance.replicas.objects import Replica
from durafold.supervisor.instance.replicas.stores import open_store
from tests.end_to_end.project import PATIENCE, Project, _toml, program, running_in
from tests.supervisor.instance.seaweed import KEYS
from tests.support.cgroups import join

_numbers = itertools.count(1)


def until(look, what=None):
    """The first true result of `look`. Looks cost the owner work, so they grow rarer."""
    began = time.monotonic()
    while not (seen := look()):
        waited = time.monotonic() - began
        assert waited < 2 * PATIENCE, f"gave up waiting for {what or look}"
        time.sleep(min(0.05 + waited / 4, 1.0))
    return seen


def require_litestream():
    if not shutil.which("litestream"):
        pytest.skip("Litestream is not installed")


def wrap_litestream(folder, monkeypatch, script):
    """For instances that are added from here on, `script` runs before the real program."""
    wrapper = folder / "bin" / "litestream"
    wrapper.parent.mkdir(exist_ok=True)
    wrapper.write_text(f'#!/bin/sh\n{script}\nexec {shutil.which("litestream")} "$@"\n')
    wrapper.chmod(0o755)
    monkeypatch.setenv("PATH", f"{wrapper.parent}{os.pathsep}{os.environ['PATH']}")


def isolate(environ):
    """So that no client has any keys or address but those of the test's own server."""
    for name in list(environ):
        if name.startswith(("AWS_", "LITESTREAM_")) or name.lower().endswith("_proxy"):
            del environ[name]
    environ.update(KEYS, AWS_EC2_METADATA_DISABLED="true")
    environ["AWS_CA_BUNDLE"] = certifi.where()  # Litestream must not be thrown by one.
    environ.pop("PYTHONUNBUFFERED", None)


def replica_in(store, host):
    return Replica(open_store(str(store), keys_in(KEYS)), host, lambda: None)


def contents(store, prefix):
    opened = open_store(str(store), keys_in(KEYS))
    sizes = opened.list(prefix)
    return {name: b"".join(opened.read(f"{prefix}/{name}", size)) for name, size in sizes.items()}


def put(store, prefix, objects):
    opened = open_store(str(store), keys_in(KEYS))
    for name, data in objects.items():
        opened.write(f"{prefix}/{name}", [data], len(data))


def wipe(store, prefix):
    opened = open_store(str(store), keys_in(KEYS))
    opened.delete(prefix, opened.list(prefix))


class Site(Project):
    keeps_owner = True

    def __init__(self, folder, group=None, top="", proxy=""):
        """`group` is a cgroup to hand over."""
        super().__init__(folder)
        self.store = folder / "replicas"
        self.instances = {}
        self.top = (f"cgroup_root = {json.dumps(str(group))}\n" if group else "") + top
        self._group, self._proxy = group, proxy
        self.start()

    def start(self):
        self._write()
        self.run("up", "-d", preexec_fn=self._group and (lambda: join(self._group)))
        self.port = self.client.status()["proxy"]["port"]

    def _write(self):
        tables = "".join(
            f'[instance."{host}"]\n'
            + "".join(f"{k} = {_toml(v)}\n" for k, v in table.items() if v is not None)
            for host, table in self.instances.items()
        )
        proxy = f'[proxy]\nlisten = "127.0.0.1:0"\n{self._proxy}'
        self.config.write_text(f"{self.top}\n{proxy}\n{tables}")

    def reapply(self):
        self._write()
        self.apply()

    def add(self, host=None, **table):
        host = host or f"n{next(_numbers)}.test"
        (self.folder / host).mkdir(exist_ok=True)
        usual = {"command": program("notes"), "cwd": host, "replica": str(self.store)}
        self.instances[host] = {**usual, **table}
        self.reapply()
        return Host(self, host)

    def clear(self):
        for hold in self.folder.glob("*/hold-*"):
            hold.unlink()
        self.instances.clear()
        self.reapply()
        until(lambda: not self.client.ask("instance.list")["instances"], "the instances to go")


class Host:
    """One instance at one supervisor."""

    def __init__(self, site, name):
        self.site, self.name = site, name
        self.folder = site.folder / name
        self.home = site.data / "instances" / name
        self.database = self.home / "db.sqlite"
        self.staging = f"moves/{name}"

    @property
    def store(self):
        return self.site.instances[self.name]["replica"]

    def change(self, **table):
        self.site.instances[self.name].update(table)
        self.site.reapply()

    def request(self, method="GET", path="/", body=None, host=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.site.port, timeout=2 * PATIENCE)
        with contextlib.closing(connection):
            connection.request(method, path, body, {"Host": host or self.name})
            response = connection.getresponse()
            return response.status, response.read()

    def get(self, path="/", **options):
        status, body = self.request("GET", path, **options)
        assert status == 200, (body, self.row())
        return json.loads(body)

    def write(self, *notes):
        for note in notes:
            assert self.request("POST", body=note)[0] == 200, self.row()

    def ask(self, verb, **arguments):
        return self.site.client.ask(f"instance.{verb}", host=self.name, **arguments)

    def refusal(self, verb, **arguments):
        return self.site.refusal(f"instance.{verb}", host=self.name, **arguments)

    def parked_with(self, *notes):
        self.write(*notes)
        return self.ask("park")

    def row(self, **wanted):
        def look():
            rows = self.site.client.ask("instance.list")["instances"]
            row = next(it for it in rows if it["host"] == self.name)
            return row if wanted.items() <= row.items() else None

        return until(look, f"{self.name} to have {wanted}")

    def entries(self):
        """Of the instance and of its two processes."""
        chunks = open_source(self.site.data).reader(0).chunks()
        return [
            it
            for chunk in chunks
            for it in chunk
            if it.key.rpartition("@")[2] == self.name and it.machine in ("instance", "process")
        ]

    def story(self):
        return [f"{it.key.rpartition('@')[0]} {it.type}".strip() for it in self.entries()]

    def steps(self, at_least=0):
        return self.site.lines(f"{self.name}/steps", at_least)

    @contextlib.contextmanager
    def held_at(self, step):
        hold = self.folder / f"hold-{step}"
        hold.touch()
        try:
            yield
        finally:
            hold.unlink()

    def litestream(self):
        """The pids of those that run."""
        return [it.pid for it in running_in(self.home) if _is_replicating(it.pid)]

    def local_notes(self):
        assert self.database.exists()
        with contextlib.closing(sqlite3.connect(self.database)) as db:
            return [text for (text,) in db.execute("SELECT text FROM notes")]


def _is_replicating(pid):
    with contextlib.suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as file:
        return b"\0replicate\0" in file.read()


def in_order(story, *wanted):
    rest = iter(story)
    return all(it in rest for it in wanted)


@contextlib.contextmanager
def isolated():
    before = dict(os.environ)
    isolate(os.environ)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)
