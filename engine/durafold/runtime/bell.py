"""Wakes a trio task from any thread."""

import contextlib
import threading

import trio


class Bell:
    """One ring is kept for the next `wait`. Made in trio, and waited on by one task at a time."""

    def __init__(self) -> None:
        self._token = trio.lowlevel.current_trio_token()
        self._thread = threading.get_ident()
        self._rung = False
        self._waiter: trio.lowlevel.Task | None = None

    def ring(self) -> None:
        if threading.get_ident() != self._thread:
            with contextlib.suppress(trio.RunFinishedError):
                self._token.run_sync_soon(self.ring, idempotent=True)
        elif self._waiter is None:
            self._rung = True
        else:
            waiter, self._waiter = self._waiter, None
            trio.lowlevel.reschedule(waiter)

    async def wait(self) -> None:
        if self._rung:
            await trio.lowlevel.checkpoint()
            self._rung = False
        else:
            self._waiter = trio.lowlevel.current_task()
            await trio.lowlevel.wait_task_rescheduled(self._abort)

    def _abort(self, raise_cancel: object) -> trio.lowlevel.Abort:
        self._waiter = None
        return trio.lowlevel.Abort.SUCCEEDED
