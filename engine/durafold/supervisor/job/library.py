"""File jobs without a supervisor, on an engine of any front end."""

import os
from collections.abc import Mapping
from typing import Any, Generic, TypeVar

from durafold import Machine, UsageError
from durafold.kits.cleanup.model import cleanup
from durafold.os.arguments import Path
from durafold.supervisor.job import job as jobs
from durafold.supervisor.job.files import CAPABILITIES, Files
from durafold.supervisor.job.job import Job, Result
from durafold.supervisor.job.model import workspace
from durafold.supervisor.job.scopes import Scopes
from durafold.toolkit import AnyEngine, portable_method, require_handlers, trio_side

E = TypeVar("E", bound=AnyEngine, covariant=True)

MACHINES: tuple[Machine[Any, Any, Any], ...] = (workspace, cleanup)


class Jobs(Generic[E]):
    """Workspaces are folders below `root`. `server_roots` names the other folders on offer."""

    def __init__(
        self, engine: E, root: Path, *, server_roots: Mapping[str, Path] | None = None
    ) -> None:
        require_handlers(trio_side(engine), workspace, "jobs.MACHINES and jobs.HANDLERS")
        roots = {name: os.path.abspath(path) for name, path in (server_roots or {}).items()}
        for name in roots:
            if not (isinstance(name, str) and jobs.NAME.fullmatch(name)):
                raise UsageError(f"{name!r} can't name a server root: {jobs.NAME_RULE}")
        self._scopes = Scopes(os.path.abspath(root), roots)
        if shared := self._scopes.overlap():
            raise UsageError(f"the server root {shared!r} overlaps the root, or another one")
        self._engine = engine
        self._files = Files(trio_side(engine), self._scopes)

    @property
    def engine(self) -> E:
        return self._engine

    def capabilities(self) -> dict[str, list[str]]:
        """The `capabilities` on offer, and the names of the `server_roots`. Never awaited."""
        return self._scopes.offer(CAPABILITIES)

    @portable_method
    async def run(self, job: Job | dict[str, Any]) -> Result:
        """Raises `Refused` with the reason's code.

        A write keeps an existing file's permissions and, where the system allows, its owner.
        Cancelling the task cancels a write that is not accepted yet.
        """
        job = jobs.parse(job)
        jobs.check(job, CAPABILITIES)
        return await self._files.run(job, f"job {job.id}")

    @portable_method
    async def cancel(self, id: str) -> int:
        """Cancels the writes with that id that are not accepted yet. Returns how many it found."""
        return self._files.cancel(id)
