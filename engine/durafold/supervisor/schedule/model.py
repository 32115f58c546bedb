"""The rules for one scheduled task. Its key is its name in the config, whatever the release.

The slots are those of `kits/schedule/`, whose state and events it has as a part of its own. Each
run is one or more generations of a process, which is started in the commit that records the run.

    off --Resume--> on --Pause--> paused        `down` makes it `down`, and a config without
                    ^--Resume(unpause)--'       the task's `schedule` makes it `off`

Invariants:

- Each slot that comes while it is on begins exactly one run, or is recorded as skipped.
- Only a schedule that is on has a next slot, or a run to begin.
- No two runs that are under way have the same process, and each is awaited until it has ended.
"""

from typing import Literal, assert_never

from msgspec import Struct

from durafold import Command, Context, Effect, Event, Machine, State, Timer, replace
from durafold.kits.lifetimes import RETAIN
from durafold.kits.schedule import model as slots
from durafold.kits.schedule.cron import Cron
from durafold.kits.schedule.declaration import Declare
from durafold.supervisor.process.state import Exit, Timing

MOST_AT_ONCE = 16
"""Of the runs of a task that may overlap."""

Outcome = Literal["running", "succeeded", "failed", "stopped"]
SkipReason = Literal["running", "down", "missed"]


class Run(Struct, frozen=True):
    number: int
    slot: float | None
    """None if it was asked for."""
    began_at: float
    process: str
    first_generation: int
    generation: int
    """Its latest. The restart rule may give a run several."""
    outcome: Outcome = "running"
    detail: str = ""
    exit: Exit | None = None
    ended_at: float | None = None


class Skip(Struct, frozen=True):
    slot: float
    reason: SkipReason
    detail: str = ""
    """What was still running."""
    before: float | None = None
    """The later slots before this time were skipped too."""


class Schedule(State):
    phase: Literal["off", "on", "paused", "down"] = "off"
    timing: Timing | None = None
    timetable: slots.Timetable = slots.Timetable()
    is_asked_for: bool = False
    """A run is to begin outside the slots."""
    count: int = 0
    running: tuple[Run, ...] = ()
    last: Run | None = None
    """The run that ended last."""
    skipped: Skip | None = None
    """The latest, until a slot begins a run on time."""
    due_at_down: float | None = None

    @property
    def slot(self) -> float | None:
        """The one that has come, and has yet to begin its run."""
        return self.timetable.last if self.timetable.phase == "sending" else None


# Commands from the user, or from what declares the task.


class Resume(Command):
    """`up` or a deploy has found the task in the config. What `stop` has paused stays so."""

    timing: Timing
    unpause: bool = False


class Pause(Command):
    pass


class RunNow(Command):
    pass


class Suspend(Command):
    """Sent along with `down`. With `keep`, it stays paused if it is."""

    keep: bool = False


# Commands from reactions.


class NoteConfig(Command):
    timing: Timing | None


class NoteBegun(Command):
    slot: float | None
    process: str
    generation: int


class NoteMoved(Command):
    number: int
    process: str
    generation: int


class NoteBusy(Command):
    slot: float | None
    detail: str


class NoteEnded(Command):
    number: int
    generation: int
    outcome: Outcome
    detail: str
    exit: Exit | None = None


# Events.


class TimingSet(Event):
    timing: Timing | None


class ScheduleResumed(Event):
    pass


class SchedulePaused(Event):
    pass


class ScheduleSuspended(Event):
    due: float | None


class RunRequested(Event):
    pass


class RequestDropped(Event):
    """What was asked for is running already."""

    detail: str


class RunBegun(Event):
    run: Run


class RunMoved(Event):
    """Its release was replaced while it waited for what the task comes after."""

    run: Run


class RunEnded(Event):
    run: Run


class RunSkipped(Event):
    skip: Skip


# Effects. Reactions serve all of them.


class FollowConfig(Effect):
    timing: Timing


class BeginRun(Effect):
    slot: float | None
    number: int


class AwaitRun(Effect):
    number: int
    process: str
    generation: int
    began_at: float


ScheduleCommand = (Resume | Pause | RunNow | Suspend) | (
    NoteConfig | NoteBegun | NoteMoved | NoteBusy | NoteEnded | slots.Reach
)
SlotEvent = slots.Declared | slots.Removed | slots.SlotsSkipped | slots.SlotReached
ScheduleEvent = (TimingSet | ScheduleResumed | SchedulePaused | ScheduleSuspended | SlotEvent) | (
    RunRequested | RequestDropped | RunBegun | RunMoved | RunEnded | RunSkipped
)


def decide(state: Schedule, command: ScheduleCommand, ctx: Context) -> list[ScheduleEvent]:
    match command:
        case Resume(timing, unpause):
            stays_paused = state.phase == "paused" and not unpause
            begun = [] if stays_paused else _turn_on(state, timing, ctx)
            return [*_set(state, timing), *begun]
        case RunNow() if state.phase == "on" and not state.is_asked_for:
            return [RunRequested()]
        case Pause() if state.phase in ("on", "down"):
            return [*_slots(state, slots.Remove(), ctx), SchedulePaused()]
        case Suspend(keep) if state.phase == "on" or (state.phase == "paused" and not keep):
            due = state.timetable.due if state.slot is None else state.slot
            return [*_slots(state, slots.Remove(), ctx), ScheduleSuspended(due)]
        case NoteConfig(None) if state.timing:
            return [*_slots(state, slots.Remove(), ctx), TimingSet(None)]
        case NoteConfig(Timing() as timing) if state.timing:
            begun = _turn_on(state, timing, ctx) if state.phase == "on" else []
            return [*_set(state, timing), *begun]
        case slots.Reach():
            return _slots(state, command, ctx)
        case NoteBegun(slot, process, generation) if _is_owed(state, slot):
            return [RunBegun(Run(state.count + 1, slot, ctx.now, process, generation, generation))]
        case NoteMoved(number, process, generation):
            is_free = all(run.process != process for run in state.running)
            return [
                RunMoved(Run(number, run.slot, run.began_at, process, generation, generation))
                for run in state.running
                if run.number == number and is_free
            ]
        case NoteBusy(slot, detail) if _is_owed(state, slot):
            if slot is None:
                return [RequestDropped(detail)]
            return [RunSkipped(Skip(slot, "running", detail))]
        case NoteEnded(number, generation, outcome, detail, exit):
            ended_at = exit.at if exit else ctx.now
            return [
                RunEnded(
                    replace(
                        run,
                        generation=generation,
                        outcome=outcome,
                        detail=detail,
                        exit=exit,
                        ended_at=ended_at,
                    )
                )
                for run in state.running
                if run.number == number
            ]
    return []  # It is late, or a repeat.


def _is_owed(state: Schedule, slot: float | None) -> bool:
    return state.is_asked_for if slot is None else slot == state.slot


def _set(state: Schedule, timing: Timing) -> list[ScheduleEvent]:
    return [] if timing == state.timing else [TimingSet(timing)]


def _turn_on(state: Schedule, timing: Timing, ctx: Context) -> list[ScheduleEvent]:
    events: list[ScheduleEvent] = [] if state.phase == "on" else [ScheduleResumed()]
    if (due := state.due_at_down) is not None and due <= ctx.now:
        events.append(RunSkipped(Skip(due, "down", before=ctx.now)))
    return events + _slots(state, Declare(Cron(timing.cron, timing.zone)), ctx)


def _slots(state: Schedule, command: slots.Commands, ctx: Context) -> list[ScheduleEvent]:
    events: list[ScheduleEvent] = []
    for event in slots.decide(state.timetable, command, ctx):
        if isinstance(event, slots.Realigned):  # The clock or the zone's rules have changed.
            was = state.timetable
            event = slots.Declared(was.key, was.expression, was.zone, "latest", None, event.due)
        assert isinstance(event, SlotEvent), "it is never sent a Confirm"
        events.append(event)
        if isinstance(event, slots.SlotsSkipped):
            events.append(RunSkipped(Skip(event.first, "missed", before=event.due)))
    return events


def evolve(state: Schedule, event: ScheduleEvent) -> Schedule:
    match event:
        case TimingSet(None):
            return replace(_turned(state, "off"), timing=None, skipped=None)
        case TimingSet(timing):
            return replace(state, timing=timing)
        case ScheduleResumed():
            return _turned(state, "on")
        case SchedulePaused():
            return _turned(state, "paused")
        case ScheduleSuspended(due):
            return replace(_turned(state, "down"), due_at_down=due)
        case RunRequested() | RequestDropped():
            return replace(state, is_asked_for=isinstance(event, RunRequested))
        case RunBegun(run):
            state = replace(state, count=run.number, running=(*state.running, run))
            if run.slot is None:
                return replace(state, is_asked_for=False)
            is_catching_up = state.skipped and state.skipped.before == run.slot
            return replace(_served(state), skipped=state.skipped if is_catching_up else None)
        case RunMoved(run):
            runs = (run if it.number == run.number else it for it in state.running)
            return replace(state, running=tuple(runs))
        case RunEnded(run):
            others = tuple(it for it in state.running if it.number != run.number)
            return replace(state, running=others, last=run)
        case RunSkipped(skip):
            return replace(_served(state) if skip.reason == "running" else state, skipped=skip)
        case _ if isinstance(event, SlotEvent):
            return replace(state, timetable=slots.evolve(state.timetable, event))
    assert_never(event)


def _turned(state: Schedule, phase: Literal["off", "on", "paused", "down"]) -> Schedule:
    return replace(state, phase=phase, is_asked_for=False, due_at_down=None)


def _served(state: Schedule) -> Schedule:
    assert state.slot is not None
    return replace(state, timetable=slots.evolve(state.timetable, slots.SlotSent(state.slot)))


def pending(state: Schedule) -> list[FollowConfig | BeginRun | AwaitRun | Timer]:
    effects: list[FollowConfig | BeginRun | AwaitRun | Timer] = [
        AwaitRun(run.number, run.process, run.first_generation, run.began_at)
        for run in state.running
    ]
    if state.slot is not None or state.is_asked_for:
        effects.append(BeginRun(state.slot, state.count + 1))
    if state.slot is None and (due := state.timetable.due) is not None:
        effects.append(Timer(due, slots.Reach(due), wall_clock=True))
    return [*effects, FollowConfig(state.timing)] if state.timing else effects


def is_over(state: Schedule) -> bool:
    return state.phase == "off" and not state.running


def only_what_is_on_has_a_run_to_come(state: Schedule) -> bool:
    has_next = state.timetable.due is not None
    return has_next if state.phase == "on" else not (has_next or state.is_asked_for)


def no_two_runs_share_a_process(state: Schedule) -> bool:
    return len({run.process for run in state.running}) == len(state.running)


schedule = Machine(
    "schedule",
    Schedule,
    decide,
    evolve,
    pending,
    invariants=[only_what_is_on_has_a_run_to_come, no_two_runs_share_a_process],
    final=is_over,
    retain=RETAIN,
)
