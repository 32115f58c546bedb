"""Which processes an `up` that names some has to start."""

from collections.abc import Collection

from durafold import Refused
from durafold.supervisor.config.plan import Plan
from durafold.supervisor.process.rules import family
from durafold.supervisor.process.rules.family import States
from durafold.supervisor.release import rules
from durafold.supervisor.release.vocabulary import Release, Releases
from durafold.supervisor.spelling import nearest


def require_known(plan: Plan, names: Collection[str]) -> None:
    for name in names:
        if name not in plan.services:
            near = nearest(name.partition("#")[0][:64], plan.services)
            advice = f". Did you mean {near!r}?" if near else ""
            raise Refused(
                "unknown_process", f"the config has no process named {name[:200]!r}{advice}"
            )


def needed(
    plan: Plan, names: Collection[str], state: Releases, release: Release | None, states: States
) -> tuple[str, ...]:
    """Those, and all that they come after. `release` is the one that is to run.

    Its processes go by the order that they were deployed with, and wait for its migrations.
    """
    if not names:
        return ()
    order = {name: it.policy.after for name, it in plan.services.items()}
    for member in rules.as_started(state, release, states).members if release else ():
        order[member.name] = tuple(map(family.plain, member.policy.after))
    found, fresh = set[str](), set(names)
    while fresh:
        found |= fresh
        fresh = {other for name in fresh for other in order.get(name, ())} - found
    return tuple(sorted(found))
