"""What the connections of one generation share."""

import socket
from collections.abc import Callable, Collection
from typing import Literal, Protocol

from durafold.supervisor.proxy.program.loop import Loop
from durafold.supervisor.proxy.program.router import Lane, Router
from durafold.supervisor.proxy.program.routes import Settings
from durafold.supervisor.proxy.program.spool import Budget

LINGER = 5.0
"""How long a connection that one side has closed may stay silent."""

Activity = Literal["idle", "waiting", "requests", "websockets", "closing"]


class Connection(Protocol):
    deadline: float
    lane: Lane | None
    group: str | None
    """That of the route by which it has reached a backend, for as long as it has one."""

    def activity(self) -> Activity: ...
    def awaits(self, backend: str, last_of: Collection[str]) -> bool:
        """A body under way is kept for that backend, if it is the last of the body's route."""

    def holds_up(self, group: str) -> bool:
        """Whether that group's drain has to wait for it."""

    def time_out(self) -> None: ...
    def cut(self) -> None: ...
    def between_requests(self) -> socket.socket | None:
        """Its socket, if nothing of it is in this process's memory."""

    def close(self) -> None: ...


class Site:
    def __init__(self, loop: Loop, settings: Settings) -> None:
        self.loop = loop
        self.settings = settings
        self.router = Router(loop)
        self.budget = Budget(settings)
        self.connections: set[Connection] = set()
        self.on_idle: Callable[[Connection], None] | None = None
        """Set once the generation is leaving."""
        self.stall_timeout = settings.stall_timeout or float("inf")
