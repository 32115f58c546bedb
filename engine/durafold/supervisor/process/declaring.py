"""From a config's processes to what the log may hold of them."""

from collections.abc import Mapping

from durafold import replace
from durafold.os.processes import identity
from durafold.supervisor.config.plan import Service
from durafold.supervisor.process import environment, specs
from durafold.supervisor.process.rules import family
from durafold.supervisor.process.vocabulary import Declare, Policy
from durafold.supervisor.schedule.zone import local_zone


def store(services: Mapping[str, Service]) -> dict[str, Declare]:
    """Puts all that may hold a secret into files, and their digests into the commands."""
    realm, declared = identity.realm(), {}
    for name, service in services.items():
        spec, *others = specs.store([service.spec, *service.errands.values()])
        digests = dict(zip(service.errands, others, strict=True))
        declared[name] = Declare(spec, _completed(service.policy, digests), realm)
    return declared


def held_back(services: Mapping[str, Service], states: family.States, realm: str) -> set[str]:
    """Those that `up` leaves as they are: a broken env file would not let them start again."""
    broken = {name for name, service in services.items() if service.spec.has_broken_env_file}
    present, realms = family.replicas(states), ("", realm)
    return {
        name
        for name in broken & present.keys()
        if any(states[key].wanted == "up" and states[key].realm in realms for key in present[name])
    }


def env_file_problem(digest: str | None) -> str | None:
    """Why a start from that spec would fail on an env file, as the files are at present."""
    spec = specs.load(digest) if digest else None
    return environment.problem_with(spec.env_files) if spec else None


def is_stored(service: Service, spec: str, policy: Policy) -> bool:
    """Whether `store` would give that spec and policy. It writes nothing."""
    probes = {"ready": policy.ready, "live": policy.live}
    digests = {name: probe.target for name, probe in probes.items() if probe}
    digests |= {hook.name: hook.command for hook in policy.hooks}
    stored = specs.load(spec)
    if stored and service.spec.has_broken_env_file:  # There is no telling what it is to hold.
        stored = replace(stored, env_file_digest=specs.UNREADABLE)
    return (
        stored == service.spec
        and {name: specs.load(digest) for name, digest in digests.items()} == service.errands
        and _completed(service.policy, digests) == policy
    )


def _completed(policy: Policy, digests: Mapping[str, str]) -> Policy:
    """With the digests of its errands, and with the supervisor's zone rather than the caller's."""
    if policy.schedule and not policy.schedule.zone:
        policy = replace(policy, schedule=replace(policy.schedule, zone=local_zone()))
    ready, live = (
        probe and replace(probe, target=digests[probe.target])
        for probe in (policy.ready, policy.live)
    )
    hooks = tuple(replace(hook, command=digests[hook.command]) for hook in policy.hooks)
    return replace(policy, ready=ready, live=live, hooks=hooks)
