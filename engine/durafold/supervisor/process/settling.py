"""Waits for what a request has set going."""

from collections.abc import Callable, Iterable

import trio

from durafold import Engine, Refused
from durafold.supervisor.output import streams
from durafold.supervisor.process.model import phase, process
from durafold.supervisor.process.rules import family
from durafold.supervisor.process.state import Process, Run

PATIENCE = 10.0
"""How long `up` and `scale` wait for processes to be executed."""
_OBSTACLE_POLL = 0.1


async def executed(engine: Engine, keys: Iterable[str], epoch: int) -> None:
    """Until each is gone, has been executed, or waits for another's probe or task."""
    ahead = list(keys)
    while ahead:
        for key in ahead:
            await _executed(engine, key, epoch)
        states = engine.states(process)
        waiting = {key: it.policy.after for key, it in states.items() if family.is_waiting(it)}
        met = {after for after in set(waiting.values()) if not family.unmet(states, after)}
        ahead = [key for key, after in waiting.items() if after in met]


async def _executed(engine: Engine, key: str, epoch: int) -> None:
    def held(state: Process) -> object:
        return family.is_waiting(state) and family.unmet(engine.states(process), state.policy.after)

    if engine.state(process, key).spec is None:
        await engine.wait(process, key, lambda state: state.run is None or state.spec)
    else:
        done = _started(await engine.wait(process, key, _adopted(epoch)), lambda run: run.child)
        await engine.wait(process, key, lambda state: done(state) or held(state))


async def ready(engine: Engine, key: str, asked: Process) -> None:
    """Until the start that was owed or under way in `asked` has succeeded. Refuses if it won't."""
    done = _started(asked, lambda run: run.ready)
    state = asked
    while not done(state):
        state = await engine.wait(process, key, lambda it: done(it) or family.is_waiting(it))
        if not done(state):
            _require_no_obstacle(engine, key)
            with trio.move_on_after(_OBSTACLE_POLL):
                await engine.wait(process, key, lambda it: not family.is_waiting(it))
    if state.spawn_error:
        why = streams.why_not_started(".", key, state.generation) or state.spawn_error
        raise Refused(state.spawn_code or "start_failed", f"{key} did not start: {why}")
    if state.wanted != "up":
        raise Refused("start_failed", f"{key} was told to stop while it was starting")
    if state.policy.ready and state.run is None and not state.start_owed:
        raise Refused("not_ready", f"{key} did not get ready: {_why_not_ready(state)}")


def _require_no_obstacle(engine: Engine, key: str) -> None:
    states = engine.states(process)
    if other := family.obstacle(states, key):
        raise Refused(
            "start_deferred",
            f"{key} comes after {other}, which is {phase(states[other])}: "
            "it will start once that is ready",
        )


def _why_not_ready(state: Process) -> str:
    if state.fault:
        return state.fault.detail
    exit = state.last_exit
    how = exit and (exit.signal or (exit.code is not None and f"exit code {exit.code}"))
    return f"it ended{f' with {how}' if how else ''}: see `durafold logs`"


def _adopted(epoch: int) -> Callable[[Process], bool]:
    """Whether no run is left that only an earlier owner has seen."""

    def adopted(state: Process) -> bool:
        return state.run is None or state.run.watcher is None or state.run.watcher.epoch >= epoch

    return adopted


def _started(asked: Process, far_enough: Callable[[Run], object]) -> Callable[[Process], bool]:
    """Whether the generation that was running or owed in `asked` has got there, or never will."""
    generation = asked.generation + asked.start_owed

    def started(state: Process) -> bool:
        if state.wanted != "up" or state.generation > generation:
            return True
        return state.generation == generation and (state.run is None or bool(far_enough(state.run)))

    return started
