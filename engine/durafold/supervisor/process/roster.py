"""Which instances of the process machine a config, or `scale`, comes to. It does no I/O."""

from collections.abc import Collection, Mapping

from durafold import Refused, Send, replace
from durafold.supervisor.process import vocabulary as v
from durafold.supervisor.process.model import process
from durafold.supervisor.process.rules import family, scaling
from durafold.supervisor.process.rules.family import States
from durafold.supervisor.schedule.model import Suspend, schedule
from durafold.supervisor.spelling import nearest


def apply(
    states: States, declared: Mapping[str, v.Declare], spare: Collection[str] = ()
) -> list[Send]:
    """What makes the services those of a config. `declared` is by name, and for replica 0."""
    present, sends = family.replicas(states), []
    for name in sorted(present.keys() - declared.keys()):
        if family.release_of(name) is None and name not in spare:
            sends += [Send(process, key, v.Stop("removed")) for key in present[name]]
    return sends + scaling.declare(states, declared)


def shut_down(states: States, keep: bool) -> list[Send]:
    """With `keep`, the next `up` still goes by what `stop` and `scale` said."""
    sends = []
    for key, state in states.items():
        if not keep or family.is_managed(key):
            sends.append(Send(process, key, v.Stop("down")))
        elif state.wanted == "up":  # The others are gone, or on their way out.
            sends.append(Send(process, key, v.Stop("down", keep_scale=True)))
    scheduled = {
        family.split(family.plain(key))[0] for key in states if states[key].policy.schedule
    }
    return sends + [Send(schedule, name, Suspend(keep)) for name in sorted(scheduled)]


def scale(states: States, name: str, count: int, realm: str) -> list[Send]:
    keys = family.replicas(states).get(name)
    if not keys:
        resolve(states, name)
        raise Refused("unknown_process", f"{name} can't be scaled: name a process of the config")
    state = states[keys[0]]
    assert state.spec is not None
    if state.policy.schedule:
        raise Refused(
            "bad_request", f"{family.plain(name)} is a scheduled task: it has no replicas"
        )
    if state.policy.role == "singleton" and count > 1:
        raise Refused("bad_request", f"{family.plain(name)} is a singleton: it can't have replicas")
    policy = replace(scaling.policy_of(state.policy, -family.split(keys[0])[1]), scaled=count)
    if ports := policy.ports:
        if count > ports.room:
            raise Refused("no_free_port", f"the `port` of {name} allows only {ports.room} replicas")
        if ports.low == ports.high:
            _require_unclaimed(states, name, range(ports.low + len(keys), ports.low + count))
    return scaling.exactly(states, name, v.Declare(state.spec, policy, realm))


def _require_unclaimed(states: States, name: str, wanted: range) -> None:
    for key, state in states.items():
        ports = state.policy.ports if state.spec and family.split(key)[0] != name else None
        fixed = ports.low if ports and ports.low == ports.high else None
        if ports and (port := fixed or (state.run and state.run.port)) and port in wanted:
            raise Refused(
                "no_free_port",
                f'{name} needs port {port}, which {key} has: give it a range or "auto"',
            )


def qualify(states: States, name: str, active: str | None) -> str:
    """A name without a release means the active one's process, if that has it."""
    scoped = family.scoped(name, active)
    return scoped if family.split(scoped)[0] in family.replicas(states) else name


def resolve(states: States, name: str, active: str | None = None) -> list[str]:
    """The keys that a user means: of all replicas of a process, or of one."""
    shown = {
        shown_as: key
        for key, shown_as in family.shown_names(states).items()
        if states[key].spec and (family.is_job(key) or not family.is_managed(key))
    }
    groups = family.replicas(states)
    meant = qualify(states, name, active)
    if keys := groups.get(meant) or ([shown[meant]] if meant in shown else None):
        return keys
    release = family.release_of(name)
    leaving = family.of_release(states, release) if release else {}
    if keys := [key for key in leaving if name in (key, family.split(key)[0])]:
        return keys
    known = {
        family.plain(other) if family.release_of(other) == active else other
        for other in (*shown, *groups)
    }
    near = nearest(name, known)
    advice = f"Did you mean {near!r}?" if near else "`durafold up` applies a changed config"
    raise Refused("unknown_process", f"there is no process named {name[:200]!r}. {advice}")


def digests_of(state: v.Process) -> set[str | None]:
    """The specs that a process needs."""
    used: set[str | None] = {state.spec} if state.spec else set()
    if run := state.run:
        hooks = run.stopping.hooks if run.stopping else ()
        used |= {run.spec, *(hook.command for hook in hooks)}
    return used and used | {*errands_of(state.policy)}


def errands_of(policy: v.Policy) -> list[str]:
    """The digests of its probes and hooks."""
    probes = (probe.target for probe in (policy.ready, policy.live) if probe)
    return [*probes, *(hook.command for hook in policy.hooks)]
