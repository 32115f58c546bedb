"""How durafold sets up an HTTP client. Import it late: it imports httpx, which is slow to import.

No client follows a redirect, or reaches loopback through a proxy.
"""

import functools
import ipaddress
import os
import ssl
from collections.abc import Mapping
from http.cookiejar import CookieJar, DefaultCookiePolicy

import httpx

BAD_SETTINGS = (ImportError, ValueError, OSError, httpx.InvalidURL)
"""What `client` raises for a URL, a proxy variable or a certificate file that can't be used."""


def client(
    url: str | None,
    headers: Mapping[str, str] | None = None,
    *,
    connect_timeout: float | None = None,
    socket_path: str | None = None,
) -> httpx.AsyncClient:
    """A client for the service at `url`. It has no timeout but that: use a cancel scope.

    Without a `url` it is for probes, which ask whether a server answers and not who it is. Each of
    its requests has a new and direct connection and no cookie, and any certificate will do.
    """
    verify: ssl.SSLContext | bool = False
    direct, kept = True, 0
    if url is not None:
        parsed = httpx.URL(url)
        direct, kept = is_loopback(parsed.host), 20
        verify = _trust_nobody()
        if parsed.scheme == "https":
            verify = _trust(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=kept)
    # A transport of our own is how httpx is told to ignore the proxy variables.
    own = httpx.AsyncHTTPTransport(verify, limits=limits, uds=socket_path) if direct else None
    return httpx.AsyncClient(
        transport=own,
        verify=verify,
        limits=limits,
        timeout=httpx.Timeout(None, connect=connect_timeout),
        headers={"User-Agent": "durafold", **(headers or {})},
        cookies=CookieJar(DefaultCookiePolicy(allowed_domains=[])) if url is None else None,
    )


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


@functools.cache
def _trust(file: str | None, folder: str | None) -> ssl.SSLContext:
    """httpx reads those two variables itself. Here they only tell when to read them again."""
    return httpx.create_ssl_context()


@functools.cache
def _trust_nobody() -> ssl.SSLContext:
    """For plain HTTP, where reading the certificates would cost more than the request."""
    return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
