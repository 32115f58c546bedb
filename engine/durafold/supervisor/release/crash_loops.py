"""Tells a crash loop in a fresh release, and whether the release before was in one. All pure.

A crash is an exit that nobody asked for, a failed spawn, or a stop for a failed probe or `activate`
hook. If the rollback fails, the new release stays active and its processes are restarted as usual.
"""

import math

from durafold.supervisor.process.problems import AILMENTS
from durafold.supervisor.process.rules import family
from durafold.supervisor.process.rules.family import States
from durafold.supervisor.process.state import Process, stage
from durafold.supervisor.release.vocabulary import CRASHES, Failure, NoteCrash, Watch


def next_crash(watch: Watch, states: States, id: str) -> NoteCrash | None:
    """One that the watch has yet to count."""
    counted = {it.process: it.generation for it in watch.crashes}
    for key, state in _lasting(states, id).items():
        crash = _last_crash(key, state)
        if crash is None or crash.generation <= counted.get(key, 0):
            continue
        if state.last_exit is None or watch.since <= state.last_exit.at <= watch.until:
            is_over = stage(state) in ("exited", "failed")
            return NoteCrash(id, crash, decisive=is_over or state.short_runs >= CRASHES)
    return None


def failing_until(states: States, id: str | None) -> float:
    """Until when the release counts as failing: a process recovers by lasting its `reset_after`."""
    ends = [0.0]
    for state in _lasting(states, id).values() if id else ():
        if state.gave_up or state.short_runs >= CRASHES - 1:
            run = state.run
            lasts = run.started_at + state.policy.backoff.reset_after if run and run.ready else None
            ends.append(lasts or math.inf)
    return max(ends)


def _lasting(states: States, id: str) -> dict[str, Process]:
    own = family.of_release(states, id).items()
    lasting = ((key, it) for key, it in own if not (it.policy.task or it.policy.schedule))
    return {key: it for key, it in lasting if it.wanted == "up"}


def _last_crash(key: str, state: Process) -> Failure | None:
    """A long run that ends with 0, or at its memory limit, is a worker's way to renew itself."""
    current, exit = stage(state), state.last_exit
    has_ended = current in ("exited", "failed")
    if current == "clearing" or not (has_ended or state.automatic):
        return None
    generation = state.generation - (state.run is not None)
    if exit is None:
        why = state.spawn_error
        return Failure(f"did not start: {why}", key, generation) if why else None
    cause = exit.cause
    is_routine = exit.kind == "clean" or (cause is not None and cause.reason == "memory")
    if is_routine and (current == "exited" or not state.short_runs):
        return None
    if cause and cause.reason in AILMENTS:
        return Failure(f"{AILMENTS[cause.reason]} ({cause.detail})", key, generation)
    return Failure("exited", key, generation, exit)
