"""A user's function as the sink."""

import contextlib
import importlib
import inspect
import os
import sys
import threading
from collections.abc import Awaitable, Callable, Iterator

from durafold import AttemptFailed
from durafold.supervisor import layout
from durafold.supervisor.output import lines
from durafold.supervisor.output.captured import Captured
from durafold.supervisor.output.lines import Batch, Origin, Position
from durafold.supervisor.owner.runtimes import copies


class Function:
    """`MODULE:FUNCTION`, imported when the first batch comes. Calls block."""

    def __init__(self, name: str, folder: str, timeout: float) -> None:
        self.timeout = timeout
        self._module, _, self._attribute = name.partition(":")
        self._folder = folder
        self._imported: tuple[str, int] | None = None

    def forget_if_edited(self) -> None:
        if self._imported and self._imported != _version(self._imported[0]):
            sys.modules.pop(self._module, None)
            self._imported = None

    def _find(self) -> Callable[[Batch], object]:
        if self._module not in sys.modules:
            copies.reach_origin()
            importlib.invalidate_caches()
        if self._folder not in sys.path:
            sys.path.append(self._folder)  # Last: the user's files must not replace our modules.
            sys.stdout = sys.stderr  # So that what it prints can be read, in the diagnostics.
        module = importlib.import_module(self._module)
        self._imported = self._imported or _version(module.__file__ or "")
        function: Callable[[Batch], object] | None = getattr(module, self._attribute, None)
        if not callable(function):
            raise AttemptFailed(f"the module {self._module} has no function {self._attribute}")
        return function

    def __call__(self, batch: Batch) -> None:
        try:
            result = self._find()(batch)
            if inspect.isawaitable(result):
                result = self._await(result)
        except Exception:
            raise
        except BaseException as error:  # `sys.exit()` in a sink must not end the owner.
            raise AttemptFailed(f"the sink was ended by {type(error).__name__}") from error
        if result is False:
            raise AttemptFailed("the sink returned False")
        if inspect.isgenerator(result) or inspect.isasyncgen(result):
            raise AttemptFailed("the sink is a generator, so it never ran: remove its `yield`")

    def _await(self, result: Awaitable[object]) -> object:
        import asyncio  # Only for those who use it: it would cost every owner memory.

        return asyncio.run(asyncio.wait_for(result, self.timeout))


def _version(file: str) -> tuple[str, int]:
    try:
        return file, os.stat(file).st_mtime_ns
    except OSError:
        return file, 0


class Feed:
    """One stream's way to the function. It outlives attempts, so only a crash repeats a line."""

    def __init__(self, origin: Origin, committed: Position) -> None:
        self.accepted = committed
        self._origin = origin
        folder = layout.output_folder(origin.process, origin.generation)
        self._captured = Captured(folder, origin.stream)
        self._calling = threading.Lock()
        self._unspooled: tuple[int, int] | None = None

    @contextlib.contextmanager
    def _turn(self, function: Function) -> Iterator[None]:
        if not self._calling.acquire(timeout=function.timeout):
            raise AttemptFailed("the sink has not returned from its last call")
        try:
            yield
        finally:
            self._calling.release()

    def pass_spooled(self, function: Function, batch: Batch) -> None:
        """Unless a call that outlasted its attempt has accepted that batch."""
        with self._turn(function):
            if self._unspooled != (batch.start, batch.end):
                function(batch)
                self._unspooled = batch.start, batch.end

    def take(self, function: Function, final: bool) -> bool:
        """Passes one batch on. Returns whether more are waiting."""
        with self._turn(function):
            run = self._captured.read(self.accepted.offset, lines.BATCH_BYTES)
            more = len(run.data) == lines.BATCH_BYTES or run.before_hole
            closed = run.before_hole or (final and not more)
            batch, after = lines.make_batch(
                self._origin, self._captured, self.accepted, run, closed
            )
            if after != self.accepted:
                function(batch)
                self.accepted = after
            return more or len(batch.lines) == lines.BATCH_LINES
