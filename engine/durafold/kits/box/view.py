"""What is shown of an owner. It never has the key, the body or the account."""

from collections.abc import Iterable, Mapping
from typing import Literal

import msgspec

from durafold import PendingEffect
from durafold.kits.box.commits import scope_of
from durafold.kits.box.model import box
from durafold.kits.box.vocabulary import Box
from durafold.kits.cleanup.model import cleanup


class BoxRecord(msgspec.Struct, frozen=True):
    """What the log knows. The provider is not asked, so a resolved box may be stopped or gone."""

    owner: str
    box_id: str | None
    resolved: bool
    state: Literal["absent", "creating", "naming", "resolved", "deleting"]
    problem: str | None = None
    """Why the latest request or deletion failed, or is being held up."""


def record_of(owner: str, state: Box, problem: str | None = None) -> BoxRecord:
    failure = state.request and state.request.problem
    if not problem and failure and failure.code != "superseded":
        problem = failure.message
    return BoxRecord(owner, state.box_id or None, state.phase == "resolved", state.phase, problem)


def records(states: Mapping[str, Box], effects: Iterable[PendingEffect]) -> list[BoxRecord]:
    """Of the owners that have a box, or may have one, by name."""
    errors = {(it.machine, it.key): it.error for it in effects if it.error}

    def error(owner: str) -> str | None:
        return errors.get((box.name, owner)) or errors.get((cleanup.name, scope_of(owner)))

    owners = sorted(owner for owner, state in states.items() if state.phase != "absent")
    return [record_of(owner, states[owner], error(owner)) for owner in owners]
