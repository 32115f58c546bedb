"""One generation of the proxy, from its start to its end."""

import contextlib
import gc
import math
import os
import resource
import signal
import sys
from collections.abc import Callable

import msgspec

from durafold.os import files
from durafold.supervisor.proxy.program import ROUTES_CACHE
from durafold.supervisor.proxy.program.client import Client
from durafold.supervisor.proxy.program.control import Control
from durafold.supervisor.proxy.program.entrance import Entrance, Serve
from durafold.supervisor.proxy.program.loop import Loop, ignore
from durafold.supervisor.proxy.program.router import SHUNNED_FOR
from durafold.supervisor.proxy.program.routes import Route, Settings
from durafold.supervisor.proxy.program.site import Site

STOP_PATIENCE = 5.0
"""How long the requests in flight have after SIGTERM."""

_TICK = 0.25
"""Timeouts are this coarse, so that a request costs no timer."""
_OWNER_PATIENCE = 1.0
"""The owner's word is waited for this long, since the cache may be older."""


class Server:
    def __init__(self, key: str, address: str, settings: Settings) -> None:
        self._loop = Loop()
        self._site = Site(self._loop, settings)
        serve: Serve = Client
        self._flush_log: Callable[[], None] = ignore
        if settings.access_log:
            from durafold.supervisor.proxy.program.access_log import AccessLog

            log = AccessLog(self._site)
            serve, self._flush_log = log.admit, log.flush
        self._entrance = Entrance(key, address, self._site, serve)
        # Before the cache is read: an owner that finds no socket counts on the cache alone.
        self._control = Control(key, self._site, self._entrance)
        self._started_at = self._loop.now
        self._stop_at = math.inf
        self._signals, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        signal.signal(signal.SIGTERM, lambda number, frame: None)
        self._loop.watch(self._signals, self._on_signal)

    def _on_signal(self) -> None:
        os.read(self._signals, 1 << 10)
        self._stop_at = min(self._stop_at, self._loop.now + STOP_PATIENCE)

    def run(self) -> None:
        loop, router = self._loop, self._site.router
        tick_at = loop.now
        while True:
            if loop.now >= tick_at:
                self._tick()
                tick_at = loop.now + _TICK
            timeout = SHUNNED_FOR if router.retry() else _TICK
            if router.wanted:
                self._control.announce()
            if self._stop_at != math.inf and self._wind_down():
                break
            loop.turn(min(timeout, tick_at - loop.now))
        self._flush_log()
        self._entrance.close()
        self._control.door.close()

    def _tick(self) -> None:
        site, entrance, now = self._site, self._entrance, self._loop.now
        for connection in [it for it in site.connections if it.deadline <= now]:
            connection.time_out()
        site.router.expire(now - site.settings.backend_idle_timeout)
        site.router.remind()
        self._flush_log()
        self._control.door.tend()
        entrance.door.tend()
        entrance.resume()
        if entrance.listener is None and not entrance.leaving:
            entrance.borrow()
        if not entrance.routed and now >= self._started_at + _OWNER_PATIENCE:
            self._use_cache()

    def _use_cache(self) -> None:
        with contextlib.suppress(OSError, msgspec.ValidationError):
            routes = msgspec.convert(files.read_json(ROUTES_CACHE), dict[str, Route])
            self._site.router.update(routes, whole=True)
            self._entrance.note_routes()

    def _wind_down(self) -> bool:
        """Whether it is time to exit."""
        self._entrance.leave(None)
        for connection in [it for it in self._site.connections if it.activity() == "waiting"]:
            connection.cut()
        busy = any(it.activity() == "requests" for it in self._site.connections)
        return not busy or self._loop.now >= self._stop_at


def main(address: str, settings: str, key: str) -> None:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    try:
        server = Server(key, address, msgspec.json.decode(settings, type=Settings))
    except OSError as error:
        sys.exit(f"durafold: the proxy can't start: {error}")
    gc.freeze()
    server.run()
