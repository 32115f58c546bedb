"""What a provider implements, and the `Run` through which it records what it acquires."""

import subprocess
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

from durafold import Send, UsageError, blocking
from durafold.cleanup import make_directory, spawn, this_process
from durafold.kits.cleanup.model import (
    DIRECTORY,
    MOST_RESOURCES,
    PROCESS_TREE,
    Hold,
    Resource,
    check_resources,
    cleanup,
)
from durafold.kits.session.model import (
    DOCUMENTS,
    Health,
    Lineage,
    Observe,
    RequireLive,
    scope_of,
    session,
)
from durafold.os.arguments import Path
from durafold.os.processes.leased import Stream

C = TypeVar("C")


class Run:
    """One client's run on a target. Its methods block, and may be called from any thread."""

    def __init__(self, engine: blocking.Engine, session: str, id: str, target: str) -> None:
        self.id = id
        self.target = target
        self.retain_documents = False
        """In `close`: whether the caller wants the documents kept."""
        self._engine = engine
        self._session = session
        self._scope = scope_of(session)
        self._unwanted: Callable[[], bool] = lambda: False
        self._spawned = False

    @property
    def cancelled(self) -> bool:
        """Whether a `start` or an `execute` that is running should give up. Poll it."""
        return self._unwanted()

    def hold(self, *resources: Resource) -> None:
        """Record resources before acquiring them. They are released after `close`, newest first."""
        check_resources(resources)
        hold = Hold(self.id, resources, this_process(), _position(*(it.kind for it in resources)))
        self._engine.send_all([*self._fence(), Send(cleanup, self._scope, hold)])

    def make_directory(self, path: Path, *, documents: bool = False) -> str:
        """Create a private directory, and return its full path. Documents can be retained."""
        kind = DOCUMENTS if documents else DIRECTORY
        return make_directory(
            self._engine,
            self._scope,
            self.id,
            path,
            kind=kind,
            position=_position(kind),
            along=self._fence(),
        ).name

    def spawn(
        self,
        argv: Sequence[Path],
        *,
        cwd: Path | None = None,
        env: Mapping[str, str] | None = None,
        stdin: Stream = subprocess.DEVNULL,
        stdout: Stream = None,
        stderr: Stream = None,
    ) -> "subprocess.Popen[bytes]":
        """Start a process tree that ends with the run. The first one is the run's lineage."""
        process = spawn(
            self._engine,
            self._scope,
            self.id,
            argv,
            cwd=cwd,
            env=env,
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            position=_position(PROCESS_TREE),
            along=self._fence(),
        )
        if not self._spawned:
            self._spawned = True
            self.observe(lineage=Lineage(process.pid, process.pid))
        return process

    def observe(self, *, healthy: bool | None = None, lineage: Lineage | None = None) -> None:
        """Say what has been seen of the client, for `status`. Only a change is recorded."""
        if not isinstance(lineage, (Lineage, type(None))):
            raise UsageError(f"expected a Lineage, not {type(lineage).__name__}")
        health: Health | None = None if healthy is None else "healthy" if healthy else "unhealthy"
        self._engine.send(session, self._session, Observe(self.id, health, lineage))

    def _fence(self) -> list[Send]:
        """Once the session has ended the run, its lease takes no more."""
        return [Send(session, self._session, RequireLive(self.id))]


def _position(*kinds: str) -> int:
    # Documents go last, so that a retry after any other failure can still choose to keep them.
    return MOST_RESOURCES if all(it == DOCUMENTS for it in kinds) else 1


class Provider(Protocol[C]):
    """Plain functions, called in threads of the process that opened the target.

    Of an exception that they raise, the log holds only the type and the place, or the text of an
    `AttemptFailed`.
    """

    def start(self, run: Run, /) -> C:
        """Open `run.target`, and return the client. Called once for a run."""

    def execute(self, run: Run, client: C, request: Any, /) -> Any:
        """Answer one request. Calls for one run never overlap."""

    def close(self, run: Run, client: C | None, /) -> None:
        """Let go of the client, which is None if `start` raised. Called until it returns."""
