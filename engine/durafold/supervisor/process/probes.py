"""One check of a server. Each returns None if it passed, and else why not, in words for the log.

An HTTP check uses no proxy. It sends the config's headers as they are written, and over HTTPS their
`Host` is also the name in the handshake.

Checks are not events, so a new owner counts `ready.timeout` and `live.failures` from zero. A check
that could not be made, as on a full disk, or whose result was lost with the guardian, is not a
failure of `live`.

The default probe of a proxied process takes any answer in the active release, even a 500, since the
other pages may work.
"""

import functools
import os
import socket
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Literal

import trio

from durafold.os import sockets
from durafold.supervisor.process import launch, specs

if TYPE_CHECKING:
    import httpx

OWN_PORT = ":${PORT}"

# A server that binds "localhost" may get either.
_LOOPBACK = ("127.0.0.1", "[::1]")


Kind = Literal["tcp", "http", "answer", "sound_answer"]
"""The last two are a tcp probe that, on the process's own port, also wants an answer to `GET /`."""

_PASSES: dict[Kind, Callable[[int], bool]] = {
    "http": lambda status: 200 <= status < 400,
    "answer": lambda status: True,
    # 501 is how a server that works says that it has no GET.
    "sound_answer": lambda status: status < 500 or status == 501,
}


class _Unreachable(Exception):
    pass


async def check(
    kind: Kind, target: str, process: str, port: int | None, timeout: float
) -> str | None:
    """`target` is the digest of a URL or an address, which may lack its host, and of headers.

    `process` is the digest of the process's spec. If that has a socket, it stands for its port.
    """
    spec = specs.load(target)
    if spec is None:
        raise launch.Unlaunchable("its probe's spec is gone: run `durafold up`")
    if kind != "http" and spec.argv[0] != OWN_PORT:
        kind = "tcp"
    get = None if kind == "tcp" else functools.partial(_get, _PASSES[kind], spec.env)
    own = specs.load(process) if port is None and spec.argv[0].startswith(OWN_PORT) else None
    if own and own.socket:
        url = f"http://{own.host or 'localhost'}{spec.argv[0].removeprefix(OWN_PORT)}"
        with trio.move_on_after(timeout):
            return await _through_socket(own.socket, url, get)
        return f"no answer within {timeout:g} s"
    text = launch.expand(spec.argv[0], dict.fromkeys(("PORT", "DURAFOLD_PORT"), str(port)))
    scheme, attempt = ("http://", get) if get else ("", _connect)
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


async def _through_socket(
    path: str, url: str, get: Callable[..., Awaitable[str | None]] | None
) -> str | None:
    try:
        if get is None:
            sockets.connect(path).close()
            return None
        pinned = os.open(path, os.O_PATH)  # The path may be too long for an address.
    except FileNotFoundError:
        return "its socket is not there"
    except OSError as error:
        return os.strerror(error.errno or 0).lower()
    try:
        async with _new_client(f"/proc/self/fd/{pinned}") as client:
            return await get(url, client)
    except _Unreachable as error:
        return str(error)
    finally:
        os.close(pinned)


async def _get(
    passes: Callable[[int], bool],
    headers: Mapping[str, str],
    url: str,
    client: "httpx.AsyncClient | None" = None,
) -> str | None:
    import httpx

    try:
        # A server with several certificates picks one by the name in the handshake.
        host = httpx.Headers(headers).get("Host")
        named = {"sni_hostname": httpx.URL(f"//{host}").host} if host else {}
        request = (client or _client()).stream("GET", url, headers=headers, extensions=named)
        async with request as response:
            return None if passes(response.status_code) else f"HTTP {response.status_code}"
    except httpx.ConnectError as error:
        raise _Unreachable(_reason(error)) from None
    except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError) as error:
        return f"no HTTP response ({type(error).__name__})"


@functools.cache
def _client() -> "httpx.AsyncClient":
    return _new_client(None)


def _new_client(socket_path: str | None) -> "httpx.AsyncClient":
    from durafold.os import http

    headers = {"User-Agent": "durafold-probe", "Connection": "close"}
    return http.client(None, headers, socket_path=socket_path)


def _reason(error: BaseException) -> str:
    """Without the address, which the exception's own text may have."""
    cause = sockets.root_cause(error)
    if isinstance(cause, socket.gaierror):
        return "its host name is not known"
    if isinstance(cause, ConnectionError) and cause.errno:
        return os.strerror(cause.errno).lower()
    return "no connection"
