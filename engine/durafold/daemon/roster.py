"""Which instances of the process machine a config, or `scale`, comes to. It does no I/O."""

from collections.abc import Iterator, Mapping

from durafold import Refused, Send, replace
from durafold.daemon.config_values import nearest
from durafold.machines.process import family
from durafold.machines.process import vocabulary as v
from durafold.machines.process.family import States
from durafold.machines.process.model import process

_LAST_PORT = 65535


def apply(states: States, declared: Mapping[str, v.Declare]) -> list[Send]:
    """What makes the services those of a config. `declared` is by name, and for replica 0."""
    present, sends = family.replicas(states), []
    for name in sorted(present.keys() - declared.keys()):
        if family.release_of(name) is None:
            sends += [Send(process, key, v.Stop("removed")) for key in present[name]]
    for name, declare in declared.items():
        first = states.get(key_of(states, name, 0, declare.policy), v.Process())
        # What `scale` said holds until the config says something new, or until `down`.
        if first.wanted != "down" and first.policy.replicas == declare.policy.replicas:
            declare = replace(declare, policy=replace(declare.policy, scaled=first.policy.scaled))
        keys = present.get(name, [])
        staffed = list(_staff(states, name, keys, declare))
        sends += staffed
        # What the user stopped stays stopped, also when the config gives it more replicas.
        if keys and first.policy.scaled != 0 and all(states[it].wanted == "stopped" for it in keys):
            sends += [Send(process, it.key, v.Stop()) for it in staffed if it.key not in keys]
    return sends


def scale(states: States, name: str, count: int, realm: str) -> list[Send]:
    keys = family.replicas(states).get(name)
    if not keys:
        resolve(states, name)
        raise Refused("unknown_process", f"{name} can't be scaled: name a process of the config")
    state = states[keys[0]]
    assert state.spec is not None
    policy = replace(policy_of(state.policy, -family.split(keys[0])[1]), scaled=count)
    if ports := policy.ports:
        room = (_LAST_PORT if ports.low == ports.high else ports.high) - ports.low + 1
        if count > room:
            raise Refused("no_free_port", f"the `port` of {name} allows only {room} replicas")
        if ports.low == ports.high:
            _require_unclaimed(states, name, range(ports.low + len(keys), ports.low + count))
    return list(_staff(states, name, keys, v.Declare(state.spec, policy, realm)))


def _require_unclaimed(states: States, name: str, wanted: range) -> None:
    for key, state in states.items():
        ports = state.policy.ports if state.spec and family.split(key)[0] != name else None
        fixed = ports.low if ports and ports.low == ports.high else None
        if ports and (port := fixed or (state.run and state.run.port)) and port in wanted:
            raise Refused(
                "no_free_port",
                f'{name} needs port {port}, which {key} has: give it a range or "auto"',
            )


def _staff(states: States, name: str, present: list[str], declare: v.Declare) -> Iterator[Send]:
    """Scaled to 0, a process keeps a stopped replica, so that it stays known."""
    policy = declare.policy
    count = (policy.replicas or 1) if policy.scaled is None else policy.scaled
    keys = [key_of(states, name, number, policy) for number in range(max(count, 1))]
    before = states.get(keys[0], v.Process())
    for key in sorted({*present} - {*keys}):
        yield Send(process, key, v.Stop("removed"))
    if count == 0:
        yield Send(process, keys[0], v.Stop())
    for number, key in enumerate(keys):
        yield Send(process, key, replace(declare, policy=policy_of(policy, number)))
    if count and before.policy.scaled == 0:
        yield Send(process, keys[0], v.Start())


def key_of(states: States, name: str, number: int, policy: v.Policy) -> str:
    if number:
        return f"{name}#{number}"
    usual, other = (f"{name}#0", name) if policy.replicas else (name, f"{name}#0")
    state = states.get(other, v.Process())
    in_use = state.run is not None or state.wanted != "down"
    return other if in_use and states.get(usual, v.Process()).spec is None else usual


def policy_of(policy: v.Policy, number: int) -> v.Policy:
    """That of the replica so many further on."""
    ports = policy.ports
    if ports and ports.low == ports.high:
        ports = v.Ports(ports.low + number, ports.high + number)
    return replace(policy, ports=ports, scaled=None) if number else policy


def resolve(states: States, name: str) -> list[str]:
    """The keys that a user means: of all replicas of a process, or of one."""
    shown = {
        it: key
        for key, it in family.shown_names(states).items()
        if states[key].spec and (family.is_job(key) or not family.is_managed(key))
    }
    groups = family.replicas(states)
    if keys := groups.get(name) or ([shown[name]] if name in shown else None):
        return keys
    near = nearest(name[:200], {*shown, *groups})
    advice = f"Did you mean {near!r}?" if near else "`durafold up` applies a changed config"
    raise Refused("unknown_process", f"there is no process named {name[:200]!r}. {advice}")


def digests_in_use(states: States) -> set[str | None]:
    used: set[str | None] = set()
    for state in states.values():
        if state.spec or state.run:
            policy, run = state.policy, state.run
            hooks = policy.hooks + (run.stopping.hooks if run and run.stopping else ())
            used |= {state.spec, run.spec if run else None, *(hook.command for hook in hooks)}
            used |= {probe.target for probe in (policy.ready, policy.live) if probe}
    return used
