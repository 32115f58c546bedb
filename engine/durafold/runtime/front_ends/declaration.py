"""An engine that is declared once, and opened by each process that uses it.

    unopened -> open -> closed
       ^         |        |
       +---------+--------+     after a fork; from open also if it failed, or its loop ended

The first call opens one that is unopened. Only `open` opens one that is closed, or a handler that
was left behind would undo the closing.

Mistakes in machines, handlers and options raise at the declaration, which touches no log. If an
opening fails, that call raises and the next tries again. A log that has vanished or been replaced
gives `LogMissing` until it is back, the location changes, or `close` and `open` are called. After a
fork the parent keeps its locks, claims and connections.

SIGTERM closes it if the program has no handler for that, and then ends the process; a second signal
ends it at once. In a forked child it must be opened in the main thread for that, unless the child's
server handles the signal. At exit it closes before the `atexit` hooks, while handlers can still use
a `ThreadPoolExecutor`, or else after the threads that are no daemons. An attempt that Python then
refuses a thread does not count. Where `atexit` is skipped, OpenTelemetry's providers are flushed
for at most 3 s.

When its asyncio loop ends, `asyncio.run` has already cancelled the async handlers, which run again
later; `async with engine:` lets them finish. A method that is never awaited blocks that loop if it
has to open the engine.

An effect's `timeout` starts only once it has one of the `threads`. `around_attempt(attempt)` gives
a context manager that is entered in that thread, and what it raises fails the attempt. It is not
used for async handlers. Under Django a thread's connections are closed after each attempt, whatever
`CONN_MAX_AGE` says; Django's `pool` option reuses them.
"""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

from durafold.core.errors import EngineClosed, LogMissing
from durafold.core.locks import new_lock
from durafold.log.file.folder import Folder
from durafold.log.location import Location
from durafold.log.reading import open_source
from durafold.runtime.effects.acting import ACTING
from durafold.runtime.front_ends import process_hooks
from durafold.runtime.front_ends.background import Background
from durafold.runtime.front_ends.front import Front
from durafold.runtime.front_ends.probe import Probe
from durafold.runtime.front_ends.wiring import Handlers, Machines, Options, Runtime
from durafold.runtime.host import Host

E = TypeVar("E", bound=Front)

Place = Location | Callable[[], Location]

THREADS = 16
"""Four processes that hold a connection in each stay within PostgreSQL's default of 100."""

_inherited: list[object] = []
"""A parent's engines. Collecting one could close a descriptor whose number has been used again."""


def _name_of(place: object) -> str:
    return place.root if isinstance(place, Folder) else repr(place)


def _require_log(location: Location, place: str, log_id: str) -> None:
    """Only reads. An empty log has forgotten each command_id, and would have work done again."""
    with contextlib.suppress(LogMissing), contextlib.closing(open_source(location)) as source:
        if source.identity() == log_id:
            return
    raise LogMissing(
        f"the log that this engine had open in {place} is gone, or another has taken its place: "
        "put it back, or to do without it, close() and open() the engine or restart the program"
    )


def _refuse_past_tests() -> None:
    """A thread can't be stopped, and would go on with the real log, or with the next test's."""
    host = (acting := ACTING.get()) and acting.host
    if host and host.is_virtual and host is not Host.stand_in:
        raise EngineClosed("the engine is closed: this handler has outlived its virtual time")


def _refuse_threads_of_past_tests() -> None:
    """It may be a pool's, and so serve a later test. But it never opens the real log."""
    if threading.current_thread() in Host.left_behind and not (Host.stand_in or ACTING.get()):
        raise EngineClosed(
            "the engine is closed: this thread has outlived the virtual time in which it started. "
            "To use the real log from it, first call the engine's open() from another thread"
        )


class Opening(Generic[E]):
    """One engine, from the moment that it begins to open."""

    def __init__(self, options: Options, front: Callable[[Runtime], E], owner: object) -> None:
        self._front, self._style = front, options.front_end
        self._owner = owner
        """Its thread keeps the declaration alive, to be closed at exit."""
        self.is_stopped = False
        self.log: tuple[str, str] | None = None
        """Where its log is, and its id, once it is open."""
        self.background = Background(options, self._attach)

    def _attach(self, runtime: Runtime) -> None:
        self.log = (_name_of(runtime.place), runtime.ledger.store.identity())
        self._engine = runtime.attempts.engines[self._style] = self._front(runtime)

    def engine(self) -> E:
        """Waits until it is open."""
        self.background.opened.result()
        return self._engine

    @property
    def is_over(self) -> bool:
        opened = self.background.opened
        return opened.done() and bool(opened.exception() or opened.result().ledger.view.ended)

    def stop(self) -> Future[None]:
        self.is_stopped = True
        self.background.stop()
        return self.background.closed


class Declared(Generic[E]):
    """What the declared engines of both front ends share."""

    def __init__(
        self, location: Place, machines: Machines, handlers: Handlers, **options: Any
    ) -> None:
        place = "/" if callable(location) else location
        checked = Options(place, machines, handlers, host=Host(), **options)
        if not callable(location) and isinstance(checked.place, Folder):
            location = checked.place.root  # A server may change its folder before the first use.
        self.machines = tuple(checked.machines)
        self.handlers = checked.given_handlers
        self._location, self._options = location, options
        self._start_afresh()
        process_hooks.follow(self)

    def _start_afresh(self) -> None:
        self._lock = new_lock()
        self._probe = Probe()
        self._opening: Opening[E] | None = None
        self._closing: list[Future[None]] = []
        self._is_closed = False
        self._log: tuple[str, str] | None = None
        """That of the last opening that succeeded, before the present one."""

    def _leave_to_the_parent(self) -> None:
        if self._opening is not None:
            _inherited.append(self._opening)
        log = self._last_log()
        self._start_afresh()
        self._log = log

    def _last_log(self) -> tuple[str, str] | None:
        return (self._opening and self._opening.log) or self._log

    def _begin(self, options: Options) -> Opening[E]:
        raise NotImplementedError

    def _open(self, again: bool = False) -> Opening[E]:
        """Does not wait. One that is closing still serves, unless it is to be opened `again`."""
        _refuse_past_tests()
        if not again and (opening := self._opening) is not None and not opening.is_over:
            return opening
        with self._lock:
            _refuse_past_tests()
            opening = self._opening
            if opening is not None and not opening.is_over and not (again and opening.is_stopped):
                return opening
            if self._is_closed and not again:
                raise EngineClosed("the engine is closed: call its open() to use it again")
            _refuse_threads_of_past_tests()
            self._stop()
            self._log = None if self._is_closed else self._last_log()
            self._is_closed, self._opening = False, None
            self._opening = self._begin(self._options_now())
            process_hooks.watch_for_the_end()
            return self._opening

    def _options_now(self) -> Options:
        place = (Host.stand_in and Host.stand_in.folder_for(self)) or self._location
        location = place() if callable(place) else place
        given: dict[str, Any] = self._options | ({"run_effects": True} if Host.stand_in else {})
        options = Options(location, self.machines, self.handlers, **given)
        if self._log is not None and self._log[0] == _name_of(options.place):
            options.precondition = functools.partial(_require_log, location, *self._log)
        return options

    def _stop(self) -> None:
        self._closing = [it for it in self._closing if not it.done()]
        if self._opening is not None:
            self._closing.append(self._opening.stop())

    def _begin_closing(self) -> list[Future[None]]:
        with self._lock:
            self._is_closed = True
            self._stop()
            return self._closing[:]

    def _current(self) -> E:
        return self._open().engine()

    def _as_a_worker(self, location: Location | None) -> Options:
        """From now on it runs effects, whatever was declared."""
        for closed in self._begin_closing():  # Its module may have used it.
            closed.result()
        self._options["run_effects"] = True
        self._location = location or self._location
        return self._options_now()


def forward(declared: type, front: type) -> None:
    """Has each method and property that `declared` inherits from `front` go to the open engine."""

    def plain(name: str) -> Callable[..., Any]:
        def call(self: Declared[Any], *args: object, **kwargs: object) -> Any:
            try:
                return getattr(self._current(), name)(*args, **kwargs)
            except EngineClosed:
                if not hasattr(self, "__aenter__"):  # Handlers on an event loop must go on.
                    process_hooks.stay_if_terminating()
                raise

        return call

    def awaited(name: str) -> Callable[..., Any]:
        async def call(self: Any, *args: object, **kwargs: object) -> Any:
            return await getattr(await self._ready(), name)(*args, **kwargs)

        return call

    def attribute(name: str) -> property:
        return property(lambda self: getattr(self._current(), name))

    for name in ("_runtime", "_ledger", "_view", "_reads"):
        setattr(declared, name, attribute(name))
    for name, member in inspect.getmembers(front):
        if name.startswith("_") or name in vars(declared):
            continue
        if isinstance(member, property):
            setattr(declared, name, attribute(name))
        else:
            make = awaited if inspect.iscoroutinefunction(member) else plain
            setattr(declared, name, functools.wraps(member)(make(name)))
