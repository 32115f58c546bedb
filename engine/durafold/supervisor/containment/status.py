"""The answer to `preflight`, from the owner or from the log. It does without trio."""

import contextlib
import os
from collections.abc import Container, Mapping

from durafold import LogMissing, Refused, replace
from durafold.kits.cleanup.model import Scope, cleanup
from durafold.os.processes import identity
from durafold.reading import read
from durafold.supervisor import presence
from durafold.supervisor.config.plan import Plan
from durafold.supervisor.containment import cgroups, model
from durafold.supervisor.containment import subtree as cgroups_subtree
from durafold.supervisor.containment.config import Containment
from durafold.supervisor.containment.model import Obstacle
from durafold.supervisor.containment.subtree import Site
from durafold.supervisor.control.protocol import Status
from durafold.supervisor.instance.model import instance
from durafold.supervisor.instance.state import APP_PREFIX, Instance, is_strict
from durafold.supervisor.process.model import process
from durafold.supervisor.process.rules import family, scaling
from durafold.supervisor.process.specs import Spec
from durafold.supervisor.process.state import Process
from durafold.supervisor.release.model import KEY, release
from durafold.supervisor.release.vocabulary import INITIAL
from durafold.supervisor.spelling import nearest

_NO_OBSTACLE = {"reason": None, "detail": None}


def survey(settings: Containment, data_dir: str) -> Site:
    """As this process finds it, with the guardian that would do the spawning."""
    guardian = presence.holder(data_dir, "guardian")
    pids = [os.getpid(), *([guardian] if guardian else [])]
    realm = identity.realm(data_dir) if os.path.isdir(data_dir) else ""
    return Site(cgroups_subtree.find(settings.root, pids), realm)


def from_log(plan: Plan, data_dir: str, name: str | None) -> Status:
    """What an owner would answer if this process started one."""
    scopes: Mapping[str, Scope] = {}
    states: Mapping[str, Process] = {}
    active, hosted = INITIAL, Instance()
    host = host_of(name, plan.services)
    with contextlib.suppress(LogMissing):
        log = read(data_dir, [process, cleanup, release, instance], strict=True)
        hosted = log.state(instance, host) if host else hosted
        active = log.state(release, KEY).active or INITIAL
        scopes, states = log.states(cleanup), log.states(process)
    specs = {
        scaling.key_of(states, scoped, number, service.policy): service.spec
        for own, service in plan.services.items()
        for scoped in [family.scoped(own, None if service.policy.role == "service" else active)]
        for number in range(service.policy.replicas or 1)
    }
    if host and (configured := plan.instances.hosts.get(host)):
        name = APP_PREFIX + host
        specs[name] = next_spec(configured.spec, hosted)
    return describe(plan.settings.containment, data_dir, specs, scopes, states, name)


def host_of(name: str | None, processes: Container[str]) -> str | None:
    """The instance that a name may mean. One that is asleep is listed only when it is named."""
    return None if not name or name in processes else name.removeprefix(APP_PREFIX).lower()


def next_spec(spec: Spec, state: Instance) -> Spec:
    return replace(spec, strict=spec.strict or is_strict(state))


def describe(
    settings: Containment,
    data_dir: str,
    specs: Mapping[str, Spec],
    scopes: Mapping[str, Scope],
    states: Mapping[str, Process],
    name: str | None,
) -> Status:
    site = survey(settings, data_dir)
    # A process may have left the config, and its group not have closed.
    listed = {model.scope_of(slot) for slot in specs}
    slots = {*specs} | {
        key.removeprefix(model.SCOPE_PREFIX)
        for key, scope in scopes.items()
        if key.startswith(model.SCOPE_PREFIX) and scope.leftovers and key not in listed
    }
    rows = []
    for slot in _choose(slots, name):
        needs = model.needs_of(specs.get(slot, Spec([], "")), settings.default_limits)
        scope = scopes.get(model.scope_of(slot), Scope())
        rows.append(_row(site, slot, needs, scope, states.get(slot, Process())))
    subtree = site.subtree
    if isinstance(subtree, Obstacle):
        return {"containment": "tracking", "subtree": None, **subtree._asdict(), "processes": rows}
    found = {"path": subtree.path, "source": subtree.source, "controllers": [*subtree.controllers]}
    return {"containment": "cgroup", "subtree": found, **_NO_OBSTACLE, "processes": rows}


def _choose(slots: set[str], name: str | None) -> list[str]:
    if name is None:
        return sorted(slots)
    wanted = model.canonical(name)
    forms = [(slot, it) for slot in slots for it in (slot, family.plain(slot))]
    if chosen := {
        slot for slot, it in forms if wanted == model.canonical(it) or name == it.split("#")[0]
    }:
        return sorted(chosen)
    near = nearest(name, {it.split("#")[0] for _, it in forms})
    advice = f". Did you mean {near!r}?" if near else ""
    raise Refused("unknown_process", f"there is no process named {name[:200]!r}{advice}")


def _row(site: Site, slot: str, needs: model.Needs, scope: Scope, state: Process) -> Status:
    run = state.run
    generation = run.generation.id if run else None
    verdict = site.preflight(slot, needs, scope, generation)
    group = cgroups.leased_group(scope, generation, site.realm)
    return {
        "name": slot,
        "wanted": "strict" if needs.strict else "best-effort",
        "limits": needs.limits,
        "now": "cgroup" if group else "tracking" if run and run.child else None,
        "group": group.path if group else None,
        "next": verdict.outcome,
        "strict": verdict.obstacle is None,
        "code": verdict.code,
        **(verdict.obstacle._asdict() if verdict.obstacle else _NO_OBSTACLE),
    }
