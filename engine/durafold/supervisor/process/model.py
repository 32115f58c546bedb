"""The rules for one supervised process. family.py says what its key is.

Invariants:

- There is at most one run. The next generation begins only when the child of the last one and all
  its descendants are gone, so nothing is ever doubled.
- A run is never dropped: until it has ended, some effect is pending that will tell more about it.
- What is not wanted is on its way out, and no start is owed or scheduled for it.
- A restart is scheduled only while there is no run.
- No generation begins before what the process comes after was seen to be ready.
- A stop does one thing at a time: it waits for its dependents and its requests, runs each hook,
  and only then signals. What is being stopped is neither ready nor probed.
- The stop signal goes down the tree from its top. SIGKILL goes to all at once.
- Only what has been removed and has no run is forgotten, and only what is forgotten is erased.

Whether the process is wanted, whether it runs and whether it is ready are three separate facts.
"""

from functools import reduce
from typing import Literal

from durafold import Context, Machine, Refused, Timer, replace
from durafold.kits.lifetimes import AT_ONCE
from durafold.supervisor.process import problems
from durafold.supervisor.process import vocabulary as v
from durafold.supervisor.process.rules import family, restarts
from durafold.supervisor.process.state import phase as phase
from durafold.supervisor.process.vocabulary import Process, ProcessEvent, Run

MOST_QUEUED_SIGNALS = 64


def decide(state: Process, command: v.ProcessCommand, ctx: Context) -> list[ProcessEvent]:
    if isinstance(command, v.Report):
        current = command.generation == state.generation
        events = _take_report(state, command, ctx) if current else []
    else:
        events = _take_wish(state, command, ctx)
    return events + _next_step(reduce(evolve, events, state), ctx)


def _take_wish(state: Process, command: v.Wish, ctx: Context) -> list[ProcessEvent]:
    run = state.run
    match command:
        case v.Declare(spec, policy):
            why = restarts.why_up_starts(state, command)
            return _declare(state, spec, policy) + ([v.StartRequested(why)] if why else [])
        case v.Adopt(spec, policy, foreigner) if run is None:
            begun = v.AdoptionBegun(state.generation + 1, ctx.new_id(), spec, foreigner)
            return [*_declare(state, spec, policy), v.StartRequested("adopt"), begun]
        case v.Adopt(_, _, foreigner):
            if run and run.foreigner and run.foreigner.child == foreigner.child:
                return []
            raise Refused("already_running", f"{ctx.key} has a process already: stop it first")
        case v.Stop(reason, keep_scale):
            already = state.wanted == {"stop": "stopped", "down": "down"}.get(reason)
            unchanged = already and (keep_scale or not state.keeps_scale)
            return [] if state.spec is None or unchanged else [v.StopRequested(reason, keep_scale)]
        case v.Quiet(True):
            wanted = state.spec is not None and _quiet_hook(state) is not None
            return [v.QuietRequested()] if wanted and not state.quiet else []
        case v.Quiet() if state.quiet and run and not run.over and not run.stopping:
            # It does not wait for dependents, whose drain may take any time.
            stop = replace(_begin_stop(state, ctx), behind_dependents=False)
            return [v.QuietLifted(), v.StartRequested("restart"), stop]
        case v.Quiet():
            return [v.QuietLifted()] if state.quiet else []
        case v.Forget() if not is_removed(state):
            raise Refused("still_in_use", f"{ctx.key} is declared or still runs")
        case v.Forget():
            return [] if is_blank(state) else [v.ProcessForgotten()]
        case _ if state.spec is None and not (run and isinstance(command, v.Signal)):
            raise Refused("unknown_process", f"there is no process named {ctx.key!r}")
        case v.Signal(signal):
            if run is None or run.child is None or run.over:
                raise Refused("not_running", f"{ctx.key} is {phase(state)}: nothing was signalled")
            if len(run.signals) >= MOST_QUEUED_SIGNALS:
                raise Refused("too_many_signals", f"{ctx.key} has yet to get the earlier signals")
            return [v.SignalRequested(state.generation, signal)]
        case v.Start():
            running = run is not None and not run.over and not run.stopping
            return [] if running or state.start_owed else [v.StartRequested("start")]
        case v.Restart():
            return [] if state.start_owed else [v.StartRequested("restart")]


def is_removed(state: Process) -> bool:
    return state.spec is None and state.run is None


def is_blank(state: Process) -> bool:
    """Nothing that reads such a state can tell whether it has been erased."""
    return state == Process()


def _declare(state: Process, spec: str, policy: v.Policy) -> list[ProcessEvent]:
    return [] if (spec, policy) == (state.spec, state.policy) else [v.ProcessDeclared(spec, policy)]


def _take_report(state: Process, command: v.Report, ctx: Context) -> list[ProcessEvent]:
    run, number = state.run, state.generation
    if run is None:
        if isinstance(command, v.EndBackoff) and state.restart_at is not None:
            return [v.RestartDeferred() if state.policy.after else _begin(state, ctx)]
        met = isinstance(command, v.NoteDependenciesMet) and state.start_owed
        return [_begin(state, ctx)] if met else []
    unborn = run.child is None and not run.over
    alive = run.child is not None and not run.over
    stopping = run.stopping
    match command:
        case v.NotePort(_, port) if unborn and run.port is None and not stopping:
            return [v.PortAssigned(number, port)]
        case v.NoteStarted(_, child, at, by) if unborn:
            pid, ticks = child.pid, child.start_ticks
            return [v.ProcessStarted(number, pid, by.epoch, by.guardian, at, ticks, child.realm)]
        case v.NoteNotStarted(_, str(error), code) if unborn:
            return [v.SpawnFailed(number, error, code)]
        case v.NoteNotStarted() if unborn and stopping:
            return [v.SpawnAbandoned(number)]
        case v.NoteSeen(_, watcher) if run.child and alive and watcher != run.watcher:
            return [v.ProcessSeenAgain(number, run.child.pid, watcher.epoch, watcher.guardian)]
        case v.NoteReady() if alive and not run.ready and not stopping:
            return [v.ProcessReady(number)]
        case v.NoteUnhealthy(_, ailment, detail) if alive and not stopping:
            # It does not wait for dependents: their drain may be waiting for its successor.
            begun = _begin_stop(state, ctx)
            if state.policy.has_dependents or ailment != "memory":
                begun = replace(begun, behind_dependents=False)
            return [v.ProcessUnhealthy(number, ailment, detail), begun]
        case v.NoteSignalPassed(_, passed) if run.signals and passed == run.signals_passed:
            return [v.SignalPassed(number, run.signals[0])]
        case v.NoteDependentsGone() if stopping and stopping.behind_dependents:
            return [v.DependentsStopped(number)]
        case v.NoteHookEnded(_, name, failure) if (hook := _hook_owed(run)) and hook.name == name:
            return [v.HookEnded(number, name, failure, ctx.now)]
        case v.NoteHookEnded(_, "quiet", failure) if _quiet_owed(state, run):
            return [v.ProcessQuieted(number, failure)]
        case v.NoteSignalled(_, signal, processes) if _signal_owed(run) == signal:
            return [v.SignalSent(number, signal, processes, ctx.now)]
        case v.NoteDescendantsSignalled(_, pids) if stopping and _is_descending(stopping):
            return [v.DescendantsSignalled(number, stopping.signal, pids)]
        case v.NoteOomKills(_, kills, detail) if alive and kills > problems.known_kills(state):
            return [v.OutOfMemory(number, kills, ctx.now, detail)]
        case v.Escalate() if stopping and stopping.sent_at is not None:
            return [] if stopping.signal == "SIGKILL" else [v.StopTimedOut(number)]
        case v.NoteExited() if alive:
            return _exited(state, run, command, ctx)
        case v.NoteCleared(_, lost_bytes) if run.over:
            return [v.GenerationEnded(number, lost_bytes), *restarts.sequel(state, run, ctx.now)]
    return []


def _exited(state: Process, run: Run, note: v.NoteExited, ctx: Context) -> list[ProcessEvent]:
    at = ctx.now if note.at is None else note.at
    kind = classify(run, note.code, note.signal, note.at)
    cause = problems.cause_of_exit(state, kind, ctx.now)
    events: list[ProcessEvent] = [
        v.ProcessExited(state.generation, kind, note.code, note.signal, at, note.unattended, cause)
    ]
    if note.leftovers and not run.stopping:
        events.append(_begin_stop(state, ctx, orderly=False))
    rebooted = note.other_realm and family.returns_after_a_reboot(ctx.key)
    if rebooted and state.wanted == "up" and not state.start_owed:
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


def _next_step(state: Process, ctx: Context) -> list[ProcessEvent]:
    """What brings the run in line with what is wanted."""
    run = state.run
    if run is None:
        return [_begin(state, ctx)] if state.start_owed and not state.policy.after else []
    if run.stopping or run.over:
        return []
    if state.wanted != "up" or state.start_owed:
        return [_begin_stop(state, ctx)]
    if run.child and not run.ready and state.policy.ready is None:
        return [v.ProcessReady(state.generation)]
    return []


def _begin(state: Process, ctx: Context) -> v.SpawnBegun:
    assert state.spec is not None
    return v.SpawnBegun(state.generation + 1, ctx.new_id(), state.spec)


def _begin_stop(state: Process, ctx: Context, orderly: bool = True) -> v.StopBegun:
    """What a dead child left behind is not `orderly`: it just gets the signal."""
    policy = state.policy
    begun = v.StopBegun(state.generation, policy.stop_signal, policy.stop_timeout, ctx.now)
    begun = replace(begun, order=policy.stop_order)
    if orderly:
        quieted = state.run is not None and state.run.quieted
        hooks = tuple(it for it in policy.hooks if not (quieted and it.name == "quiet"))
        awaited = policy.has_dependents or policy.role == "proxied"
        return replace(begun, behind_dependents=awaited, hooks=hooks)
    return begun


def evolve(state: Process, event: ProcessEvent) -> Process:
    match event:
        case v.ProcessDeclared(spec, policy):
            return replace(state, spec=spec, policy=policy)
        case v.StartRequested():
            wanted = replace(_afresh(state), wanted="up", start_owed=True)
            return replace(wanted, automatic=False, keeps_scale=False)
        case v.StopRequested(reason, keep_scale):
            return replace(
                _afresh(state),
                spec=None if reason == "removed" else state.spec,
                wanted="stopped" if reason == "stop" else "down",
                start_owed=False,
                quiet=state.quiet and reason == "stop",
                keeps_scale=keep_scale,
            )
        case v.ProcessForgotten():
            return Process()
        case v.QuietRequested() | v.QuietLifted():
            return replace(state, quiet=isinstance(event, v.QuietRequested))
        case v.SpawnBegun(number, id, spec):
            return _begun(state, Run(v.Generation(number, id), spec, ports=state.policy.ports))
        case v.AdoptionBegun(number, id, spec, foreigner):
            run = Run(v.Generation(number, id), spec, port=foreigner.port, foreigner=foreigner)
            return _begun(replace(state, port=run.port), run)
        case v.GenerationEnded():
            return replace(state, run=None)
        case v.RestartScheduled(short_runs, _, at):
            return replace(state, short_runs=short_runs, restart_at=at, automatic=True)
        case v.RestartDeferred():
            return replace(state, restart_at=None, start_owed=True)
        case v.GaveUp(short_runs):
            return replace(state, short_runs=short_runs, gave_up=True)
        case _ if state.run is None:
            return state
        case v.PortAssigned(_, port):
            return replace(state, run=replace(state.run, port=port), port=port)
        case v.ProcessUnhealthy(_, ailment, detail):
            return replace(state, fault=v.Fault(ailment, detail))
        case v.OutOfMemory(number, kills, at, detail):
            return replace(state, oom_kills=v.OomKills(number, kills, at, detail))
        case v.ProcessStarted(_, pid, epoch, guardian, at, start_ticks, realm):
            child, watcher = v.Child(realm, pid, start_ticks), v.Watcher(epoch, guardian)
            run = replace(state.run, child=child, started_at=at, watcher=watcher)
            return replace(state, run=run, realm=realm, spawn_error=None, fault=None)
        case v.SpawnFailed(_, error, code):
            failed = replace(state, run=replace(state.run, over=True), last_exit=None, fault=None)
            return replace(failed, spawn_error=error, spawn_code=code)
        case v.ProcessExited(_, kind, code, signal, at, _, cause):
            stopping = state.run.stopping and _without_child(state.run.stopping)
            run = replace(state.run, over=True, ready=False, stopping=stopping, signals=())
            # A probe may have failed only because the child had just ended.
            fault = state.fault if kind == "requested" else None
            exit = v.Exit(kind, code, signal, at, cause)
            return replace(state, run=run, last_exit=exit, fault=fault)
        case _:
            return replace(state, run=_evolve_run(state.run, event))


def _afresh(state: Process) -> Process:
    return replace(
        state, short_runs=0, restart_at=None, gave_up=False, spawn_error=None, fault=None
    )


def _begun(state: Process, run: Run) -> Process:
    number = run.generation.number
    kills = state.oom_kills if state.automatic and problems.known_kills(state) else None
    begun = replace(state, generation=number, run=run, oom_kills=kills)
    return replace(begun, start_owed=False, restart_at=None)


def _evolve_run(run: Run, event: v.RunEvent) -> Run:
    match event:
        case v.SpawnAbandoned():
            return replace(run, over=True)
        case v.ProcessReady():
            return replace(run, ready=True)
        case v.ProcessQuieted():
            return replace(run, quieted=True)
        case v.ProcessSeenAgain(_, _, epoch, guardian):
            return replace(run, watcher=v.Watcher(epoch, guardian))
        case v.SignalRequested(_, signal):
            return replace(run, signals=(*run.signals, signal))
        case v.SignalPassed():
            return replace(run, signals=run.signals[1:], signals_passed=run.signals_passed + 1)
        case v.StopBegun(_, signal, timeout, at, behind_dependents, hooks, order):
            stopping = v.Stopping(at, signal, timeout, None, behind_dependents, hooks, order=order)
            return replace(run, ready=False, stopping=stopping)
        case _:
            return replace(run, stopping=run.stopping and _evolve_stop(run, run.stopping, event))


def _evolve_stop(run: Run, stopping: v.Stopping, event: v.StopEvent) -> v.Stopping:
    match event:
        case v.DependentsStopped():
            return replace(stopping, behind_dependents=False)
        case v.HookEnded(_, "stop", None, at) if not run.over:
            return replace(stopping, hooks=(), sent_at=at, by_hook=True)
        case v.HookEnded():
            return replace(stopping, hooks=stopping.hooks[1:])
        case v.SignalSent(_, _, _, at):
            return replace(stopping, sent_at=at)
        case v.DescendantsSignalled():
            return stopping
        case v.StopTimedOut():
            return replace(stopping, signal="SIGKILL", sent_at=None, by_hook=False)


def _without_child(stopping: v.Stopping) -> v.Stopping:
    """A hook that has begun is left to end. Then whatever remains is signalled."""
    if stopping.by_hook:
        return replace(stopping, sent_at=None, by_hook=False)
    begun = () if stopping.behind_dependents else stopping.hooks[:1]
    return replace(stopping, behind_dependents=False, hooks=begun)


def pending(state: Process) -> list[v.ProcessEffect | Timer]:
    run = state.run
    if run is None:
        if state.restart_at is not None:
            return [Timer(state.restart_at, v.EndBackoff(state.generation))]
        waiting = state.start_owed and state.policy.after
        return [v.AwaitDependencies(state.generation, state.policy.after)] if waiting else []
    if run.child is None or run.watcher is None:
        return [_first_step(state, run)]
    generation, child, stopping = run.generation, run.child, run.stopping
    effects = _stop_step(run, child, stopping) if stopping else []
    if not run.over:
        effects.insert(0, v.Watch(generation, child, run.watcher))
    elif not _hook_owed(run):
        kill = stopping is None or stopping.signal == "SIGKILL"
        effects.insert(0, v.Clear(generation, child, kill))
    if run.signals:
        effects.append(v.PassSignal(generation, child, run.signals[0], run.signals_passed))
    if not stopping and not run.over:
        live = None if state.quiet else state.policy.live
        if hook := _quiet_owed(state, run):
            effects.append(v.RunHook(generation, hook, child, run.spec, run.port))
        if probe := live if run.ready else state.policy.ready:
            purpose: Literal["ready", "live"] = "live" if run.ready else "ready"
            effects.append(v.Check(generation, purpose, probe, child, run.spec, run.port))
        if state.policy.memory is not None:
            effects.append(v.WatchMemory(generation, child, state.policy.memory))
    return effects


def _first_step(state: Process, run: Run) -> v.ProcessEffect:
    if run.over:
        return v.Clear(run.generation, None, kill=True)
    if run.foreigner:
        return v.TakeOver(run.generation, run.foreigner)
    if run.stopping:
        return v.FindChild(run.generation)
    if run.ports and run.port is None:
        return v.ChoosePort(run.generation, run.ports, state.port)
    return v.Spawn(run.generation, run.spec, run.port, state.automatic)


def _stop_step(run: Run, child: v.Child, stopping: v.Stopping) -> list[v.ProcessEffect | Timer]:
    if stopping.behind_dependents:
        return [v.AwaitDependents(run.generation)]
    if hook := _hook_owed(run):
        return [v.RunHook(run.generation, hook, child, run.spec, run.port)]
    if stopping.sent_at is None:
        effect = v.SignalTop if _is_top_down(stopping) else v.SendSignal
        return [effect(run.generation, child, stopping.signal)]
    steps: list[v.ProcessEffect | Timer] = []
    # The timeout counts from the signal, so that time without an owner does not use it up.
    deadline = None if stopping.timeout is None else stopping.sent_at + stopping.timeout
    if _is_descending(stopping):
        steps.append(v.SignalOrphans(run.generation, child, stopping.signal, deadline))
    if deadline is not None and stopping.signal != "SIGKILL":
        steps.append(Timer(deadline, v.Escalate(run.generation.number)))
    return steps


def _is_top_down(stopping: v.Stopping) -> bool:
    return stopping.order == "top-down" and stopping.signal != "SIGKILL"


def _is_descending(stopping: v.Stopping) -> bool:
    """Whether the top of the tree has had the signal, and the rest is yet to get it."""
    return _is_top_down(stopping) and stopping.sent_at is not None and not stopping.by_hook


def _hook_owed(run: Run) -> v.Hook | None:
    stopping = run.stopping
    return (
        stopping.hooks[0]
        if stopping and stopping.hooks and not stopping.behind_dependents
        else None
    )


def _quiet_hook(state: Process) -> v.Hook | None:
    return next((hook for hook in state.policy.hooks if hook.name == "quiet"), None)


def _quiet_owed(state: Process, run: Run) -> v.Hook | None:
    return _quiet_hook(state) if state.quiet and run.ready and not run.quieted else None


def _signal_owed(run: Run) -> str | None:
    stopping = run.stopping
    if run.child is None or stopping is None or stopping.behind_dependents or stopping.hooks:
        return None
    return stopping.signal if stopping.sent_at is None else None


def a_run_is_of_the_latest_generation(state: Process) -> bool:
    return state.run is None or state.run.generation.number == state.generation


def a_run_is_never_dropped(state: Process) -> bool:
    tellers: tuple[type, ...] = (v.ChoosePort, v.Spawn, v.TakeOver, v.FindChild, v.Watch, v.Clear)
    if state.run and state.run.over:
        tellers += (v.RunHook,)
    return state.run is None or sum(isinstance(e, tellers) for e in pending(state)) == 1


def what_is_being_stopped_is_not_ready(state: Process) -> bool:
    return not (state.run and state.run.ready and (state.run.stopping or state.run.over))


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
        what_is_being_stopped_is_not_ready,
        what_is_not_wanted_is_on_its_way_out,
        a_restart_is_scheduled_only_without_a_run,
    ],
    final=is_blank,
    retain=AT_ONCE,
)
