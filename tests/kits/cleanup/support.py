"""A kind of resource whose release a test can fail or hold up, and ways to look at the result."""

import contextlib
import json
import os
import signal
import threading

from durafold import AttemptFailed, Retry, cleanup
from durafold.blocking import open_engine
from durafold.log.reading import open_source
from durafold.os.processes import holders
from tests.support.programs import contents

ONCE = Retry(attempts=1)


def thing(name):
    return cleanup.Resource("thing", name)


class Things:
    def __init__(self, stuck=(), retry=ONCE, **options):
        self.stuck = set(stuck)
        self.calls = []
        self.gate = threading.Event()
        self.gate.set()
        self.handler = cleanup.releaser("thing", self.release, retry=retry, **options)

    def release(self, resource, attempt):
        self.calls.append(resource.name)
        assert self.gate.wait(30)
        if resource.name in self.stuck:
            raise AttemptFailed(f"{resource.name} is stuck")


def opened(tmp_path, *handlers):
    return open_engine(
        tmp_path / "data", [cleanup.machine], handlers=[*handlers, *cleanup.HANDLERS]
    )


def logged(tmp_path, type):
    """The fields of each stored event of that name."""
    entries = [it for chunk in open_source(tmp_path / "data").reader(0).chunks() for it in chunk]
    return [json.loads(bytes(it.data)) for it in entries if it.type == type]


def stored(tmp_path):
    return b"".join(contents(tmp_path / "data").values())


@contextlib.contextmanager
def tracked(*pids):
    """Yields a function that says which of these still run, and kills them if a test fails."""
    names = [name for pid in pids if (name := holders.name_of(int(pid)))]
    assert len(names) == len(pids)

    def running():
        return [holders.parse(name).pid for name in names if holders.is_alive(name)]

    try:
        yield running
    finally:
        for pid in running():
            os.kill(pid, signal.SIGKILL)
