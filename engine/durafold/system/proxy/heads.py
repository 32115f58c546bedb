"""Reads the heads of HTTP/1.1 messages strictly, and writes them for the next hop. No I/O.

The fields that say where a message ends, or that concern only one connection, are never passed on.
They are taken out and written anew, so the next hop can't read them in another way than we did.
"""

import re
from http import HTTPStatus

from msgspec import Struct

END = b"\r\n\r\n"
CHUNKED, UNTIL_CLOSE = -1, -2
"""In place of a length."""

_TOKEN = rb"[!#-'*+.0-9A-Z^-z|~-]++"
_TEXT = rb"[\t -~\x80-\xff]*+"
_FIELDS = rb"((?:\r\n%b:%b)*+)\r\n\r\n" % (_TOKEN, _TEXT)
_match_request = re.compile(
    rb"((%b) ([!-~\x80-\xff]++)) HTTP/1\.([01])%b" % (_TOKEN, _FIELDS)
).match
_match_response = re.compile(rb"HTTP/1\.([01])( ([1-9]\d\d)(?: %b)?)%b" % (_TEXT, _FIELDS)).match
_HOP = rb"content-length|connection|transfer-encoding|keep-alive|upgrade|proxy-connection|te"
# Some gateways read "_" as "-".
_FORWARDED = rb"x[-_]forwarded[-_][\w-]++|forwarded|x[-_]real[-_]ip"
_split_request = re.compile(rb"\r\n((?i:host|%b|%b)):[ \t]*+([^\r]*+)" % (_HOP, _FORWARDED)).split
_split_response = re.compile(rb"\r\n((?i:%b)):[ \t]*+([^\r]*+)" % _HOP).split
_HOST = re.compile(rb"(\[[0-9A-Fa-f:.]++\]|[\w.~%-]*+)(?::\d{0,5})?")
_ABSOLUTE = re.compile(rb"(?i:https?)://([^/?#]++)([/?].*)?")
_OTHER_VERSION = re.compile(rb"%b \S++ HTTP/(?!1\.[01])\d\.\d\r\n" % _TOKEN)
_BARE_LINE_FEED = re.compile(rb"(?<!\r)\n")
_METHOD_SO_FAR = re.compile(rb"\Z|%b(?: |\Z)" % _TOKEN)
_MOST_LENGTH_DIGITS = 18
_PHRASES = {it.value: it.phrase for it in HTTPStatus}


class Malformed(Exception):
    def __init__(self, reason: str, status: int = 400) -> None:
        self.reason = reason
        self.status = status


class Request(Struct, gc=False):
    method: bytes
    line: bytes
    """The method and the target."""
    modern: bool
    """HTTP/1.1, and not 1.0."""
    host: bytes
    fields: bytes
    """Those to pass on, each after a line break."""
    forwarded: tuple[tuple[bytes, bytes], ...]
    """What the client says of earlier hops."""
    length: int
    keep_alive: bool
    websocket: bool


class Response(Struct, gc=False):
    status: int
    head: bytes
    """Up to the fields about chunks and the connection, and without its last line break."""
    length: int
    keep_alive: bool


def check_unfinished(data: bytes, checked: int, limit: int) -> None:
    """Refuses the start of a request's head that can't end well."""
    if len(data) > limit:
        refuse_size(data, limit)
    if _BARE_LINE_FEED.search(data, checked):
        raise Malformed("a line of the head does not end with CR LF")
    if not _METHOD_SO_FAR.match(data[:32]):
        raise Malformed("this port speaks plain HTTP/1.1")


def check_unfinished_response(data: bytes, limit: int) -> None:
    if len(data) >= limit:
        raise Malformed(f"the head is larger than {limit} bytes")
    if not b"HTTP/1.".startswith(data[:7]) or b"\n\n" in data:
        raise Malformed("the head is malformed")


def refuse_size(data: bytes, limit: int) -> None:
    if data.find(b"\r\n", 0, limit) < 0:
        raise Malformed(f"the request line is longer than {limit} bytes", 414)
    raise Malformed(f"the request's head is larger than {limit} bytes", 431)


def read_request(data: bytes) -> Request:
    """`data` starts with a whole head."""
    found = _match_request(data)
    if found is None:
        if _OTHER_VERSION.match(data):
            raise Malformed("only HTTP/1.1 and HTTP/1.0 are spoken here", 505)
        raise Malformed("the request's head is malformed")
    line, method, target, minor, fields = found.groups()
    modern = minor == b"1"
    host = length = coding = None
    options = upgrade = b""
    forwarded: tuple[tuple[bytes, bytes], ...] = ()
    parts = _split_request(fields)
    for index in range(1, len(parts), 3):
        name, value = parts[index].lower(), parts[index + 1].rstrip()
        if name == b"host":
            if host is not None:
                raise Malformed("the request has two Host fields")
            host = value
        elif name == b"connection":
            options += b"," + value
        elif name == b"content-length":
            length = _length(length, value)
        elif name == b"transfer-encoding":
            coding = value if coding is None else coding + b"," + value
        elif name == b"upgrade":
            upgrade = value
        elif name[0] in b"xf":
            forwarded += ((name, value),)
    fields = b"".join(parts[::3])
    keep_alive, websocket = modern, False
    if options:
        named, fields = _apply_options(options, fields)
        keep_alive = b"close" not in named and (modern or b"keep-alive" in named)
        websocket = modern and b"upgrade" in named and upgrade.lower() == b"websocket"
    if host is None:
        if modern:
            raise Malformed("the request has no Host field")
        host = b""
    if method == b"CONNECT":
        raise Malformed("CONNECT is not supported", 501)
    if target[0] != 47 and line != b"OPTIONS *":  # 47 is "/".
        host, line = _from_absolute(method, target)
    if coding is not None:
        length = _chunked(coding, length, modern)
        fields += b"\r\nTransfer-Encoding: chunked"
    elif length is not None:
        fields += b"\r\nContent-Length: %d" % length
    if websocket:
        if length:
            raise Malformed("a WebSocket handshake can't have a body")
        fields += b"\r\nConnection: Upgrade\r\nUpgrade: websocket"
    return Request(
        method, line, modern, host, fields, forwarded, length or 0, keep_alive, websocket
    )


def read_response(data: bytes, method: bytes) -> Response:
    """`data` starts with a whole head, which answers a request with that method."""
    found = _match_response(data)
    if found is None:
        raise Malformed("the head is malformed")
    minor, line, code, fields = found.groups()
    status, keep_alive = int(code), minor == b"1"
    length = coding = None
    options = b""
    parts = _split_response(fields)
    for index in range(1, len(parts), 3):
        name = parts[index].lower()
        if name == b"content-length":
            length = _length(length, parts[index + 1].rstrip())
        elif name == b"connection":
            options += b"," + parts[index + 1]
        elif name == b"transfer-encoding":
            value = parts[index + 1].rstrip()
            coding = value if coding is None else coding + b"," + value
    fields = b"".join(parts[::3])
    if options == b",keep-alive":
        keep_alive = True
    elif options:
        named, fields = _apply_options(options, fields)
        keep_alive = b"close" not in named and (keep_alive or b"keep-alive" in named)
    if coding is not None:
        length = _chunked(coding, length, minor == b"1")
    if status < 200 or status == 204:
        return Response(status, b"HTTP/1.1%b%b" % (line, fields), 0, keep_alive)
    if length is None or length == CHUNKED:
        head, length = b"HTTP/1.1%b%b" % (line, fields), length or UNTIL_CLOSE
    else:
        head = b"HTTP/1.1%b%b\r\nContent-Length: %d" % (line, fields, length)
    return Response(status, head, 0 if status == 304 or method == b"HEAD" else length, keep_alive)


def _length(earlier: int | None, value: bytes) -> int:
    if earlier is not None:
        raise Malformed("there are two Content-Length fields")
    if not value.isdigit() or len(value) > _MOST_LENGTH_DIGITS:
        raise Malformed("Content-Length is not a number of at most 18 digits")
    return int(value)


def _chunked(coding: bytes, length: int | None, modern: bool) -> int:
    if length is not None:
        raise Malformed("there is both a Content-Length and a Transfer-Encoding")
    if not modern:
        raise Malformed("HTTP/1.0 has no Transfer-Encoding")
    if coding.lower() != b"chunked":
        raise Malformed('the only Transfer-Encoding that is supported is one "chunked"')
    return CHUNKED


def _apply_options(options: bytes, fields: bytes) -> tuple[set[bytes], bytes]:
    """What Connection names, and the fields without those."""
    named = set(options.lower().replace(b",", b" ").split())
    if not named <= {b"keep-alive", b"close", b"upgrade"}:
        lines = fields.split(b"\r\n")
        fields = b"\r\n".join(it for it in lines if it.partition(b":")[0].lower() not in named)
    return named, fields


def _from_absolute(method: bytes, target: bytes) -> tuple[bytes, bytes]:
    found = _ABSOLUTE.fullmatch(target)
    if found is None:
        raise Malformed("the request's target is neither a path nor an HTTP URL")
    return found[1], b"%b /%b" % (method, (found[2] or b"").removeprefix(b"/"))


def host_name(host: bytes) -> str:
    """The name of the route for a Host field."""
    found = _HOST.fullmatch(host)
    if found is None:
        raise Malformed("the Host field is not a host name")
    return found[1].decode().lower().removesuffix(".")


def own_answer(status: int, message: str, with_body: bool = True) -> bytes:
    body = message.encode(errors="replace") + b"\n"
    head = (
        f"HTTP/1.1 {status} {_PHRASES.get(status, '')}\r\n"
        "Content-Type: text/plain; charset=utf-8\r\n"
        "X-Content-Type-Options: nosniff\r\n"
        "Cache-Control: no-store\r\n"
        f"Content-Length: {len(body)}\r\n"
        "Connection: close\r\n\r\n"
    )
    return head.encode() + (body if with_body else b"")
