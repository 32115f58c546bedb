"""What a config comes to in one release's folder."""

import math
import os
import re

from durafold import Refused, replace
from durafold.supervisor.config.plan import Plan, Service
from durafold.supervisor.process import declaring, specs
from durafold.supervisor.process.rules import family
from durafold.supervisor.release.vocabulary import INITIAL, Member, Release, Releases, Rules

_LONGEST_STEM = 56


def rules(plan: Plan) -> Rules:
    own = plan.releases
    return Rules(plan.proxy.drain_timeout, own.keep, own.keep_for, own.rollback_within)


def services(plan: Plan) -> dict[str, Service]:
    return {name: it for name, it in plan.services.items() if it.policy.role == "service"}


def has_members(plan: Plan) -> bool:
    return any(it.policy.role != "service" for it in plan.services.values())


def require_members(plan: Plan) -> None:
    if not has_members(plan):
        raise Refused(
            "bad_request",
            "there is nothing to deploy, since every process is a service: in durafold.toml, "
            'give one a policy, such as "proxied"',
        )


def place(plan: Plan, id: str, path: str) -> dict[str, Service]:
    own = {name: it for name, it in plan.services.items() if it.policy.role != "service"}
    placed = {}
    for name, service in own.items():
        cwd = os.path.join(path, plan.releases.subfolders.get(name, service.spec.cwd))
        after = tuple(family.scoped(it, id) if it in own else it for it in service.policy.after)
        placed[name] = replace(
            service,
            spec=replace(service.spec, cwd=os.path.normpath(cwd), release=id),
            policy=replace(service.policy, after=after),
        )
    return placed


def members(plan: Plan, id: str, path: str) -> tuple[Member, ...]:
    """It stores their specs."""
    declared = declaring.store(place(plan, id, path))
    return tuple(Member(name, it.spec, it.policy) for name, it in sorted(declared.items()))


def changes(plan: Plan, release: Release) -> list[str]:
    """The processes that the config has added to the release, removed or changed since."""
    wanted = place(plan, release.id, release.path)
    same = {
        it.name
        for it in release.members
        if it.name in wanted and declaring.is_stored(wanted[it.name], it.spec, it.policy)
    }
    return sorted({*wanted, *(it.name for it in release.members)} - same)


def unapplied(plan: Plan, release: Release, states: family.States) -> dict[str, list[str]]:
    """The changes, by what each waits for. Env files are read anew at every start."""
    wanted, replicas = place(plan, release.id, release.path), family.replicas(states)
    known = {it.name: it for it in release.members}
    deploy, restart = [], []
    for name in changes(plan, release):
        if not (name in wanted and name in known and _differs_in_files(wanted[name], known[name])):
            deploy.append(name)
        elif not wanted[name].policy.task:
            changed_at = max(map(_changed_at, wanted[name].spec.env_files), default=0)
            runs = (states[key].run for key in replicas.get(family.scoped(name, release.id), ()))
            if any(run and run.child and run.started_at <= changed_at for run in runs):
                restart.append(name)
    return {"awaiting_deploy": deploy, "awaiting_restart": restart}


def _differs_in_files(service: Service, member: Member) -> bool:
    """And in nothing but what its env files hold."""
    if (stored := specs.load(member.spec)) is None:
        return False
    spec = replace(service.spec, env_file_digest=stored.env_file_digest)
    return declaring.is_stored(replace(service, spec=spec), member.spec, member.policy)


def _changed_at(file: str) -> float:
    """Not its mtime, which `mv` and `rsync` keep. It may be a link that was moved."""
    try:
        return max(os.stat(file).st_ctime, os.lstat(file).st_ctime)
    except OSError:
        return math.inf


def choose_id(state: Releases, plan: Plan, path: str, revision: str | None) -> str:
    """That of the same release, if it is on record; else one made from its revision or folder."""

    def is_same(it: Release) -> bool:
        return it.path == path and revision in (None, it.revision) and not changes(plan, it)

    latest_first = sorted(state.releases, key=lambda it: -it.turn)
    if same := next(filter(is_same, latest_first), None):
        return same.id
    text = revision[:12] if revision and re.fullmatch("[0-9a-f]{13,}", revision) else revision
    words = re.sub(r"[^A-Za-z0-9_.-]+", "-", text or os.path.basename(path))
    stem = words.strip(".-")[:_LONGEST_STEM] or "release"
    taken = {INITIAL, *(it.id for it in state.releases)}
    numbers = (it.removeprefix(f"{stem}-") for it in taken if it.startswith(f"{stem}-"))
    last = max((int(it) for it in numbers if it.isdecimal() and len(it) < 7), default=0)
    return f"{stem}-{max(last, 1) + 1}" if last or stem in taken else stem
