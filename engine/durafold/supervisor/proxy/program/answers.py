"""The answers that the proxy gives in a backend's place. Each closes its connection."""

import contextlib
import time
from functools import lru_cache
from http import HTTPStatus

from durafold.supervisor.proxy.program import PAGES, heads
from durafold.supervisor.proxy.program.routes import Answer

_PHRASES = {it.value: it.phrase for it in HTTPStatus}
_TYPES = {"html": "text/html", "json": "application/json", "txt": "text/plain"}


def write(answer: Answer) -> tuple[bytes, bytes]:
    """Its head and its body. The message stands in for a page that can't be read."""
    body, kind = answer.message.encode(errors="replace") + b"\n", "txt"
    if answer.page:
        with contextlib.suppress(OSError):
            body, kind = _page(answer.page), answer.page.rpartition(".")[2]
    retry = f"Retry-After: {answer.retry_after}\r\n" if answer.retry_after else ""
    head = (
        f"HTTP/1.1 {answer.status} {_PHRASES.get(answer.status, '')}\r\n"
        f"{heads.date(int(time.time())).decode()}\r\n"
        f"Content-Type: {_TYPES[kind]}; charset=utf-8\r\n"
        "X-Content-Type-Options: nosniff\r\n"
        "Cache-Control: no-store\r\n"
        f"{retry}"
        f"Content-Length: {len(body)}\r\n"
        "Connection: close\r\n\r\n"
    )
    return head.encode(), body


@lru_cache(maxsize=16)
def _page(name: str) -> bytes:
    """The name has the digest, so what was read stays right."""
    with open(f"{PAGES}/{name}", "rb") as file:
        return file.read()
