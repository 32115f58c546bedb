"""Carries out the requests that name a process: start, stop, restart, signal, scale and adopt."""

from collections.abc import Callable, Iterable
from functools import partial

import trio

from durafold import Engine, Reader, Refused, Send, replace
from durafold.kits.cleanup.model import cleanup
from durafold.os.processes import identity
from durafold.supervisor import status
from durafold.supervisor.config.values import Mistake, stop_signal
from durafold.supervisor.containment.model import scope_of, why_stuck
from durafold.supervisor.control import requests as r
from durafold.supervisor.control.protocol import Status
from durafold.supervisor.instance.model import instance
from durafold.supervisor.instance.plan import canonical
from durafold.supervisor.output import streams
from durafold.supervisor.output.wiring import Outputs, reroute
from durafold.supervisor.owner import up_down
from durafold.supervisor.owner.model import KEEP_AUTHORITY, KEEP_UP, KEY, owner
from durafold.supervisor.process import declaring, foreign, roster, specs
from durafold.supervisor.process import vocabulary as v
from durafold.supervisor.process.children import identity_of
from durafold.supervisor.process.model import phase, process
from durafold.supervisor.process.rules import family, scaling
from durafold.supervisor.release import operations as releases
from durafold.supervisor.release.model import KEY as RELEASES
from durafold.supervisor.release.model import release
from durafold.supervisor.waiting import first_of, next_event

Request = (r.StartRequest | r.StopRequest | r.RestartRequest) | (
    r.SignalRequest | r.ScaleRequest | r.AdoptRequest
)

PATIENCE = 10.0
"""How long `up` and `scale` wait for processes to be executed."""
_OBSTACLE_PAUSE = 0.1
"""A search for an obstacle looks at every process, so the changes of this long share one."""


async def perform(engine: Engine, outputs: Outputs, request: Request, cause: str) -> Status:
    if not isinstance(request, r.AdoptRequest):
        await releases.reach(engine, request)
    match request:
        case r.StartRequest() | r.RestartRequest():
            return await _start(engine, request, cause)
        case r.StopRequest():
            return await _stop(engine, request, cause)
        case r.SignalRequest():
            return await _signal(engine, request, cause)
        case r.ScaleRequest():
            return await _scale(engine, request, cause)
        case r.AdoptRequest():
            return await _adopt(engine, outputs, request, cause)


def _resolve(engine: Engine, name: str) -> list[str]:
    try:
        return roster.resolve(engine.states(process), name, engine.state(release, RELEASES).active)
    except Refused:
        host = canonical(name.rpartition("@")[2])
        if (found := engine.states(instance).get(host)) and found.setup:
            advice = f"use `durafold instance park {host}` or `durafold instance wake {host}`"
            raise Refused("unknown_process", f"{host} is an instance: {advice}") from None
        raise


async def _start(engine: Engine, request: r.StartRequest | r.RestartRequest, cause: str) -> Status:
    keys = _resolve(engine, request.name)
    require_closed(engine, keys)
    if isinstance(request, r.RestartRequest):
        _require_env_files(engine, keys)
    command = v.Start() if isinstance(request, r.StartRequest) else v.Restart()
    asked = await _send(engine, request, keys, command, cause)
    refusals = []

    async def settle(key: str) -> None:
        try:
            await _ready(engine, key, asked[key])
        except Refused as refusal:
            refusals.append(refusal)

    async with trio.open_nursery() as nursery:
        for key in keys:
            nursery.start_soon(settle, key)
    if refusals:
        raise refusals[0]
    return _describe(engine, request.name, keys)


def _require_env_files(engine: Engine, keys: list[str]) -> None:
    """Refuses to stop a running process that could not be started again."""
    states = engine.states(process)
    running = {states[key].spec: key for key in keys if states[key].run}
    for digest, key in running.items():
        if why := declaring.env_file_problem(digest):
            raise Refused("start_failed", f"{key} is left running, since {why}")


async def _stop(engine: Engine, request: r.StopRequest, cause: str) -> Status:
    keys = _resolve(engine, request.name)
    if engine.state(owner, KEY).phase == "up":
        asked = await _send(engine, request, keys, v.Stop(), cause)
    else:  # `down` is stopping them already.
        asked = {key: engine.state(process, key) for key in keys}
    for key, before in asked.items():
        await _until(engine, key, before, lambda run: False)
    require_closed(engine, keys)
    return _describe(engine, request.name, keys)


async def _signal(engine: Engine, request: r.SignalRequest, cause: str) -> Status:
    try:
        command = v.Signal(stop_signal(request.signal))
    except Mistake as mistake:
        raise Refused("bad_request", f"signal: {mistake}") from None
    states = engine.states(process)
    keys = _resolve(engine, request.name)
    alive = [key for key in keys if (run := states[key].run) and run.child and not run.over]
    for key, asked in (await _send(engine, request, alive or keys, command, cause)).items():
        await _until(engine, key, asked, lambda run: not run.signals)
    return _describe(engine, request.name, keys)


async def _until(
    engine: Engine, key: str, asked: v.Process, done: Callable[[v.Run], object]
) -> None:
    """Waits until the run of `asked` has ended, or is `done`."""
    await engine.wait(
        process, key, lambda now: not now.run or now.generation > asked.generation or done(now.run)
    )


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
        await _until(engine, key, before, lambda run: False)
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
    with specs.until_committed():
        declare = declaring.store({name: request.plan.services[name]})[name]
        adopted = None
        while adopted is None:
            key = scaling.key_of(engine.states(process), name, number, declare.policy)
            adopted = await _try_to_adopt(engine, outputs, request, key, declare, cause)
    await _until(engine, key, adopted, lambda run: run.child)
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


async def _send(
    engine: Engine, request: r.ProcessRequest, keys: list[str], command: v.UserCommand, cause: str
) -> dict[str, v.Process]:
    command_id = request.id and f"{type(command).__name__}:{request.name}:{request.id}"
    guard = KEEP_UP if isinstance(command, (v.Start, v.Restart)) else KEEP_AUTHORITY
    sends = [guard, *(Send(process, key, command) for key in keys)]
    _, *receipts = await engine.send_all(sends, command_id=command_id, cause=cause)
    return {key: receipt.state for key, receipt in zip(keys, receipts, strict=True)}


def _describe(engine: Engine, name: str, keys: list[str]) -> Status:
    rows = status.describe_processes(engine.states(process), keys)
    return rows[0] if rows[0]["name"] == family.plain(name) else {"name": name, "processes": rows}


def _adopted_in(states: family.States) -> set[v.Child]:
    runs = (state.run for state in states.values())
    return {run.foreigner.child for run in runs if run and run.foreigner}


def require_closed(engine: Engine, keys: Iterable[str]) -> None:
    """Refuses if a cgroup has failed to close: something of that process may be alive."""
    for key in keys:
        if why := why_stuck(engine.state(cleanup, scope_of(key))):
            raise Refused("cleanup_pending", f"{key}: {why}")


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
        done = _started(await engine.wait(process, key, seen), lambda run: run.child)
        await engine.wait(process, key, lambda state: done(state) or held(state))


async def _ready(engine: Engine, key: str, asked: v.Process) -> None:
    """Until the start that was owed or under way in `asked` has succeeded. Refuses if it won't."""
    done = _started(asked, lambda run: run.ready)
    state = asked
    while not done(state):
        state = await engine.wait(process, key, lambda now: done(now) or family.is_waiting(now))
        if not done(state):
            seq = engine.seq
            _require_no_obstacle(engine, key)
            await first_of(
                partial(engine.wait, process, key, lambda now: not family.is_waiting(now)),
                partial(_others_have_changed, engine, seq),
            )
    if state.spawn_error:
        why = streams.why_not_started(".", key, state.generation) or state.spawn_error
        raise Refused(state.spawn_code or "start_failed", f"{key} did not start: {why}")
    if state.wanted != "up":
        raise Refused("start_failed", f"{key} was told to stop while it was starting")
    if state.policy.ready and state.run is None and not state.start_owed:
        raise Refused("not_ready", f"{key} did not get ready: {_why_not_ready(state)}")


async def _others_have_changed(engine: Engine, seq: int) -> None:
    await next_event(engine, seq, [process])
    await trio.sleep(_OBSTACLE_PAUSE)


def _require_no_obstacle(engine: Engine, key: str) -> None:
    states = engine.states(process)
    if other := family.obstacle(states, key):
        raise Refused(
            "start_deferred",
            f"{key} comes after {other}, which is {phase(states[other])}: "
            "it will start once that is ready",
        )


def _why_not_ready(state: v.Process) -> str:
    if state.fault:
        return state.fault.detail
    exit = state.last_exit
    how = exit and (exit.signal or (exit.code is not None and f"exit code {exit.code}"))
    return f"it ended{f' with {how}' if how else ''}: see `durafold logs`"


def _started(
    asked: v.Process, far_enough: Callable[[v.Run], object]
) -> Callable[[v.Process], bool]:
    """Whether the generation that was running or owed in `asked` has got there, or never will."""
    generation = asked.generation + asked.start_owed

    def started(state: v.Process) -> bool:
        if state.wanted != "up" or state.generation > generation:
            return True
        return state.generation == generation and (state.run is None or bool(far_enough(state.run)))

    return started
