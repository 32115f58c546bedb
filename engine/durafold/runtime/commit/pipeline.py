"""Group commit: gathers waiting requests into one call of the ledger, and waits out the lock."""

from collections.abc import Callable
from typing import Any, TypeVar

import trio

from durafold.core.errors import EngineClosed, Error, LockTimeout, Unreachable
from durafold.core.locks import new_lock
from durafold.runtime.bell import Bell
from durafold.runtime.commit.ledger import Ledger
from durafold.runtime.commit.request import Request
from durafold.runtime.offloading import in_a_thread

T = TypeVar("T")


def lock_pause(waited: float) -> float:
    """How long to sleep before trying the lock again. Most holders are gone in a millisecond."""
    return min(max(waited / 10, 0.0005), 0.02)


def lock_timeout(holder: str, seconds: float) -> LockTimeout:
    return LockTimeout(
        f"gave up after {seconds:g} s: {holder} holds the log's lock and is still alive. "
        "Nothing was appended. Let it finish, resume it or end it, and try again"
    )


class Pipeline:
    def __init__(self, ledger: Ledger, lock_timeout: float) -> None:
        self._ledger = ledger
        self._lock_timeout = lock_timeout
        self._bell = Bell()
        self._guard = new_lock()
        self._queue: list[Request] = []
        self._busy = 0
        self._stopped = False

    def submit(self, requests: list[Request]) -> None:
        """From any thread. Each request's `notify` is called once it is settled."""
        with self._guard:
            stopped = self._stopped
            if not stopped:
                self._queue += requests
        if stopped:
            self._refuse(requests)
        else:
            self._bell.ring()

    def commit_here(self, requests: list[Request]) -> bool:
        """From any thread: commit without a hop to the pipeline's, if nobody is ahead."""
        mutex = self._ledger.mutex
        if self._queue or self._busy or mutex.locked() or self._ledger.pause:
            return False
        with mutex:  # Not acquire(blocking=False): Ctrl-C just after it would leave it held.
            self._ledger.commit(requests)
        return requests[0].settled

    @trio.lowlevel.enable_ki_protection
    async def call(self, request: Request) -> Any:
        """Once the request is being written, cancellation waits for the next checkpoint."""
        self._ledger.check_open()
        request.task = trio.lowlevel.current_task()
        if self._stopped:
            raise EngineClosed("the engine is closed")
        if not self._queue:  # No need for the guard: only this thread empties the queue, or stops.
            self._bell.ring()
        self._queue.append(request)
        await trio.lowlevel.wait_task_rescheduled(request.abort)
        if request.cancellation and request.result is None and request.error is None:
            request.cancellation()
        return request.unwrap()

    async def exclusively(self, work: Callable[[], T], slow: bool = False) -> T:
        """Call `work` with the ledger's mutex, in a thread if that or the work could take long."""
        mutex, threads = self._ledger.mutex, self._ledger.host.threads
        slow = slow or self._ledger.remote
        if not (slow and threads) and mutex.acquire(blocking=not threads):
            try:
                return work()
            finally:
                mutex.release()

        def in_turn() -> T:
            with mutex:
                return work()

        self._busy += 1
        try:
            with trio.CancelScope(shield=True):
                return await in_a_thread(in_turn)
            raise AssertionError("nothing cancels that scope")
        finally:
            self._busy -= 1

    @trio.lowlevel.enable_ki_protection
    async def run(self) -> None:
        waiting: list[Request] = []
        try:
            while True:
                if not waiting:
                    await self._bell.wait()
                elif all(it.is_held_up for it in waiting):
                    assert waiting[0].since is not None
                    pause = lock_pause(trio.current_time() - waiting[0].since)
                    # A line on a server stands still while its first sleeps.
                    await trio.sleep(pause / 4 if waiting[0].is_contended else pause)
                else:
                    await trio.lowlevel.checkpoint()
                if self._ledger.pause:
                    await trio.sleep(self._ledger.pause)
                    self._ledger.pause = 0.0
                with self._guard:
                    waiting += self._queue
                    self._queue = []
                if waiting:
                    waiting = await self._attempt(waiting)
        finally:
            with self._guard:
                self._stopped = True
                waiting += self._queue
            self._refuse(waiting)

    async def _attempt(self, requests: list[Request]) -> list[Request]:
        """Returns those that must try again."""
        ledger = self._ledger
        for request in requests:
            request.writing = True
        began = trio.current_time()
        await self.exclusively(lambda: ledger.commit(requests), slow=not ledger.quick)
        if not all(it.settled or not (it.is_held_up or it.withdrawn) for it in requests):
            now = trio.current_time()
            await self.exclusively(lambda: self._expire(requests, began, now))
        again = []
        for request in requests:
            if request.settled:
                request.wake()
            else:
                request.writing = False
                again.append(request)
        return again

    def _expire(self, requests: list[Request], began: float, now: float) -> None:
        error = None
        for request in requests:
            if request.settled or not (request.is_held_up or request.withdrawn):
                continue
            if request.since is None:
                request.since = began
            if request.withdrawn:
                request.settled = True
            elif now - request.since >= self._lock_timeout:
                error = error or self._timeout(request)
                request.fail(error)
        if all(request.settled for request in requests):
            self._ledger.leave_the_line()

    def _timeout(self, request: Request) -> Error:
        if request.is_contended and self._ledger.outage is None:
            return LockTimeout(
                f"gave up after {self._lock_timeout:g} s: other engines are ahead in line for the "
                "same instance, or `decide` takes longer than a lease. Nothing was appended"
            )
        if (outage := self._ledger.outage) is None:
            return lock_timeout(self._ledger.store.holder(), self._lock_timeout)
        return Unreachable(
            f"gave up after {self._lock_timeout:g} s: {outage}. Nothing was appended"
        )

    def _refuse(self, requests: list[Request]) -> None:
        for request in requests:
            if not request.settled:
                request.fail(self._ledger.view.ended or EngineClosed("the engine is closed"))
            request.wake()
