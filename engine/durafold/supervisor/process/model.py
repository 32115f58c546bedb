"""The rules for one supervised process. state.py names its stages, and rules/family.py its keys.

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
- Neither a changed config nor a deploy cuts a scheduled run short. Its removal waits for its end.
- Only what has been removed and has no run is forgotten, and only what is forgotten is erased.

Whether the process is wanted, whether it runs and whether it is ready are three separate facts.
A user's command changes what is wanted, and a handler's report changes what is known. After either,
`_next_step` starts or stops a run if the two differ.
"""

from collections.abc import Iterator
from functools import reduce
from typing import assert_never

from durafold import Context, Machine, Refused, Retry, Timer, replace
from durafold.kits.lifetimes import AT_ONCE
from durafold.supervisor.process import vocabulary as v
from durafold.supervisor.process.rules import activation, family
from durafold.supervisor.process.state import known_kills, stage
from durafold.supervisor.process.state import phase as phase
from durafold.supervisor.process.vocabulary import Process, ProcessEvent, Run

MOST_QUEUED_SIGNALS = 64

OOM_SECONDS = 5.0
"""An exit that is noticed this soon after an OOM kill is put down to it."""

_CHILD_ALIVE = ("starting", "ready", "stopping")
_STAYING = ("spawning", "starting", "ready")
"""The stages of a run that has neither ended nor been told to."""


def decide(state: Process, command: v.ProcessCommand, ctx: Context) -> list[ProcessEvent]:
    if not isinstance(command, v.Report):
        events = _obey(state, command, ctx)
    elif _is_awaited(state, command):
        events = _record(state, command, ctx)
    else:
        events = []  # The report is late, or a repeat. This is the only place that drops one.
    events += _next_step(reduce(evolve, events, state), ctx)
    if not activation.has_hook(state.policy):
        return events
    state = reduce(evolve, events, state)
    if fault := activation.fault(state):
        return events + _stop_unhealthy(state, fault.ailment, fault.detail, ctx)
    return events + activation.next_step(state)


def _obey(state: Process, command: v.UserCommand, ctx: Context) -> list[ProcessEvent]:
    run, current = state.run, stage(state)
    match command:
        case v.Declare():
            return _take_declaration(state, command)
        case v.Adopt(spec, policy, foreigner):
            if run is None:
                begun = v.AdoptionBegun(state.generation + 1, ctx.new_id(), spec, foreigner)
                return [*_declare(state, spec, policy), v.StartRequested("adopt"), begun]
            if run.foreigner and run.foreigner.child == foreigner.child:
                return []
            raise Refused("already_running", f"{ctx.key} has a process already: stop it first")
        case v.Start() | v.Restart() if state.spec is None:
            raise _unknown(ctx.key)
        case v.Start():
            return [] if state.start_owed or current in _STAYING else [v.StartRequested("start")]
        case v.Restart():
            return [] if state.start_owed else [v.StartRequested("restart")]
        case v.Stop("removed") if _is_left_to_end(state):
            return [] if state.removal_owed else [v.RemovalDeferred()]
        case v.Stop(reason, keep_scale):
            unchanged = state.wanted == {"stop": "stopped", "down": "down"}.get(reason)
            if state.spec is None or (unchanged and (keep_scale or not state.keeps_scale)):
                return []
            return [v.StopRequested(reason, keep_scale)]
        case v.Signal(signal):
            if is_removed(state):
                raise _unknown(ctx.key)
            if run is None or current not in _CHILD_ALIVE:
                raise Refused("not_running", f"{ctx.key} is {phase(state)}: nothing was signalled")
            if len(run.signals) >= MOST_QUEUED_SIGNALS:
                raise Refused("too_many_signals", f"{ctx.key} has yet to get the earlier signals")
            return [v.SignalRequested(state.generation, signal)]
        case v.Quiet(on) if on == state.quiet:
            return []
        case v.Quiet(True):
            return [v.QuietRequested()] if state.spec is not None and _quiet_hook(state) else []
        case v.Quiet() if current in _STAYING:
            # It does not wait for dependents, whose drain may take any time.
            stop = replace(_begin_stop(state, ctx), behind_dependents=False)
            return [v.QuietLifted(), v.StartRequested("restart"), stop]
        case v.Quiet():
            return [v.QuietLifted()]
        case v.SetActive():
            return activation.obey(state, command)
        case v.Forget():
            if not is_removed(state):
                raise Refused("still_in_use", f"{ctx.key} is declared or still runs")
            return [] if is_blank(state) else [v.ProcessForgotten()]
    assert_never(command)


def _unknown(key: str) -> Refused:
    return Refused("unknown_process", f"there is no process named {key!r}")


def _declare(state: Process, spec: str, policy: v.Policy) -> list[ProcessEvent]:
    is_same = (spec, policy) == (state.spec, state.policy) and not state.removal_owed
    return [] if is_same else [v.ProcessDeclared(spec, policy)]


def _take_declaration(state: Process, command: v.Declare) -> list[ProcessEvent]:
    spec, policy = command.spec, command.policy
    events = _declare(state, spec, policy)
    if why := why_up_starts(state, command):
        return [*events, v.StartRequested(why)]
    if state.wanted == "up" and policy.schedule and not state.policy.task:
        events.append(v.StopRequested("scheduled"))  # As a service, it would never have ended.
    elif command.chosen is False and state.wanted == "up" and _has_rebooted(state, command):
        events.append(v.StopRequested("reboot"))
    if command.chosen is not False:
        return events or ([v.ProcessDeclared(spec, policy)] if state.left_out else [])
    after = reduce(evolve, events, state)
    is_passed_over = after.wanted == "down" and (policy.autostart or policy.schedule)
    return [*events, v.LeftOut()] if is_passed_over and not after.left_out else events


def _has_rebooted(state: Process, command: v.Declare) -> bool:
    return state.realm not in ("", command.realm)


def _is_left_to_end(state: Process) -> bool:
    is_running = stage(state) in _STAYING or (stage(state) == "clearing" and state.wanted == "up")
    policy = state.policy
    is_by_hand = policy.task and not policy.autostart and policy.role == "companion"
    return is_running and (policy.schedule is not None or is_by_hand) and not policy.drain_at_switch


def concerns_up(state: Process, command: v.Declare) -> bool:
    """Whether `up` has the process to start, or its schedule."""
    return bool(why_up_starts(state, command)) or (state.left_out and command.chosen is not False)


def why_up_starts(state: Process, command: v.Declare) -> v.StartReason | None:
    """None if `up` leaves the process as it is."""
    policy = command.policy
    if policy.schedule:
        return None
    if command.chosen and state.wanted == "stopped" and policy.scaled != 0:
        return "up"
    if command.chosen or (command.chosen is None and policy.autostart):
        return _why_it_is_due(state, command)
    # One that was started goes on running as the config says. A task is not begun anew.
    is_running = stage(state) in (*_STAYING, "backoff") and not _has_rebooted(state, command)
    return "changed" if is_running and command.spec != state.spec and not policy.task else None


def _why_it_is_due(state: Process, command: v.Declare) -> v.StartReason | None:
    if state.wanted == "stopped" or state.start_owed:
        return None
    if state.wanted == "down" or state.gave_up:
        return "up"
    if command.spec != state.spec:
        return "changed"
    # While a run has not ended, it is `Watch` that finds out about a reboot.
    if (state.run is None or state.run.over) and _has_rebooted(state, command):
        return "reboot"
    if stage(state) == "exited" and (exit := state.last_exit):
        if _restarts(command.policy, exit):
            return "changed"
        if command.policy.task and command.policy.has_dependents and exit.kind != "clean":
            return "up"  # Others are waiting for it.
    return None


def _is_awaited(state: Process, report: v.AnyReport) -> bool:
    """Each kind of report is news in some stages only, and only about the latest generation."""
    if report.generation != state.generation:
        return False
    run, current = state.run, stage(state)
    step = run.stopping.step if run and run.stopping else None
    match report:
        case v.EndBackoff():
            return current == "backoff"
        case v.NoteDependenciesMet():
            return current == "waiting"
        case v.NoteFilesChanged():
            return _minds_files(state)
        case _ if run is None:
            return False
        case v.NotePort():
            return current == "spawning" and run.port is None
        case v.NoteNotStarted(error=None):
            return current == "cancelling"
        case v.NoteStarted() | v.NoteNotStarted():
            return current in ("spawning", "cancelling")
        case v.NoteReady():
            return current == "starting"
        case v.NoteUnhealthy():
            return current in ("starting", "ready")
        case v.NoteSeen(_, watcher):
            return current in _CHILD_ALIVE and watcher != run.watcher
        case v.NoteOomKills(_, kills):
            return current in _CHILD_ALIVE and kills > known_kills(state)
        case v.NoteSignalPassed(_, number):
            return bool(run.signals) and number == run.signals_passed
        case v.NoteDependentsGone(_, requests_left):
            return step == "dependents" or (step == "requests" and not requests_left)
        case v.NoteHookEnded(_, name):
            return (hook := _hook_owed(state, run)) is not None and hook.name == name
        case v.NoteSignalled(_, signal):
            return step == "signal" and run.child is not None and signal == _stop(run).signal
        case v.NoteDescendantsSignalled():
            return step == "descendants"
        case v.Escalate():
            return step in ("descendants", "grace")
        case v.NoteExited():
            return current in _CHILD_ALIVE
        case v.NoteCleared():
            return current == "clearing"
    assert_never(report)


def _record(state: Process, report: v.AnyReport, ctx: Context) -> list[ProcessEvent]:
    number = state.generation
    match report:
        case v.EndBackoff() if state.policy.after:
            return [v.RestartDeferred()]
        case v.EndBackoff() | v.NoteDependenciesMet():
            return [_begin_spawn(state, ctx)]
        case v.NoteFilesChanged(_, file, others):
            return [v.FilesChanged(file, others), v.StartRequested("files")]
        case v.NotePort(_, port):
            return [v.PortAssigned(number, port)]
        case v.NoteNotStarted(_, str(error), code):
            return [v.SpawnFailed(number, error, code)]
        case v.NoteNotStarted():
            return [v.SpawnAbandoned(number)]
        case v.NoteStarted(_, child, at, by):
            pid, ticks = child.pid, child.start_ticks
            return [v.ProcessStarted(number, pid, by.epoch, by.guardian, at, ticks, child.realm)]
        case v.NoteReady():
            return [v.ProcessReady(number)]
        case v.NoteUnhealthy(_, ailment, detail):
            return _stop_unhealthy(state, ailment, detail, ctx)
        case v.NoteSeen(_, watcher):
            pid = _child(_run(state)).pid
            return [v.ProcessSeenAgain(number, pid, watcher.epoch, watcher.guardian)]
        case v.NoteOomKills(_, kills, detail):
            return [v.OutOfMemory(number, kills, ctx.now, detail)]
        case v.NoteSignalPassed():
            return [v.SignalPassed(number, _run(state).signals[0])]
        case v.NoteDependentsGone(_, requests_left):
            return [v.DependentsStopped(number, requests_left)]
        case v.NoteHookEnded(_, "activate", str(failure)):
            return _stop_unhealthy(state, "not_activated", failure, ctx)
        case v.NoteHookEnded(_, "activate"):
            return [v.ProcessActivated(number)]
        case v.NoteHookEnded(_, _, failure) if stage(state) == "ready":
            if activation.has_hook(state.policy):
                return [v.DeactivationEnded(number, failure)]
            return [v.ProcessQuieted(number, failure)]
        case v.NoteHookEnded(_, name, failure):
            return [v.HookEnded(number, name, failure, ctx.now)]
        case v.NoteSignalled(_, signal, processes):
            return [v.SignalSent(number, signal, processes, ctx.now)]
        case v.NoteDescendantsSignalled(_, pids):
            return [v.DescendantsSignalled(number, _stop(_run(state)).signal, pids)]
        case v.Escalate():
            return [v.StopTimedOut(number)]
        case v.NoteExited():
            return _record_exit(state, report, ctx)
        case v.NoteCleared(_, lost_bytes):
            return [v.GenerationEnded(number, lost_bytes), *_restart_or_give_up(state, ctx.now)]
    assert_never(report)


def _stop_unhealthy(
    state: Process, ailment: v.Ailment, detail: str, ctx: Context
) -> list[ProcessEvent]:
    # It does not wait for dependents, whose drain may be waiting for its successor. If it has
    # none, and only uses too much memory, it first answers its open requests.
    stop = _begin_stop(state, ctx)
    if state.policy.has_dependents or ailment != "memory":
        stop = replace(stop, behind_dependents=False)
    return [v.ProcessUnhealthy(state.generation, ailment, detail), stop]


def _record_exit(state: Process, note: v.NoteExited, ctx: Context) -> list[ProcessEvent]:
    at = ctx.now if note.at is None else note.at
    kind = classify(_run(state), note.code, note.signal, note.at)
    cause = _cause_of_exit(state, kind, ctx.now)
    events: list[ProcessEvent] = [
        v.ProcessExited(state.generation, kind, note.code, note.signal, at, note.unattended, cause)
    ]
    if note.leftovers and stage(state) != "stopping":
        # What a dead child left behind just gets the signal.
        events.append(replace(_begin_stop(state, ctx), behind_dependents=False, hooks=()))
    rebooted = note.other_realm and family.returns_after_a_reboot(ctx.key)
    if rebooted and _wants_this_run(state):
        returns = state.policy.autostart
        events.append(v.StartRequested("reboot") if returns else v.StopRequested("reboot"))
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


def _cause_of_exit(state: Process, kind: v.ExitKind, now: float) -> v.Cause | None:
    if kind == "requested":
        return v.Cause(state.fault.ailment, state.fault.detail) if state.fault else None
    # A shell or a master may outlive the victim, and then end with a code of its own.
    kills = state.oom_kills if known_kills(state) and kind != "clean" else None
    return v.Cause("oom", kills.detail) if kills and now - kills.at <= OOM_SECONDS else None


def _restart_or_give_up(state: Process, now: float) -> list[ProcessEvent]:
    """Applies the restart rule to a run that has ended. A failed spawn counts as a short run."""
    run, policy, backoff = _run(state), state.policy, state.policy.backoff
    exit = state.last_exit if run.child else None
    if not _wants_this_run(state) or (exit and not state.fault and not _restarts(policy, exit)):
        return []
    never_ready = state.fault is not None and state.fault.ailment in ("not_ready", "not_activated")
    stable = exit and not never_ready and exit.at - run.started_at >= backoff.reset_after
    short_runs = 0 if stable else state.short_runs + 1
    too_many = backoff.attempts is not None and short_runs >= backoff.attempts
    if policy.restart == "never" or too_many:
        return [v.GaveUp(short_runs)]
    schedule = Retry(delay=backoff.delay, factor=backoff.factor, max_delay=backoff.max_delay)
    delay = schedule.backoff(max(short_runs, 1)) or 0.0
    return [v.RestartScheduled(short_runs, delay, now + delay)]


def _restarts(policy: v.Policy, exit: v.Exit) -> bool:
    return policy.restart == "always" or (policy.restart == "on-failure" and exit.kind != "clean")


def _wants_this_run(state: Process) -> bool:
    """False once somebody has asked for the run to be stopped or replaced."""
    return state.wanted == "up" and not state.start_owed


def _minds_files(state: Process) -> bool:
    """A start that is owed will read them anyway."""
    return bool(state.policy.watch) and _wants_this_run(state) and not state.policy.schedule


def _next_step(state: Process, ctx: Context) -> list[ProcessEvent]:
    current = stage(state)
    if state.removal_owed and state.run is None:
        return [v.StopRequested("removed")]
    if current == "due":
        return [_begin_spawn(state, ctx)]
    if current in _STAYING and not _wants_this_run(state):
        return [_begin_stop(state, ctx)]
    if current == "starting" and state.policy.ready is None:
        return [v.ProcessReady(state.generation)]
    return []


def _begin_spawn(state: Process, ctx: Context) -> v.SpawnBegun:
    assert state.spec is not None, "a removed process is never started"
    since = ctx.now if state.policy.watch else None
    return v.SpawnBegun(state.generation + 1, ctx.new_id(), state.spec, since)


def _begin_stop(state: Process, ctx: Context) -> v.StopBegun:
    policy = state.policy
    return v.StopBegun(
        state.generation,
        policy.stop_signal,
        policy.stop_timeout,
        ctx.now,
        behind_dependents=policy.has_dependents or policy.role == "proxied",
        hooks=activation.stop_hooks(state, _run(state)),
        order=policy.stop_order,
    )


def evolve(state: Process, event: ProcessEvent) -> Process:
    match event:
        case v.ProcessDeclared(spec, policy):
            return replace(state, spec=spec, policy=policy, left_out=False, removal_owed=False)
        case v.FilesChanged(file):
            return replace(state, changed_file=file)
        case v.StartRequested():
            state = state if event.reason == "files" else replace(state, changed_file=None)
            state = replace(_without_failures(state), left_out=False)
            return replace(state, wanted="up", start_owed=True, automatic=False, keeps_scale=False)
        case v.StopRequested(reason, keep_scale):
            return replace(
                _without_failures(state),
                spec=None if reason == "removed" else state.spec,
                wanted="stopped" if reason == "stop" else "down",
                start_owed=False,
                quiet=state.quiet and reason == "stop",
                to_be_active=state.to_be_active and reason == "stop",
                keeps_scale=keep_scale,
                left_out=False,
                removal_owed=state.removal_owed and reason != "removed",
            )
        case v.RemovalDeferred():
            return replace(state, removal_owed=True)
        case v.LeftOut():
            return replace(state, left_out=True)
        case v.QuietRequested() | v.QuietLifted():
            return replace(state, quiet=isinstance(event, v.QuietRequested))
        case v.ActivationRequested():
            return replace(state, to_be_active=True, insisted=False)
        case v.DeactivationRequested(insist):
            return replace(state, to_be_active=False, insisted=insist)
        case v.ProcessForgotten():
            return Process()

        case v.SpawnBegun(number, id, spec, since):
            state = replace(state, watched_since=since)
            return _with_run(state, Run(v.Generation(number, id), spec, ports=state.policy.ports))
        case v.AdoptionBegun(number, id, spec, foreigner):
            run = Run(v.Generation(number, id), spec, port=foreigner.port, foreigner=foreigner)
            return _with_run(replace(state, port=run.port, watched_since=None), run)
        case v.PortAssigned(_, port):
            return replace(state, run=replace(_run(state), port=port), port=port)
        case v.SpawnFailed(_, error, code):
            failed = replace(state, run=replace(_run(state), over=True), last_exit=None, fault=None)
            return replace(failed, spawn_error=error, spawn_code=code)
        case v.ProcessStarted(_, pid, epoch, guardian, at, start_ticks, realm):
            child, watcher = v.Child(realm, pid, start_ticks), v.Watcher(epoch, guardian)
            run = replace(_run(state), child=child, started_at=at, watcher=watcher)
            return replace(state, run=run, realm=realm, spawn_error=None, fault=None)
        case v.ProcessUnhealthy(_, ailment, detail):
            return replace(state, fault=v.Fault(ailment, detail))
        case v.OutOfMemory(number, kills, at, detail):
            return replace(state, oom_kills=v.OomKills(number, kills, at, detail))
        case v.ProcessExited(_, kind, code, signal, at, _, cause):
            run = replace(_run(state), over=True, ready=False, signals=())
            run = replace(run, stopping=run.stopping and _without_child(run.stopping))
            # A probe may have failed only because the child had just ended.
            fault = state.fault if kind == "requested" else None
            exit = v.Exit(kind, code, signal, at, cause)
            return replace(state, run=run, last_exit=exit, fault=fault)
        case v.GenerationEnded():
            return replace(state, run=None)

        case v.RestartScheduled(short_runs, _, at):
            return replace(state, short_runs=short_runs, restart_at=at, automatic=True)
        case v.RestartDeferred():
            return replace(state, restart_at=None, start_owed=True)
        case v.GaveUp(short_runs):
            return replace(state, short_runs=short_runs, gave_up=True)
    return replace(state, run=_evolve_run(_run(state), event))


def _without_failures(state: Process) -> Process:
    return replace(
        state, short_runs=0, restart_at=None, gave_up=False, spawn_error=None, fault=None
    )


def _with_run(state: Process, run: Run) -> Process:
    kills = state.oom_kills if state.automatic and known_kills(state) else None
    begun = replace(state, generation=run.generation.number, run=run, oom_kills=kills)
    return replace(begun, start_owed=False, restart_at=None)


def _evolve_run(run: Run, event: v.RunEvent) -> Run:
    match event:
        case v.SpawnAbandoned():
            return replace(run, over=True)
        case v.ProcessReady():
            return replace(run, ready=True)
        case v.ProcessQuieted():
            return replace(run, quieted=True)
        case v.ActivationBegun():
            return replace(run, activation="activating", quiet_failure=None)
        case v.ProcessActivated():
            return replace(run, activation="active")
        case v.DeactivationBegun():
            return replace(run, activation="quieting")
        case v.DeactivationEnded(_, failure):
            return activation.after_quiet_hook(run, failure)
        case v.HookEnded(_, "quiet", failure):
            run = activation.after_quiet_hook(run, failure)
        case v.ProcessSeenAgain(_, _, epoch, guardian):
            return replace(run, watcher=v.Watcher(epoch, guardian))
        case v.SignalRequested(_, signal):
            return replace(run, signals=(*run.signals, signal))
        case v.SignalPassed():
            return replace(run, signals=run.signals[1:], signals_passed=run.signals_passed + 1)
        case v.StopBegun(_, signal, timeout, at, behind_dependents, hooks, order):
            stopping = v.Stopping(at, signal, timeout, None, behind_dependents, hooks, order=order)
            return replace(run, ready=False, stopping=stopping)
    return replace(run, stopping=_evolve_stop(_stop(run), event, run.over))


def _evolve_stop(stopping: v.Stopping, event: v.StopEvent, exited: bool) -> v.Stopping:
    match event:
        case v.DependentsStopped(_, left):
            return replace(stopping, behind_dependents=left, requests_left=left)
        case v.HookEnded(hook="stop", failure=None) if not exited:
            return replace(stopping, hooks=(), sent_at=event.at, by_hook=True)
        case v.HookEnded():
            return replace(stopping, hooks=stopping.hooks[1:])
        case v.SignalSent():
            return replace(stopping, sent_at=event.at)
        case v.DescendantsSignalled():
            return stopping
        case v.StopTimedOut():
            return replace(stopping, signal="SIGKILL", sent_at=None, by_hook=False)
    assert_never(event)


def _without_child(stopping: v.Stopping) -> v.Stopping:
    """A hook that has begun is left to end. Then whatever remains is signalled."""
    if stopping.by_hook:
        return replace(stopping, sent_at=None, by_hook=False)
    begun = stopping.hooks[:1] if stopping.step == "hook" else ()
    return replace(stopping, behind_dependents=False, requests_left=False, hooks=begun)


def pending(state: Process) -> list[v.ProcessEffect | Timer]:
    effects = _for_the_stage(state)
    if _minds_files(state) and state.spec:
        patterns, since = state.policy.watch, state.watched_since
        effects.append(v.WatchFiles(state.generation, state.spec, patterns, since))
    return effects


def _for_the_stage(state: Process) -> list[v.ProcessEffect | Timer]:
    current = stage(state)
    match current:
        case "stopped" | "exited" | "failed" | "due":
            return []
        case "backoff":
            assert state.restart_at is not None
            return [Timer(state.restart_at, v.EndBackoff(state.generation))]
        case "waiting":
            return [v.AwaitDependencies(state.generation, state.policy.after)]
    run = _run(state)
    match current:
        case "spawning" | "cancelling" if run.foreigner:
            return [v.TakeOver(run.generation, run.foreigner)]
        case "spawning" if run.ports and run.port is None:
            if run.ports.low == run.ports.high:
                return [v.ClaimPort(run.generation, run.ports.low)]
            return [v.ChoosePort(run.generation, run.ports, state.port)]
        case "spawning":
            return [v.Spawn(run.generation, run.spec, run.port, state.automatic)]
        case "cancelling":
            return [v.FindChild(run.generation)]
        case "starting" | "ready":
            return [_watch(run), *_next_signal(run), *_checks(state, run)]
        case "stopping":
            return [_watch(run), *_stop_effects(run), *_next_signal(run)]
        case "clearing" if run.child is None or run.stopping is None:
            return [v.Clear(run.generation, run.child, kill=True)]
        case "clearing" if _stop(run).step == "hook":
            return _stop_effects(run)
        case "clearing":
            kill = _stop(run).signal == "SIGKILL"
            return [v.Clear(run.generation, run.child, kill), *_stop_effects(run)]
    assert_never(current)


def _watch(run: Run) -> v.Watch:
    assert run.watcher, "a child is recorded together with its watcher"
    return v.Watch(run.generation, _child(run), run.watcher)


def _next_signal(run: Run) -> list[v.PassSignal]:
    first = run.signals[:1]
    return [v.PassSignal(run.generation, _child(run), name, run.signals_passed) for name in first]


def _checks(state: Process, run: Run) -> Iterator[v.ProcessEffect]:
    generation, child, policy = run.generation, _child(run), state.policy
    if hook := _hook_owed(state, run):
        yield v.RunHook(generation, hook, child, run.spec, run.port)
    if policy.ready and not run.ready:
        yield v.Check(generation, "ready", policy.ready, child, run.spec, run.port)
    if policy.live and run.ready and not state.quiet and activation.of(state) in (None, "active"):
        yield v.Check(generation, "live", policy.live, child, run.spec, run.port)
    if policy.memory is not None:
        yield v.WatchMemory(generation, child, policy.memory)


def _stop_effects(run: Run) -> list[v.ProcessEffect | Timer]:
    generation, child, stop = run.generation, _child(run), _stop(run)
    timer = [] if stop.deadline is None else [Timer(stop.deadline, v.Escalate(generation.number))]
    match stop.step:
        case "dependents":
            return [v.AwaitDependents(generation)]
        case "requests":
            return [v.AwaitRequests(generation)]
        case "hook":
            return [v.RunHook(generation, stop.hooks[0], child, run.spec, run.port)]
        case "signal" if stop.order == "at-once" or stop.signal == "SIGKILL":
            return [v.SendSignal(generation, child, stop.signal)]
        case "signal":
            return [v.SignalTop(generation, child, stop.signal)]
        case "descendants":
            return [v.SignalOrphans(generation, child, stop.signal, stop.deadline), *timer]
        case "grace":
            return [*timer]
        case "killed":
            return []
    assert_never(stop.step)


def _hook_owed(state: Process, run: Run) -> v.Hook | None:
    """The next hook of a stop, or the hook of a process that is to go on running."""
    if run.stopping:
        return run.stopping.hooks[0] if run.stopping.step == "hook" else None
    if activation.has_hook(state.policy):
        return activation.hook_owed(state) if run.ready else None
    return _quiet_hook(state) if state.quiet and run.ready and not run.quieted else None


def _quiet_hook(state: Process) -> v.Hook | None:
    return next((hook for hook in state.policy.hooks if hook.name == "quiet"), None)


def _run(state: Process) -> Run:
    assert state.run, f"a process that is {stage(state)} has no run"
    return state.run


def _child(run: Run) -> v.Child:
    assert run.child, f"generation {run.generation.number} has no child"
    return run.child


def _stop(run: Run) -> v.Stopping:
    assert run.stopping, f"generation {run.generation.number} is not being stopped"
    return run.stopping


def is_removed(state: Process) -> bool:
    return state.spec is None and state.run is None


def is_blank(state: Process) -> bool:
    """Whether it is the initial state, so that erasing the instance changes nothing."""
    return state == Process()


def a_run_is_of_the_latest_generation(state: Process) -> bool:
    return state.run is None or state.run.generation.number == state.generation


def a_run_is_never_dropped(state: Process) -> bool:
    tellers: tuple[type, ...] = (v.ClaimPort, v.ChoosePort, v.Spawn, v.TakeOver, v.FindChild)
    tellers += (v.Watch, v.Clear)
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
