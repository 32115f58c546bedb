"""What the handlers of an instance work with: its store, its folder and its two processes.

A step that runs Litestream looks at the world before and after the run, and so waits for the
process within its handler. Each step may be repeated from its start.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import trio

from durafold import Attempt, Engine, Reader, Send, replace
from durafold.kits.cleanup.model import cleanup
from durafold.os.pacing import pauses
from durafold.os.processes import identity
from durafold.supervisor.containment.model import scope_of
from durafold.supervisor.instance import vocabulary as v
from durafold.supervisor.instance.model import instance
from durafold.supervisor.instance.reactions import (
    has_ended,
    how_it_ended,
    is_ready_or_ended,
    spawn_failure,
)
from durafold.supervisor.instance.replicas import database, litestream
from durafold.supervisor.instance.replicas.address import ReplicaError
from durafold.supervisor.instance.replicas.litestream import (
    CannotRead,
    Litestream,
    NotListening,
    reads_another_file,
)
from durafold.supervisor.instance.replicas.local import Home
from durafold.supervisor.instance.replicas.objects import Claim, Replica
from durafold.supervisor.instance.replicas.stores import open_store
from durafold.supervisor.instance.state import (
    APP_PREFIX,
    DIFFERS,
    LITESTREAM_PREFIX,
    Failure,
    Instance,
    Setup,
    WakeCycle,
    is_strict,
)
from durafold.supervisor.output import streams
from durafold.supervisor.process import specs
from durafold.supervisor.process.model import process
from durafold.supervisor.process.specs import Spec
from durafold.supervisor.process.state import Policy, Process
from durafold.supervisor.process.vocabulary import Declare, Stop, UserCommand

T = TypeVar("T")

_ONCE = Policy(restart="never", stop_signal="SIGKILL", task=True)
_SYNC_ATTEMPTS = _RUN_ATTEMPTS = 3
_FIRST_POLL, _SLOWEST_POLL = 0.02, 0.5
_LAST_LINES = 20
_MOST_THREADS = 64
_limiter = trio.lowlevel.RunVar[trio.CapacityLimiter]("instance threads")


async def in_thread(work: Callable[[], T], *, abandon: bool = False) -> T:
    """The threads are not the engine's, so a store that hangs delays no commit."""
    try:
        limiter = _limiter.get()
    except LookupError:
        _limiter.set(limiter := trio.CapacityLimiter(_MOST_THREADS))
    return await trio.to_thread.run_sync(work, abandon_on_cancel=abandon, limiter=limiter)


def replica_of(host: str, setup: Setup, store: str | None = None) -> Replica:
    """For use `in_thread`. `store` is another supervisor's, to be reached with our keys."""
    url = store or setup.store
    assert url is not None
    opened = open_store(url, litestream.keys_of(setup.tools))
    return Replica(opened, host, trio.from_thread.check_cancelled)


def claim_of(host: str, setup: Setup, log_id: str) -> Claim:
    return Claim(replica_of(host, setup).store, host, log_id)


def failure_of(error: ReplicaError | OSError) -> Failure:
    if isinstance(error, ReplicaError):
        return Failure(error.code, str(error))
    return Failure("storage_error", f"the data folder can't be used: {error.strerror}")


def declaration(spec: Spec, policy: Policy) -> Declare:
    return Declare(specs.store([spec])[0], policy, identity.realm())


class InstanceProcess(NamedTuple):
    """The app or Litestream, as an instance of the process machine. Each method may be repeated."""

    engine: Engine
    attempt: Attempt
    prefix: str

    @property
    def key(self) -> str:
        return self.prefix + self.attempt.key

    @property
    def state(self) -> Process:
        return self.engine.state(process, self.key)

    async def start(self, spec: Spec, policy: Policy) -> None:
        with specs.until_committed():
            await self._send(declaration(spec, policy))

    async def make_strict(self) -> None:
        """Restarts it if it was not, since an automatic restart keeps the spec that it has."""
        before = self.state
        if before.spec and (spec := specs.load(before.spec)) and not spec.strict:
            await self.start(replace(spec, strict=True), before.policy)
        await self.engine.wait(
            process, self.key, lambda now: not now.run or now.run.spec == now.spec
        )

    async def ready_or_ended(self) -> Process:
        return await self.engine.wait(process, self.key, is_ready_or_ended)

    async def ended(self) -> Process:
        return await self.engine.wait(process, self.key, has_ended)

    async def stop(self) -> None:
        """Until its cgroup has closed, one of its descendants may still be writing."""
        await self._send(Stop("removed"))
        await self.ended()
        await self.engine.wait(cleanup, scope_of(self.key), lambda scope: not scope.leftovers)

    def last_output(self) -> str:
        reader, generation = streams.Reader(".", self.key, timed=False), self.state.generation
        reader.keep_last(_LAST_LINES)
        chunks = (item for item in reader.read() if isinstance(item, streams.Chunk))
        data = b"".join(chunk.data for chunk in chunks if chunk.source.generation == generation)
        return data.decode(errors="replace")

    async def _send(self, command: UserCommand) -> None:
        cause = f"effect:{self.attempt.idempotency_key}"
        await self.engine.send(process, self.key, command, cause=cause)


class Differs(ReplicaError):
    """The replica is not the local copy, and Litestream will not make it so."""

    def __init__(self, why: str) -> None:
        super().__init__(DIFFERS, why)


class RunFailed(ReplicaError):
    """Litestream ran to its end, and reported an error."""


class StepContext:
    """All that one attempt at a step works on."""

    def __init__(self, cycle: WakeCycle, attempt: Attempt, engine: Engine) -> None:
        self.cycle, self.setup, self.host = cycle, cycle.setup, attempt.key
        self.home = Home(self.host)
        self.app = InstanceProcess(engine, attempt, APP_PREFIX)
        self.replicator = InstanceProcess(engine, attempt, LITESTREAM_PREFIX)
        self._engine, self._attempt = engine, attempt

    @functools.cached_property
    def replica(self) -> Replica:
        return replica_of(self.host, self.setup)

    @functools.cached_property
    def litestream(self) -> Litestream:
        return Litestream(self.setup.tools, self.home)

    @functools.cached_property
    def claim(self) -> Claim:
        return claim_of(self.host, self.setup, self._engine.log_id)

    @property
    def state(self) -> Instance:
        return self._engine.state(instance, self.host)

    async def release_claim(self) -> None:
        with contextlib.suppress(ReplicaError):  # One that stays is only in others' way.
            await in_thread(self.claim.release)

    async def report(self, report: v.InstanceCommand) -> None:
        """For news that does not end the step."""
        cause = f"effect:{self._attempt.idempotency_key}"
        await self._engine.send(instance, self.host, report, cause=cause)

    async def look(self, at_the_store: Callable[[], T]) -> T:
        with trio.move_on_after(self.setup.replica_timeout):
            return await in_thread(at_the_store, abandon=True)
        raise ReplicaError("replica_error", "the replica was not listed within its replica_timeout")

    async def check_integrity(self, path: str) -> None:
        attempt = self._attempt
        await in_thread(lambda: database.check_integrity(path, lambda: attempt.cancelled))

    async def start_app(self, spec: Spec, waiting: v.NoteWaiting) -> None:
        """Unless a park has begun meanwhile. The commit ends the effect."""

        def declare_if_launching(reader: Reader) -> list[Send] | None:
            if reader.state(instance, self.host).stint != self.cycle:
                return None
            return [Send(process, self.app.key, declare), Send(instance, self.host, waiting)]

        cause = f"effect:{self._attempt.idempotency_key}"
        with specs.until_committed():
            declare = declaration(spec, self.setup.policy)
            await self._engine.read_and_send(instance, self.host, declare_if_launching, cause=cause)

    async def start_litestream(self, spec: Spec, policy: Policy) -> None:
        await self.replicator.start(replace(spec, strict=is_strict(self.state)), policy)

    async def run_litestream(
        self, what: str, code: str, spec: Spec, prepare: Callable[[], None]
    ) -> None:
        """Runs Litestream to its end. If it is killed, it is prepared for and run again."""
        for _ in range(_RUN_ATTEMPTS):
            await self.replicator.stop()
            await in_thread(prepare)
            await self.start_litestream(spec, _ONCE)
            with trio.move_on_after(self.setup.replica_timeout) as patience:
                ended = await self.replicator.ended()
            if patience.cancelled_caught:
                raise self._too_slow(code, what)
            _require_spawned(ended)
            if ended.last_exit and ended.last_exit.kind == "error":
                why = self.litestream.complaint(self.replicator.last_output())
                raise RunFailed(code, f"{what} failed. {why}")
            if ended.last_exit and ended.last_exit.kind == "clean":
                return await self.replicator.stop()
        raise ReplicaError(code, f"{what} {how_it_ended(ended)}")

    async def restore(self, replica: Replica, prefix: str, txid: int) -> None:
        """Leaves the database as of that transaction at `home.restored`."""
        spec = self.litestream.restoring(replica.store.for_litestream(prefix), txid)
        await self.run_litestream("the restore", "restore_failed", spec, self.home.clear_restored)

    def require_same_file(self) -> None:
        child = (run := self.replicator.state.run) and not run.over and run.child
        if child and reads_another_file(child.pid, self.home.database):
            raise Differs("the app has replaced its database file, and Litestream has the old one")

    async def replicate(self, at_least: int) -> int:
        """The database's newest transaction, once our own listing finds it in the replica."""
        with trio.move_on_after(self.setup.replica_timeout):
            try:
                txid = await self._sync()
            except ReplicaError as error:
                await in_thread(functools.partial(self._require_continuable, error), abandon=True)
                raise
            if txid < at_least:
                raise Differs(
                    f"the replica had transaction {at_least}, and Litestream is back at {txid}"
                )
            await self.confirm(txid)
            return txid
        raise self._too_slow("replication_failed", "replication")

    async def confirm(self, txid: int) -> None:
        try:
            await self.look(lambda: self.replica.confirm(txid))
        except ReplicaError as error:
            raise Differs(str(error)) if error.code == "replica_damaged" else error from None

    def _require_continuable(self, error: ReplicaError) -> None:
        """Litestream goes on from the replica's latest transaction, and keeps few of its own."""
        try:
            latest = self.replica.list().latest
        except ReplicaError:
            return
        if isinstance(error, CannotRead):
            raise Differs(str(error))
        needed, notes = (latest.last if latest else 0) + 1, self.home.notes()
        if needed not in notes and needed < max(notes, default=0):
            raise Differs(f"the replica has lost transaction {needed}")

    async def _sync(self) -> int:
        pace, failures = pauses(_FIRST_POLL, _SLOWEST_POLL), 0
        while True:
            before = await self.replicator.ready_or_ended()
            _require_spawned(before)
            try:
                return await self.litestream.sync()
            except NotListening:
                if before.run is None and before.short_runs > 2 * _SYNC_ATTEMPTS:
                    why = self.litestream.complaint(self.replicator.last_output())
                    raise ReplicaError("replication_failed", f"it keeps exiting. {why}") from None
            except ReplicaError:
                if (failures := failures + 1) == _SYNC_ATTEMPTS:
                    raise
            await trio.sleep(next(pace))

    def _too_slow(self, code: str, what: str) -> ReplicaError:
        seconds = self.setup.replica_timeout
        return ReplicaError(code, f"{what} took longer than its replica_timeout, {seconds:g} s")


def _require_spawned(state: Process) -> None:
    if failure := spawn_failure(state, "Litestream"):
        raise ReplicaError(failure.code, failure.message)
