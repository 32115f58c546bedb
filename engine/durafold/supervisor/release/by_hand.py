"""A process with `autostart = false` that somebody has started goes on in the next release.

A task does not: it was asked for once.
"""

from collections.abc import Iterable

from durafold import Send
from durafold.supervisor.process import vocabulary as p
from durafold.supervisor.process.model import process
from durafold.supervisor.process.rules import family
from durafold.supervisor.process.rules.family import States
from durafold.supervisor.process.state import Process, stage
from durafold.supervisor.release.vocabulary import Release, Releases


def is_started(state: Process) -> bool:
    """Also if it has failed, which the next release may well be meant to cure."""
    has_finished = stage(state) == "exited" and family.is_met(state)
    return _is_on_demand(state.policy) and state.wanted == "up" and not has_finished


def _is_on_demand(policy: p.Policy) -> bool:
    return not (policy.autostart or policy.task or policy.role == "service")


def follow(states: States, keys: list[str], serving: list[str], policy: p.Policy) -> list[Send]:
    """Has a candidate's replicas do as the active release's. Further ones do as the first."""
    if not _is_on_demand(policy):
        return []
    started = {family.split(key)[1]: is_started(states[key]) for key in serving}
    sends = []
    for key in keys:
        if started.get(family.split(key)[1], started.get(0)):
            sends.append(Send(process, key, p.Start()))
        elif key in states and states[key].wanted == "up":  # It was draining.
            sends.append(Send(process, key, p.Stop("down")))
    return sends


def owed(state: Releases, candidate: Release, states: States) -> tuple[str, ...]:
    """What is to start after the switch: singletons, and what was started during the deploy."""
    replicas = family.replicas(states)

    def is_owed(name: str) -> bool:
        if any(
            is_started(states[it]) for it in replicas.get(family.scoped(name, candidate.id), ())
        ):
            return False
        if serving := replicas.get(family.scoped(name, state.active)):
            return any(is_started(states[key]) for key in serving)
        return name in state.by_hand  # It was still waiting for its turn.

    return tuple(
        it.name for it in candidate.members if _is_on_demand(it.policy) and is_owed(it.name)
    )


def start_declared(state: Releases, states: States, sends: Iterable[Send]) -> list[Send]:
    """Starts those that are owed among what `sends` declare, unless `stop` has come first."""
    return [
        Send(process, it.key, p.Start())
        for it in sends
        if isinstance(it.command, p.Declare) and it.command.policy.scaled != 0
        if family.split(family.plain(it.key))[0] in state.by_hand
        if states.get(it.key, Process()).wanted == "down"
    ]
