"""Sees a request through for one caller: waits for it within a deadline, and explains a failure."""

import contextlib
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

import trio

from durafold import Engine, Error, PendingEffect, WaitTimeout
from durafold.machines.box import vocabulary as v
from durafold.machines.box.commits import LEASE, scope_of
from durafold.machines.box.effects import RETRY
from durafold.machines.box.model import WAY_OUT, box, pending, with_wait
from durafold.machines.box.polling import Polling
from durafold.machines.cleanup.model import Scope, cleanup
from durafold.machines.cleanup.releasing import CleanupIncomplete, finish
from durafold.system.boat.provider import ProviderError

T = TypeVar("T")

_DOING: dict[type, str] = {
    v.Search: "looking for an existing box",
    v.SendCreate: "creating the box",
    v.Rename: "renaming the box",
    v.Inspect: "waiting for the box to be ready",
    v.Resume: "resuming the box",
    v.SendStop: "stopping the box",
}

_UNSERVED = "the provider is slow, or no running process has this account's handlers"


class BoxError(Error):
    """A call could not finish. What it began is in the log, and the next call carries on."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message

    def add(self, sentence: str) -> "BoxError":
        return BoxError(self.code, f"{self.message.rstrip('.')}. {sentence}")


def passed_on(error: ProviderError) -> BoxError:
    wait = error.retry_after
    return BoxError(error.code, with_wait(error.message, wait) if wait else error.message)


async def ask(what: str, question: Callable[[], Awaitable[T | None]], timeout: float) -> T:
    """Ask, on the handlers' default schedule, until there is an answer. None means "not yet".

    This is for questions that change nothing and whose answers are not to be stored, which is why
    they are no effects.
    """
    polling, failures, why = Polling(), 0, ""
    with trio.move_on_after(timeout) as scope:
        while True:
            try:
                if (answer := await question()) is not None:
                    return answer
            except ProviderError as error:
                failures, why = failures + 1, f": {error.message}"
                backoff = RETRY.backoff(failures)
                if backoff is None or (error.verdict == "refused" and not error.retry_after):
                    raise passed_on(error) from None
                if trio.current_time() + error.retry_after > scope.deadline:
                    raise passed_on(error) from None
                await trio.sleep(max(backoff, error.retry_after))
            else:
                why = ": it is still being prepared"
                await polling.again()
    raise BoxError("box_timeout", f"ran out of time waiting for {what}{why}")


class Call:
    def __init__(self, engine: Engine, owner: str, timeout: float) -> None:
        self.engine = engine
        self.owner = owner
        self.timeout = timeout
        self._deadline = trio.current_time() + timeout

    @property
    def left(self) -> float:
        return max(0.0, self._deadline - trio.current_time())

    async def open(self, command: v.Ensure | v.Stop) -> None:
        await self.engine.send(box, self.owner, command)
        # A wait that the provider asked for is a timer, which this does not cut short.
        if any(it.failures for it in self._effects()):
            await self.engine.retry(box, self.owner)

    async def outcome(self, goal: v.Goal, account: str) -> str:
        """The id of the box, once the request is met."""
        parked: list[str] = []

        def ours(state: v.Box) -> v.Request | None:
            it = state.request
            return it if it and (it.goal, it.account) == (goal, account) else None

        def settled(state: v.Box) -> bool:
            # A refused create is left parked, where `durafold retry` finds it.
            if (request := ours(state)) is None or not pending(state):
                return True
            if request.live and request.not_before is not None:
                return request.not_before - time.time() > self.left
            # The effects are today's, while the state may be one that has passed.
            parked[:] = [it.error for it in self._effects() if it.parked]
            return bool(parked) and state == self.engine.state(box, self.owner)

        try:
            state = await self.engine.wait(box, self.owner, settled, timeout=self.left)
        except WaitTimeout:
            state = self.engine.state(box, self.owner)
        request = ours(state)
        if request is None or (request.status == "met" and state.phase != "resolved"):
            raise BoxError("superseded", f"another call has taken over the box of {self.owner!r}")
        if request.status == "met":
            return state.box_id
        error = self._failure(state, request, parked)
        if state.create and error.code != "key_expired":
            way = "Call again" if error.code != "provider_refused" else WAY_OUT
            error = error.add(f"The create may have gone through, so its key is kept. {way}")
        raise error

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

    def _failure(self, state: v.Box, request: v.Request, parked: list[str]) -> BoxError:
        if (problem := request.problem) is not None:
            wait = (request.not_before or 0.0) - time.time()
            message = with_wait(problem.message, wait) if wait > 0 else problem.message
            return BoxError(problem.code, message)
        if parked:
            return BoxError("provider_unavailable", parked[0])
        doing = [_DOING.get(type(effect), "waiting") for effect in pending(state)]
        errors = [it.error for it in self._effects() if it.error]
        late = f"the call for {self.owner!r} gave up after {self.timeout:g} s, while {doing[0]}"
        why = errors[0] if errors else _UNSERVED
        return BoxError("box_timeout", f"{late}: {why}")
