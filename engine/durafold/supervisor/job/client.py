"""Sends jobs to a running supervisor. It blocks, and does without trio."""

import os
from typing import Any, TypeVar

import msgspec

from durafold import Refused
from durafold.supervisor.control.client import Client
from durafold.supervisor.job import job as jobs
from durafold.supervisor.job.job import Job, Result

T = TypeVar("T")


class _Cancelled(msgspec.Struct):
    writes: int


class Connection:
    """Get one from `durafold.jobs.connect`. Any number of threads may share it."""

    def __init__(self, client: Client) -> None:
        self._client = client

    def capabilities(self) -> dict[str, list[str]]:
        """The `capabilities` on offer, and the names of the `server_roots`."""
        return self._ask(dict[str, Any], "job.capabilities")

    def run(self, job: Job | dict[str, Any]) -> Result:
        """Raises `Refused` with the reason's code. It outlasts the death of the owner."""
        job = jobs.parse(job)
        jobs.check(job, jobs.CAPABILITIES)
        fields = msgspec.to_builtins(job)
        if job.capability.endswith(".write"):
            data = jobs.bytes_to_write(job)
            if job.content is not None and job.capability == "files.write":
                del fields["content"]  # As text it may be six times as long.
                fields["data"] = msgspec.to_builtins(data)
        # An id makes it safe to ask again when an owner dies over the request.
        fields.setdefault("command_id", os.urandom(16).hex())
        result = self._ask(Result, "job", job=fields)
        if result.duplicate and job.command_id is None:
            return msgspec.structs.replace(result, duplicate=False)
        return result

    def cancel(self, id: str) -> int:
        """Cancels the writes with that id that are not accepted yet. Returns how many it found."""
        return self._ask(_Cancelled, "job.cancel", id=id).writes

    def _ask(self, shape: type[T], command: str, **arguments: Any) -> T:
        result = self._client.ask(command, **arguments)
        try:
            return msgspec.convert(result, shape)
        except ValueError as error:
            raise Refused("bad_reply", f"the supervisor's reply can't be read: {error}") from None
