"""Answers each wrong way of using `open_engine` with the right one."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from durafold.core.errors import UsageError
from durafold.runtime.front_ends.blocking import Engine

F = TypeVar("F", bound=Callable[..., Any])

_WITHOUT_A_LOOP = "`with durafold.blocking.open_engine(...) as engine:` if there is no event loop"
_ON_A_LOOP = "use durafold.aio.open_engine under asyncio, and durafold.open_engine under trio"


class UnopenedEngine:
    """Stands for a context manager, of either kind. Nothing is opened until it is entered."""

    def __init__(self, manager: Any, module: str) -> None:
        self._manager, self._name = manager, f"{module}.open_engine(...)"
        self._is_async = hasattr(manager, "__aenter__")

    def __enter__(self) -> Any:
        if self._is_async:
            self._refuse("does not go with a plain `with`", f", or {_WITHOUT_A_LOOP}")
        return self._manager.__enter__()

    def __exit__(self, *raised: object) -> Any:
        return self._manager.__exit__(*raised)

    def __aenter__(self) -> Any:
        if not self._is_async:
            self._refuse("does not go with `async with`", f", or {_ON_A_LOOP}")
        return self._manager.__aenter__()

    def __aexit__(self, *raised: object) -> Any:
        return self._manager.__aexit__(*raised)

    def __call__(self, function: F) -> Any:
        """contextlib's managers are decorators too."""
        return self._manager(function)

    def __await__(self) -> NoReturn:
        self._refuse("can't be awaited", "" if self._is_async else f", or {_ON_A_LOOP}")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(Engine, name):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        self._refuse("is not an engine yet", f", and use engine.{name} within that block")

    def _refuse(self, mistake: str, more: str) -> NoReturn:
        statement = "async with" if self._is_async else "with"
        raise UsageError(
            f"{self._name} {mistake}: write `{statement} {self._name} as engine:`{more}"
        )


def explains_misuse(module: str) -> Callable[[F], F]:
    """Goes above contextlib's decorator. `module` is where users find the function."""

    def decorate(opener: Any) -> Any:
        @functools.wraps(opener.__wrapped__)
        def open_engine(*args: Any, **kwargs: Any) -> UnopenedEngine:
            return UnopenedEngine(opener(*args, **kwargs), module)

        return open_engine

    return decorate
