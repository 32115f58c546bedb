"""What the owner tells a proxy: its settings at the start, and its routes at any time."""

from collections.abc import Iterable, Mapping
from typing import Literal

from msgspec import Struct, structs

DEFAULT = "*"
"""The name of the route for every host that has none. Other names are lower-case host names."""
EVERYTHING = "/"
"""The route of a proxied process that names none."""
NOT_SERVED = "nothing is served here under that host name"


class Failure(Struct, frozen=True):
    number: int
    message: str


class Answer(Struct, frozen=True, omit_defaults=True):
    status: int
    message: str
    retry_after: int | None = None
    page: str | None = None
    """The name of a file in `PAGES`, which is sent in place of the message."""


class Route(Struct, frozen=True, omit_defaults=True):
    backends: tuple[str, ...] = ()
    """The ready ones, as "IP:PORT", "localhost:PORT" or "unix:PATH". With none, requests wait."""
    group: str = ""
    """What the requests that take this route are counted under, for as long as they last."""
    wake: bool = False
    """The owner is told of held requests."""
    failure: Failure | None = None
    """A new one answers the requests that are held when it arrives."""
    answer: Answer | None = None
    """What every request gets instead."""
    patience: float | None = None
    """Stands in for `wait_timeout`."""
    process: str = ""
    """Its name in the config, if the route leads to a proxied process."""
    parts: dict[str, "Route"] = {}
    """Of the default route: those that come before it, by host and path. They change at once."""


def of_release(
    id: str, routes: Mapping[str, Iterable[str]], backends: Mapping[str, tuple[str, ...]]
) -> Route:
    """The default route, from the routes and the backends of each proxied process."""
    parts = {
        route: Route(backends.get(name, ()), id, process=name)
        for name, own in routes.items()
        for route in own or (EVERYTHING,)
    }
    nothing = Route(group=id, answer=Answer(404, f"{NOT_SERVED} and path"))
    return structs.replace(parts.pop(EVERYTHING, nothing), parts=parts)


def is_shared(name: str) -> bool:
    """Whether it is the default route or one of its parts, and not an instance's."""
    return name == DEFAULT or "/" in name


class Settings(Struct, frozen=True, omit_defaults=True):
    """Changing any of it takes a new generation."""

    wait_timeout: float = 30.0
    header_timeout: float = 30.0
    idle_timeout: float = 75.0
    stall_timeout: float | None = 300.0
    backend_idle_timeout: float = 1.0
    """Below that of common servers, so that they don't close a connection as a request is sent."""
    max_header_size: int = 32 << 10
    max_connections: int = 10_000
    trusted: tuple[str, ...] = ("127.0.0.0/8", "::1/128")
    collect_bodies: bool = True
    max_collected_body: int = 256 << 20
    collect_memory: int = 64 << 20
    """For all bodies together, as is the next."""
    collect_disk: int = 2 << 30
    access_log: bool | Literal["with-queries"] = False
