"""What becomes of a request for a process that a release has, but that is not declared. No I/O."""

from durafold.supervisor.control import requests as r
from durafold.supervisor.process.rules import family
from durafold.supervisor.process.rules.family import States
from durafold.supervisor.release.rules import steps, tasks
from durafold.supervisor.release.vocabulary import Releases

Request = r.StartRequest | r.StopRequest | r.RestartRequest | r.SignalRequest | r.ScaleRequest


def must_wait(request: Request, state: Releases, states: States) -> bool:
    """For a new singleton's turn. A signal does not wait: it is meant for what runs now."""
    return not isinstance(request, r.SignalRequest) and _is_upcoming(request.name, state, states)


def why_out_of_reach(request: Request, state: Releases, states: States) -> str | None:
    """None if the name is that of a declared process, or of none that a release has."""
    name, id = _parts(request.name)
    if state.active and _is_upcoming(request.name, state, states):
        rivals = ", ".join(steps.rivals(state[state.active], states))
        when = f"{rivals} has stopped" if rivals else "the traffic has switched"
        return f"is being replaced: the new one starts once {when}"
    declared, meant = family.replicas(states), id or state.active
    if family.scoped(name, meant) in declared or (id is None and name in declared):
        return None
    if meant and meant == state.active and name in tasks.skipped(state, state[meant], states):
        return f"is not run in {meant}, since a later deploy began"
    if state.rollout and id in (None, (candidate := state[state.rollout.release]).id):
        is_member = any(it.name == name for it in candidate.members)
        if is_member and family.scoped(name, candidate.id) not in declared:
            return f"has not been started: the deploy of {candidate.id} has yet to come to it"
    leaving = id and any(_parts(key)[0] == name for key in family.of_release(states, id))
    if leaving and not isinstance(request, (r.StopRequest, r.SignalRequest)):
        return "is being stopped for good: it can only be signalled"
    return None


def _is_upcoming(given: str, state: Releases, states: States) -> bool:
    name, id = _parts(given)
    upcoming = steps.upcoming(state, states).values()
    return id in (None, state.active) and any(it.name == name for it in upcoming)


def _parts(key: str) -> tuple[str, str | None]:
    return family.split(family.plain(key))[0], family.release_of(key)
