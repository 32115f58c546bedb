"""How the handlers reach a store and the disk without holding up the owner."""

from collections.abc import Callable
from typing import TypeVar

import trio

from durafold.supervisor.instance.replicas import litestream
from durafold.supervisor.instance.replicas.address import ReplicaError
from durafold.supervisor.instance.replicas.claims import Claim
from durafold.supervisor.instance.replicas.objects import Replica
from durafold.supervisor.instance.replicas.stores import open_store
from durafold.supervisor.instance.state import Failure, Setup

T = TypeVar("T")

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
