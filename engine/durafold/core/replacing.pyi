"""`replace` for pyright, which does not check the keywords of `dataclasses.replace` as mypy does.

Every field of a state has a default, so its constructor takes just what `replace` does. Any other
struct may have fields that its constructor requires, so its keywords can't be checked.
"""

from collections.abc import Callable
from typing import Any, ParamSpec, Protocol, TypeVar, overload

import msgspec

from durafold.core.values import Command, Effect, Event, State

_P = ParamSpec("_P")
_S = TypeVar("_S", bound=State, covariant=True)
_T = TypeVar("_T", bound=Command | Event | Effect | msgspec.Struct)

class _Made(Protocol[_P, _S]):
    @property  # type: ignore[misc]
    def __class__(self) -> Callable[_P, _S]: ...  # type: ignore[override]

@overload
def replace(value: _T, /, **changes: Any) -> _T: ...
@overload
def replace(value: _Made[_P, _S], /, *args: _P.args, **changes: _P.kwargs) -> _S: ...
