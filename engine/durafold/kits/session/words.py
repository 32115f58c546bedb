"""Words for the session machine."""

from collections.abc import Iterable

from durafold import Reaction
from durafold.kits.session.model import SessionState
from durafold.words.base import Words


class SessionWords(Words):
    def stage(self, state: SessionState) -> str:
        return state.run.phase if state.run else "idle"

    def in_use(self, state: SessionState) -> str | None:
        return None if state.holder is None else "it is open: close it"

    def reactions(self) -> Iterable[Reaction]:
        from durafold.kits.session.reactions import REACTIONS

        return REACTIONS
