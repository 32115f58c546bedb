"""Sees a request through for one caller: waits for it within a deadline, and explains a failure."""

import contextlib
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

import trio

from durafold import Engine, Error, PendingEffect, WaitTimeout
from durafold.cleanup import CleanupIncomplete, finish
from durafold.kits.box import vocabulary as v
from durafold.kits.box.boat.provider import ProviderError
from durafold.kits.box.commits import LEASE, scope_of
from durafold.kits.box.handlers import RETRY, pace
from durafold.kits.box.model import WAY_OUT, box, pending, with_wait
from durafold.kits.cleanup.model import Scope, cleanup

_DOING: dict[type, str] = {
    v.Search: "looking for an existing box",
    v.SendCreate: "creating the box",
    v.Rename: "renaming the box",
    v.Inspect: "waiting for the box to be ready",
    v.Resume: "resuming the box",
    v.SendStop: "stopping the box",
}

T = TypeVar("T")


class BoxError(Error):
    """A call could not finish. What it began is in the log, and the next call carries on."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message


def followed_by(error: BoxError, sentence: str) -> BoxError:
    return BoxError(error.code, f"{error.message.rstrip('.')}. {sentence}")


def passed_on(error: ProviderError) -> BoxError:
    wait = error.retry_after
    return BoxError(error.code, with_wait(error.message, wait) if wait else error.message)


class Call:
    def __init__(self, engine: Engine, owner: str, timeout: float) -> None:
        self.engine = engine
        self.owner = owner
        self.timeout = timeout
        self._deadline = trio.current_time() + timeout
        self._parked: list[str] = []

    @property
    def left(self) -> float:
        return max(0.0, self._deadline - trio.current_time())

    def lateness(self, doing: str) -> str:
        return f"the call for {self.owner!r} gave up after {self.timeout:g} s, while {doing}"

    async def open(self, command: v.Ensure | v.Stop | v.Replay) -> None:
        await self.engine.send(box, self.owner, command)
        # A wait that the provider asked for is a timer, which this does not cut short.
        if any(it.failures for it in self._effects()):
            await self.engine.retry(box, self.owner)

    async def outcome(self, goal: v.Goal, account: str) -> str:
        """The id of the box, once the request is met."""

        def ours(state: v.Box) -> v.BoxRequest | None:
            it = state.request
            return it if it and (it.goal, it.account) == (goal, account) else None

        state = await self._wait(lambda state: ours(state) is None)
        request = ours(state)
        if request is None or (request.status == "met" and state.phase != "resolved"):
            raise BoxError("superseded", f"another call has taken over the box of {self.owner!r}")
        if request.status != "met":
            raise self._failure(state, request)
        return state.box_id

    async def settle_create(self, account: str) -> v.Box:
        """The state, once this account's unresolved create, if there is one, has had its answer."""

        def settled(state: v.Box) -> bool:
            return state.create is None or state.create.account != account

        if not settled(state := self.engine.state(box, self.owner)):
            await self.open(v.Replay())
            if not settled(state := await self._wait(settled)) and state.request:
                raise self._failure(state, state.request)
        return state

    async def await_deletion(self) -> None:
        """Retry the owner's deletion now, and stay for its later attempts while time is left."""
        engine, scope = self.engine, scope_of(self.owner)

        def settled(state: Scope) -> bool:
            return not state.leftovers or any(
                it.parked or (it.retry_at or 0.0) - time.time() > self.left
                for it in engine.pending_effects(cleanup, scope)
            )

        try:
            await finish(engine, scope, timeout=self.left)
        except CleanupIncomplete as first:
            with contextlib.suppress(WaitTimeout):
                await engine.wait(cleanup, scope, settled, timeout=self.left)
            if lease := engine.state(cleanup, scope).lease(LEASE):
                reason = lease.error or first.reason
                raise CleanupIncomplete(scope, reason, lease.leftovers) from None

    def _effects(self) -> list[PendingEffect]:
        return self.engine.pending_effects(box, self.owner)

    async def _wait(self, done: Callable[[v.Box], bool]) -> v.Box:
        """Until it is done, or nothing more will happen in the time that is left."""

        def settled(state: v.Box) -> bool:
            # A refused create is left parked, where `durafold retry` finds it.
            if done(state) or not pending(state):
                return True
            if (request := state.request) and request.live and request.not_before is not None:
                return request.not_before - time.time() > self.left
            # The effects are today's, while the state may be one that has passed.
            self._parked = [it.error for it in self._effects() if it.parked]
            return bool(self._parked) and state == self.engine.state(box, self.owner)

        try:
            return await self.engine.wait(box, self.owner, settled, timeout=self.left)
        except WaitTimeout:
            return self.engine.state(box, self.owner)

    def _failure(self, state: v.Box, request: v.BoxRequest) -> BoxError:
        error = self._cause(state, request)
        if state.create is None or error.code == "key_expired":
            return error
        way = "Call again" if error.code != "provider_refused" else WAY_OUT
        return followed_by(error, f"The create may have gone through, so its key is kept. {way}")

    def _cause(self, state: v.Box, request: v.BoxRequest) -> BoxError:
        if (problem := request.problem) is not None:
            wait = (request.not_before or 0.0) - time.time()
            message = with_wait(problem.message, wait) if wait > 0 else problem.message
            return BoxError(problem.code, message)
        if self._parked:
            return BoxError("provider_unavailable", self._parked[0])
        doing = [_DOING.get(type(effect), "waiting") for effect in pending(state)]
        errors = [it.error for it in self._effects() if it.error]
        why = errors[0] if errors else "the provider is slow"
        return BoxError("box_timeout", f"{self.lateness(doing[0])}: {why}")


async def ask(what: str, question: Callable[[], Awaitable[T]], timeout: float) -> T:
    """A question that is no effect: it changes nothing, and its answer is not stored.

    It is asked on the handlers' default schedule until there is an answer.
    """
    waits, failures, why = pace(), 0, ""
    with trio.move_on_after(timeout) as scope:
        while True:
            try:
                return await question()
            except ProviderError as error:
                why = f": {error.message}"
                if error.code == "desktop_pending" and not error.retry_after:
                    await trio.sleep(next(waits))
                    continue
                failures += 1
                backoff = RETRY.backoff(failures)
                is_final = error.verdict == "refused" and not error.retry_after
                is_too_long = trio.current_time() + error.retry_after > scope.deadline
                if backoff is None or is_final or is_too_long:
                    raise passed_on(error) from None
                await trio.sleep(max(backoff, error.retry_after))
    raise BoxError("box_timeout", f"ran out of time waiting for {what}{why}")
