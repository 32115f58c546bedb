"""Words for the output machine."""

from collections.abc import Mapping
from typing import ClassVar

from durafold_projections.why.explanation import Subject
from durafold_projections.why.teller import Case, Phrase, Teller, hold_up

_STAGES = {
    "live": "is being captured",
    "draining": "has ended, and the rest is being delivered",
    "idle": "has ended, and nothing is left to deliver",
}


class OfOutput(Teller):
    needs_owner = True
    events: ClassVar[Mapping[str, Phrase]] = {
        "RouteChanged": "its destination was set: {route[kind]}",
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

    def title(self, subject: Subject) -> str:
        return f"the output of {subject.key}"

    def summary(self, case: Case) -> str:
        return _STAGES[case.trail.stage] + hold_up(case)
