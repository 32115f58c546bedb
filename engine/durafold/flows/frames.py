"""What can be told from a flow's frames: its line, and whether it is cleaning up."""

import dis
import functools
import gc
import itertools
import os
import sys
import traceback
from collections.abc import Iterator
from types import AsyncGeneratorType, CodeType, CoroutineType, FrameType, GeneratorType
from typing import Any

_LOOPS = ("asyncio", "trio", "anyio", "sniffio")
_AWAITS = ("GET_AWAITABLE", "GET_ANEXT")
_WRAPPERS = (
    "async_generator_asend",
    "async_generator_athrow",
    "anext_awaitable",
    "coroutine_wrapper",
)
"""Python's own awaitables, which have no attribute for what they drive."""


@functools.lru_cache(maxsize=4096)
def _spell(file: str, line: int) -> str:
    return f"{os.path.basename(file)}:{line}".encode(errors="backslashreplace").decode()


def calling_line() -> str:
    """Of whoever called the function that calls this."""
    frame = sys._getframe(2)
    return _spell(frame.f_code.co_filename, frame.f_lineno)


def line_in(frame: FrameType) -> str:
    return _spell(frame.f_code.co_filename, frame.f_lineno)


def defining_line(code: CodeType) -> str:
    return _spell(code.co_filename, code.co_firstlineno)


def raising_line(error: BaseException, home: str) -> str:
    """The innermost line of the user's code. `home` is the package of the flow."""
    own = [it for it in traceback.walk_tb(error.__traceback__) if _is_own(it[0], home)]
    return _spell(own[-1][0].f_code.co_filename, own[-1][1]) if own else ""


def _is_own(frame: FrameType, home: str) -> bool:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    if package == home:
        return True
    if package in ("durafold", *_LOOPS) or package in sys.stdlib_module_names:
        return False
    return "-packages" + os.sep not in frame.f_code.co_filename


def is_cleaning_up(coroutine: Any) -> bool:
    """Whether it waits inside an `except` or a `finally` block, or is leaving an `async with`."""
    for frame in _waiting_frames(coroutine):
        awaits = _awaits_of(frame.f_code)
        if next((it for offset, it in reversed(awaits) if offset <= frame.f_lasti), False):
            return True
    return False


def _waiting_frames(awaited: Any) -> Iterator[FrameType]:
    """From the outermost to the one that awaits a call."""
    while True:
        if isinstance(awaited, CoroutineType):
            frame, awaited = awaited.cr_frame, awaited.cr_await
        elif isinstance(awaited, AsyncGeneratorType):
            frame, awaited = awaited.ag_frame, awaited.ag_await
        elif isinstance(awaited, GeneratorType):
            frame, awaited = None, awaited.gi_yieldfrom
        elif type(awaited).__name__ in _WRAPPERS:
            frame, awaited = None, gc.get_referents(awaited)[0]
        else:
            return
        if frame is not None:
            yield frame


@functools.lru_cache(maxsize=1024)
def _awaits_of(code: CodeType) -> list[tuple[int, bool]]:
    """The offset of each `await`, and whether it cleans up.

    Python compiles a `finally` block twice, once as a handler of exceptions. So an `await` cleans
    up if it, or another with the same place in the source, is in a handler.
    """
    bytecode: Any = dis.Bytecode(code)
    instructions = list(bytecode)
    opening = {a.offset: (a.opname, b.opname) for a, b in itertools.pairwise(instructions)}

    def catcher(offset: int) -> int:
        covering = (it for it in bytecode.exception_entries if it.start <= offset < it.end)
        return next((it.target for it in covering), -1)

    def is_in_handler(offset: int) -> bool:
        while (offset := catcher(offset)) >= 0:
            if opening.get(offset) == ("COPY", "POP_EXCEPT"):  # What an error in a handler meets.
                return True
            if opening.get(offset, " ")[0] == "PUSH_EXC_INFO":  # A handler that is yet to come.
                offset = catcher(offset)
        return False

    awaits = [it for it in instructions if it.opname in _AWAITS]
    cleaning = {(it.positions, it.arg) for it in awaits if is_in_handler(it.offset)}
    return [(it.offset, (it.positions, it.arg) in cleaning) for it in awaits]
