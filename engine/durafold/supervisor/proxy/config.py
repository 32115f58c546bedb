"""The [proxy] table."""

import ipaddress
import re
from typing import Any

from msgspec import Struct

from durafold.supervisor.config import file as config_file
from durafold.supervisor.config import values
from durafold.supervisor.config.values import Checker, Mistake, Readers
from durafold.supervisor.proxy import page_file
from durafold.supervisor.proxy.program.routes import Settings

_UNIX = "unix:"
_HEADER_SIZES = range(1 << 10, (1 << 20) + 1)
_BODY_SIZES = range(1 << 10, (1 << 40) + 1)
_UNITS = {"": 1, "b": 1} | {
    prefix + unit: base**power
    for power, prefix in enumerate("kmgt", 1)
    for unit, base in (("b", 1000), ("ib", 1024))
}
_MOST_NETWORKS = 256


class ProxyConfig(Struct, frozen=True, omit_defaults=True):
    listen: str | None = None
    """None if there is to be no proxy."""
    mode: int = 0o660
    drain_timeout: float | None = 60.0
    settings: Settings = Settings()


def _listen(value: object) -> str:
    text = str(value) if type(value) in (int, str) else ""
    if text.startswith(_UNIX) and text != _UNIX:
        return values.path(text)
    found = re.fullmatch(r"(?:(?:([\w.]+)|\[([\da-fA-F:.]+)\]):)?([0-9]{1,5})", text)
    if found and int(found[3]) <= 65_535:
        host = "127.0.0.1" if found[1] in (None, "localhost") else found[1]
        try:
            host = f"[{ipaddress.IPv6Address(found[2])}]" if found[2] else host
            return f"{host if found[2] else ipaddress.IPv4Address(host)}:{int(found[3])}"
        except ValueError:
            pass
    raise Mistake(
        'give an IP address and a port, such as "127.0.0.1:8182", "0.0.0.0:80" or "[::]:80" '
        '(port 0 takes a free one), or a path, such as "unix:web.sock"'
    )


def _stall_timeout(value: object) -> float | None:
    return None if values.bound(value) is None else values.delay(value)


def _size(value: object) -> int:
    found = re.fullmatch(r"([0-9]{1,13}(?:\.[0-9]{1,9})?)\s*([a-z]*)", str(value).strip().lower())
    return int(float(found[1]) * _UNITS.get(found[2], 0)) if found else 0


def _header_size(value: object) -> int:
    if (size := _size(value)) not in _HEADER_SIZES:
        raise Mistake('give a size from "1KiB" to "1MiB", such as "32KiB"')
    return size


def _body_size(value: object) -> int:
    if (size := _size(value)) not in _BODY_SIZES:
        raise Mistake('give a size from "1KiB" to "1TiB", such as "256MiB"')
    return size


def _trusted(value: object) -> tuple[str, ...]:
    fix = f'give a list of up to {_MOST_NETWORKS} addresses or networks, such as ["10.0.0.0/8"]'
    if not isinstance(value, list) or len(value) > _MOST_NETWORKS:
        raise Mistake(fix)
    try:
        return tuple(str(ipaddress.ip_network(str(it), strict=False)) for it in value)
    except ValueError:
        raise Mistake(fix) from None


def _access_log(value: object) -> object:
    if not isinstance(value, bool) and value != "with-queries":
        raise Mistake('use true, false or "with-queries". `durafold logs proxy` shows the lines')
    return value


_SETTINGS: Readers = {
    "access_log": _access_log,
    "wait_timeout": values.duration,
    "header_timeout": values.delay,
    "idle_timeout": values.delay,
    "stall_timeout": _stall_timeout,
    "backend_idle_timeout": values.delay,
    "max_header_size": _header_size,
    "max_connections": values.count,
    "trusted": _trusted,
    "collect_bodies": values.flag,
    **dict.fromkeys(("max_collected_body", "collect_memory", "collect_disk"), _body_size),
}
_READERS: Readers = {
    "listen": _listen,
    "mode": values.socket_mode,
    "drain_timeout": values.bound,
    "purge": values.flag,
    "maintenance_page": values.path,
    **_SETTINGS,
}


def read(checker: Checker, table: dict[str, Any]) -> tuple[ProxyConfig, bool]:
    """With the value of `purge`, which is for the processes."""
    own = checker.read(("proxy",), table, _READERS)
    purge = own.pop("purge", False)
    if page := own.pop("maintenance_page", None):  # The verb reads it. The owner has no use for it.
        try:
            page_file.read(config_file.resolve_path(checker.file, page))
        except Mistake as mistake:
            checker.note(("proxy", "maintenance_page"), mistake)
    settings = Settings(**{name: own.pop(name) for name in _SETTINGS if name in own})
    if settings.collect_bodies and settings.max_collected_body > settings.collect_disk:
        key = "collect_disk" if "collect_disk" in table else "max_collected_body"
        fix = "one body must fit: make collect_disk at least as large as max_collected_body"
        checker.note(("proxy", key), fix)
    listen = own.get("listen", "")
    if listen.startswith(_UNIX):
        own["listen"] = _UNIX + config_file.resolve_path(checker.file, listen.removeprefix(_UNIX))
    elif "mode" in own and (listen or "listen" not in table):
        checker.note(("proxy", "mode"), 'only a Unix socket has one: remove it, or use "unix:PATH"')
    return ProxyConfig(**own, settings=settings), purge
