"""The releaser that closes a group."""

import trio

from durafold import Attempt, AttemptFailed, Handler, Retry
from durafold.cleanup import releaser
from durafold.kits.cleanup.model import RETRY, Resource
from durafold.os.pacing import pauses
from durafold.supervisor.containment import cgroups, model

DEADLINE = 5.0
"""For the processes to die of SIGKILL, in each attempt."""

_FIRST_POLL = 0.002
_SLOWEST_POLL = 0.1


def closer(realm: str, deadline: float = DEADLINE, retry: Retry = RETRY) -> Handler:
    async def close_group(resource: Resource, attempt: Attempt) -> None:
        try:
            if group := model.group_of(resource, realm):
                await _empty_and_remove(group, deadline)
            elif not resource.identity and resource.name.endswith(cgroups.suffix(realm)):
                cgroups.remove_if_empty(resource.name)
        except OSError as error:
            raise AttemptFailed(f"it can't be removed: {error.strerror}") from error

    # No limit on concurrency: a group that won't die must not hold up another.
    return releaser(model.KIND, close_group, retry=retry, timeout=None, concurrency=None, trio=True)


async def _empty_and_remove(group: cgroups.Group, deadline: float) -> None:
    pace, give_up_at = pauses(_FIRST_POLL, _SLOWEST_POLL), None
    while not group.remove():
        if give_up_at is None:
            give_up_at = trio.current_time() + deadline
        elif trio.current_time() >= give_up_at:
            left = group.members()
            what = f"pid {min(left).pid} is still alive" if left else "it is still busy"
            raise AttemptFailed(f"{what} {deadline:g} s after SIGKILL")
        group.kill()
        await trio.sleep(next(pace))
