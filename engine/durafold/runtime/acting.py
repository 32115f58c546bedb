"""Tells a command that a handler sends from one that anybody else does."""

from contextvars import ContextVar

from durafold.runtime.claims import Held


class Acting:
    """One call of a handler."""

    __slots__ = ("cause", "claim", "ledger")

    def __init__(self, ledger: object, idempotency_key: str, claim: Held | None) -> None:
        self.ledger: object | None = ledger
        """None once the call has ended: a task that it left behind acts for itself."""
        self.cause = f"during:{idempotency_key}"
        self.claim = claim
        """What it commits is refused once this is lost. None where nothing is fenced."""


ACTING: ContextVar[Acting | None] = ContextVar("durafold_acting", default=None)

CHOOSING: ContextVar[bool] = ContextVar("durafold.choosing", default=False)
"""Whether this is within a reaction, or the function of `read_and_send`."""
