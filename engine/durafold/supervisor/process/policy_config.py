"""A process's `policy`, and what must hold between processes because of it."""

from collections.abc import Mapping
from typing import Any

from durafold import replace
from durafold.supervisor.config import values
from durafold.supervisor.config.checker import Checker, Key, Readers
from durafold.supervisor.config.plan import Service
from durafold.supervisor.process.state import Ports, Role

PROCESS: Readers = {
    "policy": values.one_of("service", "proxied", "companion", "singleton"),
    "per_release": values.flag,
    "drain_at_switch": values.flag,
}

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


def role_of(checker: Checker, key: Key, own: Mapping[str, Any]) -> Role:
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


def relate(checker: Checker, services: Mapping[str, Service]) -> dict[str, Service]:
    """Checks `after`, and puts the rest of a release after its own services."""
    roles = {name: service.policy.role for name, service in services.items()}
    first, *others = [name for name, role in roles.items() if role == "proxied"] or [""]
    for name in others:
        fix = f'{first} is proxied already, and only one can be: use "companion"'
        checker.note(("process", name, "policy"), fix)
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
