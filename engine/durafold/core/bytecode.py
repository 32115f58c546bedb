"""What a function's code imports and changes."""

import contextlib
import dis
import functools
import importlib
import itertools
import types
from collections.abc import Iterator

_CHANGING = {
    *("add", "append", "appendleft", "clear", "discard", "extend", "insert", "pop", "popitem"),
    *("remove", "setdefault", "update"),
}
_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF")
_STORES = ("STORE_GLOBAL", "STORE_DEREF")
_STORES_WITHIN = ("STORE_SUBSCR", "STORE_ATTR")


def with_nested(code: types.CodeType) -> list[types.CodeType]:
    found = [code]
    for it in found:
        found += [constant for constant in it.co_consts if type(constant) is types.CodeType]
    return found


def _has(code: types.CodeType, *operations: str) -> bool:
    """Far quicker than taking the code apart."""
    present = code.co_code[::2]
    return any(dis.opmap[it] in present for it in operations)


def _steps(code: types.CodeType) -> list[dis.Instruction]:
    return [it for it in dis.get_instructions(code) if it.opname != "EXTENDED_ARG"]


def imported(codes: list[types.CodeType], package: str | None) -> Iterator[types.ModuleType]:
    """The modules that a function imports when it runs."""
    for code in codes:
        steps = _steps(code) if _has(code, "IMPORT_NAME") else []
        for level, names, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname == "IMPORT_NAME":
                with contextlib.suppress(Exception):
                    scope, wanted = {"__package__": package}, names.argval or ()
                    yield importlib.__import__(step.argval, scope, {}, wanted, level.argval)


@functools.lru_cache(4096)
def changed(outermost: types.CodeType) -> set[str]:
    """The outer names that a function assigns, or whose containers it fills, as with a memo."""
    found = set()
    for code in with_nested(outermost):
        if _has(code, *_STORES, *_STORES_WITHIN) or _CHANGING.intersection(code.co_names):
            steps = _steps(code)
            targets = {_start(it) for it in steps if it.opname in _STORES_WITHIN}
            for step, following in itertools.pairwise(steps):
                filled = following.opname in ("LOAD_ATTR", "LOAD_METHOD") and (
                    following.argval in _CHANGING
                )
                if step.opname in _STORES or (
                    step.opname in _LOADS and (filled or _start(step) in targets)
                ):
                    found.add(step.argval)
    return found


def _start(step: dis.Instruction) -> object:
    """`name[key] = value` begins where its `name` does."""
    return step.positions and (step.positions.lineno, step.positions.col_offset)
