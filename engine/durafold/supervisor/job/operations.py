"""The owner's side of jobs. A job's process is an instance of the process machine.

A start leaves a running process alone, so an edit of its start file or of [jobs] applies at the
next one. The working folder and the program are opened without following a symlink. A binary is
executed from that descriptor, but a script by its path, so that `dirname "$0"` is its folder.
"""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
import trio

from durafold import Engine, Error, Reader, Receipt, Refused, Send, VersionConflict
from durafold.os.processes import identity
from durafold.supervisor.job import actions
from durafold.supervisor.job.actions import Targets
from durafold.supervisor.job.config import JobsConfig
from durafold.supervisor.job.files import Files, recall, require_folder
from durafold.supervisor.job.handlers import HANDLERS as HANDLERS
from durafold.supervisor.job.job import Exit, Job, Result, check
from durafold.supervisor.job.scopes import Place, Scopes, explaining
from durafold.supervisor.output.model import ChooseKeys, output
from durafold.supervisor.owner import up_down
from durafold.supervisor.owner.model import KEEP_UP
from durafold.supervisor.process import specs
from durafold.supervisor.process import vocabulary as v
from durafold.supervisor.process.model import phase, process


class _Request(msgspec.Struct, tag_field="command", forbid_unknown_fields=True):
    pass


class RunRequest(_Request, tag="job"):
    job: Job


class CancelRequest(_Request, tag="job.cancel"):
    id: str


class CapabilitiesRequest(_Request, tag="job.capabilities"):
    pass


Request = RunRequest | CancelRequest | CapabilitiesRequest


class JobRunner:
    def __init__(self, engine: Engine, config: JobsConfig, sweep: Callable[[], None]) -> None:
        """`sweep` removes the specs that are not in use."""
        self._sweep = sweep
        self._engine = engine
        self._config = config
        self._scopes = Scopes(os.path.abspath(config.root), config.server_roots)
        self._files = Files(engine, self._scopes)
        self._targets = Targets(engine, self._scopes)

    async def perform(self, request: Request, cause: str) -> dict[str, Any]:
        match request:
            case CapabilitiesRequest():
                return self._scopes.offer(self._config.capabilities)
            case CancelRequest():
                return {"writes": self._files.cancel(request.id)}
        job = request.job
        check(job, self._config.capabilities)
        run = self._process if job.capability.startswith("process.") else self._files.run
        try:
            with explaining("the data folder"):
                result: dict[str, Any] = msgspec.to_builtins(await run(job, f"{cause}: {job.id}"))
            return result
        except Refused:
            raise
        except Error as error:  # Its text may name a folder of the host, or a pid.
            raise Refused(
                error.code, f"the supervisor could not record the job ({error.code}): try again"
            ) from None

    async def _process(self, job: Job, cause: str) -> Result:
        place = self._scopes.place(job.scope, job.target)
        if not place.target:
            raise Refused("not_a_file", "the target is the scope's folder, not an action file")
        name, duplicate = actions.process_name(place), None
        command_id = job.command_id and f"{job.capability}:{name}:{job.command_id}"
        try:
            if job.capability == "process.start":
                receipt = await self._start(job, place, name, command_id, cause)
                state, duplicate = await self._started(name, receipt.state), receipt.duplicate
            elif job.capability == "process.stop":
                name, receipt, state = await self._stop(job, place, command_id, cause)
                duplicate = receipt.duplicate
            else:
                name = await self._targets.process_of(job, place)
                state = self._engine.state(process, name)
        except Refused as refusal:
            if refusal.code != "erased":
                raise
            # It repeats one whose process has been forgotten since.
            state, duplicate = self._engine.state(process, name), True
        last = state.last_exit if state.run is None or state.run.over else None
        return Result(
            job.id,
            job.capability,
            place.target,
            phase(state),
            duplicate=duplicate,
            process=name,
            generation=state.generation,
            exit=Exit(last.kind, last.code, last.signal) if last else None,
            error=_why_not_started(state),
        )

    async def _stop(
        self, job: Job, place: Place, command_id: str | None, cause: str
    ) -> tuple[str, Receipt[v.Process], v.Process]:
        engine, name = self._engine, await self._targets.process_of(job, place)
        # The id is also kept under the target's own name. By the time of a repeat, a control file
        # may stand for another process, which must not be stopped.
        own = Send(process, actions.process_name(place), v.Stop())
        if first := await recall(engine, own, command_id):
            return (
                name,
                first,
                await engine.wait(process, name, lambda now: phase(now) != "stopping"),
            )
        sends = [own] if own.key == name else [own, Send(process, name, v.Stop())]
        receipt = (await engine.send_all(sends, command_id=command_id, cause=cause))[-1]
        generation = receipt.state.generation
        state = await engine.wait(
            process, name, lambda now: now.run is None or now.generation > generation
        )
        return name, receipt, state

    async def _start(
        self, job: Job, place: Place, name: str, command_id: str | None, cause: str
    ) -> Receipt[v.Process]:
        engine, realm = self._engine, identity.realm()
        if first := await recall(engine, Send(process, name, v.Start()), command_id):
            return first
        while True:
            seen, state = engine.version(process, name), engine.state(process, name)
            # One that runs is left alone, whatever has become of its action file.
            launch = None
            if phase(state) not in ("starting", "running"):
                await require_folder(job, place)
                launch = await trio.to_thread.run_sync(
                    actions.load, self._config, self._scopes, job.scope, place
                )
            digest = state.spec
            try:
                with specs.until_committed():
                    digest = specs.store([launch.spec])[0] if launch else digest
                    assert digest is not None
                    declare = v.Declare(digest, launch.policy if launch else state.policy, realm)
                    keys = [Send(output, name, ChooseKeys(*launch.keys))] if launch else []
                    start = partial(_start_if_room, declare, seen, keys)
                    return await engine.read_and_send(
                        process, name, start, command_id=command_id, cause=cause
                    )
            except VersionConflict:
                continue
            finally:
                if digest != state.spec:  # The spec that lost out may hold a secret.
                    self._sweep()

    async def _started(self, name: str, asked: v.Process) -> v.Process:
        generation = asked.generation + asked.start_owed

        def settled(state: v.Process) -> bool:
            if state.wanted != "up" or state.generation > generation:
                return True
            if state.generation < generation:  # With no start owed, it was forgotten in between.
                return not state.start_owed
            return state.run is None or state.run.ready

        state = await self._engine.wait(process, name, settled)
        if state.spawn_error and state.generation == generation:
            code = state.spawn_code or "start_failed"
            raise Refused(code, f"{name} did not start: {_why_not_started(state)}")
        return state


def _start_if_room(
    declare: v.Declare, version: int, keys: list[Send], reader: Reader
) -> list[Send]:
    key = reader.key
    if reader.state(process, key).run is None:
        running = sum(state.run is not None for state in reader.states(process).values())
        up_down.require_room(running + 1)
    return [KEEP_UP, *keys, Send(process, key, declare, version), Send(process, key, v.Start())]


def _why_not_started(state: v.Process) -> str | None:
    """The text of a refusal, such as containment's, may name a folder of the host."""
    if state.spawn_error and state.spawn_code:
        return f"its spawn was refused ({state.spawn_code}): `durafold status` says why"
    return state.spawn_error
