"""Tells systemd how a `Type=notify` service is doing, as sd_notify(3) describes."""

import os
import socket

_PATIENCE_SECONDS = 5.0


class Notifier:
    def __init__(self) -> None:
        """Takes the address out of the environment, so that no child speaks for the service."""
        self._address = os.environ.pop("NOTIFY_SOCKET", "")
        self.is_main_process = self.wanted or os.environ.get("SYSTEMD_EXEC_PID") == str(os.getpid())
        """Of a unit, whatever its type: systemd kills all the others when this one exits."""

    @property
    def wanted(self) -> bool:
        return bool(self._address)

    def send(self, **fields: object) -> None:
        if not self._address:
            return
        address = self._address
        if address.startswith("@"):
            address = "\0" + address[1:]
        lines = (f"{name}={' '.join(str(value).split())}\n" for name, value in fields.items())
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.settimeout(_PATIENCE_SECONDS)
            sender.sendto("".join(lines).encode(errors="replace"), address)
