"""The commands that give a process as many replicas as it is to have. family.py has their keys."""

from collections.abc import Iterator, Mapping

from durafold import Send, replace
from durafold.supervisor.process import vocabulary as v
from durafold.supervisor.process.model import process
from durafold.supervisor.process.rules import family
from durafold.supervisor.process.rules.family import States
from durafold.supervisor.schedule.model import Resume, schedule


def declare(states: States, declared: Mapping[str, v.Declare]) -> list[Send]:
    """What `up` sends. `declared` has, for each name, the command for its replica 0."""
    present, sends = family.replicas(states), []
    for name, declare in declared.items():
        first = states.get(key_of(states, name, 0, declare.policy), v.Process())
        # What `scale` said holds until the config says something new, or until `down`.
        remembered = first.wanted != "down" or first.keeps_scale
        remembered = remembered and not declare.policy.schedule
        if remembered and first.policy.replicas == declare.policy.replicas:
            declare = replace(declare, policy=replace(declare.policy, scaled=first.policy.scaled))
        keys = present.get(name, [])
        resized = list(_resize(states, name, keys, declare))
        sends += resized
        if (timing := declare.policy.schedule) and declare.chosen is not False:
            sends.append(Send(schedule, family.plain(name), Resume(timing, bool(declare.chosen))))
        # What the user stopped stays stopped, also when the config gives it more replicas.
        stopped = keys and all(states[key].wanted == "stopped" for key in keys)
        if stopped and first.policy.scaled != 0 and not declare.chosen:
            sends += [Send(process, send.key, v.Stop()) for send in resized if send.key not in keys]
    return sends


def exactly(states: States, name: str, declare: v.Declare) -> list[Send]:
    """As many replicas as `declare` says, whatever `scale` said before."""
    return list(_resize(states, name, family.replicas(states).get(name, []), declare))


def _resize(states: States, name: str, present: list[str], declare: v.Declare) -> Iterator[Send]:
    """Scaled to 0, a process keeps a stopped replica, so that it stays known."""
    policy = declare.policy
    count = (policy.replicas or 1) if policy.scaled is None else policy.scaled
    keys = [key_of(states, name, number, policy) for number in range(max(count, 1))]
    before = states.get(keys[0], v.Process())
    for key in sorted({*present} - {*keys}):
        if policy.task and not (policy.autostart or policy.schedule):  # It would be left to end.
            yield Send(process, key, v.Stop("down"))
        yield Send(process, key, v.Stop("removed"))
    if count == 0:
        yield Send(process, keys[0], v.Stop())
    for number, key in enumerate(keys):
        yield Send(process, key, replace(declare, policy=policy_of(policy, number)))
    if count == 0 and before.spec is None:  # It was not declared yet, and ignored the first.
        yield Send(process, keys[0], v.Stop())
    if count and before.policy.scaled == 0 and not policy.schedule:
        yield Send(process, keys[0], v.Start())
    is_started = before.wanted == "up" or before.policy.scaled == 0
    if count and is_started and not policy.autostart and not policy.task:  # New ones join it.
        yield from (Send(process, key, v.Start()) for key in keys if key not in present)


def key_of(states: States, name: str, number: int, policy: v.Policy) -> str:
    """Replica 0 keeps the key that it runs under, with or without its number."""
    if number:
        return f"{name}#{number}"
    usual, other = (f"{name}#0", name) if policy.replicas else (name, f"{name}#0")
    state = states.get(other, v.Process())
    in_use = state.run is not None or state.wanted != "down" or state.keeps_scale
    return other if in_use and states.get(usual, v.Process()).spec is None else usual


def policy_of(policy: v.Policy, number: int) -> v.Policy:
    """The policy of replica `number`, from that of replica 0. A negative number goes back."""
    ports = policy.ports
    if ports and ports.low == ports.high:
        ports = v.Ports(ports.low + number, ports.high + number)
    return replace(policy, ports=ports, scaled=None) if number else policy
