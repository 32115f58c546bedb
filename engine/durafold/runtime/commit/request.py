"""One commit that is asked for, and then its outcome."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import trio
from msgspec import Struct

from durafold.core.messages import Send
from durafold.runtime.effects.claims import Held


class Request(Struct, eq=False):
    work: Callable[..., Any]
    """Called with the batch and `args`."""
    args: tuple[Any, ...] = ()
    claim: Held | None = None
    """It is refused unless this is still held."""
    sends: Sequence[Send] = ()
    """With `command_id`, what it is known to need. A batch fetches all that at once."""
    command_id: str = ""
    result: Any = None
    error: BaseException | None = None
    settled: bool = False
    withdrawn: bool = False
    """Its sender has gone. It is skipped, unless it is already being written."""
    since: float | None = None
    """When it first found the lock taken."""
    is_held_up: bool = True
    """Whether, if a commit has left it unsettled, another process is why."""
    is_contended: bool = False
    """Other engines keep changing an instance that it needs."""
    needs: Sequence[tuple[str, str]] = ()
    """The instances that it read when it was last decided, on a server."""
    is_proposed: bool = False
    notify: Callable[[], None] | None = None
    """Wakes a sender that is no trio task."""
    task: trio.lowlevel.Task | None = None
    writing: bool = False
    cancellation: Callable[[], NoReturn] | None = None
    """Raises what `task` would have got, had the request not been in the middle of a write."""

    def fail(self, error: BaseException) -> None:
        self.error, self.settled = error, True

    def abort(self, raise_cancel: Callable[[], NoReturn]) -> trio.lowlevel.Abort:
        """`task` is cancelled."""
        self.withdrawn = True
        if self.writing:
            self.cancellation = raise_cancel
            return trio.lowlevel.Abort.FAILED
        self.task = None
        return trio.lowlevel.Abort.SUCCEEDED

    def wake(self) -> None:
        if (task := self.task) is not None:
            self.task = None
            trio.lowlevel.reschedule(task)
        elif (notify := self.notify) is not None:
            self.notify = None
            notify()

    def unwrap(self) -> Any:
        if self.error is not None:
            try:
                raise self.error
            finally:
                self.error = None  # Or the traceback keeps itself alive through this frame.
        return self.result
