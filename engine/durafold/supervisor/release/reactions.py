"""The steps of a release that wait for its processes, or give them commands.

A wait may last for hours, and a reaction that has read all processes is called again whenever any
of them changes. So each looks first at just those that it expects to hold it up. Only when none of
them does, it reads all, which also finds one that is no longer among the release's members.
"""

from collections.abc import Callable, Iterable

from durafold import Reaction, Reader, Retry, Send
from durafold.kits.cleanup.model import cleanup
from durafold.supervisor.containment.model import scope_of
from durafold.supervisor.owner import model as owners
from durafold.supervisor.process.model import process
from durafold.supervisor.process.rules import family
from durafold.supervisor.process.rules.family import States
from durafold.supervisor.process.state import Process
from durafold.supervisor.release import by_hand, crash_loops, handover, rules
from durafold.supervisor.release import vocabulary as v
from durafold.supervisor.release.model import HANDOVER, KEY, NEXT_STAGE, pending, release
from durafold.supervisor.release.vocabulary import Failure, Release, Releases

RETRY = Retry(max_delay=2.0)


# On the way in.


def await_stage(effect: v.AwaitStage, reader: Reader) -> list[Send] | None:
    state, id = reader.state(release, KEY), effect.release
    assert state.rollout is not None

    def is_waiting(states: States) -> bool:
        failure, awaited = _progress(state, states)
        return not failure and (
            effect.on_probation
            or not all(map(family.is_met, awaited))
            or (effect.stage == "quieting" and bool(handover.rivals(states, id)))
            or (effect.stage == "activating" and any(map(handover.is_awaiting_activation, awaited)))
        )

    names = [*state.rollout.services, *_names(state[id])]
    names += _own_services(state) if effect.stage in HANDOVER else []
    states = _once_over(is_waiting, reader, names)
    if states is None:
        return None
    failure, awaited = _progress(state, states)
    if failure:
        policy = states[failure.process or ""].policy
        probed = failure.probe is None and bool(policy.ready or policy.live)
        return [_report(v.NoteFailure(id, failure, probed))]
    started = tuple(it.run.started_at for it in awaited if it.run and it.policy.ready is None)
    failing_until = crash_loops.failing_until(states, state.active)
    owed = by_hand.owed(state, state[id], states)
    sends = [_report(v.NoteStageReady(id, effect.stage, started, failing_until, owed))]
    if effect.stage == "handover":
        return sends + handover.quiet_others(state, state[id], states)
    if effect.stage == "quieting":
        return sends + handover.activate(states, id)
    candidate = rules.as_started(state, state[id], states)
    for member in rules.of_stage(candidate, NEXT_STAGE.get(effect.stage)):
        sends += rules.try_out(states, id, member, state.active, _realm(reader))
    return sends


def _progress(state: Releases, states: States) -> tuple[Failure | None, list[Process]]:
    """The first failure among the processes that the rollout waits for, or else all of those."""
    assert state.rollout is not None
    candidate = rules.as_started(state, state[state.rollout.release], states)
    if state.rollout.stage == "quieting" and (failure := handover.refusal(states, candidate.id)):
        return failure, []
    replicas, awaited = family.replicas(states), []
    for name, restart in _started_so_far(state.rollout, candidate, states):
        for key in replicas.get(name, ()):
            if _is_excused(candidate, states[key]):
                continue
            if failure := rules.failure_of(states, key, restart):
                return failure, []
            awaited.append(states[key])
    return None, awaited


def _started_so_far(
    rollout: v.Rollout, candidate: Release, states: States
) -> list[tuple[str, str]]:
    """The name of each process, and its restart rule."""
    if rollout.stage == "services":
        services = family.of_release(states, None)
        restart = {family.split(key)[0]: it.policy.restart for key, it in services.items()}
        return [(name, restart[name]) for name in rollout.services if name in restart]
    members = rules.of_stage(candidate, "companions")
    members += rules.of_stage(candidate, "proxied") if rollout.stage != "companions" else []
    return [(family.scoped(it.name, candidate.id), it.policy.restart) for it in members]


def _is_excused(candidate: Release, state: Process) -> bool:
    """A rollback does not wait for a companion's drain, which may take any time."""
    if not (state.policy.autostart or by_hand.is_started(state)):
        return True
    run = state.run
    draining = run is not None and run.spec == state.spec and state.start_owed
    return state.policy.scaled == 0 or bool(
        candidate.turn and draining and state.policy.role == "companion"
    )


def staff(effect: v.Staff, reader: Reader) -> list[Send]:
    sends = rules.staff(reader.state(release, KEY), reader.states(process), _realm(reader))
    return [_report(v.NoteStaffed(effect.release)), *sends]


def await_singletons(effect: v.AwaitSingletons, reader: Reader) -> v.NoteSingletonsGone | None:
    state, id = reader.state(release, KEY), effect.release

    def is_waiting(states: States) -> bool:
        singletons = (key for key, it in states.items() if it.policy.role == "singleton")
        former = (key for key in singletons if family.release_of(key) != id)
        return bool(rules.rivals(state[id], states)) or _is_any_closing(reader, former)

    names = [
        family.scoped(member.name, scope)
        for known in state.releases
        for member in known.members
        if member.policy.role == "singleton"
        for scope in (known.id, None)
    ]
    return None if _once_over(is_waiting, reader, names) is None else v.NoteSingletonsGone(id)


# While it is active.


def reactivate(effect: v.Reactivate, reader: Reader) -> list[Send] | None:
    id, names = effect.release, _own_services(reader.state(release, KEY))
    states = _once_over(lambda states: handover.rivals(states, id), reader, names)
    if states is None:
        return None
    return [_report(v.NoteReactivated(id)), *handover.activate(states, id)]


def await_crash(effect: v.AwaitCrash, reader: Reader) -> v.NoteCrash | None:
    state = reader.state(release, KEY)
    assert state.watch is not None
    states = _read_with_dependencies(reader, _names(state[effect.release]))
    return crash_loops.next_crash(state.watch, states, effect.release)


# On the way out.


def quieten(effect: v.Quieten, reader: Reader) -> list[Send]:
    sends = [_report(v.NoteQuieted(effect.release))]
    own = family.of_release(reader.states(process), effect.release).items()
    sends += rules.removals(
        key for key, it in own if it.policy.role == "singleton" or it.policy.drain_at_switch
    )
    return sends + [handover.quiet(key, it) for key, it in own if it.policy.role == "per_release"]


def dismiss(effect: v.Dismiss, reader: Reader) -> list[Send]:
    """For the handler that has closed the connections. A rollback may have come in between."""
    if effect not in pending(reader.state(release, KEY)):
        return []
    clients = rules.clients(reader.states(process), effect.release)
    return [_report(v.NoteDismissed(effect.release)), *rules.removals(clients)]


def await_clients(effect: v.AwaitClients, reader: Reader) -> list[Send] | None:
    id = effect.release
    names = _names(reader.state(release, KEY)[id])
    states = _once_over(lambda states: rules.clients(states, id), reader, names)
    if states is None:
        return None
    return [_report(v.NoteClientsGone(id)), *rules.removals(family.of_release(states, id))]


def await_stopped(effect: v.AwaitStopped, reader: Reader) -> list[Send] | None:
    state, id = reader.state(release, KEY), effect.release

    def is_waiting(states: States) -> bool:
        own = (key for key in states if family.release_of(key) == id)
        return bool(family.of_release(states, id)) or _is_any_closing(reader, own)

    states = _once_over(is_waiting, reader, _names(state[id]))
    if states is None:
        return None
    sends = [_report(v.NoteStopped(id))]
    if state.awaiting_first and all(it.id == id or it.phase == "stopped" for it in state.releases):
        sends += rules.removals(family.of_release(states, None))  # They were started only for it.
    return sends


REACTIONS = [
    Reaction(function, retry=RETRY)
    for function in (
        *(await_stage, staff, await_singletons, reactivate, await_crash),
        *(quieten, await_clients, await_stopped),
    )
]


# Reading.


def _once_over(
    is_waiting: Callable[[States], object], reader: Reader, names: Iterable[str]
) -> States | None:
    """All processes, once the wait is over. Those of `names` are the ones that it is likely for."""
    if is_waiting(_read_with_dependencies(reader, names)):
        return None
    states = reader.states(process)
    return None if is_waiting(states) else states


def _read_with_dependencies(reader: Reader, names: Iterable[str]) -> States:
    """Every declared replica of these and of what they come after, and most that are not."""
    states: dict[str, Process] = {}
    ahead = list(dict.fromkeys(names))
    seen = set(ahead)
    for name in ahead:
        keys = [name, f"{name}#0", f"{name}#1"]  # Replica 0 has either of the first two.
        for key in keys:
            if (state := reader.get(process, key)) is None:
                continue
            states[key] = state
            if key == keys[-1]:
                keys.append(f"{name}#{len(keys) - 1}")
            ahead += [other for other in state.policy.after if other not in seen]
            seen.update(state.policy.after)
    return states


def _names(known: Release) -> list[str]:
    return [family.scoped(member.name, known.id) for member in known.members]


def _own_services(state: Releases) -> list[str]:
    """Of every release that may have a process."""
    return [
        family.scoped(member.name, known.id)
        for known in state.releases
        for member in known.members
        if known.phase != "stopped" and member.policy.role == "per_release"
    ]


def _is_any_closing(reader: Reader, keys: Iterable[str]) -> bool:
    """Something may be alive in a cgroup that has failed to close."""
    return any(reader.state(cleanup, scope_of(key)).leftovers for key in keys)


def _realm(reader: Reader) -> str:
    return reader.state(owners.owner, owners.KEY).realm


def _report(report: v.ReleaseReport) -> Send:
    return Send(release, KEY, report)
