"""The rules for a process that has an `activate` hook. Its release says whether it is to be active.

Each generation begins inactive, and its two hooks take turns:

    inactive -> activating -> active -> quieting -> inactive
                    ^                       `-> doubtful, if the quiet hook fails
                    `------------------------------'

A hook that has begun is left to end. One that failed may have had its effect all the same, so the
process may be active from the start of its activation until a quiet hook has succeeded, or nothing
of the generation is left. A generation whose activation fails is stopped, and stays `activating`.
"""

from durafold import replace
from durafold.supervisor.process import vocabulary as v
from durafold.supervisor.process.state import Hook, HookName, Policy, Process, Run, stage


def has_hook(policy: Policy) -> bool:
    return _hook(policy, "activate") is not None


def of(state: Process) -> v.Activation | None:
    """None if the process has no such hook."""
    if not has_hook(state.policy):
        return None
    return state.run.activation if state.run else "inactive"


def may_be_active(state: Process) -> bool:
    """Or may become so by itself."""
    return of(state) is not None and (state.to_be_active or of(state) != "inactive")


def is_owed(state: Process) -> bool:
    """Whether it is to be active, and has yet to become so."""
    return state.to_be_active and of(state) not in (None, "active")


def obey(state: Process, command: v.SetActive) -> list[v.ProcessEvent]:
    if state.spec is None or not has_hook(state.policy):
        return []
    if command.on:
        return [] if state.to_be_active else [v.ActivationRequested()]
    is_news = state.to_be_active or (may_be_active(state) and command.insist != state.insisted)
    return [v.DeactivationRequested(command.insist)] if is_news else []


def next_step(state: Process) -> list[v.ProcessEvent]:
    if stage(state) != "ready":
        return []
    if state.to_be_active and of(state) in ("inactive", "doubtful"):
        return [v.ActivationBegun(state.generation)]
    if not state.to_be_active and of(state) == "active":
        return [v.DeactivationBegun(state.generation)]
    return []


def fault(state: Process) -> v.Fault | None:
    """Why the generation has to be stopped, if that is the only way left to make it inactive."""
    run = state.run
    if run and stage(state) == "ready" and of(state) == "doubtful" and state.insisted:
        return v.Fault("not_quieted", run.quiet_failure or "")
    return None


def hook_owed(state: Process) -> Hook | None:
    """By a generation that is not being stopped."""
    if of(state) == "activating":
        return _hook(state.policy, "activate")
    return _hook(state.policy, "quiet") if of(state) == "quieting" else None


def stop_hooks(state: Process, run: Run) -> tuple[Hook, ...]:
    """What is quiet already is not quieted again: by then another may be active."""
    is_quiet = run.quieted or of(state) == "inactive"
    passed_over = ("activate", "quiet") if is_quiet else ("activate",)
    return tuple(hook for hook in state.policy.hooks if hook.name not in passed_over)


def after_quiet_hook(run: Run, failure: str | None) -> Run:
    """An activation that was cut short or timed out may reach the process after the quiet hook."""
    if run.activation not in ("active", "quieting"):
        return run
    return replace(run, activation="doubtful" if failure else "inactive", quiet_failure=failure)


def _hook(policy: Policy, name: HookName) -> Hook | None:
    return next((hook for hook in policy.hooks if hook.name == name), None)
