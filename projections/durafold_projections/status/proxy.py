"""The proxy's part of the status, as text."""

from typing import Any

from durafold.words.amounts import counted
from durafold_projections.text.terminal import plain


def proxy_lines(proxy: dict[str, Any] | None) -> list[str]:
    if proxy is None:
        return []
    where = proxy["listen"]
    if proxy["port"]:
        where = f"http://{where.rpartition(':')[0]}:{proxy['port']}"
    parts = [
        plain(where or "not listening"),
        f"pid {proxy['pid']}" if proxy["pid"] else "no process",
    ]
    parts.append(counted(proxy["connections"], "connection"))
    if proxy["requests"]:
        parts.append(f"{counted(proxy['requests'], 'request')} in flight")
    if proxy["websockets"]:
        parts.append(counted(proxy["websockets"], "WebSocket"))
    if proxy["waiting"]:
        parts.append(f"{proxy['waiting']} waiting for a backend")
    if draining := sum(it["state"] == "draining" for it in proxy["generations"]):
        parts.append(f"{counted(draining, 'older generation')} draining")
    return [f"proxy: {', '.join(parts)}", *([plain(proxy["error"])] if proxy["error"] else [])]
