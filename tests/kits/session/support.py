"""A provider that a test can make fail, on real directories."""

import sys

from durafold import AttemptFailed, Handler, Retry, session
from durafold.blocking import open_engine
from tests.support.programs import REPOSITORY

ANALYSER = [sys.executable, "-I", "-S", REPOSITORY / "fixtures" / "programs" / "analyser.py"]


def without_retries(handler):
    """So that a test sees just the attempts that its own calls make."""
    if handler.retry.attempts is None:
        return handler
    options = {name: getattr(handler, name) for name in ("trio", "pool", "on_failure", "timeout")}
    return Handler(handler.function, retry=Retry(attempts=1), **options)


HANDLERS = [without_retries(it) for it in session.HANDLERS]


def failing(error, call, *arguments, **options):
    """Not pytest's `raises`, which the programs that import this would pay for."""
    try:
        call(*arguments, **options)
    except error as caught:
        return caught
    raise AssertionError(f"{error.__name__} was not raised")


def opened(tmp_path, *handlers):
    return open_engine(tmp_path / "data", session.MACHINES, handlers=[*handlers, *HANDLERS])


class Scripted:
    """`wont_start` and `wont_close` hold targets. `during` has what to do within a call."""

    def __init__(self, root):
        self.root = root
        self.root.mkdir(exist_ok=True)
        self.calls = []
        self.runs = []
        self.wont_start = set()
        self.wont_close = set()
        self.during = {}

    def _called(self, what, run):
        self.calls.append(call := f"{what} {run.target}")
        self.during.get(call, lambda run: None)(run)

    def start(self, run):
        self.runs.append(run)
        run.make_directory(self.root / f"documents-{run.id}", documents=True)
        run.make_directory(self.root / f"runtime-{run.id}")
        self._called("start", run)
        if run.target in self.wont_start:
            raise RuntimeError(f"no licence for {run.target}")
        return f"client of {run.target}"

    def execute(self, run, client, request):
        self._called("execute", run)
        return request() if callable(request) else f"{client}: {request}"

    def close(self, run, client):
        self._called("close", run)
        if run.target in self.wont_close:
            raise AttemptFailed(f"{run.target} is stuck")

    def on_disk(self):
        return sorted(path.name.partition("-")[0] for path in self.root.iterdir())
