"""What a session is doing, from its own state and that of its lease."""

from typing import Literal

import msgspec

from durafold.kits.cleanup.model import Resource, Scope
from durafold.kits.session.model import DOCUMENTS, Health, Lineage, SessionState


class Status(msgspec.Struct, frozen=True):
    """The fields after the first two are None or empty when there is no run."""

    open: bool = False
    cleanup_pending: bool = False
    run_id: str | None = None
    target: str | None = None
    health: Health | None = None
    """As last seen."""
    lineage: Lineage | Literal["not_observed"] | None = None
    documents: tuple[str, ...] = ()
    """Their paths."""
    leftovers: tuple[Resource, ...] = ()
    cleanup_error: str | None = None


def status_of(state: SessionState, scope: Scope, holder_is_gone: bool) -> Status:
    if (run := state.run) is None:
        return Status()
    lease, live = scope.lease(run.id), run.live and not holder_is_gone
    owed = None if live else lease
    if not (live or owed):
        return Status()
    return Status(
        open=live and run.phase == "open",
        cleanup_pending=owed is not None,
        run_id=run.id,
        target=run.target,
        health=run.health,
        lineage=run.lineage or "not_observed",
        documents=tuple(
            it.name for it in (lease.resources if lease else ()) if it.kind == DOCUMENTS
        ),
        leftovers=owed.leftovers if owed else (),
        cleanup_error=(owed.error or None) if owed else None,
    )
