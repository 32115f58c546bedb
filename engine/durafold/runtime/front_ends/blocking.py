"""The front end for programs without an event loop. Any number of threads may share it."""

import threading
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar, cast

import trio

from durafold.core.errors import EngineClosed
from durafold.core.health import Health
from durafold.core.machine import AnyMachine, Machine
from durafold.core.messages import PendingEffect, Receipt, Record, Send
from durafold.core.queries import Page
from durafold.core.reactions import Answer, Reader
from durafold.core.values import Command, State
from durafold.runtime.commit.request import Request
from durafold.runtime.feed import Feed
from durafold.runtime.front_ends.arguments import check_count, check_seconds
from durafold.runtime.front_ends.front import Front
from durafold.runtime.front_ends.probe import HEALTH_TIMEOUT, await_answer, check_room, verdict
from durafold.runtime.front_ends.wiring import Runtime

if TYPE_CHECKING:
    from durafold.log.postgres.store import PostgresStore

S = TypeVar("S", bound=State)
C = TypeVar("C", bound=Command)
T = TypeVar("T")


class Engine(Front):
    """`durafold.Engine`, with methods that block."""

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        telemetry = runtime.attempts.telemetry
        self._send = telemetry.around(self._call) if telemetry else self._call

    def send(
        self,
        machine: Machine[S, C, Any],
        key: str,
        command: C,
        *,
        command_id: str | None = None,
        expected_version: int | None = None,
        cause: str = "",
    ) -> Receipt[S]:
        """Decide a command, and return once its events are on disk."""
        request = self._send_request(machine, key, command, command_id, expected_version, cause)
        receipt: Receipt[S] = self._send(request)
        return receipt

    def send_all(
        self, sends: Iterable[Send], *, command_id: str | None = None, cause: str = ""
    ) -> list[Receipt[Any]]:
        """Commit all of these commands, in order, or none."""
        receipts: list[Receipt[Any]] = self._send(self._send_all_request(sends, command_id, cause))
        return receipts

    def read_and_send(
        self,
        machine: Machine[S, Any, Any],
        key: str,
        function: Callable[[Reader], Answer],
        *,
        command_id: str | None = None,
        cause: str = "",
    ) -> Receipt[S]:
        """Commit the commands that a pure function chooses from the states that it reads."""
        request = self._read_and_send_request(machine, key, function, command_id, cause)
        receipt: Receipt[S] = self._send(request)
        return receipt

    def get(self, machine: Machine[S, Any, Any], key: str) -> S | None:
        """The instance's state with all that has been committed anywhere; None if there is none."""
        return self._getting(machine, key)[1]()

    def find(
        self,
        machine: Machine[S, Any, Any],
        *,
        where: Mapping[str, object] | None = None,
        order_by: str | None = None,
        limit: int = 100,
        after: str | None = None,
        count: bool = False,
    ) -> Page[S]:
        """A page of the instances whose indexed fields match, as fresh as `get`."""
        return self._finding(machine, where, order_by, limit, after, count)()

    def erase(self, machine: AnyMachine, key: str, *, force: bool = False, cause: str = "") -> bool:
        """Take an instance out of the log for good. False if there was none."""
        return self._in_trio(self._runtime.eraser.erase, *self._erasure(machine, key, force, cause))

    def wait(
        self,
        machine: Machine[S, Any, Any],
        key: str,
        predicate: Callable[[S], object],
        *,
        timeout: float | None = None,
    ) -> S:
        """The first durable state, from the present one on, for which `predicate` holds."""
        seconds, changed = self._prepare_wait(machine, key, timeout), threading.Event()
        deadline = time.monotonic() + seconds
        self._reads.fetch(machine.name, key)
        with self._view.watching(machine, key, changed.set) as watch:
            while (found := watch.first(predicate)) is None:
                left = deadline - time.monotonic()
                if left <= 0 or not changed.wait(min(left, threading.TIMEOUT_MAX)):
                    return self._time_out(watch, key, predicate, seconds)
                changed.clear()
        return found

    def subscribe(
        self, after: int = 0, *, machine: AnyMachine | None = None, key: str | None = None
    ) -> Iterator[Record]:
        """The durable events whose `seq` is above `after`, then new ones, until closing."""
        return _records(self._feed(after, machine, key))

    def retry(
        self, machine: AnyMachine | None = None, key: str | None = None, *, cause: str = ""
    ) -> list[PendingEffect]:
        """Run the parked and the backing-off effects now. Returns them as they were."""
        finding, resuming = self._retry_requests(machine, key, cause)
        resumed: list[PendingEffect] = []
        for request in resuming(self._call(finding)):
            resumed += self._call(request)
        return resumed

    def compact(self, *, keep_bytes: int = 0) -> int:
        """Fold all but the newest `keep_bytes` of history into a base, and delete it."""
        check_count("keep_bytes", keep_bytes)
        self._ledger.check_open()
        return self._in_trio(self._runtime.upkeep.compact, keep_bytes)

    def _in_trio(self, work: Callable[..., Awaitable[T]], *args: object) -> T:
        try:
            return trio.from_thread.run(work, *args, trio_token=self._runtime.token)
        except (trio.RunFinishedError, trio.Cancelled):
            raise EngineClosed("the engine is closed") from None

    def health(self, *, timeout: float = HEALTH_TIMEOUT) -> Health:
        """Whether it could commit now, and otherwise why not. It answers within `timeout`."""
        seconds = check_seconds("timeout", timeout)
        return await_answer(self._ask_health(), seconds)

    def _ask_health(self) -> Future[Health]:
        if self._ledger.host.threads:
            return self._runtime.probe.start(self._check)
        answer: Future[Health] = Future()  # In a simulation nothing else may touch the log.
        answer.set_result(verdict(self._ledger.freshen))
        return answer

    def _check(self) -> None:
        """Goes the way of a commit, and appends nothing."""
        self._ledger.freshen()
        if self._runtime.effects.is_closing:
            raise EngineClosed("the engine is closing")
        self._call(Request(lambda batch: True))
        if self._ledger.remote:
            cast("PostgresStore", self._ledger.store).check_writable()
        check_room(self._runtime.place, self._runtime.headroom)

    def failed(self) -> NoReturn:
        """Wait until the engine can't go on, as after a failed fsync, and raise the reason."""
        ended = threading.Event()
        with self._view.ending(ended.set):
            ended.wait()
        raise self._reason()

    def _call(self, request: Request) -> Any:
        self._ledger.check_open()
        pipeline = self._runtime.pipeline
        if not pipeline.commit_here([request]):
            done = threading.Lock()
            done.acquire()
            request.notify = done.release
            try:
                pipeline.submit([request])
                done.acquire()
            except BaseException:
                request.withdrawn = True  # Unless it is too late.
                pipeline.submit([])  # The interrupt may have come between queueing and ringing.
                raise
        return request.unwrap()


def _records(feed: Feed) -> Iterator[Record]:
    changed = threading.Event()
    while not feed.finished:
        changed.clear()
        if (record := feed.take(changed.set)) is not None:
            yield record
        else:
            with feed.waiting():
                changed.wait()
