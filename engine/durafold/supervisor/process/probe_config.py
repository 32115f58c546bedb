"""A process's `ready` and `live` tables."""

import contextlib
import re
from typing import Any
from urllib.parse import urlsplit

from durafold.supervisor.config import values
from durafold.supervisor.config.checker import Checker, Key, Readers, meant
from durafold.supervisor.config.values import Mistake
from durafold.supervisor.process.specs import Spec
from durafold.supervisor.process.state import Probe

LAST_PORT = 65535

_OWN_PORT = ":${PORT}"
_MOST_HEADER_BYTES = 16 << 10
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HOST = re.compile(r"(?:[\w.-]+|\[[0-9a-fA-F:]+\])(?::[0-9]{1,5})?", re.ASCII)
_FRAMING = ("connection", "content-length", "transfer-encoding")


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


_KINDS: Readers = {"http": _http, "tcp": _tcp, "command": values.command}
_READY: Readers = {
    **_KINDS,
    "headers": _headers,
    "timeout": values.bound,
    "check_timeout": values.delay,
    "interval": values.delay,
}
_LIVE: Readers = {
    **_KINDS,
    "headers": _headers,
    "timeout": values.delay,
    "interval": values.delay,
    "failures": values.count,
}


def read(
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
    if has_default and not any(meant(entry, _KINDS) for entry in written):
        written = {"tcp": True, **written}
    own = checker.read(key, written, _READY if name == "ready" else _LIVE)
    if sum(meant(entry, _KINDS) is not None for entry in written) != 1:
        checker.note(key, 'give exactly one of http = "/", tcp = true and command = "..."')
        return None
    kind: Any = next((kind for kind in _KINDS if kind in own), None)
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
