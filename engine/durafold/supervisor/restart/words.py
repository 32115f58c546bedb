"""Words for the machine of rolling restarts."""

from collections.abc import Iterable, Iterator, Mapping
from typing import ClassVar

import msgspec

from durafold import Command, Reaction
from durafold.supervisor.process.rules import family
from durafold.supervisor.restart import model as m
from durafold.supervisor.restart.model import Roll
from durafold.words.amounts import counted
from durafold.words.base import Case, Data, Phrase, Run, Subject, Words, hold_up


def _names(keys: Iterable[str]) -> str:
    return ", ".join(map(family.plain, keys))


def _ended(data: Data) -> str:
    return f"it ended, since {data['failure']['what']}" if data["failure"] else "it was done"


class RestartWords(Words):
    needs_owner = True
    requests = frozenset({"RollBegun"})
    events: ClassVar[Mapping[str, Phrase]] = {
        "RollBegun": lambda data: f"{counted(len(data['keys']), 'replica')} had to restart in turn",
        "TurnBegun": lambda data: f"{_names(it['key'] for it in data['turns'])} was to restart",
        "ProbationBegun": "it had no probe, so it had to stay up for a moment",
        "ProbationEnded": "",
        "TurnEnded": "it was ready",
        "RollEnded": _ended,
    }
    effects: ClassVar[Mapping[str, Phrase]] = {
        "TakeTurn": "what it comes after to be ready, and then the next replica's turn",
        "AwaitTurn": "the replica to be ready",
    }
    timers: ClassVar[Mapping[str, str]] = {"EndProbation": "the replica to have stayed up"}

    def title(self, subject: Subject) -> str:
        return f"the rolling restart of {subject.key}"

    def is_bad_news(self, event: str, json: bytes | msgspec.Raw) -> bool:
        return event == "RollEnded" and msgspec.json.decode(json)["outcome"] == "failed"

    def reactions(self) -> list[Reaction]:
        from durafold.supervisor.restart.reactions import reactions

        return reactions()

    def summary(self, case: Case) -> str:
        state: Roll = case.state
        count = f"{max(state.restarted, 0)} restarted, {len(state.left)}"
        if state.failure:
            how = "has failed" if state.phase == "failed" else "was cancelled"
            return f"{how}: {state.failure.what} ({count} left alone)"
        if not m.is_rolling(state):
            return f"is done: {counted(state.restarted, 'replica')} restarted"
        awaited = [turn.key for turn in state.turns] or state.behind
        what = _names(awaited) or "what it comes after"
        return f"waits for {what} to be ready ({count} to go){hold_up(case)}"

    def related(self, case: Case) -> Iterator[Subject]:
        yield from (Subject("process", turn.key) for turn in case.state.turns)
        if m.is_rolling(case.state):
            yield from (Subject(m.restart.name, name) for name in case.state.behind)

    def run(self, case: Case) -> Run | None:
        turn = case.state.failure and case.state.failure.turn
        return Run(turn.key, turn.generation) if turn else None

    def examples(self, state: Roll) -> list[Command]:
        failure = m.Failure("not_ready", "")
        return [
            m.Begin(("web#0",)),
            m.NoteTurn(state.step, (m.Turn("web#0", 1),)),
            *(m.NoteReady(state.step, has_probe) for has_probe in (False, True)),
            m.NoteEnd(state.step, "done"),
            m.NoteEnd(state.step, "failed", failure),
            m.NoteEnd(state.step, "cancelled", failure),
        ]
