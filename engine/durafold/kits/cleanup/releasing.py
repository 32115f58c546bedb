"""Asks for a release, or for a failed one to be tried again, and waits for how it ends."""

from collections.abc import Iterable, Sequence

from durafold import Engine, Error, Reader, Send, UsageError, WaitTimeout
from durafold.kits.cleanup.model import Lease, NoteWaitEnded, Release, Resource, Scope, cleanup
from durafold.toolkit import check_name, check_seconds, portable, this_host

_TIMEOUT = 120.0
"""How long a caller waits. The release goes on regardless."""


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
