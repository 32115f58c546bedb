"""An instance's app and its Litestream, as instances of the process machine."""

from collections.abc import Callable
from typing import NamedTuple

from durafold import Attempt, Engine, replace
from durafold.kits.cleanup.model import cleanup
from durafold.os.processes import identity
from durafold.supervisor.containment.model import scope_of
from durafold.supervisor.output import streams
from durafold.supervisor.process import specs
from durafold.supervisor.process import vocabulary as v
from durafold.supervisor.process.model import process
from durafold.supervisor.process.specs import Spec

_LAST_LINES = 20


class SpecUse:
    """What the owner's sweep of launch specs needs to know, and can't read from the log."""

    def __init__(self) -> None:
        self.offered: dict[str, str] = {}
        """The digests that are stored and not yet in the log, by key. They must not be swept."""
        self.on_drop: Callable[[], None] = lambda: None
        """Called when a process has been removed, and may have left one behind."""


class Supervised(NamedTuple):
    """One of the two, as an attempt sees it. Each method may be repeated."""

    engine: Engine
    attempt: Attempt
    prefix: str
    use: SpecUse

    @property
    def key(self) -> str:
        return self.prefix + self.attempt.key

    @property
    def state(self) -> v.Process:
        return self.engine.state(process, self.key)

    async def start(self, spec: Spec, policy: v.Policy) -> None:
        (self.use.offered[self.key],) = specs.store([spec])
        try:
            await self._send(v.Declare(self.use.offered[self.key], policy, identity.realm()))
        finally:
            self.use.offered.pop(self.key, None)

    async def make_strict(self) -> None:
        """Restarts it if it was not, since an automatic restart keeps the spec that it has."""
        before = self.state
        if before.spec and (spec := specs.load(before.spec)) and not spec.strict:
            await self.start(replace(spec, strict=True), before.policy)
        await self.engine.wait(process, self.key, lambda it: not it.run or it.run.spec == it.spec)

    async def ready_or_ended(self) -> v.Process:
        return await self.engine.wait(
            process, self.key, lambda it: it.run.ready if it.run else not it.start_owed
        )

    async def ended(self) -> v.Process:
        return await self.engine.wait(process, self.key, lambda it: not (it.run or it.start_owed))

    async def no_longer_ready(self) -> v.Process:
        return await self.engine.wait(process, self.key, lambda it: not (it.run and it.run.ready))

    async def stop(self) -> None:
        """Until its cgroup has closed, one of its descendants may still be writing."""
        await self._send(v.Stop("removed"))
        await self.ended()
        self.use.on_drop()
        await self.engine.wait(cleanup, scope_of(self.key), lambda scope: not scope.leftovers)

    def last_output(self) -> str:
        reader, generation = streams.Reader(".", self.key, timed=False), self.state.generation
        reader.keep_last(_LAST_LINES)
        chunks = (it for it in reader.read() if isinstance(it, streams.Chunk))
        data = b"".join(it.data for it in chunks if it.source.generation == generation)
        return data.decode(errors="replace")

    async def _send(self, command: v.Wish) -> None:
        cause = f"effect:{self.attempt.idempotency_key}"
        await self.engine.send(process, self.key, command, cause=cause)


def how_it_ended(state: v.Process) -> str:
    if state.fault:
        ailment = {"not_ready": "did not get ready", "not_live": "stopped answering"}
        return f"{ailment.get(state.fault.ailment, 'outgrew its limit')}: {state.fault.detail}"
    exit = state.last_exit if state.run is None or state.run.over else None
    how = exit and (exit.signal or (exit.code is not None and f"exit code {exit.code}"))
    return f"ended with {how}" if how else "ended"
