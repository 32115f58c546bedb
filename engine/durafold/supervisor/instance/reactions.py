"""What an instance waits for in other machines: its two processes, and their cgroups."""

from collections.abc import Mapping

from durafold import Reader
from durafold.kits.cleanup.model import Scope, cleanup
from durafold.supervisor.containment.model import scope_of, why_blocked
from durafold.supervisor.instance.model import instance
from durafold.supervisor.instance.state import APP_PREFIX, LITESTREAM_PREFIX, Failure
from durafold.supervisor.process.model import process


def stuck(host: str, scopes: Mapping[str, Scope]) -> Failure | None:
    """A cgroup that has failed to close holds up every step: something in it may be writing."""
    for key in (APP_PREFIX + host, LITESTREAM_PREFIX + host):
        scope = scopes.get(scope_of(key))
        if scope and any(it.failures for it in scope.leases) and (why := why_blocked(scope)):
            return Failure("cleanup_pending", f"{key}: {why}")
    return None


def is_parked(reader: Reader, host: str) -> bool:
    """Whether `down` may go on without this instance.

    One whose cgroup does not close counts once both of its processes have been told to stop. `down`
    reports it, and the next `up` finishes the park.
    """
    if reader.state(instance, host).stint is None:
        return True
    keys = APP_PREFIX + host, LITESTREAM_PREFIX + host
    scopes = {name: reader.state(cleanup, name) for name in map(scope_of, keys)}
    return bool(stuck(host, scopes)) and not any(reader.state(process, key).spec for key in keys)


def first_unparked(reader: Reader) -> str | None:
    """The host of an instance that `down` has to wait for, or None."""
    awake = (host for host, state in reader.states(instance).items() if state.stint)
    return next((host for host in awake if not is_parked(reader, host)), None)
