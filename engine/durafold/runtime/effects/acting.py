"""Tells a command that a handler sends from one that anybody else does."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

from durafold.runtime.effects.claims import Held

if TYPE_CHECKING:
    from durafold.runtime.telemetry.carrying import Carrier

OnWait = Callable[[tuple[str, str] | None, int], None]
"""From any thread: 1 when a wait begins and -1 when it ends. None is for many instances."""


class Acting:
    """One call of a handler."""

    __slots__ = ("carrier", "cause", "claim", "host", "ledger", "on_wait")

    def __init__(
        self,
        ledger: object,
        idempotency_key: str,
        claim: Held | None,
        on_wait: OnWait,
        carrier: "Carrier | None",
    ) -> None:
        self.ledger: object | None = ledger
        """None once the call has ended: a task that it left behind acts for itself."""
        self.host = getattr(ledger, "host", None)
        self.cause = f"during:{idempotency_key}"
        self.claim = claim
        """What it commits is refused once this is lost. None where nothing is fenced."""
        self.on_wait = on_wait
        self.carrier = carrier
        """Of its trace, if it has one."""


ACTING: ContextVar[Acting | None] = ContextVar("durafold_acting", default=None)

CHOOSING: ContextVar[bool] = ContextVar("durafold.choosing", default=False)
"""Whether this is within a reaction, or the function of `read_and_send`."""


@contextmanager
def waiting(view: object, name: tuple[str, str] | None) -> Iterator[None]:
    """Around a wait on the engine that has that view, in case one of its handlers is the caller."""
    acting = ACTING.get()
    if acting is None or getattr(acting.ledger, "view", None) is not view:
        yield
        return
    acting.on_wait(name, 1)
    try:
        yield
    finally:
        acting.on_wait(name, -1)
