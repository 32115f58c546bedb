"""Tells the user why a deploy is refused or failed, or why a process can't be reached."""

import os

from durafold import Refused
from durafold.supervisor import layout
from durafold.supervisor.config.plan import Plan
from durafold.supervisor.control import requests as r
from durafold.supervisor.output.captured import Captured
from durafold.supervisor.process import declaring
from durafold.supervisor.process.rules import family
from durafold.supervisor.process.rules.family import States
from durafold.supervisor.proxy.model import Proxy
from durafold.supervisor.release import rules
from durafold.supervisor.release.requests import DeployRequest, Request
from durafold.supervisor.release.status import summary
from durafold.supervisor.release.vocabulary import Failure, Release, Releases

_LAST_LINES = 10
"""Of each stream."""
_LAST_BYTES = 4000


def require_folder(path: str) -> None:
    if not os.path.isdir(path):
        raise Refused("no_such_folder", f"there is no folder at {path}")


def require_proxy(plan: Plan, proxy: Proxy) -> None:
    """Or the deploy would succeed with nothing listening."""
    is_needed = any(it.policy.role == "proxied" for it in plan.services.values())
    if is_needed and plan.proxy.listen and proxy.current is None:
        why = "the config's [proxy] is new, so no request would reach the release"
        raise Refused("cannot_listen", f"{why}: open it with `durafold up -d` first")


def require_runnable(target: Release) -> None:
    """A singleton starts after the switch, when the one that worked has been stopped."""
    require_folder(target.path)
    for member in target.members:
        if member.policy.role == "singleton" and (why := declaring.env_file_problem(member.spec)):
            raise Refused("start_failed", f"{member.name}: {why}. Nothing was rolled back")


def require_repeat(request: Request, first: Release) -> None:
    """Or a client that reuses an id would hear that something succeeded which was never tried."""
    if isinstance(request, DeployRequest):
        same = first.means != "rollback" and request.revision in (None, first.revision)
        same &= first.path in (request.path, os.path.realpath(request.path))
    else:
        same = first.means != "deploy"
    if not same or request.release not in (None, first.id):
        which = f"{first.id} in {first.path}"
        raise Refused("id_reused", f"that id was given to another request, for {which}")


def explain(heading: str, failure: Failure) -> str:
    """The output in it is read from disk, and never logged."""
    lines = [f"{heading}: {summary(failure)}"]
    if failure.probe:
        lines.append(f"last probe: {failure.probe}")
    if failure.process and failure.generation:
        folder = layout.output_folder(failure.process, failure.generation)
        is_cut = False
        for stream in layout.STREAMS:
            if last := _last_lines(Captured(folder, stream)):
                lines += [f"last output ({stream}):", *(f"  {line}" for line in last)]
                is_cut |= len(last) == _LAST_LINES
        if is_cut:
            lines.append(f"`durafold logs {failure.process}` has all of its output")
    return "\n".join(lines)


def _last_lines(captured: Captured) -> list[str]:
    data, end = b"", captured.end()
    offset = max(end - _LAST_BYTES, 0)
    while offset < end and (run := captured.read(offset, _LAST_BYTES)).end > offset:
        data, offset = data + run.data, run.end
    return data.decode(errors="replace").expandtabs().splitlines()[-_LAST_LINES:]


def must_wait(request: r.ProcessRequest, state: Releases, states: States) -> bool:
    """For a new singleton's turn. A signal does not wait: it is meant for what runs now."""
    return not isinstance(request, r.SignalRequest) and _is_upcoming(request.name, state, states)


def why_out_of_reach(request: r.ProcessRequest, state: Releases, states: States) -> str | None:
    """None if the name is that of a declared process, or of none that a release has."""
    name, id = _parts(request.name)
    if state.active and _is_upcoming(request.name, state, states):
        rivals = ", ".join(rules.rivals(state[state.active], states))
        when = f"{rivals} has stopped" if rivals else "the traffic has switched"
        return f"is being replaced: the new one starts once {when}"
    declared, meant = family.replicas(states), id or state.active
    if family.scoped(name, meant) in declared or (id is None and name in declared):
        return None
    if meant and meant == state.active and name in rules.skipped(state, state[meant], states):
        return f"is not run in {meant}, since a later deploy began"
    if state.rollout and id in (None, (candidate := state[state.rollout.release]).id):
        is_member = any(it.name == name for it in candidate.members)
        if is_member and family.scoped(name, candidate.id) not in declared:
            return f"has not been started: the deploy of {candidate.id} has yet to come to it"
    leaving = id and any(_parts(key)[0] == name for key in family.of_release(states, id))
    if leaving and not isinstance(request, (r.StopRequest, r.SignalRequest)):
        return "is being stopped for good: it can only be signalled"
    return None


def require_declared(name: str, state: Releases, states: States) -> None:
    """Before the first release, the usual advice to run `up` would not help."""
    if not state.awaiting_first:
        return
    names = {rules.name_of(key) for key, it in states.items() if it.spec or it.run}
    if not family.is_managed(name) and rules.name_of(name) not in names:
        raise Refused(
            "unknown_process",
            f"there is no process named {name[:200]!r} before the first release: "
            "`durafold deploy PATH` starts that, and `durafold up -d NAME` a service",
        )


def _is_upcoming(given: str, state: Releases, states: States) -> bool:
    name, id = _parts(given)
    upcoming = rules.upcoming(state, states).values()
    return id in (None, state.active) and any(it.name == name for it in upcoming)


def _parts(key: str) -> tuple[str, str | None]:
    return rules.name_of(key), family.release_of(key)
