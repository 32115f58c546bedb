"""`@flow`: a machine whose rules run an `async def`."""

import inspect
import types
import typing
from collections.abc import Callable, Coroutine, Iterable, Iterator
from datetime import timedelta
from functools import cached_property, partial
from typing import Any, Concatenate, Generic, Never, ParamSpec, TypedDict, TypeVar, Unpack, overload

from durafold import Command, DefinitionError, Effect, Event, Handler, Machine, Timer
from durafold.core import digests
from durafold.core.machine import check_names
from durafold.core.values import BUILT_IN
from durafold.flows import rules
from durafold.flows.calls import Awaited, Run, Single
from durafold.flows.frames import calling_line
from durafold.flows.payloads import Payload, Signature
from durafold.flows.state import COMMANDS, Cancel, FlowEvent, FlowState, Start, evolve
from durafold.flows.steps import Step, StepEffect
from durafold.flows.upcasting import Upcast, checked_upcast

P = ParamSpec("P")
R = TypeVar("R")
M = TypeVar("M", bound=Command)
if typing.TYPE_CHECKING:
    import typing_extensions

    # mypy infers nothing from a list of classes with different fields, and then takes the default.
    Received = typing_extensions.TypeVar("Received", bound=Command, default=Command)
else:
    Received = M

Function = Callable[Concatenate[Run, P], Coroutine[Any, Any, R]]


class FlowOptions(TypedDict, total=False):
    """`steps` are those that it reaches in a way that its code does not show. `upcast` converts
    the stored fields of classes that have changed. The rest are as for a `Machine`."""

    name: str
    steps: Iterable[Handler]
    upcast: Upcast
    invariants: Iterable[Callable[[FlowState[Any]], bool | None]]
    retain: timedelta | None
    remember_ids: timedelta
    command_window: int
    version: int
    max_rounds: int


class Flow(Machine[FlowState[R], Start[R] | Cancel | M, Event], Generic[P, R, M]):
    """Each instance is one run of `function`. `receives` are the classes of its messages."""

    def __init__(
        self,
        function: Function[P, R],
        receives: Iterable[type[M]] = (),
        **options: Unpack[FlowOptions],
    ) -> None:
        given: dict[str, Any] = dict(options)
        name = given.pop("name", getattr(function, "__name__", ""))
        if not inspect.iscoroutinefunction(function):
            raise DefinitionError(f"flow {name!r} must be an `async def`, with its options named")
        if unknown := sorted(given.keys() - FlowOptions.__annotations__.keys()):
            advice = ": use upcast={Class: convert}" if unknown[0] == "upcasters" else ""
            raise DefinitionError(f"flow {name!r} has no option {unknown[0]}={advice}")
        self.function: Callable[..., Coroutine[Any, Any, R]] = function
        self.receives: tuple[type[Command], ...] = _listed(
            f"flow {name!r}: receives= takes a list of Command classes",
            receives,
            lambda it: isinstance(it, type) and issubclass(it, Command) and it not in COMMANDS,
        )
        self._named_steps: tuple[Step[Any], ...] = _listed(
            f"flow {name!r}: steps= takes a list of steps",
            given.pop("steps", ()),
            lambda it: isinstance(it, Step),
        )
        upcast = checked_upcast(given.pop("upcast", {}), f"flow {name!r}")
        self._types = Signature(function, str(name), f"flow {name}", Run, upcast)
        self._messages = {
            it.__stored_name__: Payload(it, it.__name__, upcast) for it in self.receives
        }
        members = {"__module__": FlowState.__module__, "_flow": name, "_result": self._types.result}
        super().__init__(
            name,
            types.new_class("FlowState", (FlowState,), exec_body=lambda it: it.update(members)),
            partial(rules.decide, self),
            typing.cast(Any, evolve),
            partial(rules.pending, self),
            index=("phase", "stage"),
            final=_is_done,
            **given,
        )
        self.invariants += (result_can_be_read,)

    def __repr__(self) -> str:
        return f"<Flow {self.name}>"

    def __digest_parts__(self) -> Iterator[object]:
        """For code that starts it. How it runs is no part of that."""
        yield from (self.name, self._types)

    def start(self, /, *args: P.args, **kwargs: P.kwargs) -> Start[R]:
        """The command that starts a run with these arguments."""
        return Start(self.name, self._types.write(args, kwargs))

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Awaited[R]:
        """In another flow: runs this one as a child, under a new key."""
        return Single("child", self.name, calling_line(), self, self._types.write(args, kwargs))

    @cached_property
    def steps(self) -> tuple[Step[Any], ...]:
        """Those that its code reaches. They are looked for at first use, as some may be defined
        below the flow."""
        found = digests.reached(Step, [self.function, *self._named_steps], self._own)
        return tuple(sorted(found, key=lambda it: it.name))

    @cached_property
    def _effect_of(self) -> dict[str, type[StepEffect]]:
        return {it.__stored_name__: it for it in self.effects if issubclass(it, StepEffect)}

    def _check_effects(self) -> None:
        """Left until `steps` can be known."""

    def _read_effects(self) -> tuple[type[Effect], ...]:
        effects = [it.effect for it in self.steps]
        try:
            check_names([*effects, Timer])
        except DefinitionError as error:
            raise DefinitionError(f"the steps of flow {self.name!r}: {error}") from None
        return (*effects, *BUILT_IN)

    def _read_commands_and_events(
        self,
    ) -> tuple[tuple[type[Command], ...], tuple[type[Event], ...]]:
        check_names(commands := (*COMMANDS, *self.receives))
        return commands, typing.get_args(FlowEvent)

    @property
    def _own(self) -> list[object]:
        return [self.function]

    @property
    def _owing(self) -> list[object]:
        return [self.function, self._types, list(self._messages.items()), list(self.steps)]

    @cached_property
    def _rules(self) -> list[object]:
        return [self.version, *self._owing, *self._keeping]


def _listed(problem: str, given: object, is_right: Callable[[Any], bool]) -> tuple[Any, ...]:
    if not isinstance(given, Iterable) or not all(map(is_right, items := tuple(given))):
        raise DefinitionError(problem)
    return tuple(dict.fromkeys(items))


def _is_done(state: FlowState[Any]) -> bool:
    return state.done


def result_can_be_read(state: FlowState[Any]) -> None:
    """So that `verify --app` tells of a changed type."""
    if state.phase == "succeeded":
        _ = state.result


@overload
def flow(function: Function[P, R], /, **options: Unpack[FlowOptions]) -> Flow[P, R, Never]: ...
@overload
def flow(
    function: Function[P, R],
    /,
    *,
    receives: Iterable[type[Received]],
    **options: Unpack[FlowOptions],
) -> Flow[P, R, Received]: ...
@overload
def flow(**options: Unpack[FlowOptions]) -> Callable[[Function[P, R]], Flow[P, R, Never]]: ...
@overload
def flow(
    *, receives: Iterable[type[Received]], **options: Unpack[FlowOptions]
) -> Callable[[Function[P, R]], Flow[P, R, Received]]: ...
def flow(function: Function[..., Any] | None = None, /, **options: Any) -> Any:
    """Makes a machine of an `async def` of `(run, ...)`, which must be deterministic.

    It runs in the commit path, as `decide` does, and again from the top whenever a run is loaded.
    The run fails with the code `misuse` if the function awaits something foreign, leaves a step or
    a coroutine unawaited, or leaves open an async generator whose closing would await. `except
    Exception` does not catch that, and `finally` blocks run.

    If a replay differs from the history, the run is stranded. Where that shows only during a
    command, the command raises `MachineFault`, and a step's result is parked. A finished run never
    needs the function, but its `result` is read by today's return type. If that fails, `verify
    --app` lists the run, and `engine.stranded` does not.
    """
    if function is None:
        return lambda function: Flow(function, **options)
    return Flow(function, **options)
