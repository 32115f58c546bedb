"""Words for the schedule machine."""

from collections.abc import Iterator, Mapping
from typing import ClassVar

import msgspec

from durafold import Command, Reaction
from durafold.kits.schedule.model import Reach
from durafold.supervisor.process.state import Timing
from durafold.supervisor.schedule import model as m
from durafold.supervisor.schedule.model import Schedule
from durafold.supervisor.schedule.wording import moment, skipped
from durafold.words.base import Case, Data, Phrase, Run, Subject, Words, hold_up


def _begun(data: Data) -> str:
    run = data["run"]
    return f"run {run['number']} began, as {run['process']} generation {run['generation']}"


class ScheduleWords(Words):
    needs_owner = True
    events: ClassVar[Mapping[str, Phrase]] = {
        "TimingSet": lambda data: (
            "it was set to {cron} ({zone})".format_map(data["timing"])
            if data["timing"]
            else "the config no longer had it"
        ),
        "ScheduleResumed": "it was turned on",
        "SchedulePaused": "a stop was asked for",
        "ScheduleSuspended": "the supervisor was going down",
        "Declared": lambda data: f"its next slot was {moment(data['due'])}",
        "Removed": "",
        "SlotsSkipped": "",
        "SlotReached": lambda data: f"the slot of {moment(data['slot'])} came",
        "RunRequested": "a run was asked for",
        "RequestDropped": "{detail} was running already",
        "RunBegun": _begun,
        "RunMoved": "run {run[number]} had yet to start, and went to {run[process]}",
        "RunEnded": "run {run[number]} {run[detail]}",
        "RunSkipped": lambda data: skipped(data["skip"]),
    }
    effects: ClassVar[Mapping[str, Phrase]] = {
        "FollowConfig": "a change of its config, whenever that comes",
        "BeginRun": "the start of run {number}",
        "AwaitRun": "the end of run {number}",
    }
    timers: ClassVar[Mapping[str, str]] = {"Reach": "its next slot"}

    def is_bad_news(self, event: str, json: bytes | msgspec.Raw) -> bool:
        if event == "RunEnded":
            return bool(msgspec.json.decode(json)["run"]["outcome"] == "failed")
        return event == "RunSkipped"

    def reactions(self) -> list[Reaction]:
        from durafold.supervisor.schedule.reactions import reactions

        return reactions()

    def summary(self, case: Case) -> str:
        state: Schedule = case.state
        parts = [_standing(state) + hold_up(case)]
        parts += (f"run {it.number} is under way" for it in state.running)
        if state.last:
            parts.append(f"run {state.last.number} {state.last.detail}")
        return "; ".join(parts)

    def related(self, case: Case) -> Iterator[Subject]:
        """Between runs it is the task, and not the release that its config is read from."""
        from durafold.supervisor.process.model import process
        from durafold.supervisor.process.rules import family

        keys = [it.process for it in case.state.running] or [
            key
            for key, it in case.log.states(process).items()
            if it.spec and family.split(family.plain(key))[0] == case.subject.key
        ]
        return (Subject("process", key) for key in keys)

    def run(self, case: Case) -> Run | None:
        """The last run, if it failed in a process that `why` no longer shows."""
        from durafold.supervisor.process.model import process
        from durafold.supervisor.process.words import exit_of

        last: m.Run | None = case.state.last
        if last is None or last.outcome != "failed":
            return None
        known = case.log.states(process).get(last.process)
        if known and known.spec:
            return None
        return Run(last.process, last.generation, exit=exit_of(last.exit) if last.exit else None)

    def hints(self, case: Case) -> Iterator[str]:
        state: Schedule = case.state
        name = case.subject.key
        if state.skipped and state.timing:
            said = skipped(msgspec.to_builtins(state.skipped), state.timing.zone)
            yield f"{said[0].upper()}{said[1:]}."
        if state.phase == "paused":
            yield f"`durafold start {name}` runs it and resumes; with --later it only resumes."
        if state.count:
            yield f"`durafold runs {name}` lists its runs."

    def examples(self, state: Schedule) -> list[Command]:
        return [
            m.Resume(Timing("@weekly", "UTC")),
            m.NoteConfig(None),
            Reach(state.timetable.due or 0.0),
            m.NoteBegun(state.slot, "task", 1),
            m.NoteMoved(state.count, "task:next", 1),
            m.NoteBusy(state.slot, "task"),
            m.NoteEnded(state.count, 1, "succeeded", ""),
        ]


def _standing(state: Schedule) -> str:
    timing, due = state.timing, state.timetable.due
    if timing is None:
        return "has left the config"
    if state.phase == "paused":
        return "is paused: a stop was asked for"
    if due is None:
        return "is off until `up` starts its task"
    if state.slot is not None:
        return f"is about to run the slot of {moment(state.slot, timing.zone)}"
    return f"runs at {timing.cron} ({timing.zone}), next at {moment(due, timing.zone)}"
