"""What durafold tells a generation about itself. It comes from the log, and is in no digest."""

from collections.abc import Callable

from durafold.supervisor.process.launch import Place
from durafold.supervisor.process.rules import family
from durafold.supervisor.process.state import Process
from durafold.supervisor.release.vocabulary import Releases


def place_of(
    state_of: Callable[[str], Process], releases: Releases, key: str, port: int | None
) -> Place:
    def declared(key: str) -> Process | None:
        state = state_of(key)
        return state if state.spec else None

    policy, (name, number) = state_of(key).policy, family.split(key)
    numbered = number or policy.replicas or (not family.is_managed(key) and declared(f"{name}#1"))
    firsts = ((other, declared(other) or declared(f"{other}#0")) for other in policy.after)
    neighbours = tuple(
        (family.plain(other), first.port)
        for other, first in firsts
        if first and first.policy.ports and first.port
    )
    release = releases.get(family.release_of(key))
    return Place(
        number if numbered else None,
        port,
        neighbours,
        verbatim=family.is_job(key),
        task=policy.task,
        name=family.plain(name),
        release_path=release.path if release else None,
        revision=release.revision if release else None,
    )
