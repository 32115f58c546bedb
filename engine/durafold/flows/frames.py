"""What can be told from a flow's frames: its line, and whether it is cleaning up."""

import dis
import functools
import itertools
import os
import sys
import traceback
from types import CodeType, FrameType
from typing import Any

_LOOPS = ("asyncio", "trio", "anyio", "sniffio")
_AWAITS = ("GET_AWAITABLE", "GET_ANEXT")


@functools.lru_cache(maxsize=4096)
def _spell(file: str, line: int) -> str:
    return f"{os.path.basename(file)}:{line}".encode(errors="backslashreplace").decode()


def calling_line() -> str:
    """Of whoever called the function that calls this."""
    frame = sys._getframe(2)
    return _spell(frame.f_code.co_filename, frame.f_lineno)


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
    while (frame := getattr(coroutine, "cr_frame", None)) is not None:
        awaits = _awaits_of(frame.f_code)
        if next((it for offset, it in reversed(awaits) if offset <= frame.f_lasti), False):
            return True
        coroutine = coroutine.cr_await
    return False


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
