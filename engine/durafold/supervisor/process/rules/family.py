"""What processes mean to one another: replicas, and those that come after others. All pure.

The key of a replica is its process's name, '#' and its number. Replica 0 may also have the bare
name, which it keeps if the process is scaled while it runs. The name of a release's process ends
in ':' and the release's id. A key with '@' is another machine's, and has no parts.
"""

from collections import defaultdict
from collections.abc import Mapping

from durafold.supervisor.process.state import Process, phase

States = Mapping[str, Process]

JOB_PREFIX = "job@"
_PROXY_PREFIX = "proxy@"
_INSTANCE_PREFIX = "instance@"


def is_job(key: str) -> bool:
    return key.startswith(JOB_PREFIX)


def is_managed(key: str) -> bool:
    """Whether something else than the config declares it: a job, the proxy, an instance."""
    return "@" in key


def returns_after_a_reboot(key: str) -> bool:
    """A job's process runs only once, and an instance's only after its database was checked."""
    return not key.startswith((JOB_PREFIX, _INSTANCE_PREFIX))


def scoped(name: str, release: str | None) -> str:
    """`name` may be a replica's."""
    base, mark, number = name.partition("#")
    return name if release is None else f"{base}:{release}{mark}{number}"


def release_of(key: str) -> str | None:
    return None if is_managed(key) else split(key)[0].partition(":")[2] or None


def plain(key: str) -> str:
    """Without its release."""
    release = release_of(key)
    return key if release is None else key.replace(f":{release}", "", 1)


def of_release(states: States, release: str | None) -> dict[str, Process]:
    """Those that are declared or still run. Of None: the services."""
    return {
        key: state
        for key, state in states.items()
        if (state.spec or state.run) and release_of(key) == release and not is_managed(key)
    }


def split(key: str) -> tuple[str, int]:
    """The name and the number of the replica."""
    name, _, number = key.rpartition("#")
    return (
        (name, int(number))
        if name and number.isdecimal() and len(number) < 10 and not is_managed(key)
        else (key, 0)
    )


def replicas(states: States) -> dict[str, list[str]]:
    """The keys of each declared process, in the order of their numbers."""
    found = defaultdict(list)
    for key in sorted(states, key=split):
        if states[key].spec is not None and not is_managed(key):
            found[split(key)[0]].append(key)
    return dict(found)


def _is_listed(key: str, state: Process) -> bool:
    if key.startswith(_PROXY_PREFIX):
        return False
    at_rest_too = is_job(key) or not is_managed(key)
    return state.run is not None or (state.spec is not None and at_rest_too)


def shown_names(states: States) -> dict[str, str]:
    """What `status` calls each key that it lists, in its order."""
    listed = [key for key, state in states.items() if _is_listed(key, state)]
    numbered = {
        name
        for key, (name, number) in zip(listed, map(split, listed), strict=True)
        if number or states[key].policy.replicas is not None
    }
    shown = {}
    for key in sorted(listed, key=split):
        name, number = split(key)
        shown[key] = f"{name}#{number}" if name in numbered else name
    return shown


def is_met(state: Process, epoch: int = 0) -> bool:
    """Whether what comes after it may start. Since `epoch`, the machine may have been rebooted."""
    if run := state.run:
        vouched = run.watcher is not None and run.watcher.epoch >= epoch
        return run.ready and vouched and not state.policy.task
    finished = phase(state) in ("exited", "stopped") and state.last_exit is not None
    if not finished or state.last_exit is None or state.last_exit.kind != "clean":
        return False
    return state.policy.task or state.wanted == "up"


def unmet(states: States, names: tuple[str, ...]) -> list[str]:
    """The keys that hold up a process which comes after `names`."""
    wanted = set(names)
    return sorted(
        key
        for key, state in states.items()
        if state.spec is not None and split(key)[0] in wanted and not is_met(state)
    )


def is_waiting(state: Process) -> bool:
    return state.run is None and state.start_owed


def obstacle(states: States, key: str) -> str | None:
    """A key, however far back, that holds this one up and is not on its way to being ready."""
    ahead, seen = [key], {split(key)[0]}
    while ahead:
        state = states[ahead.pop()]
        if is_waiting(state):
            names = tuple(name for name in state.policy.after if name not in seen)
            seen.update(names)
            for other in unmet(states, names):
                if phase(states[other]) in ("stopped", "exited", "backoff", "failed"):
                    return other
                ahead.append(other)
    return None


def is_leaving(state: Process) -> bool:
    return state.run is not None and state.run.stopping is not None


def leaving_dependents(states: States, key: str) -> list[str]:
    """Those that come after it, however indirectly, and are being stopped too.

    A run that is left to end in the same release counts as one.
    """
    following = defaultdict(set)
    for other, state in states.items():
        if state.spec is not None or state.run:
            for name in state.policy.after:
                following[name].add(split(other)[0])
    own = split(key)[0]
    found: set[str] = set()
    ahead = [own]
    while ahead:
        fresh = following[ahead.pop()] - found
        found |= fresh
        ahead += fresh
    if own in found:  # The old config and the new one together make a cycle.
        return []
    release = release_of(key)
    return [
        other
        for other, state in states.items()
        if split(other)[0] in found
        if is_leaving(state) or (state.removal_owed and release and release_of(other) == release)
    ]


def needs_port(state: Process) -> bool:
    return state.run is not None and state.run.ports is not None and state.run.port is None


def claimed_ports(states: States, key: str) -> tuple[dict[int, str], set[int]]:
    """Of the other processes: the ports that they have, and those that they would like back."""
    held, preferred = {}, set()
    own = states[key].policy.ports
    for other, state in states.items():
        ports = state.policy.ports if state.spec and other != key else None
        if ports and ports.low == ports.high and own and own.low != own.high:
            held[ports.low] = other
        if other != key and state.run and state.run.port:
            held[state.run.port] = other
        elif ports and state.port:
            preferred.add(state.port)
    return held, preferred
