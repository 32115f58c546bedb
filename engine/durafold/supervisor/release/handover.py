"""Passes the right to be active from one release's own services to another's. All pure.

A service is told to be active only in a commit which has read that no service of another release
is active, may be, or is to become so. process/rules/activation.py has what it then does.

A failed activation may have had its effect, so that process is stopped before the old services are
activated again. A failed quiet hook fails a deploy, while a rollback restarts that service and goes
on. In the deploy that adds the `activate` hook, the old service is quieted first, but a failure of
its quiet hook is ignored.

`start` and `restart` wait for the activation too. Under `up`, the other processes start as soon as
the service is ready.
"""

from collections.abc import Iterable

from durafold import Send
from durafold.supervisor.process import vocabulary as p
from durafold.supervisor.process.model import process
from durafold.supervisor.process.rules import activation, family
from durafold.supervisor.process.rules.family import States
from durafold.supervisor.process.state import Process, stage
from durafold.supervisor.release.vocabulary import Failure, Release, Releases


def quiet_others(state: Releases, candidate: Release, states: States) -> list[Send]:
    """Only a deploy gives way to a quiet hook that fails: a rollback has to get through."""
    sends = []
    for key, it in _of_others(states, candidate.id).items():
        if activation.has_hook(it.policy):
            gives_way = candidate.means == "deploy" and family.release_of(key) == state.active
            sends.append(Send(process, key, p.SetActive(False, insist=not gives_way)))
        elif any(
            family.plain(family.split(key)[0]) == member.name and activation.has_hook(member.policy)
            for member in candidate.members
        ):
            sends.append(quiet(key, it))
    return sends


def quiet(key: str, state: Process) -> Send:
    has_hook = activation.has_hook(state.policy)
    return Send(process, key, p.SetActive(False) if has_hook else p.Quiet(True))


def rivals(states: States, id: str) -> list[str]:
    """The services of other releases that keep this one's from being activated."""
    return [
        key
        for key, it in _of_others(states, id).items()
        if activation.may_be_active(it) or _is_being_quieted(it)
    ]


def refusal(states: States, id: str) -> Failure | None:
    """Of a service of the active release that goes on running although its quiet hook failed."""
    for key, it in _of_others(states, id).items():
        if it.run and stage(it) == "ready" and activation.of(it) == "doubtful":
            what = f"of {family.release_of(key)} failed its quiet hook ({it.run.quiet_failure})"
            return Failure(what, key, it.generation)
    return None


def activate(states: States, id: str) -> list[Send]:
    """A service without the hook that was quieted all the same is restarted."""
    return [
        Send(process, key, p.SetActive(True) if activation.has_hook(it.policy) else p.Quiet(False))
        for key, it in family.of_release(states, id).items()
        if it.policy.role == "per_release"
    ]


def activate_declared(state: Releases, sends: Iterable[Send]) -> list[Send]:
    """What has to follow the commands that declare processes of the active release."""
    return [
        Send(process, send.key, p.SetActive(True))
        for send in sends
        if isinstance(send.command, p.Declare) and activation.has_hook(send.command.policy)
        if not state.deactivated
    ]


def is_awaiting_activation(state: Process) -> bool:
    return state.run is not None and activation.of(state) not in (None, "active")


def _of_others(states: States, id: str) -> dict[str, Process]:
    return {
        key: it
        for key, it in states.items()
        if it.policy.role == "per_release" and (it.spec or it.run)
        if family.release_of(key) != id
    }


def _is_being_quieted(state: Process) -> bool:
    return state.quiet and state.run is not None and state.run.ready and not state.run.quieted
