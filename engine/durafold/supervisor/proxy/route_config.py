"""The `route` of a proxied process, and what must hold between the routes of a config."""

import re
from collections.abc import Collection, Mapping
from typing import Any
from urllib.parse import quote

from durafold.supervisor.config.plan import Service
from durafold.supervisor.config.values import Checker, Mistake
from durafold.supervisor.proxy.program.paths import segments
from durafold.supervisor.proxy.program.routes import EVERYTHING

MOST_ROUTES = 256
"""Of a whole config. The log has them once for each release on record."""
LONGEST_ROUTE = 300

_HOST = re.compile(r"(?:\*\.)?[a-z0-9_-]+(?:\.[a-z0-9_-]+)*|\[[0-9a-f:.]+\]|")
_EXAMPLES = '"example.com", "/api" or "example.com/api"'


def routes(value: object) -> tuple[str, ...]:
    """Each in its one spelling: a host or none, and a path."""
    written = [value] if isinstance(value, str) else value
    if not isinstance(written, list) or not written or not all(isinstance(r, str) for r in written):
        raise Mistake(f"give a host, a path or both, such as {_EXAMPLES}, or a list of those")
    if len(written) > MOST_ROUTES:
        raise Mistake(f"keep to at most {MOST_ROUTES} routes")
    return tuple(sorted({_route(it.strip()) for it in written}))


def _route(text: str) -> str:
    if len(text) > LONGEST_ROUTE:
        raise Mistake(f"keep a route to at most {LONGEST_ROUTE} characters")
    if "://" in text:
        raise Mistake(f"leave out the scheme, as in {_EXAMPLES}")
    if "?" in text or "#" in text:
        raise Mistake("a route has no query or fragment: leave out all from the '?' or '#'")
    if not text or " " in text or "," in text.partition("/")[0] or not text.isprintable():
        raise Mistake(f"give one route without spaces, such as {_EXAMPLES}, or a list of those")
    host, _, path = text.partition("/")
    if "*" in path:
        raise Mistake("leave out the '*': a path also takes all that is below it")
    if not host.isascii():
        raise Mistake('write the host as browsers send it, in ASCII: "xn--bcher-kva.example"')
    if re.search(r":[0-9]+\Z", host):
        raise Mistake("leave out the port: a route takes its host on any")
    host = host.lower().removesuffix(".") if host != "." else host
    if not _HOST.fullmatch(host):
        raise Mistake('give a host such as "example.com" or "*.example.com", or begin with "/"')
    if {".", ".."} & {*path.lower().replace("%2e", ".").split("/")}:
        raise Mistake("write the path without '.' and '..' as segments")
    return f"{host}/" + "/".join(quote(it, "!$&'()+,;=:@") for it in segments(path.encode()))


def check(
    checker: Checker,
    services: Mapping[str, Service],
    instances: Collection[str],
    written: Mapping[str, Any],
) -> None:
    """Notes each route that leaves in doubt where a request goes, or that no request could take."""
    takers: dict[str, str] = {}
    for name, service in services.items():
        key, policy = ("process", name, "route"), service.policy
        if "route" in written[name] and not policy.routes:
            continue  # It has a mistake of its own.
        if policy.role != "proxied":
            if policy.routes:
                checker.note(key, 'this is for policy = "proxied"')
            continue
        for route in policy.routes or (EVERYTHING,):
            other, host = takers.setdefault(route, name), route.partition("/")[0]
            if host in instances:
                checker.note(key, f"the instance {host} takes all requests for that host")
            elif other != name and route == EVERYTHING:
                fix = f"give one of them a route, such as {_EXAMPLES}"
                checker.note(key, f"{other} takes all other requests already: {fix}")
            elif other != name:
                checker.note(key, f'{other} has "{route.removesuffix("/")}" too: change one')
    if len(takers) > MOST_ROUTES:
        checker.note(("process",), f"keep to at most {MOST_ROUTES} routes in all")
