"""The answer to `preflight`, from the owner or from the log. It does without trio."""

import contextlib
import os
from collections.abc import Mapping

from durafold import LogMissing, Refused
from durafold.daemon.config_values import nearest
from durafold.daemon.containment_config import Containment
from durafold.daemon.protocol import Status
from durafold.log.reading import read_log
from durafold.machines.cleanup.model import Scope, cleanup
from durafold.machines.containment import model
from durafold.machines.containment.preflight import Site
from durafold.machines.process.model import process
from durafold.system import cgroups_subtree, identity, presence
from durafold.system.cgroups_subtree import Obstacle
from durafold.system.specs import Spec


def survey(settings: Containment, data_dir: str) -> Site:
    """As this process finds it, with the guardian that would do the spawning."""
    guardian = presence.holder(data_dir, "guardian")
    pids = [os.getpid(), *([guardian] if guardian else [])]
    realm = identity.realm(data_dir) if os.path.isdir(data_dir) else ""
    return Site(cgroups_subtree.find(settings.root, pids), realm)


def from_log(
    settings: Containment, data_dir: str, specs: Mapping[str, Spec], name: str | None
) -> Status:
    """What an owner would answer if this process started one."""
    scopes: Mapping[str, Scope] = {}
    runs: dict[str, str] = {}
    with contextlib.suppress(LogMissing):
        fold = read_log(data_dir, [process, cleanup])
        scopes = fold.states(cleanup)
        runs = {key: it.run.generation.id for key, it in fold.states(process).items() if it.run}
    return describe(survey(settings, data_dir), settings, specs, scopes, runs, name)


def describe(
    site: Site,
    settings: Containment,
    specs: Mapping[str, Spec],
    scopes: Mapping[str, Scope],
    runs: Mapping[str, str],
    name: str | None,
) -> Status:
    """`specs` and `runs` are by slot. A run is given by its generation's id."""
    # A process may have left the config, and its group not have closed.
    slots = {*specs} | {
        key.removeprefix(model.SCOPE_PREFIX)
        for key, scope in scopes.items()
        if key.startswith(model.SCOPE_PREFIX) and scope.leftovers
    }
    chosen = [slot for slot in sorted(slots) if name in (None, slot, slot.partition("#")[0])]
    if name is not None and not chosen:
        near = nearest(name[:200], slots)
        advice = f". Did you mean {near!r}?" if near else ""
        raise Refused("unknown_process", f"there is no process named {name[:200]!r}{advice}")
    rows = []
    for slot in chosen:
        wish = model.wish_of(specs.get(slot, Spec([], "")), settings.default_limits)
        rows.append(
            _row(site, slot, wish, scopes.get(model.scope_of(slot), Scope()), runs.get(slot))
        )
    subtree = site.subtree
    if isinstance(subtree, Obstacle):
        return {"containment": "tracking", "subtree": None, **subtree._asdict(), "processes": rows}
    found = {"path": subtree.path, "source": subtree.source, "controllers": [*subtree.controllers]}
    return {"containment": "cgroup", "subtree": found, **_NO_OBSTACLE, "processes": rows}


_NO_OBSTACLE = {"reason": None, "detail": None}


def _row(site: Site, slot: str, wish: model.Wish, scope: Scope, generation: str | None) -> Status:
    verdict = site.preflight(slot, wish, scope, generation)
    group = model.leased_group(scope, generation, site.realm)
    return {
        "name": slot,
        "wanted": "strict" if wish.strict else "best-effort",
        "limits": wish.limits,
        "now": "cgroup" if group else "tracking" if generation else None,
        "group": group.path if group else None,
        "next": verdict.outcome,
        "strict": verdict.obstacle is None,
        "code": verdict.code,
        **(verdict.obstacle._asdict() if verdict.obstacle else _NO_OBSTACLE),
    }
