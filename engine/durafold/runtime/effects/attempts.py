"""One attempt at an effect: call the handler, then commit its result or its failure."""

import contextlib
import contextvars
import functools
import logging
import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

import trio

from durafold.core.annotations import kind_of
from durafold.core.errors import (
    AttemptFailed,
    ClaimLost,
    Error,
    LimitExceeded,
    LockTimeout,
    MachineFault,
    OutcomeUnknown,
    StorageError,
    UnstorableEvent,
    UsageError,
)
from durafold.core.handlers import Handler, Retry
from durafold.core.identity import copy_of
from durafold.core.machine import AnyMachine
from durafold.core.messages import Send
from durafold.core.values import Attempt, Command, Effect, Timer
from durafold.log.instances import Owed
from durafold.runtime.commit.batch import Batch, Name
from durafold.runtime.commit.ledger import Ledger
from durafold.runtime.commit.pipeline import Pipeline
from durafold.runtime.commit.request import Request
from durafold.runtime.effects.acting import ACTING, Acting, OnWait
from durafold.runtime.effects.claims import Held
from durafold.runtime.effects.complaints import Complaints
from durafold.runtime.effects.failures import Failure, reports
from durafold.runtime.effects.handlers import (
    Interrupted,
    Outside,
    Spawn,
    Style,
    describe_failure,
    is_due_to_exit,
    style_of,
)
from durafold.runtime.effects.threads import Around
from durafold.runtime.front_ends.arguments import check_sends
from durafold.runtime.telemetry.carrying import Carrier, handing_on
from durafold.runtime.telemetry.fields import About, about
from durafold.runtime.telemetry.finding import find_telemetry

log = logging.getLogger("durafold")

Judge = Callable[[Exception, str], Awaitable[Failure]]
"""Takes an error, and what may be stored of it."""

_STOP_SECONDS = 1.0
"""The least that closing waits for a handler in a thread or an asyncio task that it has told to
stop."""

_UNBOUNDED = contextlib.nullcontext()
_STORAGE_RETRY = Retry(delay=0.05, max_delay=2.0)


class _Unstorable(AttemptFailed):
    """A handler's result can never be committed. Its cause says why."""


class _Unrecorded(Exception):
    """The log would not take a commit before the engine had to close."""


def _printable(text: str) -> str:
    return text if text.isprintable() else ascii(text)


def _about(effect: Effect, attempt: Attempt) -> About:
    return about(attempt.machine, attempt.key, effect.__stored_name__, attempt.number)


def parking_message(name: Name, effect: Effect, reason: str) -> tuple[str, *tuple[object, ...]]:
    return (
        "%s for %s %r is parked, and runs again only after `durafold retry` or engine.retry(): %s",
        effect.__stored_name__,
        *name,
        _printable(reason),
    )


class Attempts:
    def __init__(
        self,
        ledger: Ledger,
        pipeline: Pipeline,
        handlers: Mapping[type[Effect], list[Handler]],
        front_end: Style,
        spawners: Mapping[Style, Spawn],
        close_timeout: float,
    ) -> None:
        self.handlers = handlers
        self.telemetry = find_telemetry() if ledger.host.threads else None
        """A simulation has none: it must run alike each time, and in one thread."""
        self.engines: dict[Style, object] = {}
        """What a handler of each style gets as its third argument."""
        self.threads: int | None = None
        self.around: Around | None = None
        """The engine's options for plain handlers."""
        self.recording: set[str] = set()
        """The idempotency keys of the attempts whose handler has ended."""
        self._close_timeout = close_timeout
        self._closed_at = math.inf
        self._closing = trio.Event()
        self._ledger = ledger
        self._pipeline = pipeline
        self._styles = {
            id(it): style_of(it, front_end) for some in handlers.values() for it in some
        }
        self._spawners = spawners
        self._complaints = {id(it): Complaints(it) for some in handlers.values() for it in some}
        self._complaints[id(None)] = Complaints(None)

    def is_threaded(self, handler: Handler) -> bool:
        return self._styles[id(handler)] == "blocking"

    def close(self) -> float:
        """Returns until when the handlers that are running may go on."""
        self._closed_at = min(self._closed_at, trio.current_time() + self._close_timeout)
        self._closing.set()
        return self._closed_at

    def carrier(self, name: Name, idempotency_key: str, owed: Owed) -> Carrier | None:
        """Begins an attempt's span, in the attempt's own task."""
        if self.telemetry is None or not self.telemetry.is_on():
            return Carrier(handing_on(owed.traced)) if owed.traced else None
        carrier = self.telemetry.attempt(name, idempotency_key, owed)
        carrier.enter()
        return carrier

    async def run(
        self,
        machine: AnyMachine,
        effect: Effect,
        handler: Handler | None,
        attempt: Attempt,
        judge: Judge,
        scope: trio.CancelScope,
        claim: Held | None,
        on_wait: OnWait,
        owed: Owed,
    ) -> bool:
        """True if it has succeeded. Returns only when the handler has ended, even after a timeout
        or `scope`'s cancelling."""
        has_succeeded = False
        outside: list[Outside] = []
        id, carrier = attempt.idempotency_key, None
        if self.telemetry or owed.traced:
            carrier = self.carrier((machine.name, attempt.key), id, owed)
        acting = Acting(self._ledger, id, claim if self._ledger.remote else None, on_wait, carrier)
        try:
            with scope:
                has_succeeded = await self._run(
                    machine, effect, handler, attempt, judge, acting, outside
                )
        finally:
            self.recording.discard(id)
            if carrier:
                carrier.end(has_succeeded)
            if outside and not outside[0].ended.is_set():
                attempt.cancelled = True
                outside[0].cancel()
                try:
                    await outside[0].ended.wait()
                except trio.Cancelled:
                    deadline = max(self.close(), trio.current_time() + _STOP_SECONDS)
                    with trio.CancelScope(deadline=deadline, shield=True):
                        await outside[0].ended.wait()
                    raise
            acting.ledger = None
        return has_succeeded

    async def reconcile(self, machine: AnyMachine, key: str) -> None:
        with contextlib.suppress(_Unrecorded):
            serves = machine.name in self._ledger.claims.served or not machine.effects
            await self._commit(None, Batch.reconcile, machine, key, serves)

    async def park(
        self, name: Name, effect: Effect, idempotency_key: str, reason: str, claim: Held | None
    ) -> bool:
        """Without an attempt. False if the engine has ended, or the shard is another's."""
        with contextlib.suppress(Error, _Unrecorded):
            fence = claim if self._ledger.remote else None
            if await self._commit(fence, Batch.park, name, idempotency_key, reason):
                log.error(
                    *parking_message(name, effect, reason),
                    extra=about(*name, effect.__stored_name__),
                )
            return True
        return False

    async def _run(
        self,
        machine: AnyMachine,
        effect: Effect,
        handler: Handler | None,
        attempt: Attempt,
        judge: Judge,
        acting: Acting,
        outside: list[Outside],
    ) -> bool:
        name, key = (machine.name, attempt.key), attempt.idempotency_key
        try:
            if handler is None:
                assert isinstance(effect, Timer)
                result, timer_at = effect.command, effect.at
            else:
                result, timer_at = await self._call(handler, effect, attempt, acting, outside), None
            self.recording.add(key)
            if await self._deliver(machine, handler, attempt, acting, result, timer_at):
                return True
            what = type(result).__name__ if isinstance(result, Command) else "a list"
            raise AttemptFailed(
                f"its result ({'None' if result is None else what}) left the effect pending"
            )
        except _Unrecorded:
            return False
        except Exception as error:
            if outside and handler and handler.on_give_up:
                await outside[0].ended.wait()  # Or what undoes the work could overtake it.
            if self._ledger.view.ended is not None or (acting.claim and not acting.claim.valid()):
                return False
            if isinstance(error, Interrupted) and self._closed_at < math.inf:
                return False  # The program is shutting down, and has cancelled all of its tasks.
            if is_due_to_exit(error):
                log.warning(
                    "Python is exiting, so %s for %s %r is left for another process",
                    effect.__stored_name__,
                    *name,
                    extra=_about(effect, attempt),
                )
                await self._closing.wait()  # Here it would only fail again.
                return False
            self.recording.add(key)
            deliberate = error if isinstance(error, AttemptFailed) else None
            shown = error.__cause__ if isinstance(error, _Unstorable) else error
            text = describe_failure(error, handler and handler.function)
            if acting.carrier:
                acting.carrier.fail(type(shown).__name__)
            failure = await judge(error, text)
            self._complaints[id(handler)].failure(
                "attempt %d at %s for %s %r failed: %s",
                attempt.number,
                effect.__stored_name__,
                *name,
                _printable(text),
                about=_about(effect, attempt),
                error=None if shown is deliberate else shown,
            )
        # The engine has ended or is closing, or the shard is another's.
        with contextlib.suppress(Error, _Unrecorded):
            if await self._fail(machine, effect, handler, attempt, acting, failure):
                self._complaints[id(handler)].parking(
                    *parking_message(name, effect, text), about=_about(effect, attempt)
                )
        return False

    async def _deliver(
        self,
        machine: AnyMachine,
        handler: Handler | None,
        attempt: Attempt,
        acting: Acting,
        result: object,
        timer_at: float | None,
    ) -> bool:
        """True if the effect is pending no more."""
        name, key = (machine.name, attempt.key), attempt.idempotency_key
        try:
            sends = self._as_sends(machine, attempt.key, result)
            return bool(
                await self._commit(
                    acting.claim, Batch.deliver, name, key, sends, timer_at, carrier=acting.carrier
                )
            )
        except (UnstorableEvent, LimitExceeded, UsageError, MachineFault) as error:
            # The work is done, and doing it again would end the same way. But a timer or a watcher
            # costs nothing to repeat, and may find the machine in a state that it can handle.
            if handler is None or (handler.interruptible and isinstance(error, MachineFault)):
                raise
            culprit = machine.decide if isinstance(error, MachineFault) else handler.function
            reason = describe_failure(error, culprit)
            raise _Unstorable(f"its result can't be stored: {reason}", park=True) from error

    async def _fail(
        self,
        machine: AnyMachine,
        effect: Effect,
        handler: Handler | None,
        attempt: Attempt,
        acting: Acting,
        failure: Failure,
    ) -> bool:
        """True if that has parked the effect."""
        name, key = (machine.name, attempt.key), attempt.idempotency_key
        failing = (Batch.fail, name, key, failure.text, failure.retry, failure.retry_after)
        sends: dict[str, Sequence[Send]] = {}
        complain = functools.partial(
            self._complaints[id(handler)].hook, about=_about(effect, attempt)
        )
        for hook in failure.hooks(handler, effect):
            try:
                command = hook.function(*hook.arguments)
                sends[hook.name] = self._as_sends(machine, attempt.key, command)
            except Exception as error:
                complain("%s of %s failed", hook.name, effect.__stored_name__, error=error)
        for report in reports(sends):
            try:
                return bool(
                    await self._commit(acting.claim, *failing, *report, carrier=acting.carrier)
                )
            except (ClaimLost, _Unrecorded):
                raise
            except Exception as error:
                if self._ledger.view.ended is None:
                    complain(
                        "%s of %s failed", " or ".join(sends), effect.__stored_name__, error=error
                    )
        return bool(await self._commit(acting.claim, *failing))

    async def _call(
        self,
        handler: Handler,
        effect: Effect,
        attempt: Attempt,
        acting: Acting,
        outside: list[Outside],
    ) -> Any:
        style = self._styles[id(handler)]
        extra = (self.engines[style],) if handler._takes_engine else ()

        def act() -> Any:
            ACTING.set(acting)
            if acting.carrier:
                acting.carrier.enter()
            if self.around is None or style != "blocking":
                return handler.function(copy_of(effect), attempt, *extra)
            with self.around(attempt):
                return handler.function(copy_of(effect), attempt, *extra)

        # A task has a context of its own, but a thread goes on to other work.
        call: Callable[[], Any] = act
        if style == "blocking":
            call = functools.partial(contextvars.Context().run, act)

        host, timeout = self._ledger.host, handler.timeout
        try:
            with host.move_on_at(host.monotonic() + timeout) if timeout else _UNBOUNDED:
                if style == "trio":
                    return await call()
                if not self._ledger.host.threads:
                    return call()
                outside.append(Outside(self._spawners[style], call))
                return await outside[0].result()
        except trio.Cancelled:
            attempt.cancelled = True
            raise
        except BaseExceptionGroup as group:
            if (cancellations := group.subgroup(trio.Cancelled)) is None:
                raise
            attempt.cancelled = True
            raise cancellations from None  # Its other tasks' errors no longer matter.
        attempt.cancelled = True
        for running in outside:
            running.cancel()
            running.cancel = lambda: None
        raise AttemptFailed(f"timed out after {handler.timeout:g} s")

    def _as_sends(self, machine: AnyMachine, key: str, result: object) -> list[Send]:
        if isinstance(result, Command):
            return check_sends(self._ledger.view.fold, [Send(machine, key, result)])
        if not isinstance(result, (list, tuple, type(None))):
            problem = f"the handler returned {kind_of(result)}, not a command"
            raise AttemptFailed(problem, park=True)
        for item in result or ():
            if not isinstance(item, Send):
                raise AttemptFailed(
                    f"the handler returned a list with {kind_of(item)} in it: return one command, "
                    "or a list of Send(machine, key, command)",
                    park=True,
                )
        return check_sends(self._ledger.view.fold, result or ())

    async def _commit(
        self,
        claim: Held | None,
        work: Callable[..., Any],
        *args: object,
        carrier: Carrier | None = None,
    ) -> Any:
        """A full disk or a stuck neighbour is no reason to do the effect's work again."""
        if carrier:
            work, args = carrier.commit, (work, *args)
        failures = 0
        while True:
            try:
                return await self._pipeline.call(Request(work, args, claim))
            except (StorageError, LockTimeout, OutcomeUnknown) as error:
                if self._ledger.view.ended is not None:
                    raise
                if trio.current_time() >= self._closed_at:
                    log.warning("the engine closes, and an effect will be run again: %s", error)
                    raise _Unrecorded from error
                if not failures:
                    log.warning("the result of an effect is waiting to be recorded: %s", error)
            failures += 1
            await trio.sleep(_STORAGE_RETRY.backoff(failures) or 0)
