"""Whether a config is the one that an owner runs, told without that owner's help.

An owner from before the replacement protocol recorded no digest to compare with.
"""

import contextlib
import json
from collections.abc import Iterator, Mapping

import msgspec

from durafold import replace
from durafold.os import files
from durafold.reading import read
from durafold.supervisor.config.plan import Plan, Service, Settings
from durafold.supervisor.instance.model import instance
from durafold.supervisor.instance.plan import InstancesPlan
from durafold.supervisor.instance.state import Instance
from durafold.supervisor.output import segments
from durafold.supervisor.owner.launching import Orders
from durafold.supervisor.process import declaring, specs
from durafold.supervisor.process.model import process
from durafold.supervisor.process.rules import family, scaling
from durafold.supervisor.proxy import model as proxies
from durafold.supervisor.release import model as releases
from durafold.supervisor.release import plans


def difference(plan: Plan, owner_pid: int) -> str | None:
    return next(_differences(plan, owner_pid), None)


def _differences(plan: Plan, owner_pid: int) -> Iterator[str]:
    if _settings_of(owner_pid) != replace(plan.settings, config_digest=""):
        yield "the config's settings are not those that it was started with"
    log = read(".", [process, releases.release, proxies.proxy, instance], strict=True)
    for name in _changed_services(plan, log.states(process)):
        yield f"the config has added, removed or changed the process {name}"
    history = log.state(releases.release, releases.KEY)
    for name in plans.changes(plan, history[history.active]) if history.active else ():
        yield f"the config has added, removed or changed the process {name}"
    if history.active is None and plans.services(plan) != plan.services:
        yield "the config has processes of a release, and no release is active"
    if history.active and history.rules != plans.rules(plan):
        yield "the config has changed how releases are drained or kept"
    for host in _changed_instances(plan.instances, log.states(instance)):
        yield f"the config has added, removed or changed the instance {host}"
    if not _is_served(plan, log.state(proxies.proxy, proxies.KEY).current, log.states(process)):
        yield "the config has changed [proxy]"
    if not _means((files.read_json(segments.SETTINGS) or {}).get("plan", {}), plan.output):
        yield "the config has changed its output settings"


def _changed_services(plan: Plan, states: family.States) -> Iterator[str]:
    wanted = plans.services(plan)
    present = {
        it: keys for it, keys in family.replicas(states).items() if not family.release_of(it)
    }
    yield from sorted(present.keys() ^ wanted.keys())
    for name in sorted(present.keys() & wanted.keys()):
        state = states[key := present[name][0]]
        policy = replace(scaling.policy_of(state.policy, -family.split(key)[1]), scaled=None)
        if not state.spec or not declaring.is_stored(wanted[name], state.spec, policy):
            yield name


def _changed_instances(plan: InstancesPlan, states: Mapping[str, Instance]) -> Iterator[str]:
    setups = {host: it.setup for host, it in states.items() if it.setup}
    yield from sorted(setups.keys() ^ plan.hosts.keys())
    for host in sorted(setups.keys() & plan.hosts.keys()):
        it, setup = plan.hosts[host], setups[host]
        same_rules = all(
            getattr(it, rule) == getattr(setup, rule)
            for rule in ("idle_timeout", "store", "staging", "replica_timeout")
        )
        service = Service(it.spec, it.policy, it.errands)
        if not same_rules or not declaring.is_stored(service, setup.spec, setup.policy):
            yield host


def _is_served(plan: Plan, generation: proxies.Generation | None, states: family.States) -> bool:
    if generation is None:
        return plan.proxy.listen is None
    digest = states[generation.key].spec
    spec = specs.load(digest) if digest else None
    settings = [it for it in spec.argv if it.startswith("{")] if spec else []
    same_place = (generation.address, generation.mode) == (plan.proxy.listen, plan.proxy.mode)
    return same_place and any(_means(json.loads(it), plan.proxy.settings) for it in settings)


def _means(stored: object, wanted: object) -> bool:
    """Fields that are newer than the owner count as having their defaults."""
    try:
        return msgspec.convert(stored, type(wanted)) == wanted
    except msgspec.ValidationError:
        return False


def _settings_of(pid: int) -> Settings | None:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as file:
        for argument in file.read().split(b"\0"):
            with contextlib.suppress(ValueError, msgspec.ValidationError):
                settings = msgspec.convert(json.loads(argument), Orders).settings
                return replace(settings, config_digest="")
    return None
