"""Carries out `start`, `stop`, `restart` and `signal`. choosing.py says what each sends.

All that a request names is told in one commit, so a bad name changes nothing.
"""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import partial
from typing import cast

import trio

from durafold import Engine, Reader, Refused, Send, replace
from durafold.supervisor import status
from durafold.supervisor.config.values import Mistake, stop_signal
from durafold.supervisor.control import requests as r
from durafold.supervisor.control.protocol import Status
from durafold.supervisor.instance.model import instance
from durafold.supervisor.instance.plan import canonical
from durafold.supervisor.output import streams
from durafold.supervisor.owner.model import KEEP_AUTHORITY, KEEP_UP, KEY, owner
from durafold.supervisor.process import choosing, declaring, roster
from durafold.supervisor.process import vocabulary as v
from durafold.supervisor.process.choosing import Choice
from durafold.supervisor.process.model import phase, process
from durafold.supervisor.process.operations import require_closed, started, until
from durafold.supervisor.process.rules import activation, family
from durafold.supervisor.release import operations as releases
from durafold.supervisor.release.model import KEY as RELEASES
from durafold.supervisor.release.model import release
from durafold.supervisor.restart.model import Begin, is_rolling, restart
from durafold.supervisor.schedule import status as schedule_status
from durafold.supervisor.schedule.model import schedule
from durafold.supervisor.waiting import first_of, next_event

Request = r.StartRequest | r.StopRequest | r.RestartRequest | r.SignalRequest

_OBSTACLE_PAUSE = 0.1
"""A search for an obstacle looks at every process, so the changes of this long share one."""


async def perform(engine: Engine, request: Request, cause: str) -> Status:
    choice = await _choose(engine, request)
    match request:
        case r.StartRequest():
            await _start(engine, request, choice, cause)
        case r.RestartRequest():
            await _restart(engine, request, choice, cause)
        case r.StopRequest():
            await _stop(engine, request, choice, cause)
        case r.SignalRequest():
            await _signal(engine, request, choice, cause)
    states = engine.states(process)
    keys = [*choice.keys, *choosing.of_tasks(states, choice.scheduled)]
    rows = schedule_status.add_to(status.describe_processes(states, keys), engine.states(schedule))
    if request.name == r.NO_NAME:
        return {"processes": rows}
    is_one = len(rows) == 1 and rows[0]["name"] == family.plain(request.name)
    return rows[0] if is_one else {"name": request.name, "processes": rows}


async def _choose(engine: Engine, request: Request) -> Choice:
    has_name = request.name != r.NO_NAME
    if has_name + bool(request.names) + request.all != 1:
        raise Refused("bad_request", "give exactly one of `name`, `names` and `all`")
    names = [request.name] if has_name else list(dict.fromkeys(request.names))
    for name in names:
        await releases.reach(engine, replace(request, name=name))
        await trio.lowlevel.checkpoint()
    if request.all and not isinstance(request, r.SignalRequest):
        await releases.settled(engine)
    states, active = engine.states(process), engine.state(release, RELEASES).active
    if request.all:
        return choosing.choose(states, active, choosing.everything(states, active, _verb(request)))
    groups = family.replicas(states)
    meant = {
        name: groups.get(family.scoped(name, active)) or groups.get(name) or _resolve(engine, name)
        for name in names
    }
    return choosing.choose(states, active, meant)


def _verb(request: Request) -> choosing.Verb:
    return cast(choosing.Verb, request.__struct_config__.tag)


def _resolve(engine: Engine, name: str) -> list[str]:
    try:
        return roster.resolve(engine.states(process), name, engine.state(release, RELEASES).active)
    except Refused:
        host = canonical(name.rpartition("@")[2])
        if (found := engine.states(instance).get(host)) and found.setup:
            advice = f"use `durafold instance park {host}` or `durafold instance wake {host}`"
            raise Refused("unknown_process", f"{host} is an instance: {advice}") from None
        raise


async def _commit(
    engine: Engine, request: Request, sends: Callable[[family.States], list[Send]], cause: str
) -> None:
    command_id = request.id and f"{_verb(request).title()}:{request.name}:{request.id}"
    guard = KEEP_UP if _verb(request) in ("start", "restart") else KEEP_AUTHORITY

    def send(reader: Reader) -> list[Send]:
        return [guard, *sends(reader.states(process))]

    await engine.read_and_send(owner, KEY, send, command_id=command_id, cause=cause)


async def _start(engine: Engine, request: r.StartRequest, choice: Choice, cause: str) -> None:
    if request.later and choice.keys and not request.all:
        raise Refused("bad_request", f"{choice.keys[0]} has no schedule, so it can't start later")
    require_closed(engine, choice.keys)
    run_now = not (request.later or request.all)
    await _commit(engine, request, lambda states: choosing.start(states, choice, run_now), cause)
    await _all_ready(engine, choice if run_now else choice._replace(scheduled={}), {})


async def _restart(engine: Engine, request: r.RestartRequest, choice: Choice, cause: str) -> None:
    require_closed(engine, choice.keys)
    states = engine.states(process)
    _require_env_files(engine, [*choice.keys, *choosing.of_tasks(states, choice.scheduled)])
    # If the request is a repeat, this has to do for what the first one began.
    rolls = choosing.rolling(states, choice.keys)

    def sends(states: family.States) -> list[Send]:
        nonlocal rolls
        rolls = choosing.rolling(states, choice.keys)
        return choosing.restart(states, choice)

    await _commit(engine, request, sends, cause)
    await _all_ready(engine, choice, rolls)


def _require_env_files(engine: Engine, keys: list[str]) -> None:
    """Refuses to stop a running process that could not be started again."""
    states = engine.states(process)
    running = {states[key].spec: key for key in keys if states[key].run}
    for digest, key in running.items():
        if why := declaring.env_file_problem(digest):
            raise Refused("start_failed", f"{key} is left running, since {why}")


async def _stop(engine: Engine, request: r.StopRequest, choice: Choice, cause: str) -> None:
    if engine.state(owner, KEY).phase == "up":  # Otherwise `down` is stopping them already.
        await _commit(engine, request, lambda states: choosing.stop(states, choice), cause)
    keys = [*choice.keys, *choosing.of_tasks(engine.states(process), choice.scheduled)]
    for key, asked in _states(engine, keys).items():
        await until(engine, key, asked, lambda run: False)
    require_closed(engine, keys)


async def _signal(engine: Engine, request: r.SignalRequest, choice: Choice, cause: str) -> None:
    try:
        command = v.Signal(stop_signal(request.signal))
    except Mistake as mistake:
        raise Refused("bad_request", f"signal: {mistake}") from None
    keys = [*choice.keys, *choosing.of_tasks(engine.states(process), choice.scheduled)]

    def sends(states: family.States) -> list[Send]:
        """A process that was named, and of which nothing runs, refuses. So no other gets it."""
        known = [key for key in keys if key in states]
        alive = {key for key in known if choosing.is_alive(states[key])}
        running = set(map(choosing.name_of, alive))
        idle = [] if request.all else [it for it in known if choosing.name_of(it) not in running]
        return [Send(process, key, command) for key in (*idle, *sorted(alive))]

    await _commit(engine, request, sends, cause)
    for key, asked in _states(engine, keys).items():
        await until(engine, key, asked, lambda run: not run.signals)


def _states(engine: Engine, keys: Iterable[str]) -> dict[str, v.Process]:
    return {key: engine.state(process, key) for key in keys}


# Waiting.


async def _all_ready(engine: Engine, choice: Choice, rolls: Mapping[str, Begin]) -> None:
    """Waits for all of them, and then raises the first refusal, if there was one."""
    refusals = []

    async def settle(wait: Callable[..., Awaitable[None]], *arguments: object) -> None:
        try:
            await wait(engine, *arguments)
        except Refused as refusal:
            refusals.append(refusal)

    in_turn = {key for begin in rolls.values() for key in begin.keys}
    async with trio.open_nursery() as nursery:
        for key, asked in _states(engine, (it for it in choice.keys if it not in in_turn)).items():
            nursery.start_soon(settle, _ready, key, asked)
        for name in rolls:
            nursery.start_soon(settle, _rolled, name)
        for name in choice.scheduled:
            nursery.start_soon(settle, _run_begun, name)
    if refusals:
        raise min(refusals, key=lambda it: it.code == "start_deferred")


async def _rolled(engine: Engine, name: str) -> None:
    roll = await engine.wait(restart, name, lambda state: not is_rolling(state))
    if failure := roll.failure:
        turn, what = failure.turn, failure.what
        if turn and (why := streams.why_not_started(".", turn.key, turn.generation)):
            what = f"{family.plain(turn.key)} did not start: {why}"
        elif turn:
            what += f": see `durafold logs {family.plain(name)}`"
        rest = f". Replicas that were left as they are: {len(roll.left)}" if roll.left else ""
        raise Refused(
            failure.code, f"the restart of {family.plain(name)} ended, since {what}{rest}"
        )


async def _run_begun(engine: Engine, name: str) -> None:
    state = await engine.wait(schedule, name, lambda state: not state.is_asked_for)
    if state.phase != "on":
        raise Refused("start_failed", f"{name} was told to stop while it was starting")
    latest = state.running[-1] if state.running else state.last
    if latest and (asked := engine.state(process, latest.process)).wanted == "up":
        await _ready(engine, latest.process, asked)


async def _ready(engine: Engine, key: str, asked: v.Process) -> None:
    """Until the start that was owed or under way in `asked` has succeeded. Refuses if it won't."""
    done = started(asked, lambda run: run.ready)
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
    if state.run and activation.is_owed(state):
        await _activated(engine, key, state.generation)


async def _activated(engine: Engine, key: str, generation: int) -> None:
    def is_over(now: v.Process) -> bool:
        return (
            now.generation != generation or phase(now) != "running" or not activation.is_owed(now)
        )

    state = await engine.wait(process, key, is_over)
    if state.wanted != "up":
        raise Refused("start_failed", f"{key} was told to stop while it was starting")
    is_replaced = state.generation != generation or state.start_owed
    if activation.is_owed(state) and (state.automatic or not is_replaced):
        raise Refused("not_ready", f"{key} was not activated: {_why_not_ready(state)}")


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
