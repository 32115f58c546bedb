"""Finds the handler of each effect, and calls it in its own style."""

import contextlib
import functools
import inspect
import os
import re
import threading
import traceback
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, Literal

import trio

from durafold.core import annotations, limits
from durafold.core.errors import AttemptFailed, DefinitionError, Error
from durafold.core.handlers import Handler
from durafold.core.machine import AnyMachine
from durafold.core.reactions import Reaction
from durafold.core.values import BUILT_IN, Effect
from durafold.runtime.front_ends.neighbours import HOST, HOST_RULE, Neighbours

Style = Literal["trio", "asyncio", "blocking"]
Deliver = Callable[[Any, BaseException | None], None]
Spawn = Callable[[Callable[[], Any], Deliver], Callable[[], None]]
"""Starts a call outside trio, passes on its result or its error, and returns how to cancel it."""

_STANDARD_LIBRARY = os.path.dirname(inspect.__file__) + os.sep
_SHUTDOWN = re.compile("interpreter shutdown|register atexit after shutdown")
_POOL = re.compile(rf"[A-Za-z0-9_.-]{{1,64}}(@{HOST.pattern})?")


def style_of(handler: Handler, front_end: Style) -> Style:
    function = handler.function
    is_async = any(
        inspect.iscoroutinefunction(candidate)
        for candidate in (function, inspect.unwrap(function), type(function).__call__)
    )
    if not is_async:
        return "blocking"
    if handler.trio:
        return "trio"
    if front_end == "blocking":
        raise DefinitionError(
            f"handler {annotations.title(function)} is async, and this engine is blocking: "
            "make it a plain function, or open the engine with durafold.aio"
        )
    return front_end


def reactions_among(handlers: Iterable[object]) -> dict[type[Effect], Reaction]:
    by_effect: dict[type[Effect], Reaction] = {}
    for reaction in [it for it in handlers if isinstance(it, Reaction)]:
        for effect in reaction._effects:
            if (other := by_effect.setdefault(effect, reaction)) != reaction:
                raise _both_serve(other, reaction, effect)
    return by_effect


def _both_serve(
    first: Handler | Reaction, second: Handler | Reaction, effect: type[Effect]
) -> DefinitionError:
    titles = " and ".join(annotations.title(it.function) for it in (first, second))
    return DefinitionError(f"handlers {titles} both serve {effect.__name__}: keep one")


def match_handlers(
    machines: list[AnyMachine], handlers: Iterable[Handler | Reaction | Callable[..., Any]]
) -> tuple[dict[type[Effect], list[Handler]], list[str]]:
    """The handlers of each effect, and the machines whose effects this process can run."""
    by_effect: dict[type[Effect], list[Handler]] = {}
    wanted = {effect for machine in machines for effect in machine.effects}
    reactions = reactions_among(handlers := list(handlers))
    for given in handlers:
        handler = given if isinstance(given, (Handler, Reaction)) else Handler(given)
        title = annotations.title(handler.function)
        if not wanted.intersection(handler._effects):
            raise DefinitionError(
                f"handler {title} serves {handler._effects[0].__name__}, which is not in the "
                "annotation of any of these machines' `pending`"
            )
        if isinstance(handler, Reaction):
            continue
        for effect in handler._effects:
            if effect in reactions:
                raise _both_serve(reactions[effect], handler, effect)
            others = by_effect.setdefault(effect, [])
            if any(other is handler for other in others):
                continue
            if others and not (handler.pool and others[0].pool):
                raise _both_serve(others[0], handler, effect)
            others.append(handler)
    _check_rates([it for some in by_effect.values() for it in some])
    served = []
    for machine in machines:
        needed = [effect for effect in machine.effects if effect not in BUILT_IN]
        missing = [it.__name__ for it in needed if it not in by_effect and it not in reactions]
        if missing and len(missing) < len(needed):
            raise DefinitionError(
                f"machine {machine.name!r} has no handler for {', '.join(missing)}: give a "
                "process all of a machine's handlers, or none"
            )
        if machine.effects and not missing:
            served.append(machine.name)
    return by_effect, served


def rate_name(handler: Handler) -> str:
    """Under which all processes count its attempts."""
    assert handler.rate is not None
    if handler.rate.name is not None:
        return f"name {handler.rate.name}"
    return f"effect {min(it.__stored_name__ for it in handler._effects)}"


def _check_rates(handlers: Iterable[Handler]) -> None:
    by_name: dict[str, Handler] = {}
    for handler in [it for it in handlers if it.rate is not None]:
        other = by_name.setdefault(rate_name(handler), handler)
        assert handler.rate is not None and other.rate is not None
        titles = " and ".join(annotations.title(it.function) for it in (other, handler))
        if handler.rate.name is None and set(handler._effects).isdisjoint(other._effects):
            raise DefinitionError(
                f"handlers {titles} serve effects of the same name, and so would share a rate: "
                "give each Rate a name"
            )
        if (handler.rate.count, handler.rate.seconds) != (other.rate.count, other.rate.seconds):
            raise DefinitionError(
                f"handlers {titles} share a rate, and differ on its limit: give them the same "
                "count and per, or give each Rate a name of its own"
            )


def choose(
    handlers: Iterable[Handler], effect: Effect, neighbours: Neighbours
) -> tuple[Handler, str] | None:
    """Which of its class's handlers runs an effect, and in which pool. None if all decline."""
    for handler in handlers:
        if handler.pool is None:
            return handler, ""
        if (pool := handler.pool(effect)) is not None:
            if pool != Handler.ALONE and not _POOL.fullmatch(pool):
                raise DefinitionError(
                    f"{pool!r} can't name a pool: {HOST_RULE}, then perhaps @ and a host's id"
                )
            if (name := neighbours.claim_name(pool)) is not None:
                return handler, name
    return None


class Interrupted(AttemptFailed):
    """A handler was ended by what is no Exception, such as the cancelling of its asyncio task."""


def is_due_to_exit(error: BaseException | None) -> bool:
    """Whether it comes of Python's refusing new threads and futures as it shuts down."""
    seen: set[int] = set()
    left = [error] if getattr(threading, "_SHUTTING_DOWN", False) else []
    while left:
        if (it := left.pop()) is not None and id(it) not in seen:
            if isinstance(it, RuntimeError) and _SHUTDOWN.search(str(it)):
                return True
            seen.add(id(it))
            left += [it.__cause__, it.__context__]
            left += it.exceptions if isinstance(it, BaseExceptionGroup) else ()
    return False


class Outside:
    """A call in a thread or on an asyncio loop, which may go on after trio stops waiting."""

    def __init__(self, spawn: Spawn, call: Callable[[], Any]) -> None:
        self.ended = trio.Event()
        self._token = trio.lowlevel.current_trio_token()
        self._outcome: tuple[Any, BaseException | None] = (None, None)
        self.cancel = spawn(call, self._deliver)

    def _deliver(self, result: Any, error: BaseException | None) -> None:
        self._outcome = (result, error)
        with contextlib.suppress(trio.RunFinishedError):
            self._token.run_sync_soon(self.ended.set)

    async def result(self) -> Any:
        await self.ended.wait()
        result, error = self._outcome
        if isinstance(error, Exception):
            raise error
        if error is not None:
            raise Interrupted(f"the handler was ended by {type(error).__name__}") from error
        return result


def describe_failure(error: BaseException, function: object = None) -> str:
    """What may be stored of an exception: its text could hold a token or a password.

    Its place is the innermost line of the user's own. `function` is one of the user's, and tells
    their package from the libraries if it is installed among them.
    """
    places: list[tuple[FrameType, int]] = []
    while isinstance(error, BaseExceptionGroup):
        places += traceback.walk_tb(error.__traceback__)
        error = error.exceptions[0]
    if isinstance(error, AttemptFailed):
        text = str(error)[: limits.FAILURE_CHARACTERS]
        return text.encode(errors="backslashreplace").decode()
    text = type(error).__name__
    if isinstance(error, Error):
        text += f" ({error.code})"
    elif isinstance(error, OSError) and isinstance(error.errno, int) and error.errno > 0:
        text += f" ({os.strerror(error.errno)})"
    places += traceback.walk_tb(error.__traceback__)
    if error.__cause__ is not None:
        places += traceback.walk_tb(error.__cause__.__traceback__)
    if places:
        package = _package_of(function)
        own = [it for it in places if _is_own(it[0], package)]
        frame, line = (own or places)[-1]
        code = frame.f_code
        if not own and (its := getattr(_underlying(function), "__code__", None)):
            code, line = its, its.co_firstlineno  # It had returned, and its result is at fault.
        text += f" at {os.path.basename(code.co_filename)}:{line}"
    return text.encode(errors="backslashreplace").decode()


def _underlying(function: Any) -> Any:
    while isinstance(function, functools.partial):
        function = function.func
    return inspect.unwrap(function)


def _package_of(function: Any) -> str:
    return str(getattr(_underlying(function), "__module__", "")).partition(".")[0]


def _is_own(frame: FrameType, package: str) -> bool:
    its = str(frame.f_globals.get("__name__", "")).partition(".")[0]
    file = frame.f_code.co_filename
    if its == "durafold":  # A built-in machine's handler is its user's too.
        return package == its and not frame.f_globals["__name__"].startswith("durafold.runtime.")
    if file.startswith("<"):  # `python -c`, or else generated code, such as a dataclass's.
        return its == "__main__" and "__file__" not in frame.f_globals
    if its == package:
        return True
    installed = not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep))
    return not (installed or file.startswith(_STANDARD_LIBRARY))
