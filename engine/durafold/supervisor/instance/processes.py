"""An instance's app and its Litestream, as instances of the process machine."""

from typing import NamedTuple

from durafold import Attempt, Engine, replace
from durafold.kits.cleanup.model import cleanup
from durafold.os.processes import identity
from durafold.supervisor.containment.model import scope_of
from durafold.supervisor.instance.reactions import has_ended, is_ready_or_ended
from durafold.supervisor.output import streams
from durafold.supervisor.process import specs
from durafold.supervisor.process import vocabulary as v
from durafold.supervisor.process.model import process
from durafold.supervisor.process.specs import Spec

_LAST_LINES = 20


def declaration(spec: Spec, policy: v.Policy) -> v.Declare:
    return v.Declare(specs.store([spec])[0], policy, identity.realm())


class Supervised(NamedTuple):
    """One of the two, as an attempt sees it. Each method may be repeated."""

    engine: Engine
    attempt: Attempt
    prefix: str

    @property
    def key(self) -> str:
        return self.prefix + self.attempt.key

    @property
    def state(self) -> v.Process:
        return self.engine.state(process, self.key)

    async def start(self, spec: Spec, policy: v.Policy) -> None:
        with specs.until_committed():
            await self._send(declaration(spec, policy))

    async def make_strict(self) -> None:
        """Restarts it if it was not, since an automatic restart keeps the spec that it has."""
        before = self.state
        if before.spec and (spec := specs.load(before.spec)) and not spec.strict:
            await self.start(replace(spec, strict=True), before.policy)
        await self.engine.wait(process, self.key, lambda it: not it.run or it.run.spec == it.spec)

    async def ready_or_ended(self) -> v.Process:
        return await self.engine.wait(process, self.key, is_ready_or_ended)

    async def ended(self) -> v.Process:
        return await self.engine.wait(process, self.key, has_ended)

    async def stop(self) -> None:
        """Until its cgroup has closed, one of its descendants may still be writing."""
        await self._send(v.Stop("removed"))
        await self.ended()
        await self.engine.wait(cleanup, scope_of(self.key), lambda scope: not scope.leftovers)

    def last_output(self) -> str:
        reader, generation = streams.Reader(".", self.key, timed=False), self.state.generation
        reader.keep_last(_LAST_LINES)
        chunks = (it for it in reader.read() if isinstance(it, streams.Chunk))
        data = b"".join(it.data for it in chunks if it.source.generation == generation)
        return data.decode(errors="replace")

    async def _send(self, command: v.UserCommand) -> None:
        cause = f"effect:{self.attempt.idempotency_key}"
        await self.engine.send(process, self.key, command, cause=cause)
