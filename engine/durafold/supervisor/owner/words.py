"""Words for the owner machine."""

from collections.abc import Iterator, Mapping
from typing import ClassVar

import msgspec

from durafold import Reaction
from durafold.supervisor.owner.model import Owner
from durafold.supervisor.process.model import process
from durafold.words.base import Case, Phrase, Subject, Words, hold_up

CRASH = "OwnerLost"
"""The event which says that an owner ended without a word."""


class OwnerWords(Words):
    needs_owner = True
    events: ClassVar[Mapping[str, Phrase]] = {
        "OwnerStarted": "pid {pid} became the owner, with epoch {epoch}",
        "OwnerLost": "the owner, pid {pid}, had crashed or been killed",
        "ReplacementPrepared": "pid {replacement[pid]} prepared to replace the owner",
        "ReplacementCommitted": "pid {pid} was to take over, since {reason}",
        "ReplacementAborted": "the replacement was aborted: {reason}",
        "IncumbentKilled": "the old owner had not left by itself, and was killed",
        "GuardianStarted": "pid {pid} became the guardian",
        "GuardianSeenAgain": "the guardian, pid {pid}, was found still running",
        "GuardianLost": "the guardian, pid {pid}, was gone",
        "ShutdownBegun": "it began to go down",
        "ProcessesStopped": "all processes had stopped",
        "ShutdownCompleted": "the guardian had left, and it was down",
    }
    effects: ClassVar[Mapping[str, Phrase]] = {
        "LinkGuardian": "a guardian to answer",
        "WatchGuardian": "the exit of the guardian, pid {pid}, whenever that comes",
        "AwaitProcesses": "all processes to stop",
        "DismissGuardian": "the guardian to leave",
        "WatchCandidate": "the candidate, pid {pid}, to commit or to die",
    }
    timers: ClassVar[Mapping[str, str]] = {"Abort": "the replacement's deadline"}

    def stage(self, state: Owner) -> str:
        return "fenced" if state.prepared else "handing over" if state.heir else state.phase

    def is_bad_news(self, event: str, json: bytes | msgspec.Raw) -> bool:
        return event == "IncumbentKilled"

    def reactions(self) -> list[Reaction]:
        from durafold.supervisor.owner.reactions import reactions

        return reactions()

    def title(self, subject: Subject) -> str:
        return "the supervisor"

    def summary(self, case: Case) -> str:
        state: Owner = case.state
        if state.phase == "down":
            return "is down"
        if state.prepared:
            return f"is fenced: pid {state.prepared.pid} is preparing to replace its owner"
        owner = f" under owner {state.pid}, epoch {state.epoch}" if state.pid else ""
        return f"is {'up' if state.phase == 'up' else 'going down'}{owner}{hold_up(case)}"

    def related(self, case: Case) -> Iterator[Subject]:
        if case.state.phase == "stopping":
            left = (key for key, it in case.log.states(process).items() if it.run)
            yield from (Subject(process.name, key) for key in left)
