"""Hears of commits. Nothing relies on that: a notification only hastens the next look."""

import time

from durafold.core.errors import StorageError
from durafold.log.location import Address
from durafold.log.postgres.connection import Connection, Line

TICK_SECONDS = 0.25
_UNHEARD_SECONDS = 0.1
"""Between two looks, where no notification can come."""


class Listener:
    """For one thread. Through a pooler it does not listen, since it would leave that to others."""

    def __init__(self, address: Address, writable: bool, own: Line | None = None) -> None:
        """The notifications that come from `own` are no news."""
        self.line = Line(address, writable)
        self._address, self._own = address, own
        self._listening: Connection | None = None

    def wait(self, wanted: bool, seconds: float = TICK_SECONDS) -> bool:
        """Whether there is reason to look. It waits no longer than `seconds`."""
        try:
            if not wanted:
                if (connection := self._listening) is not None:
                    self._listening = None
                    connection.call(("UNLISTEN *",))
                time.sleep(seconds)
                return False
            if (connection := self.line.connection()).is_pooled:
                time.sleep(min(seconds, _UNHEARD_SECONDS))
                return True
            if connection is not self._listening:
                connection.call((f'LISTEN "{self._address.schema}"',))
                self._listening = connection
                return True  # Nobody was listening until now.
            own = self._own and self._own.last and self._own.last.pid
            if any(it != own for it in connection.notifiers(seconds)):
                return True
            if time.monotonic() - connection.heard > self._address.lease:
                connection.call(("SELECT",))  # Silence may be a dead connection's.
        except StorageError:  # The server is away, or is a standby, which has no LISTEN.
            time.sleep(seconds)
        return False

    def close(self) -> None:
        self.line.close()
