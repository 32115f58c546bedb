"""What a run's function has begun and not finished: calls and coroutines that it never awaited, and
async generators that it left open.

A replay must find the same, so nothing here depends on when the garbage collector runs.

That is why two missing awaits go unnoticed. One is of a coroutine that is stored in an object or in
a helper's variable, or is passed to another function: Python tells of that only when it frees it.
The other is of a call that is kept in a variable while an `await` raises, since the error may
rightly have skipped it.
"""

from __future__ import annotations

import dis
import gc
import inspect
from collections.abc import Iterable
from types import (
    AsyncGeneratorType,
    CodeType,
    CoroutineType,
    FrameType,
    FunctionType,
    ModuleType,
    TracebackType,
)
from typing import Any

from durafold import Handler, Machine
from durafold.flows.calls import Call
from durafold.flows.frames import defining_line, line_in


class Machinery:
    """What runs a flow. Its variables lead here, but what is held here is not held by them."""

    __slots__ = ()


_NOT_ITS_OWN = (Machinery, Machine, Handler, type, ModuleType, CodeType, FrameType, TracebackType)
_DISCARDING = ("POP_TOP", "POP_JUMP_", "JUMP_IF_", "UNARY_NOT", "TO_BOOL", "COMPARE_OP", "IS_OP")
"""The instructions that use up the value of a statement or of a condition."""


class Leftovers:
    __slots__ = ("_discarded", "_kept", "_prune_at", "calls", "generators")

    def __init__(self) -> None:
        self.calls: dict[Call[Any], None] = {}
        """Those that are yet to be awaited."""
        self.generators: dict[AsyncGeneratorType[Any, Any], str] = {}
        """With the line that began each. Held here, they are not closed by being collected."""
        self._prune_at = 16
        self._discarded: tuple[str, str] | None = None
        self._kept: list[CoroutineType[Any, Any, Any]] = []

    def excuse(self, holders: Iterable[object]) -> None:
        """These coroutines meet an error or never begin, which may rightly keep them from awaiting
        the calls that their variables hold."""
        if not self.calls:
            return
        stack, seen = list(holders), {}
        while stack and self.calls:
            if id(it := stack.pop()) in seen or issubclass(kind := type(it), _NOT_ITS_OWN):
                continue
            seen[id(it)] = it
            if kind is FunctionType:  # Without its globals.
                stack += (it.__closure__, it.__defaults__)  # type: ignore[attr-defined]
                continue
            if Call in kind.__mro__:
                self.calls.pop(it, None)  # type: ignore[call-overload]
            stack += filter(gc.is_tracked, gc.get_referents(it))

    def note_generator(self, generator: AsyncGeneratorType[Any, Any], frame: FrameType) -> None:
        if len(self.generators) >= self._prune_at:
            self.generators = {it: line for it, line in self.generators.items() if it.ag_frame}
            self._prune_at = 2 * len(self.generators) + 16
        self.generators[generator] = line_in(frame)

    def note_freed(self, coroutine: CoroutineType[Any, Any, Any], frame: FrameType) -> bool:
        """It is freed without having begun. True if that is because `frame` has thrown it away.

        Only the collector marks an object as finalized before its finalizer has run.
        """
        instruction = dis.opname[frame.f_code.co_code[frame.f_lasti]]
        if gc.is_finalized(coroutine) or not instruction.startswith(_DISCARDING):
            return False
        self._discarded = self._discarded or (coroutine.__name__, line_in(frame))
        return True

    def note_variables(self, frame: FrameType, with_items: bool) -> None:
        """Of a function that has returned. Another may yet await the coroutines among them."""
        for value in frame.f_locals.values():
            for it in value if with_items and type(value) in (list, tuple) else (value,):
                if type(it) is CoroutineType and _is_unbegun(it):
                    self._kept.append(it)

    def never_awaited(self) -> tuple[str, str] | None:
        """The name and the line of one, when the function has ended."""
        kept = [(it.__name__, defining_line(it.cr_code)) for it in self._kept if _is_unbegun(it)]
        calls = ((it.title, it.line) for it in self.calls)
        return next(calls, self._discarded) or next(iter(kept), None)

    def clear(self) -> None:
        self.calls.clear()
        self.generators.clear()
        while self._kept:
            if _is_unbegun(it := self._kept.pop()):
                it.close()


def _is_unbegun(coroutine: CoroutineType[Any, Any, Any]) -> bool:
    return inspect.getcoroutinestate(coroutine) == inspect.CORO_CREATED
