"""A release's order of starting, and when its tasks are run. All pure.

The tasks that a deploy runs before it starts the proxied process are, above all, migrations. They
prepare what releases share, so two rules hold for them:

- They hold back the proxied process and the singletons whenever they run, not only in a deploy.
- They are not run once those of a later deploy may have been. An old migration fails on a schema
  that it does not know, or worse, undoes it.
"""

from durafold import replace
from durafold.supervisor.process.rules import family
from durafold.supervisor.process.rules.family import States
from durafold.supervisor.process.state import Process
from durafold.supervisor.release.model import is_superseded
from durafold.supervisor.release.vocabulary import INITIAL, Member, Release, Releases, Stage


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
    return [it for it in early if it.policy.task and it.policy.role == "companion"]


def _first_replica(states: States, name: str) -> Process:
    known = [states[key] for key in (name, f"{name}#0") if key in states]
    return max(known, key=lambda it: it.spec is not None, default=Process())


def _is_scaled_away(state: Process) -> bool:
    return state.policy.scaled == 0 and state.wanted == "stopped"
