"""Words for every schedule machine."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import ClassVar
from zoneinfo import ZoneInfo

from durafold import Command
from durafold.kits.schedule.cron import Cron
from durafold.kits.schedule.declaration import Declare
from durafold.kits.schedule.model import Timetable
from durafold.words.amounts import whole_span
from durafold.words.base import Case, Data, Phrase, Words, hold_up


def _time(seconds: float, zone: str = "UTC") -> str:
    return f"{datetime.fromtimestamp(seconds, ZoneInfo(zone)):%Y-%m-%d %H:%M:%S %Z}"


def _skipped(data: Data) -> str:
    return f"the slots from {_time(data['first'])} and before {_time(data['due'])} were skipped"


class ScheduleWords(Words):
    events: ClassVar[Mapping[str, Phrase]] = {
        "Declared": "it was set to {expression} ({zone})",
        "Realigned": lambda data: (
            f"the clock or the zone had changed, so its next slot became {_time(data['due'])}"
        ),
        "SlotsSkipped": _skipped,
        "SlotReached": lambda data: f"the slot of {_time(data['slot'])} came due",
        "SlotSent": "the command was taken",
        "SlotRefused": "the command was refused ({code})",
        "Removed": "it was removed",
    }
    timers: ClassVar[Mapping[str, str]] = {"Reach": "its next slot"}

    def summary(self, case: Case) -> str:
        it: Timetable = case.state
        if it.due is None:
            return "was removed" if it.phase == "removed" else "was never declared"
        if it.phase == "sending" and it.last is not None:
            return f"is sending the slot of {_time(it.last, it.zone)}{hold_up(case)}"
        return f"runs at {it.cron}, next at {_time(it.due, it.zone)}{hold_up(case)}"

    def hints(self, case: Case) -> Iterable[str]:
        it: Timetable = case.state
        if it.refusal is not None and it.last is not None:
            yield f"The command for {_time(it.last, it.zone)} was refused ({it.refusal})."
        if it.due is not None:
            which = "each" if it.missed == "all" else "the latest"
            limit = f", if it is at most {whole_span(it.within)} late" if it.within else ""
            yield f"Of slots that are missed it sends {which}{limit}."

    def examples(self, state: Timetable) -> list[Command]:
        return [Declare(Cron("@daily"))]
