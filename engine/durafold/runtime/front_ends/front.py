"""What the three front ends share: the methods that are never awaited, and making requests."""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import trio

from durafold.core.errors import Error, Stranded, Unreachable, UsageError, WaitTimeout
from durafold.core.machine import AnyMachine, Machine
from durafold.core.messages import PendingEffect, Send
from durafold.core.queries import Page, query_of
from durafold.core.reactions import Answer, Reader
from durafold.core.values import Command, State
from durafold.log.instances import Instance, describe
from durafold.log.table.cache import Cache
from durafold.runtime.commit.batch import Batch, Name
from durafold.runtime.commit.meter import BOUNDS, CommitStats
from durafold.runtime.commit.reading import read_and_send
from durafold.runtime.commit.request import Request
from durafold.runtime.effects.acting import ACTING
from durafold.runtime.effects.claims import Held
from durafold.runtime.effects.hold_ups import complaint, holder_of
from durafold.runtime.feed import Feed, RemoteFeed
from durafold.runtime.front_ends.arguments import (
    check_count,
    check_name,
    check_seconds,
    check_send,
    check_sends,
)
from durafold.runtime.front_ends.wiring import Runtime
from durafold.runtime.view import Watch

S = TypeVar("S", bound=State)
T = TypeVar("T")

_RESUMED_AT_ONCE = 1000
"""They fit in one commit with the longest key and cause, and other senders get a turn between."""


def _on_an_event_loop() -> bool:
    asyncio = sys.modules.get("asyncio")
    return trio.lowlevel.in_trio_run() or bool(asyncio and asyncio._get_running_loop())


class Front:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._ledger = runtime.ledger
        self._view = runtime.ledger.view
        self._reads = runtime.reads

    def state(self, machine: Machine[S, Any, Any], key: str) -> S:
        """The instance's durable state; the initial one for a key that has no events."""
        key = check_name("a key", key)
        self._view.fold.table(machine)
        self._refresh()
        return self._look(machine.name, key, lambda cache, _: cache.state(machine, key))

    def version(self, machine: AnyMachine, key: str) -> int:
        """How many events the instance has had. Read it before `state`, for `expected_version`."""
        key = check_name("a key", key)
        self._view.fold.table(machine)
        self._refresh()
        return self._look(machine.name, key, lambda _, it: it.version if it else 0)

    def states(self, machine: Machine[S, Any, Any]) -> dict[str, S]:
        """By key, the state of every instance that has events and that this code can read."""
        self._view.fold.table(machine)
        self._refresh()
        return self._listed(self._reads.states(machine))

    def _look(
        self,
        machine: str,
        key: str,
        look: Callable[[Cache, Instance | None], T],
        fresh: bool = False,
    ) -> T:
        """Unless it must be `fresh`, the last that is known will do while the server is away."""

        def read(cache: Cache) -> T:
            try:
                if cache.has_table:
                    cache.fetch([(machine, key)])
            except Unreachable:
                if fresh or not cache.has((machine, key)):
                    raise
            with cache.lock:
                return look(cache, cache.get(machine, key))

        return self._reads.call(read)

    def stranded(self, machine: AnyMachine | None = None) -> list[Stranded]:
        """Why, for each instance that this code can't read or that the leading code can't serve."""
        name, _ = self._filter(machine, None)
        self._refresh()

        def read(cache: Cache) -> list[Stranded]:
            for it in list(cache.shelves) if name is None else [name]:
                self._reads.swept(cache, it)
            return list(cache.stranded(name))

        return self._listed(self._reads.call(read))

    def pending_effects(
        self, machine: AnyMachine | None = None, key: str | None = None
    ) -> list[PendingEffect]:
        """Of the loaded machines, or of one machine or key; timers and parked effects included.

        `wait` calls its predicate after each failed attempt too, so the predicate may look here.
        """
        name, key = self._filter(machine, key)
        self._refresh()
        if key is None:
            return self._listed(self._reads.call(lambda cache: cache.pending_effects(name)))
        return [
            describe(its, key, *item)
            for its in (list(self._view.fold.tables) if name is None else [name])
            for item in self._look(its, key, lambda _, it: list(((it and it.owed) or {}).items()))
        ]

    @property
    def seq(self) -> int:
        """Of the newest durable event: `subscribe(engine.seq)` gives only what comes next."""
        self._refresh()
        return self._view.fold.seq

    @property
    def log_id(self) -> str:
        """A UUID that the log got when it was created. A copy of the log has the same one."""
        return self._ledger.store.identity()

    def commit_stats(self) -> CommitStats:
        """How many commits this engine has made, and how long the store took for them."""
        meter = self._ledger.meter
        with self._view.lock:
            return CommitStats(meter.commits, meter.seconds, BOUNDS, tuple(meter.buckets))

    def _reason(self) -> Error:
        assert self._view.ended is not None
        return self._view.ended

    def _may_lag(self) -> bool:
        """An event loop can't wait for a server, so it gets what notifications have brought."""
        return self._ledger.remote and _on_an_event_loop()

    def _refresh(self) -> None:
        if self._may_lag():
            self._ledger.check_open()
        else:
            self._ledger.refresh()

    def _listed(self, found: T) -> T:
        """A list comes from the server, and the caller's next read must not be older than that."""
        if self._may_lag():
            self._ledger.refresh()
        return found

    def _getting(
        self, machine: Machine[S, Any, Any], key: str
    ) -> tuple[bool, Callable[[], S | None]]:
        """Whether it can be done on an event loop, and the work."""
        self._view.fold.table(machine)
        key, ledger = check_name("a key", key), self._ledger

        def get() -> S | None:
            ledger.freshen()
            return self._look(
                machine.name,
                key,
                lambda cache, it: cache.state(machine, key) if it and it.version else None,
                fresh=True,
            )

        is_quick = ledger.sound and not ledger.remote and self._is_at_hand(machine, key)
        return is_quick, get

    def _is_at_hand(self, machine: AnyMachine, key: str) -> bool:
        """A row of a folder's table takes less time than a hop to a thread. A refold may not."""
        cache = self._view.fold
        is_near = cache.shelves[machine.name].is_swept and not self._ledger.remote
        return cache.has((machine.name, key)) or is_near

    def _finding(
        self,
        machine: Machine[S, Any, Any],
        where: Mapping[str, object] | None,
        order_by: str | None,
        limit: int,
        after: str | None,
        count: bool,
    ) -> Callable[[], Page[S]]:
        self._view.fold.table(machine)
        query, may_lag = query_of(machine, where, order_by, limit, after, count), self._may_lag()

        def find() -> Page[S]:
            self._ledger.freshen()
            page = self._reads.find(machine, query)
            if may_lag:  # As in `_listed`.
                self._ledger.refresh()
            return page

        return find

    def _erasure(
        self, machine: AnyMachine, key: str, force: bool, cause: str
    ) -> tuple[Name, bool, str, Held | None]:
        self._view.fold.table(machine)
        self._ledger.check_open()
        claim = self._claim() if self._ledger.remote else None
        return (machine.name, check_name("a key", key)), bool(force), self._cause(cause), claim

    def _send_request(
        self,
        machine: AnyMachine,
        key: str,
        command: Command,
        command_id: str | None,
        expected_version: int | None,
        cause: str,
    ) -> Request:
        send = check_send(self._view.fold, machine, key, command, expected_version)
        claim = self._claim() if self._ledger.remote else None
        if command_id is None:
            return Request(Batch.decide, (send, self._cause(cause)), claim, (send,))
        command_id = check_name("a command_id", command_id)
        args = (send, self._cause(cause), command_id)
        return Request(Batch.send_once, args, claim, (send,), command_id)

    def _send_all_request(
        self, sends: Iterable[Send], command_id: str | None, cause: str
    ) -> Request:
        sends = check_sends(self._view.fold, sends)
        command_id = "" if command_id is None else check_name("a command_id", command_id)
        claim = self._claim() if self._ledger.remote else None
        return Request(
            Batch.send, (sends, command_id, self._cause(cause)), claim, sends, command_id
        )

    def _read_and_send_request(
        self,
        machine: AnyMachine,
        key: str,
        function: Callable[[Reader], Answer],
        command_id: str | None,
        cause: str,
    ) -> Request:
        self._view.fold.table(machine)
        if not callable(function) or inspect.iscoroutinefunction(function):
            raise UsageError("read_and_send takes a plain function of a Reader")
        command_id = "" if command_id is None else check_name("a command_id", command_id)
        own = Send(machine, check_name("a key", key), Command())
        args = (machine, own.key, function, command_id, self._cause(cause))
        claim = self._claim() if self._ledger.remote else None
        return Request(read_and_send, args, claim, (own,), command_id)

    def _retry_requests(
        self, machine: AnyMachine | None, key: str | None, cause: str
    ) -> tuple[Request, Callable[[list[tuple[Name, str]]], Iterator[Request]]]:
        """One request that finds the effects, and what makes those that resume them."""
        cause = self._cause(cause)

        def resuming(halted: list[tuple[Name, str]]) -> Iterator[Request]:
            for start in range(0, len(halted), _RESUMED_AT_ONCE):
                yield Request(Batch.resume, (halted[start : start + _RESUMED_AT_ONCE], cause))

        return Request(Batch.halted, self._filter(machine, key)), resuming

    def _cause(self, given: str) -> str:
        if given != "":
            return check_name("a cause", given)
        acting = ACTING.get()
        return acting.cause if acting and acting.ledger is self._ledger else self._ledger.caller

    def _claim(self) -> Held | None:
        acting = ACTING.get()
        return acting.claim if acting and acting.ledger is self._ledger else None

    def _feed(self, after: int, machine: AnyMachine | None, key: str | None) -> Feed:
        check_count("after", after)
        self._refresh()
        kind = RemoteFeed if self._ledger.remote else Feed
        return kind(self._ledger, after, *self._filter(machine, key))

    def _filter(self, machine: AnyMachine | None, key: str | None) -> tuple[str | None, str | None]:
        if machine is not None:
            self._view.fold.table(machine)
        return machine.name if machine else None, None if key is None else check_name("a key", key)

    def _prepare_wait(self, machine: AnyMachine, key: str, timeout: float | None) -> float:
        """The timeout in seconds."""
        self._filter(machine, check_name("a key", key))
        if self._ledger.remote:
            self._ledger.check_open()  # The watch asks the poller to look.
        else:
            self._ledger.refresh()
        return float("inf") if timeout is None else check_seconds("timeout", timeout)

    def _time_out(
        self, watch: Watch[S], key: str, predicate: Callable[[S], object], timeout: float
    ) -> S:
        if (found := watch.last_look(predicate)) is None:
            raise self._wait_timeout(watch.machine, key, timeout) from None
        return found

    def _wait_timeout(self, machine: AnyMachine, key: str, timeout: float) -> WaitTimeout:
        message = f"{machine.name} {key!r} did not reach the awaited state within {timeout:g} s"
        with self._view.lock:
            instance = self._view.fold.table(machine).instances.get(key)
            if instance and instance.extra and (why := instance.extra.stranded):
                return WaitTimeout(
                    f"{message}; {Stranded(machine.name, key, why.reason, why.problem)}"
                )
            if (
                instance
                and machine.name in self._ledger.ranks.behind
                and instance.revision > self._ledger.ranks.numbers[machine.name]
            ):
                message += "; newer code has taken it, and only that may run its effects"
            for owed in (instance.owed or {}).values() if instance else ():
                if owed.parked and not owed.failures:
                    message += f"; {owed.effect} is parked: {owed.error}"
                    break
                if owed.failures:
                    verb = "is parked after" if owed.parked else "has had"
                    message += f"; {owed.effect} {verb} {owed.failures} failure(s): {owed.error}"
                    break
                if machine.name not in self._ledger.claims.served:
                    message += (
                        f"; {owed.effect} is pending, and this engine was opened without "
                        f"{machine.name}'s handlers"
                    )
                    break
        for reason in self._runtime.effects.stuck(machine):
            message += f"; {reason}"
        if holder := holder_of(self._runtime.lookout.holders, machine.name, key):
            message += f"; {complaint(holder)}"
        if outage := self._ledger.outage:
            message += f"; {outage}"
        return WaitTimeout(message)
