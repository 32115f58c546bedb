"""Lets an operation be written once, for trio, and called with the engine of any front end.

Every engine has a trio loop, its caller's or its own. The operation runs there, and the caller
waits in its own way: a blocking engine gives the result, and the others an awaitable.
"""

import concurrent.futures
import contextlib
import functools
from collections.abc import Awaitable, Callable, Coroutine
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    ForwardRef,
    Generic,
    ParamSpec,
    Protocol,
    TypeVar,
    Union,
    overload,
)

import trio

from durafold.core.errors import EngineClosed, Error, UsageError
from durafold.core.machine import AnyMachine, Machine
from durafold.core.values import Effect, State
from durafold.runtime.bell import Bell
from durafold.runtime.effects.acting import ACTING
from durafold.runtime.effects.handlers import describe_failure as describe_failure
from durafold.runtime.front_ends import blocking
from durafold.runtime.front_ends.engine import Engine
from durafold.runtime.front_ends.front import Front

P = ParamSpec("P")
R = TypeVar("R")
S = TypeVar("S", bound=State)
E = TypeVar("E", covariant=True)

if TYPE_CHECKING:
    from durafold.runtime.front_ends.aio import Engine as _AsyncioEngine
else:  # asyncio takes 1.5 MiB, which a program without it should not pay.
    _AsyncioEngine = ForwardRef("Engine", module="durafold.runtime.front_ends.aio")

AsyncEngine = Union[Engine, _AsyncioEngine]  # noqa: UP007
AnyEngine = Union[Engine, _AsyncioEngine, blocking.Engine]  # noqa: UP007


def trio_side(engine: AnyEngine) -> Engine:
    """The same engine, for code that runs on its trio loop."""
    if not isinstance(engine, Front):
        raise UsageError(f"expected an engine from open_engine, not {type(engine).__name__}")
    found = engine._runtime.attempts.engines["trio"]
    assert isinstance(found, Engine)
    return found


def blocking_side(engine: Engine) -> blocking.Engine:
    """The same engine, for code that runs in a thread."""
    return blocking.Engine(engine._runtime)


def require_handlers(engine: Engine, machine: AnyMachine, handlers: str) -> None:
    """For an operation that would otherwise wait forever on an effect that nobody runs."""
    if machine.name not in engine._ledger.claims.served:
        raise UsageError(f"this engine runs no effects of {machine.name}: open it with {handlers}")


def would_run(engine: Engine, machine: AnyMachine, effect: Effect) -> bool:
    """Whether one of the engine's handlers takes that effect."""
    claims = engine._ledger.claims
    return machine.name in claims.served and claims.pool_of(effect) is not None


def answers_for(engine: Engine, host: str) -> bool:
    """Whether the engine would run an effect whose pool is tied to that host."""
    return engine._runtime.neighbours.answers_for(host)


def last_state(engine: Engine, machine: Machine[S, Any, Any], key: str) -> S:
    """The instance's state; once the engine has ended, the last that it knew."""
    try:
        return engine.state(machine, key)
    except Error:
        with engine._view.lock:
            return engine._view.fold.state(machine, key)


class _Errand(Generic[R]):
    """A task on the engine's loop, for another thread to wait for or to cancel."""

    def __init__(self, engine: AnyEngine, work: Callable[[], Awaitable[R]]) -> None:
        engine._ledger.check_open()
        self.done: concurrent.futures.Future[R] = concurrent.futures.Future()
        self.done.set_running_or_notify_cancel()
        self._work = work
        self._acting = ACTING.get()
        """For a handler, it commits under that handler's cause and claim."""
        self._scope = trio.CancelScope()
        self._token = engine._runtime.token
        try:
            self._token.run_sync_soon(self._start)
        except trio.RunFinishedError:
            self._abandon()

    def cancel(self) -> None:
        with contextlib.suppress(trio.RunFinishedError):
            self._token.run_sync_soon(self._scope.cancel)

    def _start(self) -> None:
        try:
            trio.lowlevel.spawn_system_task(self._run, name="durafold operation")
        except RuntimeError:  # The loop is ending.
            self._abandon()

    async def _run(self) -> None:
        ACTING.set(self._acting)
        try:
            with self._scope:
                self.done.set_result(await self._work())
        except trio.Cancelled:
            raise
        except BaseException as error:  # A system task that raises takes the loop down.
            self.done.set_exception(error)
        finally:
            self._abandon()

    def _abandon(self) -> None:
        if not self.done.done():
            self.done.set_exception(EngineClosed("the engine is closed"))


def _block(engine: AnyEngine, work: Callable[[], Awaitable[R]]) -> R:
    errand = _Errand(engine, work)
    try:
        return errand.done.result()
    finally:
        if not errand.done.done():  # A KeyboardInterrupt: let the operation unwind first.
            errand.cancel()
            errand.done.exception()


async def _await(engine: AnyEngine, work: Callable[[], Awaitable[R]]) -> R:
    import asyncio

    done = asyncio.wrap_future((errand := _Errand(engine, work)).done)
    done.add_done_callback(asyncio.Future.exception)  # A cancelled caller has no use for it.
    try:
        await asyncio.wait([done])
    except asyncio.CancelledError:
        errand.cancel()
        await asyncio.wait([done])
        raise
    return errand.done.result()


async def _when_caught_up(engine: AnyEngine, work: Callable[[], Awaitable[R]]) -> R:
    """An operation starts from `state`, which on the loop does not ask the server."""
    ledger, bell = engine._ledger, Bell()
    ledger.check_open()
    if ledger.outage is None:
        ledger.view.doubt(bell.ring)
        with trio.move_on_after(ledger.store.lease or 0):
            await bell.wait()
    return await work()


def _call(engine: AnyEngine, work: Callable[[], Awaitable[Any]]) -> Any:
    if engine._ledger.remote:
        work = functools.partial(_when_caught_up, engine, work)
    if isinstance(engine, Engine):
        return work()
    return _block(engine, work) if isinstance(engine, blocking.Engine) else _await(engine, work)


class portable(Generic[P, R]):
    """Decorates an async function whose first parameter is the engine."""

    def __init__(self, function: Callable[Concatenate[Engine, P], Awaitable[R]]) -> None:
        self._function = function
        functools.update_wrapper(self, function)

    @overload
    def __call__(self, engine: blocking.Engine, /, *args: P.args, **kwargs: P.kwargs) -> R: ...
    @overload
    def __call__(
        self, engine: AsyncEngine, /, *args: P.args, **kwargs: P.kwargs
    ) -> Coroutine[Any, Any, R]: ...
    def __call__(self, engine: AnyEngine, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        return _call(engine, functools.partial(self._function, trio_side(engine), *args, **kwargs))


class _HasEngine(Protocol[E]):
    @property
    def engine(self) -> E: ...


class portable_method(Generic[P, R]):
    """Decorates an async method of an object that has an `engine`."""

    def __init__(self, method: Callable[Concatenate[Any, P], Awaitable[R]]) -> None:
        self._method = method
        self.__doc__ = method.__doc__

    @overload
    def __get__(self, instance: None, owner: type) -> Callable[..., Any]: ...
    @overload
    def __get__(self, instance: _HasEngine[blocking.Engine], owner: type) -> Callable[P, R]: ...
    @overload
    def __get__(
        self, instance: _HasEngine[AsyncEngine], owner: type
    ) -> Callable[P, Coroutine[Any, Any, R]]: ...
    def __get__(self, instance: Any, owner: type) -> Any:
        if instance is None:
            return self._method

        @functools.wraps(self._method.__get__(instance))
        def bound(*args: Any, **kwargs: Any) -> Any:
            work = functools.partial(self._method, instance, *args, **kwargs)
            return _call(instance.engine, work)

        return bound
