"""One HTTP exchange with Boat: what its answer proves, and what of it may be stored and shown."""

import contextlib
import contextvars
import email.utils
import hashlib
import json
import logging
import math
import os
import re
import ssl
import time
from collections.abc import Iterator, Mapping
from typing import Any

import httpx
import trio

from durafold import UsageError
from durafold.kits.box.boat.provider import ProviderError, Verdict
from durafold.os import http, sockets

ANSWER_BYTES = 8 << 20
LONGEST_RETRY_AFTER = 86400.0
"""Boat's longest window. A larger figure would lock an owner out on one bad header."""

_CONNECT_SECONDS = 10.0
_NEVER_SENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError)
_CODES = {401: "unauthorized", 402: "payment_required", 403: "forbidden", 429: "rate_limited"}
_ours = contextvars.ContextVar("a request to Boat is being made", default=False)

MESSAGE_CHARACTERS = 500
_TELLTALE = 12
"""A word that shares this many characters in a row with the key gives too much of it away."""
_QUOTATION = 8
"""A message that shares this many characters in a row with a command is taken to quote it."""

_WORD = re.compile(r"[A-Za-z0-9_+=%-]+")
_CREDENTIAL = re.compile(r"(?i:\bbearer\s+)\S{12,}|\b(?:boat|box)_(?=[\w-]*[0-9A-Z])[\w-]{16,}")
_LINK = re.compile(r"\b([a-z]{2,8}://)([^\s\"'<>]*)")
_PLAIN_PAGE = re.compile(r"[a-z.-]{1,40}(?:/[a-z-]{0,15}){0,3}[.,;)]?")


class Answer:
    def __init__(self, status: int, headers: Mapping[str, str], content: bytes) -> None:
        self.status = status
        self._headers = headers
        try:
            self._json = json.loads(content.decode(errors="replace"))
        except (ValueError, RecursionError):
            self._json = None

    def find(self, *path: str) -> Any:
        """The value at that path in the body, or None. Boat's sources disagree on most shapes."""
        value = self._json
        for name in path:
            value = value.get(name) if isinstance(value, dict) else None
        return value

    def text(self, *path: str) -> str:
        return as_text(self.find(*path))

    @property
    def ok(self) -> bool:
        return self.status // 100 == 2 and self.is_boats and self.find("ok") is not False

    @property
    def is_boats(self) -> bool:
        """False for the error page of something on the way."""
        return isinstance(self._json, dict)

    @property
    def missing(self) -> bool:
        return self.status in (404, 410) and self.is_boats

    @property
    def code(self) -> str:
        return self.text("code") or self.text("error", "code")

    @property
    def sent_at(self) -> float:
        """On the server's clock, if it says what that reads."""
        return _http_time(self._headers.get("date", "")) or time.time()

    @property
    def retry_after(self) -> float:
        waits = [_header_seconds(self._headers.get("retry-after", ""), self.sent_at)]
        for name in ("retryAfterSeconds", "retryAfter"):
            waits += [self.find(name), self.find("error", "details", name)]
        stated = [wait for wait in waits if type(wait) in (int, float) and 0 < wait < math.inf]
        return float(min(max(stated, default=0), LONGEST_RETRY_AFTER))


def as_text(value: object) -> str:
    """JSON can carry half of a surrogate pair, as output that was cut short may."""
    return value.encode(errors="replace").decode() if isinstance(value, str) else ""


def _header_seconds(value: str, now: float) -> float:
    try:
        return float(value)
    except ValueError:
        return (_http_time(value) or now) - now


def _http_time(value: str) -> float | None:
    try:
        parts = email.utils.parsedate_tz(value)
        return email.utils.mktime_tz(parts) if parts else None
    except (ValueError, OverflowError):
        return None


def _worth_logging(record: logging.LogRecord) -> bool:
    return not _ours.get() or record.levelno > logging.INFO


@contextlib.contextmanager
def _unlogged() -> Iterator[None]:
    """httpx logs each request at INFO, and polling would fill an application's log."""
    logging.getLogger("httpx").addFilter(_worth_logging)
    token = _ours.set(True)
    try:
        yield
    finally:
        _ours.reset(token)


class Wire:
    """Each request has a connection of its own. One that was kept may have been closed from the
    far end, and a request that is lost on it could not be told from one that was carried out."""

    def __init__(self, api_key: str, base_url: str, timeout: float) -> None:
        if not isinstance(api_key, str) or not re.fullmatch(r"[!-~]{1,4096}", api_key.strip()):
            raise UsageError("a Boat API key is one word of printable ASCII, such as boat_...")
        if type(timeout) not in (int, float) or not 0 < timeout < math.inf:
            raise UsageError(f"request_timeout must be more than 0 seconds, not {timeout!r}")
        self._key = api_key.strip()
        self.timeout = timeout
        url = _parse(base_url)
        self.base_url = str(url).rstrip("/")
        # A simulator that comes back on another port is the same service.
        place = "loopback" if http.is_loopback(url.host) else url.netloc.decode()
        parts = ("durafold account", place, url.path.rstrip("/"), self._key)
        self.account = hashlib.sha256("\0".join(parts).encode()).hexdigest()[:16]

    def scrub(self, text: str) -> str:
        return scrub(text, self._key)

    async def call(
        self,
        method: str,
        path: str,
        body: bytes | None = None,
        *,
        headers: Mapping[str, str] | None = None,
        query: Mapping[str, str] | None = None,
        extra_seconds: float = 0.0,
        most_bytes: int = ANSWER_BYTES,
    ) -> Answer:
        """Sends once, follows no redirect, and returns any whole answer, whatever its status."""
        sent = {"Authorization": f"Bearer {self._key}", "Accept": "application/json"}
        sent |= {"Accept-Encoding": "identity", **(headers or {})}
        if body is not None:
            sent["Content-Type"] = "application/json"
        seconds, content = self.timeout + extra_seconds, bytearray()
        verdict: Verdict = "unknown"
        try:
            with _unlogged(), trio.move_on_after(seconds) as scope:
                async with (
                    self._client() as client,
                    client.stream(
                        method, self.base_url + path, content=body, headers=sent, params=query
                    ) as response,
                ):
                    async for chunk in response.aiter_raw():
                        content += chunk
                        if len(content) > most_bytes:
                            scope.cancel()  # Unlike a break, this unwinds httpx's generators.
                    if len(content) <= most_bytes:
                        return Answer(response.status_code, response.headers, bytes(content))
            problem = f"gave no answer within {seconds:g} s"
            if len(content) > most_bytes:
                problem = f"gave an answer that is longer than {most_bytes >> 20} MiB"
        except _NEVER_SENT as error:
            verdict, problem = "later", f"can't be reached: {_cause(error)}"
        except (httpx.HTTPError, ssl.SSLError) as error:
            problem = f"gave no whole answer: {_cause(error)}"
        message = f"Boat at {httpx.URL(self.base_url).netloc.decode()} {self.scrub(problem)}"
        raise ProviderError("provider_unavailable", message, verdict)

    def failure(self, answer: Answer, doing: str, command: str = "") -> ProviderError:
        """The error for an answer that is not the one that was hoped for."""
        status, verdict = answer.status, _verdict(answer)
        code = _CODES.get(
            status, "provider_refused" if verdict == "refused" else "provider_unavailable"
        )
        said = answer.text("message") or answer.text("error", "message") or answer.text("error")
        if answer.ok or not answer.is_boats:
            said = "the answer is not one that Boat's API describes"
        elif quotes(said, command):
            said = "its message is left out, since it quotes the command"
        label = self.scrub(f"HTTP {status} {answer.code[:64]}")
        message = f"Boat {'refused' if verdict == 'refused' else 'failed'} to {doing} ({label})"
        if said:
            message += f": {self.scrub(said)}"
        return ProviderError(code, message, verdict, retry_after=answer.retry_after)

    def _client(self) -> httpx.AsyncClient:
        try:
            patience = min(_CONNECT_SECONDS, self.timeout / 2)
            return http.client(self.base_url, connect_timeout=patience)
        except http.BAD_SETTINGS as error:
            raise ProviderError(
                "provider_unavailable",
                "the proxy or certificate settings in the environment can't be used "
                f"({type(error).__name__}): check HTTPS_PROXY, ALL_PROXY and SSL_CERT_FILE",
                "refused",
            ) from None


def _verdict(answer: Answer) -> Verdict:
    if answer.status // 100 != 4 or answer.status in (408, 499):
        return "unknown"
    if answer.code == "idempotency_in_progress":
        return "unknown"
    return "later" if answer.code == "boat_starting" else "refused"


def _cause(error: BaseException) -> str:
    """The text of a protocol error quotes bytes from the wire, so only the system's is used."""
    if isinstance(cause := sockets.root_cause(error), OSError) and cause.errno:
        plain = type(cause).__module__ == "builtins"
        return os.strerror(cause.errno) if plain else str(cause.strerror)
    broken = isinstance(error, (httpx.RemoteProtocolError, httpx.ReadError))
    return "the connection broke off" if broken else type(error).__name__


def _parse(base_url: str) -> httpx.URL:
    """No message repeats the URL, which may be a key in the wrong place."""
    try:
        url = httpx.URL(base_url)
        sound = url.scheme in ("http", "https") and url.host and 0 < (url.port or 1) < 65536
    except (httpx.InvalidURL, TypeError, UnicodeError):
        sound = False
    if not sound or url.userinfo or re.search(r"[?#\s]", base_url):
        raise UsageError(
            "Boat's base URL must look like https://HOST/api/v1, with no user, query or fragment"
        )
    if url.scheme == "http" and not http.is_loopback(url.host):
        raise UsageError("Boat's base URL must be https, unless it is on loopback: it gets the key")
    return url


def quotes(text: str, command: str) -> bool:
    text = text[: 8 * MESSAGE_CHARACTERS]
    pieces = {text[i : i + _QUOTATION] for i in range(len(text) - _QUOTATION + 1)}
    return any(command[i : i + _QUOTATION] in pieces for i in range(len(command)))


def scrub(text: str, api_key: str) -> str:
    """One bounded, printable line without the key, other keys, or links that may hold a token."""
    text = text.replace(api_key, "[secret]")[: 8 * MESSAGE_CHARACTERS]
    pieces = {api_key[i : i + _TELLTALE] for i in range(len(api_key) - _TELLTALE + 1)}
    text = _WORD.sub(lambda it: "[secret]" if any(p in it[0] for p in pieces) else it[0], text)
    text = _CREDENTIAL.sub("[secret]", text)
    text = _LINK.sub(lambda it: it[0] if _PLAIN_PAGE.fullmatch(it[2]) else "[link]", text)
    text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in " ".join(text.split()))
    return text if len(text) <= MESSAGE_CHARACTERS else text[: MESSAGE_CHARACTERS - 3] + "..."
