"""The `[instance."host"]` tables."""

import contextlib
import importlib.util
import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from durafold import replace
from durafold.supervisor.config import file as config_file
from durafold.supervisor.config import values
from durafold.supervisor.config.values import Checker, Key, Mistake, Readers
from durafold.supervisor.instance import shared as sharing
from durafold.supervisor.instance.plan import (
    HOST_PATTERN,
    LONGEST_HOST,
    MOST_INSTANCES,
    InstancePlan,
    InstancesPlan,
    Shared,
    canonical,
)
from durafold.supervisor.instance.replicas import address
from durafold.supervisor.process import config as config_process
from durafold.supervisor.process import environment_config
from durafold.supervisor.process.specs import Spec
from durafold.supervisor.proxy import route_config

_SHARED = ("command", "cwd", *environment_config.KEYS, "ready", "live", "stop", "memory")
_OF_THE_TOP = ("region", "tier", *environment_config.KEYS)
_OF_THE_PROXY = ("listen", "purge")
_READY_INTERVAL = "20ms"  # A request is waiting.


def _replica(value: object) -> str:
    written = values.path(value)
    if not written.isprintable():
        raise Mistake("give a path or a URL without control characters")
    scheme, is_url, rest = written.strip().partition("://")
    if not is_url:
        if written.lower().startswith("s3:"):
            raise Mistake("write it as s3://bucket/prefix")
        return written
    if scheme.lower() != "s3":
        raise Mistake("give a folder, or s3://bucket/prefix")
    try:
        return str(address.parse(address.SCHEME + rest, os.environ))
    except ValueError as problem:
        raise Mistake(str(problem)) from None


def _idle_timeout(value: object) -> float | None:
    if (seconds := values.bound(value)) == 0:
        raise Mistake('give it some time, such as "5m", or use "unlimited"')
    return seconds


_OWN: Readers = {
    "idle_timeout": _idle_timeout,
    "replica": _replica,
    "staging": values.one_of("promote", "keep"),
    "replica_timeout": values.delay,
}
_INSTANCE: Readers = {
    **{name: config_process.PROCESS[name] for name in (*_SHARED, "tier", "containment")},
    **_OWN,
}


def read(
    checker: Checker,
    tables: Mapping[str, Any],
    complete: Callable[[Key, dict[str, Any], Spec], Spec],
) -> InstancesPlan:
    """`complete(key, own, spec)` adds what the rest of the config says about a spec."""
    if len(tables) > MOST_INSTANCES:
        checker.note(("instance",), f"keep to at most {MOST_INSTANCES:,} instances")
        return InstancesPlan()
    hosts: dict[str, InstancePlan] = {}
    for name, written in tables.items():
        key, host = ("instance", name), canonical(name)
        if mistake := _why_not_a_host(name, written, hosts):
            checker.note(key, mistake)
        else:
            hosts[host] = _instance(checker, key, written, complete)
    if not any(it.store for it in hosts.values()):
        return InstancesPlan(hosts)
    return InstancesPlan(hosts, sharing.find_tools())


def shared(file: str, document: Mapping[str, Any]) -> Shared:
    part = {key: document[key] for key in _OF_THE_TOP if document.get(key)}
    if isinstance(proxy := document.get("proxy"), dict):
        part["proxy"] = {key: proxy[key] for key in _OF_THE_PROXY if proxy.get(key)}
    return Shared(config_file.resolve_path(file, "."), part, tuple(sorted(_routed(document))))


def _routed(document: Mapping[str, Any]) -> set[str]:
    routes: list[str] = []
    tables = document.get("process")
    for table in tables.values() if isinstance(tables, dict) else ():
        if isinstance(table, dict) and "route" in table:
            with contextlib.suppress(Mistake):  # The process's own reader reports it.
                routes += route_config.routes(table["route"])
    return {route.partition("/")[0] for route in routes} - {""}


def _why_not_a_host(name: str, written: object, hosts: Mapping[str, object]) -> str | None:
    if not isinstance(written, dict):
        return 'give each instance its own [instance."host"] table'
    if written and not written.keys() & _INSTANCE.keys() and _all_tables(written):
        return 'put a host with dots in quotes: [instance."notes.example.com"]'
    host = canonical(name)
    if host == address.STAGING:
        return "a store keeps this name for moves: choose another host"
    if len(host) > LONGEST_HOST or not name.isascii() or not re.match(HOST_PATTERN, host):
        return (
            f"give a host name of at most {LONGEST_HOST} ASCII letters, digits, '-' and '.', "
            "without a scheme, a port or a '*'"
        )
    return f"{host} has another table already: remove one" if host in hosts else None


def _all_tables(written: dict[str, Any]) -> bool:
    return all(isinstance(it, dict) for it in written.values())


def _instance(
    checker: Checker,
    key: Key,
    written: dict[str, Any],
    complete: Callable[[Key, dict[str, Any], Spec], Spec],
) -> InstancePlan:
    own = checker.read(key, written, _INSTANCE)
    ready = own.get("ready", {})
    if "command" not in ready:
        ready = {"interval": _READY_INTERVAL, **ready}
        ready |= {} if ready.keys() - {"interval", "timeout", "check_timeout"} else {"tcp": True}
    # The instance machine starts each generation itself, on a database that it has checked.
    shared = {**own, "ready": ready, "restart": "never"}
    service = config_process.read(checker, key, written, shared, has_socket=True)
    plan = InstancePlan(complete(key, own, service.spec), service.policy, service.errands)
    plan = replace(plan, **{name: own[name] for name in _OWN if name in own and name != "replica"})
    store = own.get("replica")
    if store and not store.startswith(address.SCHEME):
        store = config_file.resolve_path(checker.file, store)
    return replace(plan, store=store)


def warnings(plan: InstancesPlan, has_proxy: bool) -> Iterator[str]:
    if plan.hosts and not has_proxy:
        yield "no request can reach an instance without [proxy] listen"
    if plan.tools is None:
        return
    if not plan.tools.argv:
        yield address.NO_LITESTREAM
    if any((it.store or "").startswith(address.SCHEME) for it in plan.hosts.values()):
        if not plan.tools.env:
            yield address.NO_KEYS
        if not importlib.util.find_spec("obstore"):
            yield address.NO_OBSTORE
