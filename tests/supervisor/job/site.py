"""An engine that runs file jobs, and the folders around it."""

import contextlib
import hashlib

import pytest

from durafold import Refused, cleanup, jobs
from durafold.blocking import open_engine
from durafold.jobs import Job, Scope

SCOPE = Scope("s1", "w1")


def job(capability, target, scope=SCOPE, id="job-1", **options):
    return Job(id, scope, capability, target, **options)


def checksum(data):
    return "sha256:" + hashlib.sha256(data).hexdigest()


@contextlib.contextmanager
def refused(code):
    with pytest.raises(Refused) as caught:
        yield caught
    assert caught.value.code == code, caught.value


class Site:
    def __init__(self, top):
        self.top = top
        self.root = top / "workspaces"
        self.folder = self.root / "s1" / "w1"
        self.games = top / "games"
        self.games.mkdir()

    @contextlib.contextmanager
    def opened(self):
        with open_engine(self.top / "data", jobs.MACHINES, handlers=jobs.HANDLERS) as self.engine:
            self.jobs = jobs.Jobs(self.engine, self.root, server_roots={"games": self.games})
            yield self

    def write(self, target, content, **options):
        return self.jobs.run(job("files.write", target, content=content, **options))

    def read(self, target, **options):
        return self.jobs.run(job("files.read", target, **options))

    def list(self, target=".", **options):
        return self.jobs.run(job("files.list", target, **options))

    def paths(self, target=".", **options):
        return [entry.path for entry in self.list(target, **options).entries]

    def plant(self, *paths):
        for path in paths:
            (self.folder / path).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / path).write_text(path)

    def on_disk(self):
        """Everything below the root, drafts included."""
        every = {str(it.relative_to(self.root)) for it in self.root.rglob("*")}
        return every - {".durafold-key"}

    def is_at_rest(self):
        leases = any(it.leases for it in self.engine.states(cleanup.machine).values())
        return not leases and not self.engine.pending_effects()
