"""When a process starts again without being told to."""

from durafold import Retry
from durafold.supervisor.process import vocabulary as v
from durafold.supervisor.process.state import Process, Run, phase


def why_up_starts(state: Process, command: v.Declare) -> v.StartReason | None:
    if state.wanted == "stopped" or state.start_owed:
        return None
    if state.wanted == "down" or state.gave_up:
        return "up"
    if command.spec != state.spec:
        return "changed"
    # Of a run that is not over, its watcher will tell.
    if (state.run is None or state.run.over) and state.realm not in ("", command.realm):
        return "reboot"
    if phase(state) == "exited" and (exit := state.last_exit):
        if _restarts(command.policy, exit):
            return "changed"
        if command.policy.task and command.policy.has_dependents and exit.kind != "clean":
            return "up"  # Others are waiting for it.
    return None


def sequel(state: Process, run: Run, now: float) -> list[v.ProcessEvent]:
    """What follows a run that nobody asked to end."""
    if state.wanted != "up" or state.start_owed:
        return []
    rule, backoff = state.policy.restart, state.policy.backoff
    exit = state.last_exit if run.child else None
    if exit and not state.fault and not _restarts(state.policy, exit):
        return []
    never_ready = state.fault is not None and state.fault.ailment == "not_ready"
    stable = exit and not never_ready and exit.at - run.started_at >= backoff.reset_after
    short_runs = 0 if stable else state.short_runs + 1
    if rule == "never" or (backoff.attempts is not None and short_runs >= backoff.attempts):
        return [v.GaveUp(short_runs)]
    schedule = Retry(delay=backoff.delay, factor=backoff.factor, max_delay=backoff.max_delay)
    delay = schedule.backoff(max(short_runs, 1)) or 0.0
    return [v.RestartScheduled(short_runs, delay, now + delay)]


def _restarts(policy: v.Policy, exit: v.Exit) -> bool:
    return policy.restart == "always" or (policy.restart == "on-failure" and exit.kind != "clean")
