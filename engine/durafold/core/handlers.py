"""A handler, and how hard the engine tries it."""

import inspect
import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from datetime import timedelta
from typing import Any, ClassVar

from durafold.core import annotations
from durafold.core.errors import DefinitionError
from durafold.core.values import BUILT_IN, Command, Effect


def _require(holds: bool, name: str, value: object, wanted: str) -> None:
    if not holds:
        raise DefinitionError(f"{name} must be {wanted}, not {value!r}")


def _within(value: object, low: float, high: float = math.inf) -> bool:
    return isinstance(value, (int, float)) and math.isfinite(value) and low <= value <= high


def _count_or_none(name: str, value: object) -> None:
    is_count = type(value) in (int, UsualLimit) and _within(value, 1)
    _require(value is None or is_count, name, value, "1 or more")


class UsualLimit(int):
    """A limit that no user has chosen, and so that no user's code relies on."""


_USUAL_CONCURRENCY = UsualLimit(256)
_MOST_STARTS, _SHORTEST_WINDOW, _LONGEST_WINDOW, _LONGEST_NAME = 10**9, 0.001, 366 * 86400, 200


@dataclass(frozen=True, kw_only=True)
class Retry:
    """Wait `delay` seconds after a failure, `factor` times longer after each further one, up to
    `max_delay`, less a random share of at most `jitter`. After `attempts` failures, park."""

    attempts: int | None = None
    delay: float = 0.1
    factor: float = 2.0
    max_delay: float = 60.0
    jitter: float = 0.25

    def __post_init__(self) -> None:
        _count_or_none("Retry's attempts", self.attempts)
        _require(_within(self.delay, 0), "Retry's delay", self.delay, "0 or more seconds")
        _require(_within(self.max_delay, 0), "Retry's max_delay", self.max_delay, "0 or more")
        _require(_within(self.factor, 1), "Retry's factor", self.factor, "1 or more")
        _require(_within(self.jitter, 0, 1), "Retry's jitter", self.jitter, "from 0 to 1")

    def backoff(self, failures: int, chance: float = 0.0) -> float | None:
        """Seconds to wait after that many failures, or None to give up. `chance` is 0 to 1."""
        if self.attempts is not None and failures >= self.attempts:
            return None
        try:
            grown = self.delay * float(self.factor) ** (failures - 1)
        except OverflowError:
            grown = math.inf if self.delay else 0.0
        return min(grown, self.max_delay) * (1 - self.jitter * chance)


@dataclass(frozen=True)
class Rate:
    """At most `count` attempts start in any `per` seconds, among all the processes of a log.

    Handlers whose rates have the same `name` share one limit.

    Without a name it goes by the stored name of its handler's effect class, the first in the
    alphabet if there are several. Name it if that may change, or if another program on the log has
    an unrelated effect of that name. A new name also ends a pause that `retry_after` has set.

    An attempt is counted just before it starts, and for 4% longer than `per`, or 1 s if that is
    less. A process that stalls for longer than that margin can bunch its starts. An export has no
    counts.
    """

    count: int
    per: float | timedelta = 1.0
    _: KW_ONLY
    name: str | None = None

    def __post_init__(self) -> None:
        is_count = type(self.count) is int and _within(self.count, 1, _MOST_STARTS)
        _require(is_count, "Rate's count", self.count, f"a whole number from 1 to {_MOST_STARTS:,}")
        is_window = _within(self.seconds, _SHORTEST_WINDOW, _LONGEST_WINDOW)
        _require(is_window, "Rate's per", self.per, "from 0.001 seconds to 366 days")
        name = self.name
        is_name = isinstance(name, str) and name.isprintable() and 0 < len(name) <= _LONGEST_NAME
        wanted = f"1 to {_LONGEST_NAME} printable characters"
        _require(name is None or is_name, "Rate's name", name, wanted)

    @property
    def seconds(self) -> float:
        return self.per.total_seconds() if isinstance(self.per, timedelta) else self.per


@dataclass(frozen=True)
class Handler:
    """A function of `(effect, attempt)` or `(effect, attempt, engine)`, with its options.

    It serves the effects that its first annotation names. `timeout` bounds one attempt, in seconds.
    `concurrency` bounds how many attempts this process runs at once; None lifts either bound. An
    attempt in `engine.wait` lends its place to an effect that it waits for, unless the bound is 1.
    With `trio=True`, an async function runs under trio whichever front end was opened.

    `on_failure(effect, message)` gives a command that is committed along with each failed attempt,
    for a machine that keeps failures in its state. `on_give_up(effect, message, uncertain)` gives
    one that is committed along with the last. `uncertain` is whether any attempt may have reached
    the world. The effect is parked only if that command leaves it pending.

    While many of a handler's effects fail, their retries take turns, and with a `rate`, one's
    `retry_after` holds back them all. `independent=True` turns both off, for a handler whose
    effects each fail for reasons of their own.

    `pool(effect)` is for effects that only some processes can run. It gives None to leave that one
    to another handler or process, and is then asked again every second. Otherwise it names the
    processes that can run it, which take turns under claims of that name, or gives `ALONE` if no
    other process would. Handlers that all have a `pool` may serve the same class of effect: the
    first that gives a name runs it.

    `interruptible=True` is for a handler that loses nothing when it is cut off and run again, such
    as one that only watches. Closing cancels it at once, and no death of its process counts
    against its effect.

    If the function's result can never be stored, because it is no command of the machine or the
    rules raise on it or its events are unstorable, the effect is parked and the call is not
    repeated. An interruptible handler is retried if the rules raise.

    With `on_give_up`, a timeout is recorded only once the attempt's thread or task has ended, so
    that what undoes the work can't overtake it. A pool's name that ends in `@` and a host's id
    leaves the effect to that host.
    """

    ALONE: ClassVar[str] = "*"

    function: Callable[..., Any]
    _: KW_ONLY
    retry: Retry = field(default_factory=Retry)
    timeout: float | None = None
    concurrency: int | None = _USUAL_CONCURRENCY
    rate: Rate | None = None
    independent: bool = False
    trio: bool = False
    on_failure: Callable[[Any, str], Command] | None = None
    on_give_up: Callable[[Any, str, bool], Command] | None = None
    pool: Callable[[Any], str | None] | None = None
    interruptible: bool = False
    _effects: tuple[type[Effect], ...] = field(init=False, repr=False)
    _takes_engine: bool = field(init=False, repr=False)

    def __post_init__(self) -> None:
        role = f"handler {annotations.title(self.function)}"
        parameters, _ = annotations.signature(
            self.function, role, "effect, attempt", "effect, attempt, engine"
        )
        effects = annotations.members(parameters[0], Effect, f"{role}'s first parameter")
        for cls in set(BUILT_IN).intersection(effects):
            raise DefinitionError(f"{role} is for {cls.__name__}, which the engine runs itself")
        if getattr(parameters[1], "__module__", "") == "durafold.core.reactions":
            raise DefinitionError(f"{role} takes a Reader: give it as Reaction(function)")
        _require(isinstance(self.retry, Retry), f"{role}'s retry", self.retry, "a Retry")
        bounded = self.timeout is None or (_within(self.timeout, 0) and self.timeout > 0)
        _require(bounded, f"{role}'s timeout", self.timeout, "more than 0 seconds")
        _count_or_none(f"{role}'s concurrency", self.concurrency)
        _require(isinstance(self.rate, Rate | None), f"{role}'s rate", self.rate, "a Rate")
        for name in ("on_failure", "on_give_up", "pool"):
            hook = getattr(self, name)
            _require(hook is None or callable(hook), f"{role}'s {name}", hook, "a function")
        if self.on_give_up is not None:
            _check_on_give_up(self.on_give_up, role)
        object.__setattr__(self, "_effects", effects)
        object.__setattr__(self, "_takes_engine", len(parameters) == 3)


def _check_on_give_up(hook: Callable[..., Any], role: str) -> None:
    """A mistake would otherwise show only once something has failed for good."""
    wanted = f"{role}'s on_give_up must be a plain function of (effect, message, uncertain)"
    if inspect.iscoroutinefunction(hook):
        raise DefinitionError(wanted)
    try:
        inspect.signature(hook).bind(None, "", True)
    except TypeError:
        raise DefinitionError(wanted) from None
    except ValueError:
        pass  # A built-in may have no signature to check.
