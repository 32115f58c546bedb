"""What a flow's function uses: `run`, and the things that it may await."""

import contextlib
import math
from collections.abc import Awaitable, Coroutine, Generator, Iterable, Iterator
from contextvars import ContextVar
from datetime import UTC, datetime, timedelta
from types import CoroutineType
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar, overload

import msgspec

from durafold import Command, Machine, UsageError
from durafold.core import limits
from durafold.core.annotations import kind_of
from durafold.flows.errors import Misuse
from durafold.flows.frames import calling_line
from durafold.flows.isolation import foreign
from durafold.flows.state import Kind, Start

if TYPE_CHECKING:
    from durafold.flows.flow import Flow
    from durafold.flows.runner import Runner

T = TypeVar("T")
U = TypeVar("U")
V = TypeVar("V")
R = TypeVar("R", covariant=True)
C = TypeVar("C", bound=Command)

MOST_AT_ONCE = 1000
"""Of the branches of one `all` or `race`."""

RUNNER: ContextVar["Runner | None"] = ContextVar("durafold.flows", default=None)


Awaited = Coroutine[Any, Any, T]
"""How a `Call` is annotated, since for this type checkers report a forgotten `await`."""


class Call(Coroutine[Any, Any, R]):
    """A step, a child flow or a method of `run`, with its arguments. Awaiting it begins it."""

    __slots__ = ("is_used", "line", "title")

    def __init__(self, title: str, line: str) -> None:
        self.title, self.line, self.is_used = title, line, False
        if (runner := RUNNER.get()) is not None:
            runner.leftovers.calls[self] = None

    def __await__(self) -> Generator[Any, Any, R]:
        if (runner := RUNNER.get()) is None:
            self.send(None)
        runner.check_alive()
        if self.is_used:
            raise Misuse(f"{self.title} of {self.line} is awaited twice: call it again")
        self.is_used = True
        runner.leftovers.calls.pop(self, None)
        result: R = yield self
        return result

    def send(self, *_: object) -> NoReturn:
        raise UsageError(f"{self.title} can be awaited only in a flow")

    throw = send

    def close(self) -> None:
        """Says that it is not going to be awaited."""
        if (runner := RUNNER.get()) is not None:
            runner.leftovers.calls.pop(self, None)


class Single(Call[R]):
    """One wait. `target` is the step, the child's flow, the message's class or the command."""

    __slots__ = ("arguments", "key", "kind", "name", "target", "time")

    def __init__(
        self,
        kind: Kind,
        name: str,
        line: str,
        target: Any = None,
        arguments: str = "",
        key: str = "",
        time: float | datetime | None = None,
    ) -> None:
        super().__init__(name if kind in ("step", "child") else f"run.{kind}", line)
        self.kind: Kind = kind
        self.name, self.target, self.arguments = name, target, arguments
        self.key, self.time = key, time


class Group(Call[R]):
    """Several branches. A race has no `limit`."""

    __slots__ = ("branches", "limit")

    def __init__(self, title: str, line: str, branches: list[Any], limit: int | None) -> None:
        super().__init__(title, line)
        self.branches, self.limit = branches, limit
        runner = RUNNER.get()
        for it in branches:
            if isinstance(it, Call) and runner is not None:
                runner.leftovers.calls.pop(it, None)
            elif type(it) is not CoroutineType:
                discard(branches)
                raise foreign(f"{kind_of(it)} in {title}")


def discard(branches: Iterable[object]) -> None:
    """Of those that will never begin, so that Python does not warn of them."""
    for it in branches:
        if type(it) is CoroutineType:
            it.close()
        elif isinstance(it, Group):
            discard(it.branches)


class Restart(BaseException):
    """Unwinds the function, which then begins again with the arguments in `args[0]`."""


class Run:
    """A flow's first argument, and all that it may know of the world."""

    __slots__ = ("_runner", "key")

    def __init__(self, runner: "Runner") -> None:
        self._runner = runner
        self.key = runner.key
        """The instance's key."""

    def now(self) -> datetime:
        """The time in UTC. It is recorded, so a replay gets the same."""
        return datetime.fromtimestamp(float(self._runner.note("now")), UTC)

    def new_id(self) -> str:
        """A fresh UUID. It is recorded, so a replay gets the same."""
        return self._runner.note("new_id")

    def changed(self, name: str) -> bool:
        """False in a run that had passed this place before the code asked, and otherwise True."""
        return self._runner.changed(_name("the name of a change", name))

    def set_stage(self, stage: str) -> None:
        """Sets the state's `stage`, which `find` can use."""
        self._runner.stage = stage and _name("a stage", stage)

    def sleep(self, time: float | timedelta | datetime) -> Awaited[None]:
        """For so many seconds or so long, or until that moment."""
        return Single("sleep", "", calling_line(), time=_time(time))

    @overload
    def receive(self, message: type[C], *, timeout: None = None) -> Awaited[C]: ...
    @overload
    def receive(
        self, message: type[C], *, timeout: float | timedelta | datetime
    ) -> Awaited[C | None]: ...
    def receive(
        self, message: type[C], *, timeout: float | timedelta | datetime | None = None
    ) -> Awaited[C | None]:
        """The oldest message of that class that is not yet received, or None after `timeout`.

        A message that comes early waits, even one that comes before the start.
        """
        if message not in self._runner.flow.receives:
            name = getattr(message, "__name__", kind_of(message))
            raise Misuse(f"the flow does not take {name}: add it to @flow(receives=[...])")
        time = None if timeout is None else _time(timeout)
        return Single("receive", message.__stored_name__, calling_line(), message, time=time)

    def send(self, machine: Machine[Any, C, Any], key: str, command: C) -> Awaited[None]:
        """Exactly once. Raises Refused if the target refuses."""
        if not isinstance(machine, Machine) or type(command) not in machine.commands:
            raise Misuse(f"run.send needs a machine that takes its command, {kind_of(command)}")
        identity = msgspec.json.encode([_key(key), command.__stored_name__]).decode()
        return Single("send", machine.name, calling_line(), command, identity, key)

    def child(self, flow: "Flow[..., T, Any]", key: str, start: Start[T]) -> Awaited[T]:
        """As `await flow(...)`, but under a key of your choice, which must be new."""
        if not isinstance(start, Start) or start.flow != getattr(flow, "name", None):
            raise Misuse("run.child takes a flow, a key and that flow's `start(...)`")
        return Single("child", flow.name, calling_line(), flow, start.arguments, _key(key))

    def all(self, branches: Iterable[Awaitable[T]], *, limit: int = 100) -> Awaited[list[T]]:
        """The results in order, with at most `limit` branches under way at once.

        After a failure no more begin and the others are cancelled. It raises once all have ended.
        While cleaning up or shielded, every branch runs to its end all the same.

        The first failure is raised. If it is a `StepFailed`, the rest are in its `others`.

        Each result costs time for each wait that the run has open.
        """
        branches = list(branches)
        if type(limit) is not int or not 1 <= limit <= MOST_AT_ONCE:
            discard(branches)
            raise Misuse(f"the limit of run.all must be 1 to {MOST_AT_ONCE:,}, not {limit!r}")
        return Group("run.all", calling_line(), branches, limit)

    @overload
    def race(self, a: Awaitable[T], b: Awaitable[U], /) -> Awaited[T | U]: ...
    @overload
    def race(self, a: Awaitable[T], b: Awaitable[U], c: Awaitable[V], /) -> Awaited[T | U | V]: ...
    @overload
    def race(self, *branches: Awaitable[T]) -> Awaited[T]: ...
    def race(self, *branches: Awaitable[Any]) -> Awaited[Any]:
        """What the first branch to end returns or raises, once the others have been cancelled.

        A losing step may have happened, and its result or failure is dropped. If a loser fails
        while it cleans up, is shielded or has caught `Cancelled`, or a losing child fails instead
        of ending as cancelled, that failure is raised in place of the winner's result.

        Here and in `all`, a message that a `receive` branch took, and that the group does not
        return, goes back to its place in the inbox. One that an `async def` has received stays
        read.
        """
        if not 1 <= len(branches) <= MOST_AT_ONCE:
            discard(branches)
            raise Misuse(f"run.race takes 1 to {MOST_AT_ONCE:,} branches, not {len(branches):,}")
        return Group("run.race", calling_line(), list(branches), None)

    @contextlib.contextmanager
    def shield(self) -> Iterator[None]:
        """No cancellation is raised within. `except` and `finally` blocks need no shield."""
        task = self._runner.current
        task.shields += 1
        try:
            yield
        finally:
            task.shields -= 1

    def restart(self, start: Start[Any]) -> NoReturn:
        """Leaves the function, forgets its history, and calls it again. Unread messages stay."""
        if not isinstance(start, Start) or start.flow != self._runner.flow.name:
            raise Misuse("run.restart takes this flow's own `start(...)`")
        raise Restart(start.arguments)


def _time(time: object) -> float | datetime:
    if isinstance(time, timedelta):
        return time.total_seconds()
    if isinstance(time, datetime):
        if time.utcoffset() is None:
            raise Misuse("a datetime to wait for needs a time zone")
        return time
    if not isinstance(time, (int, float)) or not math.isfinite(time):
        raise Misuse("a time to wait must be finite seconds, a timedelta or a datetime")
    return time


def _name(what: str, text: object) -> str:
    if not (isinstance(text, str) and text.isprintable() and 0 < len(text) <= 200):
        raise Misuse(f"{what} must be 1 to 200 printable characters")
    return str.__str__(text)


def _key(key: object) -> str:
    if not (isinstance(key, str) and 0 < len(key) <= limits.NAME_CHARACTERS):
        raise Misuse(f"a key must be a str of 1 to {limits.NAME_CHARACTERS:,} characters")
    return str.__str__(key)
