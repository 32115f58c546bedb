"""Reads the heads of HTTP/1.1 messages strictly, and writes them for the next hop. No I/O.

The fields that say where a message ends, or that concern only one connection, are never passed on.
They are taken out and written anew, so the next hop can't read them in another way than we did.

A request gets 400, and an answer is replaced by 502, if it has:

- both Content-Length and Transfer-Encoding, two of either, a length that is not plain digits, or
  `chunked` anywhere but as the last coding;
- a line that does not end with CR LF, a folded line, a space before a colon, or a control
  character.

Any coding but `chunked` gets 501 in a request, and 502 in an answer. An HTTP/1.1 request needs
exactly one Host. Forwarded fields that are spelled with "_" are removed, whoever sent them.
"""

import functools
import ipaddress
import re
import socket
import time
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import TypeVar
from wsgiref.handlers import format_date_time

from msgspec import Struct

END = b"\r\n\r\n"
CHUNKED, UNTIL_CLOSE = -1, -2
"""In place of a length."""
CONTINUE = b"HTTP/1.1 100 Continue\r\n\r\n"

_TOKEN = rb"[!#-'*+.0-9A-Z^-z|~-]++"
_TEXT = rb"[\t -~\x80-\xff]*+"
_FIELD = re.compile(rb"(%b):(%b)" % (_TOKEN, _TEXT))
_REQUEST_LINE = re.compile(rb"((%b) ([!-~\x80-\xff]++)) HTTP/1\.([01])" % _TOKEN)
_STATUS_LINE = re.compile(rb"HTTP/1\.([01])( ([1-9]\d\d)(?: %b)?)" % _TEXT)
_HOP = rb"content-length|connection|transfer-encoding|keep-alive|upgrade|proxy-connection|te"
_FORWARDED = rb"x[-_]forwarded[-_].*|forwarded|x[-_]real[-_]ip"  # Some gateways read "_" as "-".
_NOTABLE_IN_REQUESTS = re.compile(b"host|expect|%b|%b" % (_HOP, _FORWARDED))
_UNDERSCORED = re.compile(rb"\r\n[^:_]*+_[^\r]*+")
_EXPECTATION = re.compile(rb"(?i)\r\nexpect:[ \t]*+100-continue[ \t]*+(?=\r|\Z)")
_IN_CHUNKS = b"Transfer-Encoding: chunked"
_HOST = re.compile(rb"(\[[0-9A-Fa-f:.]++\]|[\w.~%-]*+)(?::\d{0,5})?")
_ABSOLUTE = re.compile(rb"(?i:https?)://([^/?#]++)([/?].*)?")
_OTHER_VERSION = re.compile(rb"%b \S++ HTTP/(?!1\.[01])\d\.\d" % _TOKEN)
_BARE_LINE_FEED = re.compile(rb"(?<!\r)\n")
_METHOD_SO_FAR = re.compile(rb"\Z|%b(?: |\Z)" % _TOKEN)
_MOST_LENGTH_DIGITS = 18
_MOST_HOPS = 16
_TWO_LENGTHS = "there are two Content-Length fields"
_MOST_REMEMBERED_LINES = 2048
_LONGEST_REMEMBERED_LINE = 512

T = TypeVar("T")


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
    forwarded: list[tuple[bytes, bytes]]
    """What the client says of earlier hops."""
    length: int
    keep_alive: bool
    websocket: bool
    underscored: bool
    """The name of one of `fields` has a "_"."""
    expects: bool
    """One of `fields` is Expect."""


class Response(Struct, gc=False):
    status: int
    head: bytes
    """Up to the fields about chunks and the connection, and without its last line break."""
    length: int
    keep_alive: bool


class _Memory(dict[bytes, T]):
    """What lines mean. Most come again and again, and a look-up is far cheaper than a check."""

    def __init__(self, read: Callable[[bytes], T]) -> None:
        self._read = read

    def __missing__(self, line: bytes) -> T:
        meaning = self._read(line)
        if len(line) <= _LONGEST_REMEMBERED_LINE:
            if len(self) >= _MOST_REMEMBERED_LINES:
                self.clear()
            self[line] = meaning
        return meaning


def _read_field(notable: re.Pattern[bytes], line: bytes) -> tuple[bytes, bytes] | None:
    """The name and the value, or None for a field that is just passed on."""
    found = _FIELD.fullmatch(line)
    if found is None:
        raise Malformed("a field of the head is malformed")
    name = found[1].lower()
    return (name, found[2].strip()) if notable.fullmatch(name) else None


def _read_request_field(line: bytes) -> tuple[bytes, bytes] | None:
    """All names with an underscore, but for the forwarded ones, are given as "_"."""
    field = _read_field(_NOTABLE_IN_REQUESTS, line)
    return (b"_", b"") if field is None and b"_" in line.partition(b":")[0] else field


def _read_request_line(line: bytes) -> tuple[bytes, bytes, bool, bytes | None]:
    """As in a `Request`, and the host if the target is a URL."""
    found = _REQUEST_LINE.fullmatch(line)
    if found is None:
        if _OTHER_VERSION.fullmatch(line):
            raise Malformed("only HTTP/1.1 and HTTP/1.0 are spoken here", 505)
        raise Malformed("the request line is malformed")
    line, method, target, minor = found.groups()
    if method == b"CONNECT":
        raise Malformed("CONNECT is not supported", 501)
    if target.startswith(b"/") or line == b"OPTIONS *":
        return method, line, minor == b"1", None
    url = _ABSOLUTE.fullmatch(target)
    if url is None:
        raise Malformed("the request's target is neither a path nor an HTTP URL")
    return method, b"%b /%b" % (method, (url[2] or b"").removeprefix(b"/")), minor == b"1", url[1]


def _read_status_line(line: bytes) -> tuple[int, bytes, bool]:
    """The status, the line to pass on, and whether it is HTTP/1.1."""
    found = _STATUS_LINE.fullmatch(line)
    if found is None:
        raise Malformed("the status line is malformed")
    return int(found[3]), b"HTTP/1.1" + found[2], found[1] == b"1"


def _read_length(value: bytes) -> tuple[int, bytes]:
    """With the field to pass on."""
    if not value.isdigit() or len(value) > _MOST_LENGTH_DIGITS:
        raise Malformed("Content-Length is not a number of at most 18 digits")
    return int(value), b"Content-Length: %d" % int(value)


_lengths = _Memory(_read_length)
_request_lines = _Memory(_read_request_line)
_status_lines = _Memory(_read_status_line)
_request_fields = _Memory(_read_request_field)
_response_fields = _Memory(partial(_read_field, re.compile(b"date|%b" % _HOP)))


def check_unfinished(data: bytes, checked: int, limit: int) -> None:
    """Refuses the start of a request's head that can't end well."""
    if len(data) > limit:
        refuse_size(data, limit)
    if _BARE_LINE_FEED.search(data, checked):
        raise Malformed("a line of the head does not end with CR LF")
    if not _METHOD_SO_FAR.match(data[:32]):
        raise Malformed("this port speaks plain HTTP/1.1")


def check_unfinished_response(data: bytes, limit: int) -> None:
    if len(data) > limit:
        raise Malformed(f"the head is larger than {limit} bytes")
    if not b"HTTP/1.".startswith(data[:7]) or b"\n\n" in data:
        raise Malformed("the head is malformed")


def refuse_size(data: bytes, limit: int) -> None:
    if data.find(b"\r\n", 0, limit) < 0:
        raise Malformed(f"the request line is longer than {limit} bytes", 414)
    raise Malformed(f"the request's head is larger than {limit} bytes", 431)


def read_request(head: bytes) -> Request:
    """`head` is without its `END`."""
    lines = head.split(b"\r\n")
    method, line, modern, authority = _request_lines[lines.pop(0)]
    host = length = coding = None
    options = upgrade = b""
    underscored = expects = False
    forwarded: list[tuple[bytes, bytes]] = []
    kept = [b""]
    for text in lines:
        field = _request_fields[text]
        if field is None:
            kept.append(text)
            continue
        name, value = field
        if name == b"host":
            if host is not None:
                raise Malformed("the request has two Host fields")
            host = value
        elif name == b"connection":
            options += b"," + value
        elif name == b"content-length":
            if length is not None:
                raise Malformed(_TWO_LENGTHS)
            length, sized = _lengths[value]
        elif name == b"transfer-encoding":
            coding = value if coding is None else coding + b"," + value
        elif name == b"upgrade":
            upgrade = value
        elif name[0] in b"xf":
            forwarded.append(field)
        elif name == b"_":
            kept.append(text)
            underscored = True
        elif name == b"expect":
            kept.append(text)
            expects = True
    keep_alive, websocket = modern, False
    if options == b",keep-alive":
        keep_alive = True
    elif options:
        named = _apply_options(options, kept)
        keep_alive = b"close" not in named and (modern or b"keep-alive" in named)
        websocket = modern and b"upgrade" in named and upgrade.lower() == b"websocket"
    if host is None and modern:
        raise Malformed("the request has no Host field")
    if coding is not None:
        length = _chunked(coding, length, modern)
        kept.append(_IN_CHUNKS)
    elif length is not None:
        kept.append(sized)
    if websocket:
        if length:
            raise Malformed("a WebSocket handshake can't have a body")
        kept.append(b"Connection: Upgrade\r\nUpgrade: websocket")
    host, fields = authority or host or b"", b"\r\n".join(kept)
    return Request(
        method,
        line,
        modern,
        host,
        fields,
        forwarded,
        length or 0,
        keep_alive,
        websocket,
        underscored,
        expects,
    )


def drop_underscored(request: Request) -> None:
    """Gateways read "_" as "-", and gunicorn obeys SCRIPT_NAME from where the proxy connects."""
    request.fields = _UNDERSCORED.sub(b"", request.fields)


def take_expectation(request: Request) -> bool:
    """Whether the client waits for `CONTINUE`. The backend is then not asked for it."""
    request.fields, found = _EXPECTATION.subn(b"", request.fields)
    return bool(found) and request.modern


def give_length(request: Request, length: int) -> None:
    """To a request whose chunks have all come."""
    request.fields = request.fields.removesuffix(_IN_CHUNKS) + b"Content-Length: %d" % length


def read_response(head: bytes, method: bytes) -> Response:
    """`head` is without its `END`, and answers a request with that method."""
    lines = head.split(b"\r\n")
    status, line, modern = _status_lines[lines.pop(0)]
    length = coding = None
    options = b""
    kept, dated = [line], False
    for text in lines:
        field = _response_fields[text]
        if field is None:
            kept.append(text)
            continue
        name, value = field
        if name == b"date":
            kept.append(text)
            dated = True
        elif name == b"content-length":
            if length is not None:
                raise Malformed(_TWO_LENGTHS)
            length, sized = _lengths[value]
        elif name == b"connection":
            options += b"," + value
        elif name == b"transfer-encoding":
            coding = value if coding is None else coding + b"," + value
    keep_alive = modern
    if options == b",keep-alive":
        keep_alive = True
    elif options:
        named = _apply_options(options, kept)
        keep_alive = b"close" not in named and (modern or b"keep-alive" in named)
        dated = dated and b"date" not in named
    if not dated and status >= 200:
        kept.append(date(int(time.time())))
    if coding is not None:
        length = _chunked(coding, length, modern)
    elif length is None:
        length = UNTIL_CLOSE
    elif status >= 200 and status != 204:
        kept.append(sized)
    if status < 200 or status == 204 or status == 304 or method == b"HEAD":
        length = 0
    return Response(status, b"\r\n".join(kept), length, keep_alive)


def _chunked(coding: bytes, length: int | None, modern: bool) -> int:
    if length is not None:
        raise Malformed("there is both a Content-Length and a Transfer-Encoding")
    if not modern:
        raise Malformed("HTTP/1.0 has no Transfer-Encoding")
    if coding.lower() != b"chunked":
        *earlier, last = (it.strip() for it in coding.lower().split(b","))
        # With "chunked" anywhere but at the end, the message is wrong whatever the others mean.
        is_sound = b"chunked" not in earlier and all((*earlier, last))
        reason = 'the only Transfer-Encoding that is supported is one "chunked"'
        raise Malformed(reason, 501 if is_sound else 400)
    return CHUNKED


@lru_cache(maxsize=1)
def date(second: int) -> bytes:
    return b"Date: " + format_date_time(second).encode()


def _apply_options(options: bytes, kept: list[bytes]) -> set[bytes]:
    """What Connection names. Such fields are taken out of `kept`, whose first line is no field."""
    named = set(options.lower().replace(b",", b" ").split())
    if not named <= {b"keep-alive", b"close", b"upgrade"}:
        kept[1:] = [it for it in kept[1:] if it.partition(b":")[0].lower() not in named]
    return named


def host_name(host: bytes) -> str:
    """The name of the route for a Host field."""
    found = _HOST.fullmatch(host)
    if found is None:
        raise Malformed("the Host field is not a host name")
    return found[1].decode().lower().removesuffix(".")


_X_FOR, _X_PROTO, _X_HOST = b"x-forwarded-for", b"x-forwarded-proto", b"x-forwarded-host"


class Origin:
    """One client. What it says of earlier hops is believed only if it is a trusted proxy."""

    __slots__ = ("_address", "_trusted")

    def __init__(self, connection: socket.socket, trusted: tuple[str, ...]) -> None:
        self._trusted = trusted
        self._address = ""
        if connection.family != socket.AF_UNIX:
            address = connection.getpeername()[0].partition("%")[0]
            self._address = address.removeprefix("::ffff:") if "." in address else address

    def is_trusted(self) -> bool:
        """Who can reach a Unix socket is up to its mode."""
        return not self._address or _is_among(self._address, self._trusted)

    def client(self, claimed: Sequence[tuple[bytes, bytes]]) -> str:
        """The nearest hop that is not a trusted proxy. Those before it may have been made up."""
        address = self._address
        if not claimed:
            return address
        hops = b",".join(value for name, value in claimed if name == _X_FOR).split(b",")
        for hop in reversed(hops[-_MOST_HOPS:]):
            if address and not _is_among(address, self._trusted):
                break
            if not (earlier := _ip_address(hop.strip()[:64])):
                break
            address = earlier
        return address

    def fields(self, host: bytes, claimed: Sequence[tuple[bytes, bytes]] = ()) -> bytes:
        """Each comes after a line break."""
        if claimed and not self.is_trusted():
            claimed = ()
        hops = [value for name, value in claimed if name == _X_FOR and value]
        if self._address:
            hops.append(self._address.encode())
        fields = [(_X_FOR, b", ".join(hops))] if hops else []
        fields += (it for it in claimed if it[0] != _X_FOR and b"_" not in it[0])
        named = {name for name, _ in fields}
        fields += (it for it in ((_X_PROTO, b"http"), (_X_HOST, host)) if it[0] not in named)
        return b"".join(b"\r\n%b: %b" % (name.title(), value) for name, value in fields)


@functools.lru_cache(maxsize=1024)
def _ip_address(text: bytes) -> str | None:
    try:
        return str(ipaddress.ip_address(text.partition(b"%")[0].decode()))
    except ValueError:
        return None


@functools.lru_cache(maxsize=1024)
def _is_among(address: str, networks: tuple[str, ...]) -> bool:
    return any(ipaddress.ip_address(address) in ipaddress.ip_network(it) for it in networks)
