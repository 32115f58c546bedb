"""Hides the event loop from a flow's function, which runs on the engine's own task.

Otherwise `trio.move_on_after` or `asyncio.timeout` in a flow would cancel the engine, and what
`asyncio.sleep` raises would depend on the front end, and so differ from one replay to the next.

It also takes Python's reports of async generators that begin and of coroutines that never do.
"""

import sys
import warnings
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from durafold.flows.errors import Misuse


def foreign(what: str) -> Misuse:
    return Misuse(
        f"a flow can't use {what}, since that can't be replayed: await only steps, flows and "
        "the methods of `run`, and move this into a step"
    )


class _Trap:
    """Stands in for a loop or a task, and raises when it is used."""

    __slots__ = ("_library", "_real")

    def __init__(self, library: str, real: object = None) -> None:
        self._library, self._real = library, real

    def __getattr__(self, name: str) -> Any:
        if name in ("_ki_protected", "coro"):  # trio's handler of Ctrl-C reads these.
            return getattr(self._real, name)
        raise foreign(self._library)


_ASYNCIO, _TRIO = _Trap("asyncio"), _Trap("trio")
_NO_TASK = SimpleNamespace(_ki_protected=False, coro=SimpleNamespace(cr_frame=None))
_WARNINGS, _WARN = vars(warnings), "_warn_unawaited_coroutine"
"""Python calls this for a coroutine that is freed unawaited, whatever the warning filters are."""


class Isolated:
    """A context manager for one thread. It imports neither library.

    `on_generator` and `on_unawaited` are given the object and the frame that is running. The second
    is called in any thread, and Python warns as usual unless it returns true.
    """

    __slots__ = (
        *("_asyncio", "_hooks", "_loop", "_saved", "_trio"),
        *("_on_generator", "_on_unawaited", "_warn"),
    )

    def __init__(
        self, on_generator: Callable[..., None], on_unawaited: Callable[..., bool]
    ) -> None:
        self._on_generator, self._on_unawaited = on_generator, on_unawaited

    def _note_generator(self, generator: object) -> None:
        self._on_generator(generator, sys._getframe(1))

    def _note_unawaited(self, coroutine: object) -> None:
        if not self._on_unawaited(coroutine, sys._getframe().f_back):
            self._warn(coroutine)

    def __enter__(self) -> None:
        self._hooks = sys.get_asyncgen_hooks()
        sys.set_asyncgen_hooks(self._note_generator, None)
        self._warn: Callable[[object], None] = _WARNINGS[_WARN]
        _WARNINGS[_WARN] = self._note_unawaited
        events = sys.modules.get("asyncio.events")  # Another thread may be importing it.
        self._asyncio: Any = events if hasattr(events, "_set_running_loop") else None
        if self._asyncio is not None:
            self._loop = self._asyncio._get_running_loop()
            self._asyncio._set_running_loop(_ASYNCIO)
        context = getattr(sys.modules.get("trio._core._run"), "GLOBAL_RUN_CONTEXT", None)
        self._trio: dict[str, Any] = {} if context is None else vars(context)
        self._saved = self._trio.copy()
        self._trio.update(runner=_TRIO, task=_Trap("trio", self._saved.get("task", _NO_TASK)))

    def __exit__(self, *_: object) -> None:
        self._trio.update(self._saved)
        for name in ("runner", "task"):
            if name not in self._saved:  # The commit is decided in a thread.
                del self._trio[name]
        if self._asyncio is not None:
            self._asyncio._set_running_loop(self._loop)
        _WARNINGS[_WARN] = self._warn
        sys.set_asyncgen_hooks(*self._hooks)
