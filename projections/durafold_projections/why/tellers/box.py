"""Words for the box machine."""

from collections.abc import Iterator, Mapping
from typing import ClassVar

from durafold.kits.box.commits import scope_of
from durafold.kits.box.vocabulary import Box
from durafold_projections.why.explanation import Subject
from durafold_projections.why.teller import Case, Phrase, Teller, hold_up


class OfBox(Teller):
    events: ClassVar[Mapping[str, Phrase]] = {
        "RequestOpened": "the box was wanted {goal}",
        "RequestJoined": "another caller wanted the same",
        "RequestPaused": "the provider asked for time: {problem[message]}",
        "PauseEnded": "the pause was over",
        "RequestFailed": "the request failed: {problem[message]}",
        "CreateBegun": "no box had the name {name}, so one was to be created",
        "CreateDiscarded": "it was certain that no box was created",
        "BoxRemembered": "the provider had created {box_id}",
        "BoxResolved": "{box_id} had its name",
        "BoxFound": "{box_id} was found under its name",
        "BoxAdopted": "{box_id} was adopted",
        "AccountChanged": "another API key was seen to reach the box",
        "ResumeBegun": "{box_id} had stopped or was failing to, and was to be resumed",
        "BoxReady": "{box_id} was ready",
        "BoxStopped": "{box_id} had stopped",
        "BoxGiven": "{box_id} was handed to a caller",
        "BoxLost": "{box_id} was lost: {detail}",
        "DeletionBegun": lambda it: (
            f"{it['box_id']} was to be {'deleted' if it['reason'] == 'asked' else 'rolled back'}"
        ),
        "BoxDeleted": "{box_id} was deleted",
        "RecordDropped": "the record was {reason}",
    }
    effects: ClassVar[Mapping[str, Phrase]] = {
        "Search": "the search for a box named {name}",
        "SendCreate": "the provider's answer to the create",
        "AwaitRetry": "a retry of the create, which may have made a box",
        "Rename": "{box_id} to get its name",
        "Inspect": "{box_id} to be ready",
        "Resume": "{box_id} to resume",
        "SendStop": "{box_id} to stop",
    }
    timers: ClassVar[Mapping[str, str]] = {"Proceed": "the end of the provider's pause"}

    def summary(self, case: Case) -> str:
        it: Box = case.state
        said = {
            "absent": "does not exist",
            "creating": "is being created, and may exist already",
            "naming": f"is {it.box_id}, which has yet to get its name",
            "resolved": f"is {it.box_id}",
            "deleting": f"is {it.box_id}, which is being deleted",
        }[it.phase]
        problem = it.request and it.request.problem
        if problem and problem.code != "superseded":
            return f"{said}: {problem.message}"
        return said + hold_up(case)

    def related(self, case: Case) -> Iterator[Subject]:
        if case.state.phase == "deleting":
            yield Subject("cleanup", scope_of(case.subject.key))
