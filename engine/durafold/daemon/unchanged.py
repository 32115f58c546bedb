"""Whether a config is the one that an owner runs, told without that owner's help."""

import contextlib
import json
from collections.abc import Iterator

import msgspec

from durafold import replace
from durafold.daemon import roster
from durafold.daemon.launching import Orders
from durafold.daemon.plan import Plan, Service, Settings
from durafold.log.reading import read_log
from durafold.machines.process import family
from durafold.machines.process.model import process
from durafold.machines.process.vocabulary import Policy, Process
from durafold.system import specs


def difference(plan: Plan, owner_pid: int) -> str | None:
    return next(_differences(plan, owner_pid), None)


def _differences(plan: Plan, owner_pid: int) -> Iterator[str]:
    if _settings_of(owner_pid) != plan.settings:
        yield "the config's settings are not those that it was started with"
    states = read_log(".", [process]).states(process)
    running = family.replicas(states)
    for name in sorted(running.keys() ^ plan.services.keys()):
        yield f"the config has {'lost' if name in running else 'gained'} the process {name}"
    for name, service in plan.services.items():
        if not _is_declared(service, running[name][0], states[running[name][0]]):
            yield f"the config has changed the process {name}"


def _settings_of(pid: int) -> Settings | None:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as file:
        for argument in file.read().split(b"\0"):
            with contextlib.suppress(ValueError, msgspec.ValidationError):
                return msgspec.convert(json.loads(argument), Orders).settings
    return None


def _is_declared(service: Service, key: str, state: Process) -> bool:
    policy = replace(roster.policy_of(state.policy, -family.split(key)[1]), scaled=None)
    rules, errands = _split(service.policy)
    stored_rules, digests = _split(policy)
    wanted = [service.spec, *(service.errands[it] for it in errands)]
    return rules == stored_rules and wanted == [
        it and specs.load(it) for it in (state.spec, *digests)
    ]


def _split(policy: Policy) -> tuple[Policy, list[str]]:
    """The rules, and apart from them the names of what their probes and hooks run."""
    probes = policy.ready, policy.live
    names = [*(it.target for it in probes if it), *(it.command for it in policy.hooks)]
    ready, live = (it and replace(it, target="") for it in probes)
    hooks = tuple(replace(it, command="") for it in policy.hooks)
    return replace(policy, ready=ready, live=live, hooks=hooks), names
