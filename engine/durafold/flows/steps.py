"""`@step`: a function that a flow may call, and the handler that runs it."""

import functools
import inspect
import types
from collections.abc import Callable, Coroutine, Iterator
from typing import (
    Any,
    Concatenate,
    Generic,
    ParamSpec,
    Protocol,
    TypedDict,
    TypeVar,
    Unpack,
    overload,
)

from durafold import (
    Attempt,
    AttemptFailed,
    Command,
    DefinitionError,
    Effect,
    Error,
    Handler,
    Rate,
    Retry,
)
from durafold.core.annotations import kind_of
from durafold.flows.calls import Awaited, Single
from durafold.flows.errors import StepFailed
from durafold.flows.frames import calling_line
from durafold.flows.payloads import Signature
from durafold.flows.rules import step_failure
from durafold.flows.state import EndWait, FailWait, NoteFailedAttempt
from durafold.flows.upcasting import Upcast, checked_upcast

P = ParamSpec("P")
F = TypeVar("F", covariant=True)
T = TypeVar("T")


class StepEffect(Effect):
    """One call of a step. Each step has a subclass, which is stored under the step's name."""

    number: int
    arguments: str


class StepOptions(TypedDict, total=False):
    """Those of a `Handler`. `pool` is given the step's arguments. `upcast` is as for a flow."""

    name: str
    retry: Retry
    timeout: float | None
    concurrency: int | None
    rate: Rate | None
    independent: bool
    trio: bool
    pool: Callable[..., str | None] | None
    interruptible: bool
    upcast: Upcast


class Step(Handler, Generic[F]):
    """Call it in a flow, and give it to `open_engine` among the handlers.

    `F` is how a flow calls it. With a ParamSpec here, mypy would take a list of steps for objects.
    """

    name: str
    effect: type[StepEffect]
    body: Callable[..., Any]
    """The function as it was written."""

    def __init__(self, function: Callable[..., Any], **options: Unpack[StepOptions]) -> None:
        # A partial's keywords would be stored as arguments. From Python 3.14 on it is a routine.
        if isinstance(function, functools.partial) or not inspect.isroutine(function):
            raise DefinitionError(
                f"@step takes a function or a method, not {kind_of(function)}, and options by "
                "name. To give a step a client, use a closure"
            )
        given: dict[str, Any] = dict(options)
        name = given.pop("name", getattr(function, "__name__", None))
        if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= 200):
            raise DefinitionError("a step's name= must be 1 to 200 printable characters")
        if unknown := sorted(given.keys() - StepOptions.__annotations__.keys()):
            raise DefinitionError(f"step {name} has no option {unknown[0]}=")
        self.name, self.body = name, function
        upcast = checked_upcast(given.pop("upcast", {}), f"step {name}")
        self._types = Signature(function, name, f"step {name}", Attempt, upcast)
        self.effect = types.new_class(
            name, (StepEffect,), exec_body=lambda it: it.update(__module__=__name__)
        )
        if callable(pool := given.get("pool")):
            given["pool"] = lambda effect: self._apply(pool, effect)
        super().__init__(
            self._handler(function), on_failure=_note_failure, on_give_up=_give_up, **given
        )

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __repr__(self) -> str:
        return f"<Step {self.name}>"

    def __digest_parts__(self) -> Iterator[object]:
        """What a step does is no part of the flow that calls it."""
        yield from (self.name, self._types)

    def __call__(
        self: "Step[Callable[P, Awaited[T]]]", /, *args: P.args, **kwargs: P.kwargs
    ) -> Awaited[T]:
        return Single("step", self.name, calling_line(), self, self._types.write(args, kwargs))

    def arguments_of(self, effect: StepEffect) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Those that the flow gave, by position and by name."""
        return self._types.read(effect.arguments)

    def reply(self, effect: StepEffect, result: object) -> Command:
        """The command that gives the flow that result."""
        try:
            return EndWait(effect.number, self._types.result.write(result))
        except Error as error:  # The work is done, and doing it again would end the same way.
            raise AttemptFailed(str(error), park=True) from None

    def _apply(self, function: Callable[..., T], effect: StepEffect, *first: object) -> T:
        args, kwargs = self.arguments_of(effect)
        return function(*first, *args, **kwargs)

    def _handler(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def serve(effect: StepEffect, attempt: Attempt) -> Command:
            try:
                return self.reply(effect, self._apply(function, effect, attempt))
            except StepFailed as error:
                raise last_attempt(error) from error

        async def serve_async(effect: StepEffect, attempt: Attempt) -> Command:
            try:
                return self.reply(effect, await self._apply(function, effect, attempt))
            except StepFailed as error:
                raise last_attempt(error) from error

        is_async = any(map(inspect.iscoroutinefunction, (function, inspect.unwrap(function))))
        handler: Any = serve_async if is_async else serve
        found = inspect.signature(handler)
        effect, attempt = found.parameters.values()
        handler.__signature__ = found.replace(
            parameters=[effect.replace(annotation=self.effect), attempt]
        )
        handler.__name__, handler.__wrapped__ = self.name, function
        return handler  # type: ignore[no-any-return]


def last_attempt(error: StepFailed) -> AttemptFailed:
    return AttemptFailed(error.message, park=True, uncertain=error.uncertain)


def _note_failure(effect: StepEffect, message: str) -> Command:
    return NoteFailedAttempt(effect.number, message)


def _give_up(effect: StepEffect, message: str, uncertain: bool) -> Command:
    return FailWait(effect.number, step_failure(effect.__stored_name__, message, uncertain))


class _Decorator(Protocol):
    @overload
    def __call__(
        self, function: Callable[Concatenate[Attempt, P], Coroutine[Any, Any, T]], /
    ) -> Step[Callable[P, Awaited[T]]]: ...
    @overload
    def __call__(
        self, function: Callable[Concatenate[Attempt, P], T], /
    ) -> Step[Callable[P, Awaited[T]]]: ...


@overload
def step(
    function: Callable[Concatenate[Attempt, P], Coroutine[Any, Any, T]],
    /,
    **options: Unpack[StepOptions],
) -> Step[Callable[P, Awaited[T]]]: ...
@overload
def step(
    function: Callable[Concatenate[Attempt, P], T], /, **options: Unpack[StepOptions]
) -> Step[Callable[P, Awaited[T]]]: ...
@overload
def step(**options: Unpack[StepOptions]) -> _Decorator: ...
def step(function: Callable[..., Any] | None = None, /, **options: Unpack[StepOptions]) -> Any:
    """Makes a step of a plain or async function of `(attempt, ...)`. It runs at least once.

    Each call has its own idempotency key, even with equal arguments. `name` is its stored name, by
    default the function's, and `body` is the function as it was written, for tests. It should get
    its clients from a global, a closure or its object, since arguments are stored.

    Raising `StepFailed`, or `AttemptFailed` with `park=True`, ends it with no further attempt. The
    `StepFailed` that the flow gets is `uncertain` unless every attempt raised one of those classes
    with `uncertain=False`, and no crash came between.
    """
    if function is None:
        return lambda function: Step(function, **options)
    return Step(function, **options)
