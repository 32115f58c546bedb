"""Words for the alert machine."""

from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

import msgspec

from durafold import Command, Reaction
from durafold.supervisor.alert import vocabulary as v
from durafold.supervisor.alert.model import owed
from durafold.words.amounts import counted, span
from durafold.words.base import Case, Data, Phrase, Subject, Words, hold_up

_KINDS = {
    "crash_loop": "crash loops",
    "task": "failed tasks",
    "deploy": "failed deploys",
    "parked": "parked effects",
    "replication": "replication",
}
_MESSAGES = {"firing": "an alert", "resolved": "a recovery notice"}
_MOST_NAMED = 5


def _listed(names: Sequence[str], separator: str = ", ") -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return separator.join(names[:_MOST_NAMED]) + more


def _crashes(data: Data) -> str:
    names = [it["name"] for it in data["crashes"] if it["times"]]
    return f"a crash of {_listed(names)} was counted" if names else "old crashes were forgotten"


class AlertWords(Words):
    needs_owner = True
    events: ClassVar[Mapping[str, Phrase]] = {
        "AlertConfigured": lambda data: (
            f"it was to tell of {', '.join(_KINDS[it] for it in data['on'])}"
        ),
        "AlertRemoved": "it had left the config",
        "CrashesCounted": _crashes,
        "TroubleSeen": lambda data: _listed([it["summary"] for it in data["troubles"]], "; "),
        "TroubleEased": lambda data: (
            f"{_listed([it['name'] for it in data['reliefs']])} seemed well"
        ),
        "TroubleReturned": lambda data: f"{_listed(data['names'])} did not stay well",
        "TroubleEnded": lambda data: f"the trouble with {_listed(data['names'])} was over",
        "MessageComposed": lambda data: (
            f"{_MESSAGES[data['status']]} about {_listed(data['names'])} was to be sent, "
            f"with the id {data['message']}"
        ),
        "MessageDelivered": "{message} was delivered",
    }
    effects: ClassVar[Mapping[str, Phrase]] = {
        "AwaitChange": lambda data: f"news of {_KINDS[data['kind']]}, whenever that comes",
        "Deliver": lambda data: (
            f"the delivery of {_MESSAGES[data['status']]} about {_KINDS[data['kind']]}"
        ),
    }
    timers: ClassVar[Mapping[str, str]] = {"Advance": "the next message, or the end of a calm"}

    def stage(self, state: v.Alert) -> str:
        if not state.on:
            return "removed"
        if state.outbox:
            return "sending"
        if any(map(owed, state.incidents)):
            return "gathering"
        return "firing" if any(it.stage != "over" for it in state.incidents) else "quiet"

    def is_bad_news(self, event: str, json: bytes | msgspec.Raw) -> bool:
        return event == "TroubleSeen"

    def reactions(self) -> list[Reaction]:
        from durafold.supervisor.alert.reactions import REACTIONS

        return REACTIONS

    def summary(self, case: Case) -> str:
        state: v.Alert = case.state
        firing = [it.name for it in state.incidents if it.stage != "over"]
        now = f"is firing for {_listed(firing)}" if firing else "knows of no trouble"
        if state.outbox:
            return f"{now}; it has {counted(len(state.outbox), 'message')} to send{hold_up(case)}"
        if case.stage == "gathering":
            return f"{now}; its next message waits a moment for others to join it"
        return now + hold_up(case) if state.on else "is no longer in the config"

    def related(self, case: Case) -> list[Subject]:
        """Itself, which is explained already: what its reactions read does not hold it up."""
        return [case.subject]

    def hints(self, case: Case) -> Iterator[str]:
        state: v.Alert = case.state
        for it in [it for it in state.incidents if it.stage == "calming"][:_MOST_NAMED]:
            again = f" It has relapsed {counted(it.relapses, 'time')}." if it.relapses else ""
            yield f"{it.name} has recovered once it has been well for {span(it.calm)}.{again}"
        if any(wait.failures for wait in case.awaiting):
            name = case.subject.key
            yield f"`durafold alert {name}` sends a test. `durafold retry {name}` tries again now."

    def examples(self, state: v.Alert) -> list[Command]:
        trouble = v.Trouble("web", "", "process", "web", calm=1.0)
        return [
            *(v.Configure(on) for on in (("task",), ())),
            v.Report("task", seen=(trouble,)),
            v.Report("task", eased=(v.Relief("web", ""),)),
            v.Report("task", crashes=(v.Crashes("task", "web", (1.0,)),)),
            *(v.NoteDelivered(it.id) for it in state.outbox),
        ]
