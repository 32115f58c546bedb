"""One check of a server. Each returns None if it passed, and else why not, in words for the log."""

import functools
import os
import socket
from typing import TYPE_CHECKING

import trio

from durafold.system import launch, specs

if TYPE_CHECKING:
    import httpx

# A server that binds "localhost" may get either.
_LOOPBACK = ("127.0.0.1", "[::1]")


class _Unreachable(Exception):
    pass


async def check(kind: str, target: str, port: int | None, timeout: float) -> str | None:
    """`target` is the digest of a URL or an address, which may lack its host."""
    spec = specs.load(target)
    if spec is None:
        raise launch.Unlaunchable("its probe's spec is gone: run `durafold up`")
    text = launch.expand(spec.argv[0], dict.fromkeys(("PORT", "DURAFOLD_PORT"), str(port)))
    scheme, attempt = ("http://", _get) if kind == "http" else ("", _connect)
    places = [scheme + host + text for host in _LOOPBACK] if text.startswith(":") else [text]
    failures = []
    with trio.move_on_after(timeout):
        for place in places:
            try:
                return await attempt(place)
            except _Unreachable as error:
                failures.append(str(error))
        return failures[0]
    return f"no answer within {timeout:g} s"


async def _connect(address: str) -> None:
    host, _, port = address.rpartition(":")
    try:
        stream = await trio.open_tcp_stream(host.strip("[]"), int(port))
    except (OSError, ValueError) as error:
        raise _Unreachable(_reason(error)) from None
    stream.socket.close()


async def _get(url: str) -> str | None:
    import httpx

    try:
        async with _client().stream("GET", url) as response:
            return None if 200 <= response.status_code < 400 else f"HTTP {response.status_code}"
    except httpx.ConnectError as error:
        raise _Unreachable(_reason(error)) from None
    except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError) as error:
        return f"no HTTP response ({type(error).__name__})"


@functools.cache
def _client() -> "httpx.AsyncClient":
    from http.cookiejar import CookieJar, DefaultCookiePolicy

    import httpx

    # A probe asks whether the server answers, not who it is, and each asks afresh and directly.
    return httpx.AsyncClient(
        verify=False,
        trust_env=False,
        timeout=None,
        limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
        headers={"User-Agent": "durafold-probe", "Connection": "close"},
        cookies=CookieJar(DefaultCookiePolicy(allowed_domains=[])),
    )


def _reason(error: BaseException | None) -> str:
    """Without the address, which the exception's own text may have."""
    while error is not None:
        if isinstance(error, socket.gaierror):
            return "its host name is not known"
        if isinstance(error, ConnectionError) and error.errno:
            return os.strerror(error.errno).lower()
        nested = error.exceptions[0] if isinstance(error, BaseExceptionGroup) else None
        error = nested or error.__cause__ or error.__context__
    return "no connection"
