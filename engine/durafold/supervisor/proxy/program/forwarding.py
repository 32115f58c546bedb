"""The fields that tell a backend whom a request is from."""

import functools
import ipaddress
import socket
from collections.abc import Sequence

_FOR, _PROTO, _HOST = b"x-forwarded-for", b"x-forwarded-proto", b"x-forwarded-host"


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

    def fields(self, host: bytes, claimed: Sequence[tuple[bytes, bytes]] = ()) -> bytes:
        """Each comes after a line break."""
        if claimed and not self.is_trusted():
            claimed = ()
        hops = [value for name, value in claimed if name == _FOR and value]
        if self._address:
            hops.append(self._address.encode())
        fields = [(_FOR, b", ".join(hops))] if hops else []
        fields += (it for it in claimed if it[0] != _FOR and b"_" not in it[0])
        named = {name for name, _ in fields}
        fields += (it for it in ((_PROTO, b"http"), (_HOST, host)) if it[0] not in named)
        return b"".join(b"\r\n%b: %b" % (name.title(), value) for name, value in fields)


@functools.lru_cache(maxsize=1024)
def _is_among(address: str, networks: tuple[str, ...]) -> bool:
    return any(ipaddress.ip_address(address) in ipaddress.ip_network(it) for it in networks)
