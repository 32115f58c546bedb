"""Posts batches as JSON lines. No error that leaves here has the address or the token in it.

The usual proxy variables and `SSL_CERT_FILE` apply. `Retry-After` counts only in seconds.
"""

import base64
from typing import Any

import httpx
import msgspec
import trio

from durafold import AttemptFailed
from durafold.os import http, sockets
from durafold.supervisor.output.lines import Batch, Origin

_LONGEST_RETRY_AFTER = 3600
_MOST_REPLY_BYTES = 1 << 16
_TOO_LARGE = 413


def _encode(batch: Batch, count: int) -> bytes:
    origin = {name: getattr(batch, name) for name in Origin._fields}
    records: list[dict[str, Any]] = []
    if missing := batch.missing:
        records.append({"type": "gap", **origin, "offset": batch.start - missing, "bytes": missing})
    for line in batch.lines[:count]:
        where = {"line": line.number, "offset": line.offset, "at": line.at}
        record = {"type": "line", **origin, **where, "text": (text := line.text)}
        if not line.data.endswith(b"\n"):
            record["partial"] = True
        if "\ufffd" in text:
            record["base64"] = base64.b64encode(line.data.removesuffix(b"\n")).decode()
        records.append(record)
    return msgspec.json.Encoder().encode_lines(records)


class Receiver:
    def __init__(self, url: str, token: str | None, timeout: float) -> None:
        self._url, self._timeout = url, timeout
        headers = {"Content-Type": "application/x-ndjson"}
        if token:
            headers["Authorization"] = f"Bearer {token}"
        try:
            self._client = http.client(url, headers)
        except http.BAD_SETTINGS:
            raise AttemptFailed(
                "output.url, a proxy variable or SSL_CERT_FILE can't be used"
            ) from None

    async def deliver(self, batch: Batch) -> int:
        """Returns how many of its lines the receiver has acknowledged."""
        count = len(batch.lines)
        reply = await self._post(_encode(batch, count))
        while reply.status_code == _TOO_LARGE and count > 1:  # Or it would be refused for ever.
            count //= 2
            reply = await self._post(_encode(batch, count))
        if not reply.is_success:
            raise AttemptFailed(
                f"the receiver answered with status {reply.status_code}",
                retry_after=min(_number(reply, "Retry-After", 0), _LONGEST_RETRY_AFTER),
            )
        return count

    async def _post(self, body: bytes) -> httpx.Response:
        try:
            with trio.fail_after(self._timeout):
                async with self._client.stream("POST", self._url, content=body) as reply:
                    size = _number(reply, "Content-Length", _MOST_REPLY_BYTES)
                    if size < _MOST_REPLY_BYTES or reply.status_code == httpx.codes.NO_CONTENT:
                        async for _ in reply.aiter_raw():  # So that the connection is kept.
                            pass
        except trio.TooSlowError:
            raise AttemptFailed(f"the receiver did not answer in {self._timeout:g} s") from None
        except (httpx.HTTPError, OSError, UnicodeError) as error:
            kind = type(sockets.root_cause(error)).__name__
            raise AttemptFailed(f"the receiver can't be reached: {kind}") from None
        return reply

    async def aclose(self) -> None:
        await self._client.aclose()


def _number(reply: httpx.Response, header: str, otherwise: int) -> int:
    text = reply.headers.get(header, "")
    return int(text) if text.isascii() and text.isdecimal() and len(text) < 10 else otherwise
