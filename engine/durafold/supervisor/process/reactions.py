"""What a process waits for in others: those that it comes after, its port, and its dependents.

A reaction that waits is called again whenever anything that it read changes. So each reads only
the few states that hold it up, and hundreds of them can wait at once.

No two processes of a supervisor have the same port. Each gets its last one again if that is free,
and otherwise, from a range, the lowest free one. At a spawn, only a stranger's listener that
127.0.0.1 or ::1 would reach is in the way.
"""

import itertools
from collections.abc import Callable, Iterator

from durafold import Reaction, Reader
from durafold.supervisor.owner.model import KEY, Owner, owner
from durafold.supervisor.process import vocabulary as v
from durafold.supervisor.process.model import process
from durafold.supervisor.process.rules import family
from durafold.supervisor.proxy.model import PREFIX as PROXY_PREFIX


def reactions(is_present: Callable[[Owner], bool] = lambda state: True) -> list[Reaction]:
    """`is_present` says whether the log's owner is the one that runs them.

    Until it has taken charge, the log vouches for children that a reboot may have ended.
    """
    awaited: dict[str, tuple[v.Generation, list[str]]] = {}
    """By key, the dependents that a stop last found leaving. Losing it costs only a search."""
    holders: dict[int, str] = {}
    """Likewise by port, the process that was last found to be letting go of it."""

    def await_dependencies(
        effect: v.AwaitDependencies, reader: Reader
    ) -> v.NoteDependenciesMet | None:
        supervisor = reader.state(owner, KEY)
        if not (is_present(supervisor) and supervisor.linked):
            return None
        needed = (state for name in effect.names for state in replicas(reader, name))
        if all(family.is_met(state, supervisor.epoch) for state in needed):
            return v.NoteDependenciesMet(effect.generation)
        return None

    def await_dependents(effect: v.AwaitDependents, reader: Reader) -> v.NoteDependentsGone | None:
        generation, leaving = awaited.get(reader.key, (None, []))
        while generation == effect.generation and leaving:
            if family.is_leaving(reader.state(process, leaving[-1])):
                return None
            leaving.pop()
        # No process lists its dependents, so finding them takes every state.
        states = reader.states(process)
        if leaving := family.leaving_dependents(states, reader.key):
            awaited[reader.key] = effect.generation, leaving
            return None
        awaited.pop(reader.key, None)
        return v.NoteDependentsGone(
            effect.generation.number, _may_have_requests(states, reader.key)
        )

    def claim_port(effect: v.ClaimPort, reader: Reader) -> v.NotePort | v.NoteNotStarted | None:
        """Only other processes count here. The spawn finds out whether a stranger has the port."""
        number, port = effect.generation.number, effect.port
        if port in holders and _is_letting_go(reader.state(process, holders[port]), port):
            return None
        holders.pop(port, None)
        states = reader.states(process)
        holder = next((key for key, it in states.items() if it.run and it.run.port == port), None)
        if holder is None:
            return v.NotePort(number, port)
        if not family.is_leaving(states[holder]):
            return v.NoteNotStarted(number, f"{holder} has port {port}", "no_free_port")
        holders[port] = holder
        return None

    return [Reaction(await_dependencies), Reaction(await_dependents), Reaction(claim_port)]


def _is_letting_go(state: v.Process, port: int) -> bool:
    return state.run is not None and state.run.port == port and family.is_leaving(state)


def replicas(reader: Reader, name: str) -> Iterator[v.Process]:
    """Those that are declared. The first has one of two keys, and says how many belong to it.

    `adopt` can declare a replica before those below it, so their numbers may have gaps.
    """
    firsts = [it for key in (name, f"{name}#0") if (it := reader.state(process, key)).spec]
    if not firsts:
        every = reader.states(process).items()
        yield from (it for key, it in every if it.spec and family.split(key)[0] == name)
        return
    yield from firsts
    count = max(it.policy.replicas or 1 for it in firsts)
    for number in itertools.count(1):
        if (state := reader.state(process, f"{name}#{number}")).spec:
            yield state
        elif number >= count:
            return


def _may_have_requests(states: family.States, key: str) -> bool:
    return states[key].policy.role == "proxied" and any(
        state.run and other.startswith(PROXY_PREFIX) for other, state in states.items()
    )
