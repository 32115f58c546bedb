"""Words for the box machine and the registry of box ids."""

from collections.abc import Iterator, Mapping
from typing import ClassVar

from durafold.kits.box.commits import scope_of
from durafold.kits.box.registry import Entry
from durafold.kits.box.vocabulary import Box
from durafold.words.base import Case, Phrase, Subject, Words, hold_up


class BoxWords(Words):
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
        "DeletionBegun": lambda data: (
            f"{data['box_id']} was to be "
            + ("deleted" if data["reason"] == "asked" else "rolled back")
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

    def in_use(self, state: Box) -> str | None:
        exists = state.phase != "absent" or state.create
        return "its box would be leaked: delete that" if exists else None

    def summary(self, case: Case) -> str:
        state: Box = case.state
        said = {
            "absent": "does not exist",
            "creating": "is being created, and may exist already",
            "naming": f"is {state.box_id}, which has yet to get its name",
            "resolved": f"is {state.box_id}",
            "deleting": f"is {state.box_id}, which is being deleted",
        }[state.phase]
        problem = state.request and state.request.problem
        if problem and problem.code != "superseded":
            return f"{said}: {problem.message}"
        return said + hold_up(case)

    def related(self, case: Case) -> Iterator[Subject]:
        if case.state.phase == "deleting":
            yield Subject("cleanup", scope_of(case.subject.key))


class RegistryWords(Words):
    def stage(self, state: Entry) -> str:
        if state.gone_for or state.operation:
            return "gone" if state.gone_for else "deleting"
        return "registered" if state.owner else "unknown"

    def in_use(self, state: Entry) -> str | None:
        may_exist = state.owner and not state.gone_for
        return "its box may still exist: delete that" if may_exist else None
