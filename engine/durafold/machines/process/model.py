"""The rules for one supervised process. The key is its name.

Invariants:

- There is at most one run. The next generation begins only when the child of the last one and all
  its descendants are gone, so nothing is ever doubled.
- A run is never dropped: until it has ended, some effect is pending that will tell more about it.
- What is not wanted is on its way out, and no start is owed or scheduled for it.
- A restart is scheduled only while there is no run.

Whether the process is wanted, whether it runs and whether it is ready are three separate facts.
"""

from functools import reduce
from typing import Literal

from durafold import Context, Machine, Refused, Retry, Timer, replace
from durafold.machines.process import vocabulary as v
from durafold.machines.process.vocabulary import Process, ProcessEvent, Run

Phase = Literal["starting", "running", "stopping", "stopped", "exited", "backoff", "failed"]


def decide(state: Process, command: v.ProcessCommand, ctx: Context) -> list[ProcessEvent]:
    if isinstance(command, v.Report):
        current = command.generation == state.generation
        events = _take_report(state, command, ctx) if current else []
    else:
        events = _take_wish(state, command, ctx)
    return events + _next_step(reduce(evolve, events, state), ctx)


def _take_wish(
    state: Process, command: v.Declare | v.Start | v.Restart | v.Stop, ctx: Context
) -> list[ProcessEvent]:
    match command:
        case v.Declare(spec, policy):
            events: list[ProcessEvent] = []
            if (spec, policy) != (state.spec, state.policy):
                events.append(v.ProcessDeclared(spec, policy))
            if reason := _why_up_starts(state, command):
                events.append(v.StartRequested(reason))
            return events
        case v.Stop(reason):
            if state.spec is None or state.wanted == {"stop": "stopped", "down": "down"}.get(
                reason
            ):
                return []
            return [v.StopRequested(reason)]
        case _ if state.spec is None:
            raise Refused("unknown_process", f"there is no process named {ctx.key!r}")
        case v.Start():
            running = state.run is not None and not state.run.over and not state.run.stopping
            return [] if running or state.start_owed else [v.StartRequested("start")]
        case v.Restart():
            return [] if state.start_owed else [v.StartRequested("restart")]


def _why_up_starts(state: Process, command: v.Declare) -> v.StartReason | None:
    if state.wanted == "stopped" or state.start_owed:
        return None
    if state.wanted == "down" or state.gave_up:
        return "up"
    if command.spec != state.spec:
        return "changed"
    if state.run is None and state.realm not in ("", command.realm):
        return "reboot"
    if phase(state) == "exited" and state.last_exit and _restarts(command.policy, state.last_exit):
        return "changed"
    return None


def _restarts(policy: v.Policy, exit: v.Exit) -> bool:
    return policy.restart == "always" or (policy.restart == "on-failure" and exit.kind != "clean")


def _take_report(state: Process, command: v.Report, ctx: Context) -> list[ProcessEvent]:
    run, number = state.run, state.generation
    if run is None:
        due = isinstance(command, v.EndBackoff) and state.restart_at is not None
        return [_begin(state, ctx)] if due else []
    unborn = run.child is None and not run.over
    match command:
        case v.NoteStarted(_, child, at, watcher) if unborn:
            started = v.ProcessStarted(
                number,
                child.pid,
                watcher.epoch,
                watcher.guardian,
                at,
                child.start_ticks,
                child.realm,
            )
            return [started] if run.stopping else [started, v.ProcessReady(number)]
        case v.NoteNotStarted(_, str(error)) if unborn:
            return [v.SpawnFailed(number, error)]
        case v.NoteNotStarted() if unborn and run.stopping:
            return [v.SpawnAbandoned(number)]
        case v.NoteSeen(_, watcher) if run.child and not run.over and watcher != run.watcher:
            return [v.ProcessSeenAgain(number, run.child.pid, watcher.epoch, watcher.guardian)]
        case v.NoteSignalled(_, signal, processes) if _signal_owed(run) == signal:
            return [v.SignalSent(number, signal, processes, ctx.now)]
        case v.Escalate() if run.stopping and run.stopping.sent_at is not None:
            return [] if run.stopping.signal == "SIGKILL" else [v.StopTimedOut(number)]
        case v.NoteExited() if run.child and not run.over:
            return _exited(state, run, command, ctx)
        case v.NoteCleared(_, lost_bytes) if run.over:
            return [v.GenerationEnded(number, lost_bytes), *_apply_policy(state, run, ctx)]
    return []


def _exited(state: Process, run: Run, note: v.NoteExited, ctx: Context) -> list[ProcessEvent]:
    at = ctx.now if note.at is None else note.at
    kind = classify(run, note.code, note.signal, note.at)
    events: list[ProcessEvent] = [
        v.ProcessExited(state.generation, kind, note.code, note.signal, at)
    ]
    if note.leftovers and not run.stopping:
        events.append(_begin_stop(state, ctx))
    if note.other_realm and state.wanted == "up" and not state.start_owed:
        events.append(v.StartRequested("reboot"))
    return events


def classify(run: Run, code: int | None, signal: str | None, at: float | None) -> v.ExitKind:
    # An exit may be reported after a stop was begun, and yet have happened before it.
    if run.stopping and at is not None and at >= run.stopping.since:
        return "requested"
    if signal is not None:
        return "signal"
    if code is None:
        return "unknown"
    return "clean" if code == 0 else "error"


def _apply_policy(state: Process, run: Run, ctx: Context) -> list[ProcessEvent]:
    """What follows a run that ended by itself."""
    if state.wanted != "up" or state.start_owed:
        return []
    rule, backoff = state.policy.restart, state.policy.backoff
    exit = state.last_exit if run.child else None
    if exit and not _restarts(state.policy, exit):
        return []
    stable = exit is not None and exit.at - run.started_at >= backoff.reset_after
    short_runs = 0 if stable else state.short_runs + 1
    if rule == "never" or (backoff.attempts is not None and short_runs >= backoff.attempts):
        return [v.GaveUp(short_runs)]
    schedule = Retry(delay=backoff.delay, factor=backoff.factor, max_delay=backoff.max_delay)
    delay = schedule.backoff(max(short_runs, 1)) or 0.0
    return [v.RestartScheduled(short_runs, delay, ctx.now + delay)]


def _next_step(state: Process, ctx: Context) -> list[ProcessEvent]:
    """What brings the run in line with what is wanted."""
    run = state.run
    if run is None:
        return [_begin(state, ctx)] if state.start_owed else []
    if (state.wanted != "up" or state.start_owed) and not run.stopping and not run.over:
        return [_begin_stop(state, ctx)]
    return []


def _begin(state: Process, ctx: Context) -> v.SpawnBegun:
    assert state.spec is not None
    return v.SpawnBegun(state.generation + 1, ctx.new_id(), state.spec)


def _begin_stop(state: Process, ctx: Context) -> v.StopBegun:
    policy = state.policy
    return v.StopBegun(state.generation, policy.stop_signal, policy.stop_timeout, ctx.now)


def evolve(state: Process, event: ProcessEvent) -> Process:
    match event:
        case v.ProcessDeclared(spec, policy):
            return replace(state, spec=spec, policy=policy)
        case v.StartRequested():
            return replace(_afresh(state), wanted="up", start_owed=True)
        case v.StopRequested(reason):
            return replace(
                _afresh(state),
                spec=None if reason == "removed" else state.spec,
                wanted="stopped" if reason == "stop" else "down",
                start_owed=False,
            )
        case v.SpawnBegun(number, id, spec):
            run = Run(v.Generation(number, id), spec)
            return replace(state, generation=number, run=run, start_owed=False, restart_at=None)
        case v.GenerationEnded():
            return replace(state, run=None)
        case v.RestartScheduled(short_runs, _, at):
            return replace(state, short_runs=short_runs, restart_at=at)
        case v.GaveUp(short_runs):
            return replace(state, short_runs=short_runs, gave_up=True)
        case _ if state.run is None:
            return state
        case v.ProcessStarted(_, pid, epoch, guardian, at, start_ticks, realm):
            child, watcher = v.Child(realm, pid, start_ticks), v.Watcher(epoch, guardian)
            run = replace(state.run, child=child, started_at=at, watcher=watcher)
            return replace(state, run=run, realm=realm, spawn_error=None)
        case v.SpawnFailed(_, error):
            run = replace(state.run, over=True)
            return replace(state, run=run, spawn_error=error, last_exit=None)
        case v.ProcessExited(_, kind, code, signal, at):
            run = replace(state.run, over=True, ready=False)
            return replace(state, run=run, last_exit=v.Exit(kind, code, signal, at))
        case _:
            return replace(state, run=_evolve_run(state.run, event))


def _afresh(state: Process) -> Process:
    return replace(state, short_runs=0, restart_at=None, gave_up=False, spawn_error=None)


def _evolve_run(run: Run, event: v.RunEvent) -> Run:
    match event:
        case v.SpawnAbandoned():
            return replace(run, over=True)
        case v.ProcessReady():
            return replace(run, ready=True)
        case v.ProcessSeenAgain(_, _, epoch, guardian):
            return replace(run, watcher=v.Watcher(epoch, guardian))
        case v.StopBegun(_, signal, timeout, at):
            return replace(run, ready=False, stopping=v.Stopping(at, signal, timeout))
        case _ if run.stopping is None:
            return run
        case v.SignalSent(_, _, _, at):
            return replace(run, stopping=replace(run.stopping, sent_at=at))
        case v.StopTimedOut():
            return replace(run, stopping=replace(run.stopping, signal="SIGKILL", sent_at=None))


def pending(state: Process) -> list[v.ProcessEffect | Timer]:
    run = state.run
    if run is None:
        if state.restart_at is None:
            return []
        return [Timer(state.restart_at, v.EndBackoff(state.generation))]
    generation, child, stopping = run.generation, run.child, run.stopping
    if child is None or run.watcher is None:
        if run.over:
            return [v.Clear(generation, None, kill=True)]
        return [v.FindChild(generation) if stopping else v.Spawn(generation, run.spec)]
    patient = stopping is not None and stopping.signal != "SIGKILL"
    effects: list[v.ProcessEffect | Timer] = [
        v.Clear(generation, child, kill=not patient)
        if run.over
        else v.Watch(generation, child, run.watcher)
    ]
    if signal := _signal_owed(run):
        effects.append(v.SendSignal(generation, child, signal))
    elif patient and stopping and stopping.sent_at is not None:
        # The timeout counts from the signal, so that time without an owner does not use it up.
        effects.append(Timer(stopping.sent_at + stopping.timeout, v.Escalate(generation.number)))
    return effects


def _signal_owed(run: Run) -> str | None:
    stopping = run.stopping
    return stopping.signal if run.child and stopping and stopping.sent_at is None else None


def phase(state: Process) -> Phase:
    """The one word that `status` shows."""
    if run := state.run:
        if run.stopping or run.over:
            return "stopping"
        return "running" if run.ready else "starting"
    if state.wanted != "up":
        return "stopped"
    if state.restart_at is not None:
        return "backoff"
    return "failed" if state.gave_up else "exited"


def a_run_is_of_the_latest_generation(state: Process) -> bool:
    return state.run is None or state.run.generation.number == state.generation


def a_run_is_never_dropped(state: Process) -> bool:
    tellers = (v.Spawn, v.FindChild, v.Watch, v.Clear)
    return state.run is None or sum(isinstance(e, tellers) for e in pending(state)) == 1


def what_is_not_wanted_is_on_its_way_out(state: Process) -> bool:
    leaving = state.run is None or state.run.over or state.run.stopping is not None
    return state.wanted == "up" or (leaving and not state.start_owed and state.restart_at is None)


def a_restart_is_scheduled_only_without_a_run(state: Process) -> bool:
    return state.restart_at is None or state.run is None


process = Machine(
    "process",
    Process,
    decide,
    evolve,
    pending,
    invariants=[
        a_run_is_of_the_latest_generation,
        a_run_is_never_dropped,
        what_is_not_wanted_is_on_its_way_out,
        a_restart_is_scheduled_only_without_a_run,
    ],
)
