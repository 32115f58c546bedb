"""Words for the output machine."""

from collections.abc import Mapping
from typing import ClassVar

from durafold import Command
from durafold.supervisor.output import model
from durafold.words.base import Case, Phrase, Subject, Words, hold_up

_STAGES = {
    "live": "is being captured",
    "draining": "has ended, and the rest is being delivered",
    "idle": "has ended, and nothing is left to deliver",
}


class OutputWords(Words):
    needs_owner = True
    events: ClassVar[Mapping[str, Phrase]] = {
        "RouteChanged": "its destination was set: {route[kind]}",
        "StreamKeysChosen": "its start file chose the keys of its streams",
        "LogSessionOpened": "generation {generation} began",
        "OffsetCommitted": "the sink had {offset:,} bytes of {stream} of generation {generation}",
        "DeliveryAcknowledged": "{offset:,} bytes of {stream} of generation {generation} arrived",
        "LogSessionRetired": "generation {generation} ended",
        "LogSessionForgotten": "all of generation {generation} was delivered",
    }
    effects: ClassVar[Mapping[str, Phrase]] = {
        "Tail": "the sink to take {source[stream]} of generation {source[generation]}",
        "Ship": "the delivery of {source[stream]} of generation {source[generation]}",
    }

    def stage(self, state: model.Output) -> str:
        if not state.sessions:
            return "idle"
        return "draining" if state.sessions[-1].retired else "live"

    def title(self, subject: Subject) -> str:
        return f"the output of {subject.key}"

    def summary(self, case: Case) -> str:
        return _STAGES[case.stage] + hold_up(case)

    def examples(self, state: model.Output) -> list[Command]:
        streams = [(it.id, stream) for it in state.sessions[:1] for stream in it.streams]
        return [
            model.Reroute(model.Route("http")),
            model.Open(min(state.generation + 1, 2)),
            *(model.CommitOffset(id, it.name, 1, 1, drained=True) for id, it in streams),
            *(model.NoteDelivered(id, it.name, 1) for id, it in streams),
        ]
