"""What callers do with leases: record a resource and then acquire it, and see a release through."""

import contextlib
import os
import subprocess
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence

import trio

from durafold import Engine, Error, Reader, Refused, Send, UsageError, WaitTimeout, replace
from durafold.kits.cleanup.model import (
    DIRECTORY,
    PROCESS_TREE,
    Hold,
    Identify,
    Lease,
    NoteHolderGone,
    NoteWaitEnded,
    Release,
    Resource,
    Scope,
    Withdraw,
    check_resources,
    cleanup,
)
from durafold.os import directories
from durafold.os.arguments import Path, check_streams, encode_command, path_text, resolve
from durafold.os.processes import holders
from durafold.os.processes.leased import Gated, Stream
from durafold.toolkit import check_count, check_name, check_seconds, portable, this_host

_TIMEOUT = 120.0
"""How long a caller waits. The release goes on regardless."""


class AcquireFailed(Error):
    """The system refused a directory or a process. The message has no argument of a command."""

    code = "acquire_failed"


def directory(path: Path) -> Resource:
    """The directory that is at `path` now, and no later one of that name.

    Pass it to `hold`; a crash before that returns leaks it. For another kind, hold
    `replace(directory(path), kind=...)`, since a directory without its identity stays unless it is
    empty.
    """
    name = resolve(path)
    with _explaining(f"{name} can't be leased as a directory"):
        return Resource(DIRECTORY, name, directories.identify(name), this_host())


def process_tree(pid: int) -> Resource:
    """The process that has this pid now, and its descendants.

    Pass it to `hold`; a crash before that returns leaks it. Descendants are found only by ancestry
    and session, since they lack the mark that `spawn` gives.
    """
    if type(pid) is not int or pid <= 1 or pid == os.getpid():
        raise UsageError(f"expected the pid of another process than this one or 1, not {pid!r}")
    if (identity := holders.name_of(pid)) is None:
        raise AcquireFailed(f"there is no process {pid}")
    return Resource(PROCESS_TREE, str(pid), identity, this_host())


@portable
async def hold(
    engine: Engine, scope: str, lease: str, *resources: Resource, outlive: bool = False
) -> None:
    """Record resources that are about to be acquired. Pending cleanup is retried first.

    They are released in this order, before those already in the lease. If this process dies, the
    lease is released, unless it is to `outlive` it.
    """
    check_resources(resources)
    record = await _prepare(engine, scope, lease, outlive)
    await record(*resources)


@portable
async def make_directory(
    engine: Engine,
    scope: str,
    lease: str,
    path: Path,
    *,
    kind: str = DIRECTORY,
    outlive: bool = False,
    position: int = 0,
    along: Iterable[Send] | None = None,
) -> Resource:
    """Create a directory with mode 0700 under a lease. Its parent must exist, and it must not.

    Another `kind` can be kept apart from the rest, and needs `releaser(kind, remove_directory)`.
    `position` and `along` are as for `spawn`.

    After a crash between recording and creating, its identity is unknown, so only an empty
    directory at that path is removed.
    """
    if check_name("a kind", kind) == PROCESS_TREE:
        raise UsageError(f"a directory can't be of the kind {PROCESS_TREE!r}")
    record = await _prepare(engine, scope, lease, outlive, position, along)
    name = resolve(path)
    if os.path.lexists(name):
        raise Refused("already_exists", f"{name} exists: choose another path, or remove it first")
    planned = Resource(kind, name, host=this_host())
    lease = (await record(planned)).lease
    with trio.CancelScope(shield=True), _explaining(f"{name} can't be created"):
        try:
            await trio.to_thread.run_sync(os.mkdir, name, 0o700)
        except OSError:
            await engine.send(cleanup, scope, Withdraw(lease, planned))
            raise
        resource = replace(planned, identity=directories.identify(name))
        try:
            await engine.send(cleanup, scope, Identify(lease, resource))
        except Error:  # The release may have begun, and have passed this step already.
            await trio.to_thread.run_sync(directories.remove, name, resource.identity)
            raise
    return resource


@portable
async def spawn(
    engine: Engine,
    scope: str,
    lease: str,
    argv: Sequence[Path],
    *,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
    stdin: Stream = subprocess.DEVNULL,
    stdout: Stream = None,
    stderr: Stream = None,
    outlive: bool = False,
    position: int = 0,
    along: Iterable[Send] | None = None,
) -> "subprocess.Popen[bytes]":
    """Start a process under a lease, in a session of its own. Only its identity is stored.

    `position` is that of `Hold`. `along` is committed with the `Hold`, so if any of it is refused,
    nothing runs. With it, pending cleanup is not retried first, and refuses the call.

    If the system then refuses the command, `along` stays committed. Nor is a dead holder's lease
    released first, so just after a crash a call with `along` may be refused with `already_exists`,
    `lease_conflict` or `scope_in_use`, until the handlers have released it.
    """
    record = await _prepare(engine, scope, lease, outlive, position, along)
    words, variables = encode_command(argv, os.environ if env is None else env)
    folder = None if cwd is None else path_text("cwd", cwd)
    check_streams((stdin, stdout, stderr))
    with _explaining("no process can be started" + (f" in {folder}" if folder else "")):
        gated = await trio.to_thread.run_sync(Gated, folder, stdin, stdout, stderr)
    with contextlib.closing(gated), contextlib.ExitStack() as on_failure:
        for pipe in (gated.process.stdin, gated.process.stdout, gated.process.stderr):
            if pipe is not None:
                on_failure.callback(pipe.close)
        await record(Resource(PROCESS_TREE, str(gated.process.pid), gated.name, this_host()))
        with _explaining("the command can't be executed"):
            await trio.to_thread.run_sync(gated.run, words, variables)
        on_failure.pop_all()
    return gated.process


async def _prepare(
    engine: Engine,
    scope: str,
    lease: str,
    outlive: bool,
    position: int = 0,
    along: Iterable[Send] | None = None,
) -> Callable[..., Awaitable[Hold]]:
    """Gives the function that commits resources to the lease."""
    lease, holder = check_name("a lease", lease), "" if outlive else holders.this_process()
    check_count("position", position)
    if along is None:
        # A restarted program finds its predecessor's lease, perhaps before the engine has looked.
        for it in engine.state(cleanup, scope).leases:
            if it.holder and not it.releasing and holders.is_gone(engine, it.holder):
                await engine.send(cleanup, scope, NoteHolderGone(it.name, it.holder))
        await finish(engine, scope)
    elif not isinstance(along, Iterable):
        raise UsageError(f"along must be a list of Send, not a {type(along).__name__}")

    async def record(*resources: Resource) -> Hold:
        command = Hold(lease, resources, holder, position)
        await engine.send_all([*(along or ()), Send(cleanup, scope, command)])
        return command

    return record


@contextlib.contextmanager
def _explaining(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise AcquireFailed(f"{what}: {error.strerror}") from error


class CleanupIncomplete(Error):
    """A release failed, or is still going on. The lease remains, and blocks its scope."""

    code = "cleanup_incomplete"

    def __init__(self, scope: str, reason: str, leftovers: tuple[Resource, ...]) -> None:
        super().__init__(scope, reason, leftovers)
        self.scope = scope
        self.reason = reason
        self.leftovers = leftovers

    def __str__(self) -> str:
        return (
            f"the cleanup of {self.scope!r} is incomplete: {self.reason.rstrip('.')}. Left over: "
            f"{', '.join(map(str, self.leftovers))}. Call again, or run `durafold retry`"
        )


@portable
async def release(
    engine: Engine,
    scope: str,
    lease: str | None = None,
    *,
    keep: Iterable[str] | None = None,
    timeout: float | None = _TIMEOUT,
) -> None:
    """Release one lease, or all in the scope. Raises `CleanupIncomplete` at the first failure.

    `keep` names kinds of resource to leave as they are; None leaves an earlier choice standing.

    A lease that does not exist counts as released. Leases are released independently of each other,
    and a confirmed step is never repeated. Callers who ask during an attempt share it, also across
    processes, and a caller who finds the step parked starts its schedule over.
    """
    _check_timeout(timeout)
    kinds = tuple(keep) if isinstance(keep, Iterable) and not isinstance(keep, str) else None
    if keep is not None and (kinds is None or not all(isinstance(it, str) for it in kinds)):
        raise UsageError(f"keep must be a list of kinds, such as ['directory'], not {keep!r}")
    names = [] if lease is None else [check_name("a lease", lease)]

    def releasing(reader: Reader) -> list[Send]:
        held = names or [it.name for it in reader.state(cleanup, scope).leases]
        return [Send(cleanup, scope, Release(name, kinds)) for name in held]

    receipt = await engine.read_and_send(cleanup, scope, releasing)
    leases = [it for it in receipt.state.leases if not names or it.name in names]
    await _see_through(engine, scope, leases, timeout)


@portable
async def finish(
    engine: Engine,
    scope: str,
    *,
    leases: Iterable[Lease] | None = None,
    timeout: float | None = _TIMEOUT,
) -> None:
    """Retry whatever cleanup is pending in the scope, now. Leases that are held stay held.

    With `leases`, such as those in the receipt of a `Release`, wait for those only, and count from
    the state that they are in: a step that has failed since is reported, and not tried again.
    """
    _check_timeout(timeout)
    if leases is None:
        leases = engine.state(cleanup, scope).leases
    given = list(leases) if isinstance(leases, Iterable) else None
    if given is None or not all(isinstance(it, Lease) for it in given):
        raise UsageError("leases must be a list of Lease, such as a Scope's `leases`")
    await _see_through(engine, scope, [it for it in given if it.releasing], timeout)


def _check_timeout(timeout: float | None) -> None:
    if timeout is not None:
        check_seconds("timeout", timeout)


def _where(resource: Resource) -> str:
    return "" if resource.host in ("", this_host()) else f" on host {resource.host}"


def _why_it_stopped(lease: Lease) -> str:
    if lease.waiting:
        return f"{lease.leftovers[0]} waits for a caller to keep it or release it"
    return "a step has failed"


async def _see_through(
    engine: Engine, scope: str, leases: Sequence[Lease], timeout: float | None
) -> None:
    """Wait until each of these releases has ended, or has failed once more than it had."""
    if not leases:
        return
    failures = {lease.name: lease.failures for lease in leases}

    def unfinished(state: Scope) -> list[Lease]:
        return [it for it in state.leases if it.releasing and it.name in failures]

    def settled(state: Scope) -> bool:
        return all(it.waiting or it.failures != failures[it.name] for it in unfinished(state))

    # This leaves an attempt that is running alone, so all who ask during it share its outcome.
    if any(lease.error for lease in leases):
        await engine.retry(cleanup, scope)
    try:
        left = unfinished(await engine.wait(cleanup, scope, settled, timeout=timeout))
        reasons = [lease.error or _why_it_stopped(lease) for lease in left]
    except WaitTimeout:
        if guarded := [it for it in unfinished(engine.state(cleanup, scope)) if it.guarded]:
            await engine.send_all(Send(cleanup, scope, NoteWaitEnded(it.name)) for it in guarded)
        left = unfinished(engine.state(cleanup, scope))
        reasons = [
            f"{it.leftovers[0]} was not released within {timeout:g} s (it is slow, or no running "
            f"process{_where(it.leftovers[0])} has a releaser for {it.leftovers[0].kind!r})"
            for it in left
        ]
    if left:
        leftovers = tuple(resource for lease in left for resource in lease.leftovers)
        raise CleanupIncomplete(scope, "; ".join(reasons), leftovers)
