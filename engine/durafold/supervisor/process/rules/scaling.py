"""The commands that give a process as many replicas as it is to have. All pure."""

from collections.abc import Iterator, Mapping

from durafold import Send, replace
from durafold.supervisor.process import vocabulary as v
from durafold.supervisor.process.model import process
from durafold.supervisor.process.rules import family
from durafold.supervisor.process.rules.family import States


def declare(states: States, declared: Mapping[str, v.Declare]) -> list[Send]:
    """`declared` is by name, and for replica 0."""
    present, sends = family.replicas(states), []
    for name, declare in declared.items():
        first = states.get(key_of(states, name, 0, declare.policy), v.Process())
        # What `scale` said holds until the config says something new, or until `down`.
        remembered = first.wanted != "down" or first.keeps_scale
        if remembered and first.policy.replicas == declare.policy.replicas:
            declare = replace(declare, policy=replace(declare.policy, scaled=first.policy.scaled))
        keys = present.get(name, [])
        staffed = list(_staff(states, name, keys, declare))
        sends += staffed
        # What the user stopped stays stopped, also when the config gives it more replicas.
        if keys and first.policy.scaled != 0 and all(states[it].wanted == "stopped" for it in keys):
            sends += [Send(process, it.key, v.Stop()) for it in staffed if it.key not in keys]
    return sends


def exactly(states: States, name: str, declare: v.Declare) -> list[Send]:
    """Whatever `scale` or `stop` said before."""
    return list(_staff(states, name, family.replicas(states).get(name, []), declare))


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
    if count == 0 and before.spec is None:  # The first stop had nothing to hold on to.
        yield Send(process, keys[0], v.Stop())
    if count and before.policy.scaled == 0:
        yield Send(process, keys[0], v.Start())


def key_of(states: States, name: str, number: int, policy: v.Policy) -> str:
    if number:
        return f"{name}#{number}"
    usual, other = (f"{name}#0", name) if policy.replicas else (name, f"{name}#0")
    state = states.get(other, v.Process())
    in_use = state.run is not None or state.wanted != "down" or state.keeps_scale
    return other if in_use and states.get(usual, v.Process()).spec is None else usual


def policy_of(policy: v.Policy, number: int) -> v.Policy:
    """That of the replica so many further on."""
    ports = policy.ports
    if ports and ports.low == ports.high:
        ports = v.Ports(ports.low + number, ports.high + number)
    return replace(policy, ports=ports, scaled=None) if number else policy
