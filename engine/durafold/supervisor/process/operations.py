"""Carries out `scale` and `adopt`, and passes the other requests for processes to commanding.py."""

from collections.abc import Callable, Iterable

import trio

from durafold import Engine, Reader, Refused, Send, replace
from durafold.kits.cleanup.model import cleanup
from durafold.os.processes import identity
from durafold.supervisor import status
from durafold.supervisor.containment.model import scope_of, why_stuck
from durafold.supervisor.control import requests as r
from durafold.supervisor.control.protocol import Status
from durafold.supervisor.output.wiring import Outputs, reroute
from durafold.supervisor.owner import up_down
from durafold.supervisor.owner.model import KEEP_UP, KEY, owner
from durafold.supervisor.process import declaring, foreign, specs
from durafold.supervisor.process import vocabulary as v
from durafold.supervisor.process.children import identity_of
from durafold.supervisor.process.model import process
from durafold.supervisor.process.rules import family, scaling
from durafold.supervisor.release import operations as releases

Request = (r.StartRequest | r.StopRequest | r.RestartRequest) | (
    r.SignalRequest | r.ScaleRequest | r.AdoptRequest
)

PATIENCE = 10.0
"""How long `up` and `scale` wait for processes to be executed."""


async def perform(engine: Engine, outputs: Outputs, request: Request, cause: str) -> Status:
    match request:
        case r.ScaleRequest():
            await releases.reach(engine, request)
            return await _scale(engine, request, cause)
        case r.AdoptRequest():
            return await _adopt(engine, outputs, request, cause)
    from durafold.supervisor.process import commanding  # Many an owner is never asked.

    return await commanding.perform(engine, request, cause)


async def _scale(engine: Engine, request: r.ScaleRequest, cause: str) -> Status:
    name, realm = request.name, identity.realm()
    stopped: dict[str, v.Process] = {}

    def scale(reader: Reader) -> list[Send]:
        nonlocal name, stopped
        name, sends = releases.scale(reader, request.name, request.replicas, realm)
        states = reader.states(process)
        others = (keys for other, keys in family.replicas(states).items() if other != name)
        up_down.require_room(request.replicas + sum(map(len, others)))
        stops = (send.key for send in sends if isinstance(send.command, v.Stop))
        stopped = {key: reader.state(process, key) for key in stops}
        return [KEEP_UP, *sends]

    await engine.read_and_send(owner, KEY, scale, cause=cause)
    for key, before in stopped.items():
        await until(engine, key, before, lambda run: False)
    keys = family.replicas(engine.states(process)).get(name, [])
    with trio.move_on_after(PATIENCE):
        await executed(engine, keys, 0)
    rows = status.describe_processes(engine.states(process), keys)
    return {"name": request.name, "processes": rows}


async def _adopt(engine: Engine, outputs: Outputs, request: r.AdoptRequest, cause: str) -> Status:
    name, number = family.split(request.name)
    if name not in request.plan.services:
        raise Refused("unknown_process", f"the config has no process named {name[:200]!r}")
    if request.plan.services[name].policy.role != "service":
        raise Refused("bad_request", f"{name} is no service, so it can't be adopted")
    if request.plan.services[name].policy.schedule:
        raise Refused("bad_request", f"{name} is a scheduled task, so it can't be adopted")
    with specs.until_committed():
        declare = declaring.store({name: request.plan.services[name]})[name]
        adopted = None
        while adopted is None:
            key = scaling.key_of(engine.states(process), name, number, declare.policy)
            adopted = await _try_to_adopt(engine, outputs, request, key, declare, cause)
    await until(engine, key, adopted, lambda run: run.child)
    return status.describe_processes(engine.states(process), [key])[0]


async def _try_to_adopt(
    engine: Engine,
    outputs: Outputs,
    request: r.AdoptRequest,
    key: str,
    declare: v.Declare,
    cause: str,
) -> v.Process | None:
    """None if another request came between the look at the kernel and the commit."""
    states, given = engine.states(process), request.process.child
    child = identity.Identity(declare.realm, given.pid, given.start_ticks)
    if not identity.is_running(child, declare.realm):
        raise Refused("no_such_process", f"pid {child.pid} has ended")
    others = (
        (other, identity_of(known))
        for other, state in states.items()
        if state.run and other != key and (known := state.run.known_child)
    )
    foreign.require_unsupervised(child, others)
    is_first = all(state.wanted == "down" for state in states.values())
    route = outputs.store(request.plan.output) if is_first else None
    name, number = family.split(request.name)
    foreigner = replace(request.process, child=v.Child(*child))
    command = v.Adopt(declare.spec, scaling.policy_of(declare.policy, number), foreigner)
    is_outdated = False

    def adopt(reader: Reader) -> list[Send] | None:
        nonlocal is_outdated
        now = reader.states(process)
        has_moved = scaling.key_of(now, name, number, declare.policy) != key
        if is_outdated := has_moved or not _adopted_in(now) <= _adopted_in(states):
            return None
        return [KEEP_UP, Send(process, key, command), *(reroute(reader, route) if route else ())]

    receipt = await engine.read_and_send(process, key, adopt, cause=cause)
    return None if is_outdated else receipt.state


def _adopted_in(states: family.States) -> set[v.Child]:
    runs = (state.run for state in states.values())
    return {run.foreigner.child for run in runs if run and run.foreigner}


async def executed(engine: Engine, keys: Iterable[str], epoch: int) -> None:
    """Until each is gone, has been executed, or waits for another's probe or task."""
    ahead = list(keys)
    while ahead:
        for key in ahead:
            await _executed(engine, key, epoch)
        states = engine.states(process)
        waiting = {
            key: state.policy.after for key, state in states.items() if family.is_waiting(state)
        }
        met = {after for after in set(waiting.values()) if not family.unmet(states, after)}
        ahead = [key for key, after in waiting.items() if after in met]


async def _executed(engine: Engine, key: str, epoch: int) -> None:
    def held(state: v.Process) -> object:
        return family.is_waiting(state) and family.unmet(engine.states(process), state.policy.after)

    def seen(state: v.Process) -> bool:
        """Whether no run is left that only an earlier owner has seen."""
        return state.run is None or state.run.watcher is None or state.run.watcher.epoch >= epoch

    if engine.state(process, key).spec is None:
        await engine.wait(process, key, lambda state: state.run is None or state.spec)
    else:
        done = started(await engine.wait(process, key, seen), lambda run: run.child)
        await engine.wait(process, key, lambda state: done(state) or held(state))


async def until(
    engine: Engine, key: str, asked: v.Process, done: Callable[[v.Run], object]
) -> None:
    """Waits until the run of `asked` has ended, or is `done`."""
    await engine.wait(
        process, key, lambda now: not now.run or now.generation > asked.generation or done(now.run)
    )


def require_closed(engine: Engine, keys: Iterable[str]) -> None:
    """Refuses if a cgroup has failed to close: something of that process may be alive."""
    for key in keys:
        if why := why_stuck(engine.state(cleanup, scope_of(key))):
            raise Refused("cleanup_pending", f"{key}: {why}")


def started(asked: v.Process, far_enough: Callable[[v.Run], object]) -> Callable[[v.Process], bool]:
    """Whether the generation that was running or owed in `asked` has got there, or never will."""
    generation = asked.generation + asked.start_owed

    def started(state: v.Process) -> bool:
        if state.wanted != "up" or state.generation > generation:
            return True
        return state.generation == generation and (state.run is None or bool(far_enough(state.run)))

    return started
