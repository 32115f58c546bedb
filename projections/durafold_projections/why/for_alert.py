"""A program that the owner runs in the data folder, for the text that goes out with an alert.

It is given a `Question` on standard input, and prints a JSON list with a text for each incident.
Each tells of the moment at which the trouble was seen, however late the alert is delivered.
"""

import contextlib
import sys
from collections.abc import Iterator

import msgspec

from durafold import Refused
from durafold.log.entry import Entry
from durafold.log.reading import open_source
from durafold.log.store import Source
from durafold.supervisor.alert.model import alert
from durafold.supervisor.alert.vocabulary import Incident
from durafold.supervisor.process.model import process
from durafold.supervisor.release.model import KEY as RELEASES
from durafold.supervisor.release.model import release
from durafold.words.base import Run, Subject
from durafold_projections.history.selecting import end_of_commit, start_of_latest
from durafold_projections.why import awaiting, evidence, masking
from durafold_projections.why.explaining import Inquiry
from durafold_projections.why.explanation import Explanation, Text
from durafold_projections.why.naming import subjects

_MOST_BYTES = 16_000
"""Of one text, as JSON."""


class Question(msgspec.Struct):
    alert: str
    message: str
    incidents: list[Incident]
    output: bool
    """Whether a process's last lines may go out."""
    secrets: list[str]


def _explain(source: Source, question: Question, incident: Incident) -> str:
    is_recovery = incident.told == "resolved"
    id = question.message if is_recovery else incident.id.rpartition(".")[0]
    inquiry = Inquiry(source, [], _moment(source, question.alert, id))
    explanation = inquiry.explain(_subject(inquiry, incident, is_recovery))
    for it in _all(explanation):
        # Such a wait was over long before anybody reads this.
        it.awaiting = [wait for wait in it.awaiting if not wait.text.endswith(awaiting.OVER)]
        if it.run and question.output and (note := _add_output(it.run, inquiry, question.secrets)):
            it.notes.append(note)
    lines = list(Text(colour=False, now=None).lines(explanation))
    while len(msgspec.json.encode(lines)) > _MOST_BYTES:
        del lines[-1]
    return "\n".join(lines)


def _moment(source: Source, name: str, id: str) -> int:
    """The commit that has that id, or the present if it has been compacted away."""
    first, last, wanted = source.first_seq() - 1, source.last_seq(), id.encode()
    found: list[int] = []

    def has_id(entry: Entry) -> bool:
        if entry.type in ("TroubleSeen", "MessageComposed") and wanted in bytes(entry.data):
            found.append(entry.seq)
        return bool(found)

    start_of_latest(source, 1, alert.name, name, wanted=has_id, after=first, until=last)
    return end_of_commit(source, found[0]) if found else last


def _subject(inquiry: Inquiry, incident: Incident, is_recovery: bool) -> Subject:
    trouble = incident.trouble
    if incident.kind == "deploy":
        active = inquiry.states(release)[RELEASES].active
        return Subject(release.name, RELEASES, active if is_recovery else trouble.key)
    if is_recovery and trouble.machine == process.name and incident.kind != "parked":
        with contextlib.suppress(Refused):  # It may have been mended by another release.
            return subjects(inquiry, trouble.name, process.name)[0]
    return Subject(trouble.machine, trouble.key)


def _all(explanation: Explanation) -> Iterator[Explanation]:
    yield explanation
    for other in explanation.related:
        yield from _all(other)


def _add_output(run: Run, inquiry: Inquiry, secrets: list[str]) -> str | None:
    """Without the command, whose arguments may be anything. Returns why there is none, if so."""
    lines = evidence.last_lines(run, ".", whole=True)
    spawn = evidence.spawn_of(run, inquiry.source, inquiry.seq)
    if state := inquiry.states(process).get(run.process):  # Its hooks print to the same streams.
        secrets = [*secrets, *masking.in_commands(it.command for it in state.policy.hooks)]
    if lines and (mask := spawn and masking.mask_for(spawn.spec, spawn.at, secrets)):
        run.output = [msgspec.structs.replace(it, text=mask(it.text)) for it in lines]
    elif lines:
        return (
            "Its output is left out, since the variables that it had are no longer known: "
            f"see `durafold logs {run.process}`."
        )
    return None


if __name__ == "__main__":
    asked, log = msgspec.json.decode(sys.stdin.buffer.read(), type=Question), open_source(".")
    texts = [_explain(log, asked, it) for it in asked.incidents]
    sys.stdout.buffer.write(msgspec.json.encode(texts))
