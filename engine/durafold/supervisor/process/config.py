"""A `[process.NAME]` table, and what must hold between such tables."""

import graphlib
import re
from collections.abc import Mapping
from typing import Any

from durafold import replace
from durafold.supervisor.config import file as config_file
from durafold.supervisor.config import values
from durafold.supervisor.config.checker import Checker, Key, Readers, meant, table
from durafold.supervisor.config.plan import MOST_PROCESSES, NAME_PATTERN, Service
from durafold.supervisor.config.values import Mistake
from durafold.supervisor.containment import config as containment_config
from durafold.supervisor.process import policy_config, probe_config
from durafold.supervisor.process.probe_config import LAST_PORT
from durafold.supervisor.process.specs import Spec
from durafold.supervisor.process.state import ANY_PORT, Backoff, Hook, HookName, Policy, Ports
from durafold.supervisor.spelling import nearest

TOO_MANY = f"keep to at most {MOST_PROCESSES:,} processes and replicas"

_MOST_DEPENDENCIES = 256
_HOOK_KEYS: dict[HookName, str] = {"quiet": "quiet", "drain": "drain", "stop": "command"}


def _ports(value: object) -> Ports:
    if value == "auto":
        return ANY_PORT
    if found := re.fullmatch(r"([0-9]{1,5})(?:\s*-\s*([0-9]{1,5}))?", str(value).strip()):
        low, high = int(found[1]), int(found[2] or found[1])
        if 1 <= low <= high <= LAST_PORT:
            return Ports(low, high)
    raise Mistake(f'use "auto", a port from 1 to {LAST_PORT}, or a range such as "6400-6499"')


def _names(value: object) -> tuple[str, ...]:
    names = [value] if isinstance(value, str) else value
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise Mistake('give a list of process names, such as ["db", "cache"]')
    if len(names) > _MOST_DEPENDENCIES:
        raise Mistake(f"keep to at most {_MOST_DEPENDENCIES} names")
    return tuple(sorted(set(names)))


def _replicas(value: object) -> int:
    if type(value) is not int or not 1 <= value <= MOST_PROCESSES:
        raise Mistake(f"give a whole number from 1 to {MOST_PROCESSES}, without quotes")
    return value


def _user(value: object) -> str:
    name = r"(?:[0-9]{1,9}|(?![0-9]+\b)\w[\w.@$-]{0,63})"
    if type(value) not in (str, int) or not re.fullmatch(f"{name}(?::{name})?", str(value), re.A):
        raise Mistake('give a name or a number, with a group if you like: "www-data", "app:staff"')
    return str(value)


PROCESS: Readers = {
    "command": values.command,
    **policy_config.PROCESS,
    "restart": values.one_of("always", "on-failure", "never"),
    "task": values.flag,
    "essential": values.flag,
    "after": _names,
    "replicas": _replicas,
    "port": _ports,
    "cwd": values.path,
    "user": _user,
    "env_file": values.path,
    "memory": values.history_limit,
    **dict.fromkeys(("env", "ready", "live", "stop", "backoff", "output"), table),
    **containment_config.PROCESS,
}
_STOP: Readers = {
    "signal": values.stop_signal,
    "order": values.one_of("top-down", "at-once"),
    **dict.fromkeys(_HOOK_KEYS.values(), values.command),
    **dict.fromkeys(("timeout", "quiet_timeout", "drain_timeout"), values.bound),
}
_BACKOFF: Readers = {
    "delay": values.delay,
    "factor": values.factor,
    "max_delay": values.delay,
    "reset_after": values.duration,
    "attempts": values.count,
}


def read(
    checker: Checker,
    key: Key,
    written: dict[str, Any],
    own: dict[str, Any],
    has_socket: bool = False,
) -> Service:
    """`own` has the sound entries of the table `written`. An instance `has_socket`, and no port."""
    if not has_socket and not re.match(NAME_PATTERN, key[-1]):
        fix = "use 1 to 64 ASCII letters, digits, '_', '.' or '-', with no '.' or '-' first"
        checker.note(key, fix)
    if not any(meant(name, PROCESS) == "command" for name in written):
        checker.note((*key, "command"), 'this key is missing: add command = "python3 app.py"')
    errands: dict[str, Spec] = {}
    role = policy_config.role_of(checker, key, own)
    if role == "proxied":
        own = {"port": ANY_PORT, "ready": {}, **own, "task": False}
    has_port = has_socket or "port" in written or written.get("policy") == "proxied"
    ready, live = (
        probe_config.read(checker, (*key, name), own[name], errands, has_port, role == "proxied")
        if name in own
        else None
        for name in ("ready", "live")
    )
    stop = checker.read((*key, "stop"), own.get("stop", {}), _STOP)
    timeout = stop.get("timeout", Policy().stop_timeout)
    hooks = []
    for name, entry in _HOOK_KEYS.items():
        if entry in stop:
            errands[name] = Spec(stop[entry], "")
            hooks.append(Hook(name, name, stop.get(f"{name}_timeout", timeout)))
    restart = own.get("restart", "never" if own.get("task") else "always")
    task = own.get("task", restart == "never" and not {"ready", "live", "port"} & own.keys())
    if task and restart == "always":
        checker.note((*key, "restart"), 'a task must be able to end: use "on-failure" or "never"')
    if task and ready:
        checker.note((*key, "ready"), "a task is ready once it has succeeded: remove this probe")
    ports: Ports | None = own.get("port")
    if ports and (room := _room(ports)) < own.get("replicas", 1):
        checker.note((*key, "port"), f"each replica needs a port, and this gives only {room}")
    spec = Spec(
        own.get("command", []),
        config_file.resolve_path(checker.file, own.get("cwd", ".")),
        _environment(checker, (*key, "env"), own.get("env", {})),
        own.get("env_file") and config_file.resolve_path(checker.file, own["env_file"]),
        user=own.get("user"),
        ports=(ports.low, ports.high) if ports else None,
    )
    policy = Policy(
        restart,
        stop.get("signal", Policy().stop_signal),
        timeout,
        _backoff(checker, (*key, "backoff"), own.get("backoff", {})),
        tuple(hooks),
        ready,
        live,
        own.get("memory"),
        ports,
        task,
        own.get("after", ()),
        replicas=own.get("replicas"),
        role=role,
        drain_at_switch=own.get("drain_at_switch", False),
        essential=own.get("essential", not (own.get("task") and role == "service")),
        stop_order=stop.get("order", Policy().stop_order),
    )
    return Service(spec, policy, errands)


def _room(ports: Ports) -> int:
    """Replicas count up from a fixed port."""
    return (LAST_PORT if ports.low == ports.high else ports.high) - ports.low + 1


def _backoff(checker: Checker, key: Key, written: dict[str, Any]) -> Backoff:
    backoff = checker.read(key, written, _BACKOFF)
    delay, max_delay = backoff.get("delay", 0.0), backoff.get("max_delay")
    if max_delay is None:
        backoff["max_delay"] = max(delay, Backoff().max_delay)
    elif max_delay < delay:
        checker.note((*key, "max_delay"), "make it at least as long as delay")
    return Backoff(**backoff)


def _environment(checker: Checker, key: Key, written: dict[str, Any]) -> dict[str, str]:
    for name in written:
        if not name or "=" in name or "\0" in name:
            shown = name.partition("=")[0]
            checker.note((*key, shown), "give the variable a name without '=' or NUL")
    named = {name: value for name, value in written.items() if "=" not in name}
    return checker.read(key, named, dict.fromkeys(named, values.word))


def relate(checker: Checker, services: Mapping[str, Service]) -> dict[str, Service]:
    """Checks `after` and the fixed ports, and tells each process whether others come after it."""
    services = policy_config.relate(checker, services)
    order = {name: service.policy.after for name, service in services.items()}
    for name, after in order.items():
        for other in after:
            if other not in services:
                # Suggestions take time, which a flood of mistakes must not multiply.
                near = len(checker.mistakes) < 20 and nearest(other[:64], services)
                fix = f'did you mean "{near}"?' if near else "add it, or remove its name"
                checker.note(("process", name, "after"), f"there is no {other[:64]!r}: {fix}")
    try:
        graphlib.TopologicalSorter(order).prepare()
    except graphlib.CycleError as error:
        cycle = error.args[1][::-1]
        fix = f"this makes a cycle, {' after '.join(cycle)}: remove one of these"
        checker.note(("process", cycle[0], "after"), fix)
    if sum(service.policy.replicas or 1 for service in services.values()) > MOST_PROCESSES:
        checker.note(("process",), TOO_MANY)
    else:
        _check_fixed_ports(checker, services)
    awaited = {other for after in order.values() for other in after}
    return {
        name: replace(service, policy=replace(service.policy, has_dependents=name in awaited))
        for name, service in services.items()
    }


def _check_fixed_ports(checker: Checker, services: Mapping[str, Service]) -> None:
    holders: dict[int, str] = {}
    for name, service in services.items():
        if (ports := service.policy.ports) and ports.low == ports.high:
            for port in range(ports.low, ports.low + (service.policy.replicas or 1)):
                if (holder := holders.setdefault(port, name)) != name:
                    fix = f'{holder} has port {port} too: choose another, or use "auto"'
                    checker.note(("process", name, "port"), fix)
                    break
