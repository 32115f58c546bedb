"""A one-off in the log: a lease on its tree of processes and on its release's folder.

Each has a scope of its own, so that one that won't die holds up no other.

The scope is `run@NAME+PID`. It has the caller's pid and uid, the release and the exit status, but
never the command, the variables or the output.
"""

from collections.abc import Callable, Iterable

from durafold import PendingEffect
from durafold.kits.cleanup.model import Scope, cleanup
from durafold.supervisor.control.protocol import Status

PREFIX = "run@"
RELEASE_FOLDER = "release_folder"
"""A kind of resource. Its name is the folder's path, and its identity the release's id."""


def with_references(
    status: Status, pending: Iterable[PendingEffect], scope_of: Callable[[str], Scope]
) -> Status:
    """Adds the releases that only a one-off still uses, even if they have been pruned."""
    references = list(status["release_references"])
    scopes = (it.key for it in pending if it.machine == cleanup.name and it.key.startswith(PREFIX))
    for lease in (lease for key in scopes for lease in scope_of(key).leases):
        for it in lease.resources:
            reference = {"id": it.identity, "path": it.name}
            if it.kind == RELEASE_FOLDER and reference not in references:
                references.append(reference)
    order = {it["id"]: number for number, it in enumerate(status["releases"])}
    references.sort(key=lambda it: order.get(it["id"], -1))
    return status | {"release_references": references}
