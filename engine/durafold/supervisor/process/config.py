"""A `[process.NAME]` table, with its probes and policy, and what must hold between tables."""

import contextlib
import graphlib
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from durafold import replace
from durafold.supervisor.config import file as config_file
from durafold.supervisor.config import values
from durafold.supervisor.config.plan import MOST_PROCESSES, NAME_PATTERN, Service
from durafold.supervisor.config.values import Checker, Key, Mistake, Readers, meant, table
from durafold.supervisor.containment import config as containment_config
from durafold.supervisor.process import environment_config
from durafold.supervisor.process.specs import Spec
from durafold.supervisor.process.state import (
    ANY_PORT,
    LAST_PORT,
    Backoff,
    Hook,
    HookName,
    Policy,
    Ports,
    Probe,
    Role,
)
from durafold.supervisor.proxy import route_config
from durafold.supervisor.schedule import config as schedule_config
from durafold.supervisor.spelling import nearest
from durafold.supervisor.watch import config as watch_config

TOO_MANY = f"keep to at most {MOST_PROCESSES:,} processes and replicas"

_MOST_DEPENDENCIES = 256
_HOOK_KEYS: dict[HookName, str] = {"quiet": "quiet", "drain": "drain", "stop": "command"}
_OWN_PORT = ":${PORT}"
_MOST_HEADER_BYTES = 16 << 10
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HOST = re.compile(r"(?:[\w.-]+|\[[0-9a-fA-F:]+\])(?::[0-9]{1,5})?", re.ASCII)
_FRAMING = ("connection", "content-length", "transfer-encoding")

_MAY_COME_AFTER: dict[Role, tuple[set[Role], str]] = {
    "service": ({"service"}, "a service outlives releases, so it can come only after services"),
    "per_release": (
        {"service", "per_release"},
        "it starts first, so it can come only after services",
    ),
    **dict.fromkeys(
        ("companion", "proxied"),
        (
            {"service", "per_release", "companion", "proxied"},
            "a singleton starts only after the switch",
        ),
    ),
}


# Single values.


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


def _http(value: object) -> list[str]:
    if isinstance(value, str) and value.isprintable():
        if value.startswith("/"):
            return [_OWN_PORT + value]
        with contextlib.suppress(ValueError):
            parts = urlsplit(value.replace(_OWN_PORT, ":1"))
            if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
                return [value]
    raise Mistake('give a path on its port, such as "/health", or a whole http:// URL')


def _tcp(value: object) -> list[str]:
    if value is True:
        return [_OWN_PORT]
    address = f":{value}" if re.fullmatch("[0-9]+", str(value)) else str(value)
    found = re.fullmatch(r"(?:[\w.-]*|\[[0-9a-fA-F:]+\]):([0-9]{1,5}|\$\{PORT\})", address, re.A)
    if not found or (found[1].isdecimal() and not 1 <= int(found[1]) <= LAST_PORT):
        raise Mistake('use true for its own port, or give a port or a "host:port"')
    return [address]


def _headers(value: object) -> dict[str, str]:
    """No message quotes a value, or a name that is not sound: it may be a whole line."""
    if not isinstance(value, dict):
        raise Mistake('make it a table, such as { Host = "shop.example" }')
    for name, text in value.items():
        if not _HEADER_NAME.fullmatch(name):
            raise Mistake("use letters, digits and '-' in the name of a header")
        if not (isinstance(text, str) and text.isascii() and text.isprintable()):
            raise Mistake(f"give {name[:64]} one line of ASCII text, in quotes")
        if name.lower() in _FRAMING:
            raise Mistake(f"remove {name}: a probe has no body, and a connection of its own")
        if name.lower() == "host" and not _HOST.fullmatch(text.strip()):
            raise Mistake(f'give {name} a name such as "shop.example", with no scheme or path')
    if len({name.lower() for name in value}) < len(value):
        raise Mistake("name each header once, whatever its case")
    if sum(len(name) + len(text) for name, text in value.items()) > _MOST_HEADER_BYTES:
        raise Mistake(f"keep to at most {_MOST_HEADER_BYTES >> 10} KiB of headers")
    return {name: text.strip() for name, text in value.items()}


# The keys of each table.

PROCESS: Readers = {
    "command": values.command,
    "policy": values.one_of("service", "proxied", "companion", "singleton"),
    "per_release": values.flag,
    "activate": values.command,
    "activate_timeout": values.bound,
    "drain_at_switch": values.flag,
    "restart": values.one_of("always", "on-failure", "never"),
    "task": values.flag,
    "essential": values.flag,
    "after": _names,
    "replicas": _replicas,
    "port": _ports,
    "route": route_config.routes,
    "cwd": values.path,
    "watch": watch_config.read,
    "user": _user,
    "memory": values.history_limit,
    **dict.fromkeys(("ready", "live", "stop", "backoff", "output"), table),
    **environment_config.KEYS,
    **containment_config.PROCESS,
    **schedule_config.PROCESS,
}
_PROBE_KINDS: Readers = {"http": _http, "tcp": _tcp, "command": values.command}
_READY: Readers = {
    **_PROBE_KINDS,
    "headers": _headers,
    "timeout": values.bound,
    "check_timeout": values.delay,
    "interval": values.delay,
}
_LIVE: Readers = {
    **_PROBE_KINDS,
    "headers": _headers,
    "timeout": values.delay,
    "interval": values.delay,
    "failures": values.count,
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


# One process.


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
    role = _role(checker, key, own)
    if role == "proxied":
        own = {"port": ANY_PORT, "ready": {}, **own, "task": False}
    has_port = has_socket or "port" in written or written.get("policy") == "proxied"
    ready, live = (
        _probe(checker, (*key, name), own[name], errands, has_port, role == "proxied")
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
    if "activate" in own:
        errands["activate"] = Spec(own["activate"], "")
        hooks.append(Hook("activate", "activate", own.get("activate_timeout", 30.0)))
    restart = own.get("restart", "never" if own.get("task") else "always")
    task = own.get("task", restart == "never" and not {"ready", "live", "port"} & own.keys())
    if task and restart == "always":
        checker.note((*key, "restart"), 'a task must be able to end: use "on-failure" or "never"')
    _check_activation(checker, key, own, task)
    if task and ready:
        checker.note((*key, "ready"), "a task is ready once it has succeeded: remove this probe")
    if own.get("watch") and "schedule" in written:
        checker.note((*key, "watch"), "each scheduled run reads its files anew: remove this key")
    ports: Ports | None = own.get("port")
    if ports and ports.room < own.get("replicas", 1):
        checker.note((*key, "port"), f"each replica needs a port, and this gives only {ports.room}")
    spec = Spec(
        own.get("command", []),
        config_file.resolve_path(checker.file, own.get("cwd", ".")),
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
        watch=watch_config.placed(checker.file, spec.cwd, own.get("watch", ())),
        routes=own.get("route", ()),
    )
    return schedule_config.read(checker, key, own, Service(spec, policy, errands))


def _check_activation(checker: Checker, key: Key, own: Mapping[str, Any], task: bool) -> None:
    if "activate" not in own:
        if "activate_timeout" in own:
            checker.note((*key, "activate_timeout"), 'add activate = "...", or remove this')
    elif not own.get("per_release"):
        checker.note((*key, "activate"), "this is for a service with per_release = true")
    elif task:
        checker.note((*key, "activate"), "a task can't be activated: set task = false")
    elif "quiet" not in own.get("stop", {}):
        checker.note((*key, "activate"), 'add the hook that undoes it: stop = { quiet = "..." }')
    elif own.get("activate_timeout") == 0:
        checker.note((*key, "activate_timeout"), 'give it some time, such as "30s"')


def _role(checker: Checker, key: Key, own: Mapping[str, Any]) -> Role:
    """`own` has the sound entries of a process's table."""
    role: Role = own.get("policy", "service")
    if own.get("per_release"):
        if role == "service":
            role = "per_release"
        else:
            checker.note((*key, "per_release"), "only a service needs this key: remove it")
    if own.get("drain_at_switch") and role != "companion":
        checker.note((*key, "drain_at_switch"), 'this is for policy = "companion"')
    if role == "singleton" and own.get("replicas", 1) > 1:
        checker.note((*key, "replicas"), 'a singleton has no replicas: use policy = "companion"')
    if role == "proxied" and own.get("task"):
        checker.note((*key, "task"), 'a proxied process is no task: use policy = "companion"')
    ports: Ports | None = own.get("port")
    if ports and ports.low == ports.high and role not in ("service", "singleton"):
        public = ". The public port goes in [proxy] listen" if role == "proxied" else ""
        fix = f'two releases run at once, so use "auto" or a range such as "6400-6499"{public}'
        checker.note((*key, "port"), fix)
    return role


def _probe(
    checker: Checker,
    key: Key,
    written: dict[str, Any],
    errands: dict[str, Spec],
    has_port: bool,
    is_proxied: bool,
) -> Probe | None:
    """Adds what may hold a secret to `errands`."""
    name = key[-1]
    has_default = is_proxied and name == "ready"
    if has_default and not any(meant(entry, _PROBE_KINDS) for entry in written):
        written = {"tcp": True, **written}
    own = checker.read(key, written, _READY if name == "ready" else _LIVE)
    if sum(meant(entry, _PROBE_KINDS) is not None for entry in written) != 1:
        checker.note(key, 'give exactly one of http = "/", tcp = true and command = "..."')
        return None
    kind: Any = next((kind for kind in _PROBE_KINDS if kind in own), None)
    if kind is None:
        return None
    if kind != "command" and _OWN_PORT in own[kind][0] and not has_port:
        checker.note((*key, kind), 'this needs the process\'s port: add port = "auto" or a number')
    speaks_http = kind == "http" or (has_default and kind == "tcp" and own[kind] == [_OWN_PORT])
    if "headers" in own and not speaks_http:
        checker.note((*key, "headers"), 'only a probe with http = "/..." sends headers')
    errands[name] = Spec(own[kind], "", own.get("headers", {}))
    if name == "live":
        interval, timeout = own.get("interval", 10.0), own.get("timeout", 5.0)
        return Probe(kind, name, interval, timeout, own.get("failures", 3))
    if own.get("timeout") == 0:
        checker.note((*key, "timeout"), 'give it some time, such as "30s", or use "unlimited"')
    interval = own.get("interval", 0.25 if kind == "command" else 0.1)
    patience = own.get("timeout", 60.0)
    return Probe(kind, name, interval, own.get("check_timeout", 5.0), patience=patience)


def _backoff(checker: Checker, key: Key, written: dict[str, Any]) -> Backoff:
    backoff = checker.read(key, written, _BACKOFF)
    delay, max_delay = backoff.get("delay", 0.0), backoff.get("max_delay")
    if max_delay is None:
        backoff["max_delay"] = max(delay, Backoff().max_delay)
    elif max_delay < delay:
        checker.note((*key, "max_delay"), "make it at least as long as delay")
    return Backoff(**backoff)


# Between processes.


def relate(checker: Checker, services: Mapping[str, Service]) -> dict[str, Service]:
    """Checks `after` and the fixed ports, and tells each process whether others come after it."""
    schedule_config.relate(checker, services)
    services = _relate_roles(checker, services)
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


def _relate_roles(checker: Checker, services: Mapping[str, Service]) -> dict[str, Service]:
    """Checks `after`, and puts the rest of a release after its own services."""
    roles = {name: service.policy.role for name, service in services.items()}
    own_services = {name for name, role in roles.items() if role == "per_release"}
    related = {}
    for name, service in services.items():
        after, sound = service.policy.after, True
        allowed, why = _MAY_COME_AFTER.get(roles[name], ({*roles.values()}, ""))
        for other in after:
            if other in roles and roles[other] not in allowed:
                checker.note(("process", name, "after"), f"remove {other!r}: {why}")
                sound = False
        if not sound:
            after = ()  # Or the same mistake would also show as a cycle.
        elif roles[name] not in ("service", "per_release"):
            after = tuple(sorted({*after, *own_services}))
        related[name] = replace(service, policy=replace(service.policy, after=after))
    return related


def _check_fixed_ports(checker: Checker, services: Mapping[str, Service]) -> None:
    holders: dict[int, str] = {}
    for name, service in services.items():
        if (ports := service.policy.ports) and ports.low == ports.high:
            for port in range(ports.low, ports.low + (service.policy.replicas or 1)):
                if (holder := holders.setdefault(port, name)) != name:
                    fix = f'{holder} has port {port} too: choose another, or use "auto"'
                    checker.note(("process", name, "port"), fix)
                    break
