"""What each step of a release asks of the process machine, and reads from it. All pure."""

from collections.abc import Iterable

from durafold import Send, replace
from durafold.supervisor.process import vocabulary as p
from durafold.supervisor.process.model import phase, process
from durafold.supervisor.process.rules import family, restarts, scaling
from durafold.supervisor.process.rules.family import States
from durafold.supervisor.release import vocabulary as v
from durafold.supervisor.release.model import KEY, NEXT_STAGE, is_steady, release
from durafold.supervisor.release.rules import tasks
from durafold.supervisor.release.vocabulary import Failure, Member, Release, Releases

PROBATION = 0.5
"""A candidate's process that has no readiness probe has to last this many seconds."""


def note(command: v.Report) -> Send:
    return Send(release, KEY, command)


def advance(state: Releases, states: States, realm: str, now: float) -> list[Send] | Failure | None:
    """What follows the rollout's stage, or None for as long as that is not known."""
    assert state.rollout is not None
    stage = state.rollout.stage
    candidate = tasks.as_started(state, state[state.rollout.release], states)
    groups, waiting = family.replicas(states), False
    for name, restart in _awaited(state.rollout, candidate, states):
        for key in groups.get(name, ()):
            if _is_excused(candidate, states[key]):
                continue
            if failure := failure_of(states, key, restart):
                return failure
            met = is_proven(states[key], now) if stage == "proxied" else family.is_met(states[key])
            waiting = waiting or not met
    if waiting:
        return None
    sends = [note(v.NoteStageReady(candidate.id, stage))]
    for member in tasks.of_stage(candidate, NEXT_STAGE.get(stage)):
        sends += _try_out(states, candidate.id, member, state.active, realm)
    return sends


def _awaited(rollout: v.Rollout, candidate: Release, states: States) -> list[tuple[str, str]]:
    """The name of each process that the rollout has started so far, and its restart rule."""
    if rollout.stage == "services":
        services = family.of_release(states, None)
        rules = {family.split(key)[0]: it.policy.restart for key, it in services.items()}
        return [(name, rules[name]) for name in rollout.services if name in rules]
    members = tasks.of_stage(candidate, "companions")
    members += tasks.of_stage(candidate, "proxied") if rollout.stage == "proxied" else []
    return [(family.scoped(it.name, candidate.id), it.policy.restart) for it in members]


def _is_excused(candidate: Release, state: p.Process) -> bool:
    """A rollback does not wait for a companion's drain, which may take any time."""
    run = state.run
    draining = run is not None and run.spec == state.spec and state.start_owed
    return state.policy.scaled == 0 or bool(
        candidate.turn and draining and state.policy.role == "companion"
    )


def is_proven(state: p.Process, now: float) -> bool:
    run = state.run
    young = run is not None and 0 <= now - run.started_at < PROBATION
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
        what = "never got ready" if fault.ailment == "not_ready" else "failed its liveness probe"
        return Failure(what, key, state.generation, probe=fault.detail)
    if run and not run.over:
        return None
    if state.spawn_error:
        return Failure(f"did not start: {state.spawn_error}", key, state.generation)
    may_end = state.policy.task or (restart != "always" and state.policy.role != "proxied")
    if exit and exit.kind == "clean" and may_end:
        return None
    return Failure("exited", key, state.generation, exit)


def _try_out(states: States, id: str, member: Member, active: str | None, realm: str) -> list[Send]:
    """A candidate is not restarted, so that its failure is there for any owner to see."""
    policy = replace(member.policy, restart="never")
    serving = family.replicas(states).get(family.scoped(member.name, active)) if active else None
    if serving and (theirs := states[serving[0]].policy).replicas == policy.replicas:
        policy = replace(policy, scaled=theirs.scaled)
    declare = p.Declare(member.spec, policy, realm)
    sends = scaling.exactly(states, family.scoped(member.name, id), declare)
    for key in [it.key for it in sends if isinstance(it.command, p.Declare)]:
        if (known := states.get(key)) and known.spec and policy.scaled != 0:  # It was draining.
            sends.append(Send(process, key, p.Quiet(False)))
            if not (known.policy.task and family.is_met(known)):
                sends.append(Send(process, key, p.Start()))
    return sends


def staff(state: Releases, states: States, realm: str) -> list[Send]:
    """Gives the active release's processes their own policies, and starts what `up` would."""
    assert state.active is not None
    id, members = state.active, tasks.as_started(state, state[state.active], states).members
    declared = {
        family.scoped(it.name, id): p.Declare(it.spec, it.policy, realm)
        for it in members
        if state.vacated or it.policy.role != "singleton"
    }
    names = {it.name for it in members}
    strays = [key for key in family.of_release(states, id) if _name(key) not in names]
    namesakes = [key for key in family.of_release(states, None) if _name(key) in names]
    return [*_removals([*strays, *namesakes]), *scaling.declare(states, declared)]


def needs_staff(state: Releases, states: States, realm: str) -> bool:
    """Whether `up` has anything of the active release to start."""
    assert state.active is not None
    # A task that is to be left out may have failed, and be holding others back.
    skipped = tasks.skipped(state, state[state.active], states)
    crew = family.of_release(states, state.active)
    if state.halted or any(_name(key) in skipped for key in crew):
        return True
    return any(
        restarts.why_up_starts(states.get(send.key, p.Process()), send.command)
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
        if not (family.release_of(key) == active.id and _name(key) in names)
        if state.policy.role == "singleton" or (_name(key) in names and not family.release_of(key))
    ]


def quieten(states: States, id: str) -> list[Send]:
    crew = {key: it.policy for key, it in family.of_release(states, id).items()}
    leaving = [key for key, it in crew.items() if it.role == "singleton" or it.drain_at_switch]
    quiet = [key for key, it in crew.items() if it.role == "per_release"]
    return [*_removals(leaving), *(Send(process, key, p.Quiet(True)) for key in quiet)]


def dismiss(states: States, id: str) -> list[Send]:
    return _removals(clients(states, id))


def clients(states: States, id: str) -> list[str]:
    """All of the release but its own services, which are the last to stop."""
    return [
        key for key, it in family.of_release(states, id).items() if it.policy.role != "per_release"
    ]


def close(states: States, id: str) -> list[Send]:
    return _removals(family.of_release(states, id))


def backends(states: States, id: str) -> list[int]:
    """The ports at which the release is ready for requests."""
    runs = (it.run for it in family.of_release(states, id).values() if it.policy.role == "proxied")
    return sorted(run.port for run in runs if run and run.ready and run.port)


def _removals(keys: Iterable[str]) -> list[Send]:
    return [Send(process, key, p.Stop("removed")) for key in keys]


def _name(key: str) -> str:
    return family.split(family.plain(key))[0]
