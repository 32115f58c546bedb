"""Which processes a release has, in what order they start, and whether they have come up.

The tasks that a deploy runs before it starts the proxied process are, above all, migrations. They
prepare what releases share, so two rules hold for them:

- They hold back the proxied process and the singletons whenever they run, not only in a deploy.
- They are not run once those of a later deploy may have been. An old migration fails on a schema
  that it does not know, or worse, undoes it.
"""

from collections.abc import Iterable

from durafold import Send, replace
from durafold.supervisor.process import vocabulary as p
from durafold.supervisor.process.model import concerns_up, process
from durafold.supervisor.process.problems import AILMENTS
from durafold.supervisor.process.rules import family, scaling
from durafold.supervisor.process.rules.family import States
from durafold.supervisor.process.state import Process, phase
from durafold.supervisor.release import by_hand, handover
from durafold.supervisor.release.model import is_on_probation, is_steady, is_superseded
from durafold.supervisor.release.vocabulary import (
    INITIAL,
    Failure,
    Member,
    Release,
    Releases,
    Stage,
)

# The order of starting, and tasks.


def of_stage(release: Release, stage: Stage | None) -> list[Member]:
    """What comes after the proxied process is started with it."""
    members = {
        family.scoped(it.name, release.id): it
        for it in release.members
        if it.policy.role != "singleton"
    }
    late: set[str] = set()
    fresh = {name for name, it in members.items() if it.policy.role == "proxied"}
    while fresh:
        late |= fresh
        fresh = {name for name, it in members.items() if fresh & {*it.policy.after}} - late
    return [
        it for name, it in members.items() if stage == ("proxied" if name in late else "companions")
    ]


def skipped(state: Releases, release: Release, states: States) -> list[str]:
    """The names of the tasks that are left out when the release is started."""
    if not is_superseded(state, release):
        return []
    names = []
    for member in _early_tasks(release):
        known = _first_replica(states, family.scoped(member.name, release.id))
        # A deployed release served only once they had succeeded. The config's folder need not have.
        succeeded = release.id != INITIAL or (known.last_exit and known.last_exit.kind == "clean")
        if succeeded and not (known.spec and known.run):
            names.append(member.name)
    return names


def as_started(state: Releases, release: Release, states: States) -> Release:
    """The release without the skipped tasks, and with the order that the others impose."""
    members = {family.scoped(it.name, release.id): it for it in release.members}
    left_out = {family.scoped(it, release.id) for it in skipped(state, release, states)}
    early = {family.scoped(it.name, release.id) for it in _early_tasks(release)}
    gates = {it for it in early if not _is_scaled_away(_first_replica(states, it))}
    started = []
    for name, member in members.items():
        if name in left_out:
            continue
        policy = member.policy
        after = {*policy.after, *(gates if policy.role in ("proxied", "singleton") else ())}
        while passed := after & left_out:  # What they came after still comes first.
            after = (after - passed).union(*(members[it].policy.after for it in passed))
        started.append(replace(member, policy=replace(policy, after=tuple(sorted(after)))))
    awaited = {name for it in started for name in it.policy.after} & gates
    return replace(
        release,
        members=tuple(
            replace(it, policy=replace(it.policy, has_dependents=True))
            if family.scoped(it.name, release.id) in awaited
            else it
            for it in started
        ),
    )


def _early_tasks(release: Release) -> list[Member]:
    """Not the release's own services: what those prepare is made anew with each start."""
    early = of_stage(release, "companions")
    tasks = (it for it in early if it.policy.task and it.policy.autostart)
    return [it for it in tasks if it.policy.role == "companion"]


def _first_replica(states: States, name: str) -> Process:
    known = [states[key] for key in (name, f"{name}#0") if key in states]
    return max(known, key=lambda it: it.spec is not None, default=Process())


def _is_scaled_away(state: Process) -> bool:
    return state.policy.scaled == 0 and state.wanted == "stopped"


# Trying a candidate.


def try_out(states: States, id: str, member: Member, active: str | None, realm: str) -> list[Send]:
    """A candidate is not restarted, so that its failure is there for any owner to see."""
    policy = replace(member.policy, restart="never")
    serving = family.replicas(states).get(family.scoped(member.name, active)) if active else None
    if serving and (theirs := states[serving[0]].policy).replicas == policy.replicas:
        policy = replace(policy, scaled=theirs.scaled)
    declare = p.Declare(member.spec, policy, realm)
    sends = scaling.exactly(states, family.scoped(member.name, id), declare)
    keys = [it.key for it in sends if isinstance(it.command, p.Declare)]
    for key in keys:
        if (known := states.get(key)) and known.spec and policy.scaled != 0:  # It was draining.
            sends.append(Send(process, key, p.Quiet(False)))
            if policy.autostart and not (known.policy.task and family.is_met(known)):
                sends.append(Send(process, key, p.Start()))
    return sends + by_hand.follow(states, keys, serving or [], policy)


def is_proven(state: Process, now: float) -> bool:
    run = state.run
    young = run is not None and is_on_probation(run.started_at, now)
    return family.is_met(state) and not (young and state.policy.ready is None)


def failure_of(states: States, key: str, restart: str) -> Failure | None:
    """Why a process that was told to start will not get ready, if that is known by now."""
    state = states[key]
    run, exit, fault = state.run, state.last_exit, state.fault
    if state.wanted != "up":
        return Failure("was told to stop", key, state.generation)
    if state.start_owed:
        if other := family.obstacle(states, key):
            if family.release_of(other) and states[other].wanted == "up":
                return failure_of(states, other, "always")
            return Failure(
                f"comes after {family.plain(other)}, which is {phase(states[other])}", key
            )
        return None
    if fault and (run is None or run.stopping):
        if fault.ailment == "memory":
            return Failure(f"grew too large: {fault.detail}", key, state.generation)
        if fault.ailment in ("not_activated", "not_quieted"):
            return Failure(f"{AILMENTS[fault.ailment]} ({fault.detail})", key, state.generation)
        return Failure(AILMENTS[fault.ailment], key, state.generation, probe=fault.detail)
    if run and not run.over:
        return None
    if state.spawn_error:
        return Failure(f"did not start: {state.spawn_error}", key, state.generation)
    may_end = state.policy.task or (restart != "always" and state.policy.role != "proxied")
    if exit and exit.kind == "clean" and may_end:
        return None
    return Failure("exited", key, state.generation, exit)


# The active release.


def staff(state: Releases, states: States, realm: str) -> list[Send]:
    """Gives the active release's processes their own policies, and starts what `up` would."""
    assert state.active is not None
    id, members = state.active, as_started(state, state[state.active], states).members
    declared = {
        family.scoped(it.name, id): p.Declare(
            it.spec, it.policy, realm, chosen(state.only, it.name)
        )
        for it in members
        if state.vacated or it.policy.role != "singleton"
    }
    names = {it.name for it in members}
    strays = [key for key in family.of_release(states, id) if name_of(key) not in names]
    namesakes = [key for key in family.of_release(states, None) if name_of(key) in names]
    sends = scaling.declare(states, declared)
    sends += by_hand.start_declared(state, states, sends)
    return [*removals([*strays, *namesakes]), *sends, *handover.activate_declared(state, sends)]


def chosen(only: tuple[str, ...], name: str) -> bool | None:
    return name in only if only else None


def needs_staff(state: Releases, states: States, realm: str) -> bool:
    """Whether `up` has anything of the active release to start."""
    assert state.active is not None
    # A task that is to be left out may have failed, and be holding others back.
    left_out = skipped(state, state[state.active], states)
    own = family.of_release(states, state.active)
    if state.halted or state.only or any(name_of(key) in left_out for key in own):
        return True
    return any(
        concerns_up(states.get(send.key, Process()), send.command)
        for send in staff(state, states, realm)
        if isinstance(send.command, p.Declare)
    )


def upcoming(state: Releases, states: States) -> dict[str, Member]:
    """By key, the active release's singletons that wait for their turn to be declared."""
    if state.active is None or is_steady(state):
        return {}
    declared = family.replicas(states)
    return {
        scaling.key_of(states, name, 0, it.policy): it
        for it in state[state.active].members
        if it.policy.role == "singleton"
        if (name := family.scoped(it.name, state.active)) not in declared
    }


def rivals(active: Release, states: States) -> list[str]:
    """The keys that must be gone before the active release's singletons start."""
    names = {it.name for it in active.members if it.policy.role == "singleton"}
    return [
        key
        for key, state in states.items()
        if (state.spec or state.run) and not family.is_managed(key)
        if not (family.release_of(key) == active.id and name_of(key) in names)
        if state.policy.role == "singleton"
        or (name_of(key) in names and not family.release_of(key))
    ]


def backends(states: States, id: str) -> dict[str, list[int]]:
    """The ports at which each proxied process of the release is ready for requests."""
    ports: dict[str, list[int]] = {}
    for key, it in family.of_release(states, id).items():
        if it.policy.role == "proxied" and it.run and it.run.ready and it.run.port:
            ports.setdefault(name_of(key), []).append(it.run.port)
    return {name: sorted(own) for name, own in ports.items()}


# A release on its way out.


def clients(states: States, id: str) -> list[str]:
    """All of the release but its own services, which are the last to stop."""
    return [
        key for key, it in family.of_release(states, id).items() if it.policy.role != "per_release"
    ]


def removals(keys: Iterable[str]) -> list[Send]:
    return [Send(process, key, p.Stop("removed")) for key in keys]


def name_of(key: str) -> str:
    """As in the config: without its release and its number."""
    return family.split(family.plain(key))[0]
