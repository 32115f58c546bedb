"""The steps of a release that touch the world: the proxy, the probes' results and the disk.

The proxy's default route leads to the active release. It has the routes of all proxied processes
as its parts, so that they are switched together.
"""

import math
import time
from functools import partial

import trio

from durafold import Attempt, Engine, Handler, Reaction, Refused
from durafold.os.processes import identity
from durafold.supervisor import layout
from durafold.supervisor.output import segments
from durafold.supervisor.output.model import output
from durafold.supervisor.process import forgetting
from durafold.supervisor.process.children import identity_of
from durafold.supervisor.process.model import process
from durafold.supervisor.process.rules import family
from durafold.supervisor.process.state import Child, Process
from durafold.supervisor.proxy.model import PREFIX
from durafold.supervisor.proxy.program.fleet import pauses
from durafold.supervisor.proxy.program.routes import DEFAULT, EVERYTHING, Route, of_release
from durafold.supervisor.proxy.traffic import Source, Traffic
from durafold.supervisor.release import reactions, refusals, rules
from durafold.supervisor.release import vocabulary as v
from durafold.supervisor.release.model import KEY, PROBATION, previous, release


def handlers(traffic: Traffic, probe_errors: dict[str, str | None]) -> list[Handler | Reaction]:
    """All that serves the release machine. It also gives `traffic` the default route."""
    traffic.add(Source(lambda engine: [DEFAULT], _route, _touches))

    async def await_probation(
        effect: v.AwaitProbation, attempt: Attempt, engine: Engine
    ) -> v.EndProbation:
        await trio.sleep(min(max(effect.until - time.time(), 0), PROBATION))
        states = engine.states(process)
        started = family.of_release(states, effect.release), family.of_release(states, None)
        await exits_recorded(engine, {**started[0], **started[1]})
        return v.EndProbation(effect.release)

    async def read_last_probe(effect: v.ReadLastProbe, attempt: Attempt) -> v.NoteLastProbe:
        return v.NoteLastProbe(effect.release, probe_errors.get(effect.process))

    async def switch(effect: v.Switch, attempt: Attempt) -> v.NoteSwitched:
        await traffic.in_force(DEFAULT)
        return v.NoteSwitched(effect.release)

    async def check_fallback(
        effect: v.CheckFallback, attempt: Attempt, engine: Engine
    ) -> v.NoteFallback:
        try:
            if fallback := previous(engine.state(release, KEY)):
                refusals.require_runnable(fallback)
        except Refused as refusal:
            return v.NoteFallback(effect.release, str(refusal))
        return v.NoteFallback(effect.release, None)

    async def await_drained(effect: v.AwaitDrained, attempt: Attempt) -> v.NoteDrained:
        await traffic.drained(effect.release)
        return v.NoteDrained(effect.release)

    async def dismiss(effect: v.Dismiss, attempt: Attempt, engine: Engine) -> None:
        await traffic.cut(effect.release)
        cause = f"effect:{attempt.idempotency_key}"
        await engine.read_and_send(release, KEY, partial(reactions.dismiss, effect), cause=cause)

    async def discard(effect: v.Discard, attempt: Attempt, engine: Engine) -> v.NoteDiscarded:
        known = {*segments.listing(layout.OUTPUT), *engine.states(process)}
        keys = sorted(key for key in known if family.release_of(key) == effect.release)
        for key in keys:
            await engine.wait(output, key, lambda state: not state.sessions)
            await forgetting.delete_output(key)
            probe_errors.pop(key, None)
        if sends := [send for key in keys for send in forgetting.forget(engine, key)]:
            await engine.send_all(sends, cause=f"effect:{attempt.idempotency_key}")
        return v.NoteDiscarded(effect.release)

    own = (
        Handler(function, retry=reactions.RETRY, concurrency=None)
        for function in (
            *(await_probation, read_last_probe, switch, check_fallback),
            *(await_drained, dismiss, discard),
        )
    )
    return [*own, *reactions.REACTIONS]


async def exits_recorded(engine: Engine, states: family.States) -> bool:
    """Waits for the log to have the end of each child that the kernel knows to be dead. True if
    there was none, so that `states` were right about what runs."""

    def is_recorded(child: Child, state: Process) -> bool:
        return state.run is None or state.run.over or state.run.child != child

    realm = identity.realm()
    running = {key: it.run.child for key, it in states.items() if it.run and not it.run.over}
    dead = {
        key: child
        for key, child in running.items()
        if child and not identity.is_running(identity_of(child), realm)
    }
    for key, child in dead.items():
        await engine.wait(process, key, partial(is_recorded, child))
    return not dead


async def answered(traffic: Traffic, engine: Engine, key: str) -> None:
    """Until a proxied process that is being stopped has no request left, or its time is up."""
    states = engine.states(process)
    run = states[key].run
    # Not the proxy machine's keys: `down` takes those away while requests are still in flight.
    proxies = [name for name, it in states.items() if it.run and name.startswith(PREFIX)]
    if not (proxies and states[key].policy.role == "proxied" and run and run.stopping and run.port):
        return
    bounds = (run.stopping.timeout, engine.state(release, KEY).rules.drain_timeout)
    bound = min((it for it in bounds if it is not None), default=math.inf)
    with trio.move_on_after(max(min(run.stopping.since - time.time(), 0) + bound, 0)):
        await traffic.in_force(DEFAULT)
        fleet, waits = await traffic.fleet(), pauses(0.05)
        busy = partial(fleet.ask, proxies, "busy", backend=_address(run.port))
        while True:
            lost = _lost_routes(engine, key)
            if not any(await busy(last=bool(lost), routes=lost)):
                return
            await trio.sleep(next(waits))


def _lost_routes(engine: Engine, key: str) -> list[str]:
    """Those of its routes on which no process is to take the bodies that are being collected."""
    id = family.release_of(key)
    if id != engine.state(release, KEY).active:
        return []
    lost = {*(engine.state(process, key).policy.routes or [EVERYTHING])}
    for it in family.of_release(engine.states(process), id).values():
        if it.policy.role == "proxied" and it.wanted == "up":
            lost.difference_update(it.policy.routes or [EVERYTHING])
    return sorted(lost)


def _address(port: int) -> str:
    return f"localhost:{port}"


def _route(engine: Engine, name: str) -> Route | None:
    state = engine.state(release, KEY)
    active = state.get(state.active) if name == DEFAULT else None
    if active is None or all(it.policy.role != "proxied" for it in active.members):
        return None
    ports = rules.backends(engine.states(process), active.id)
    routes = {it.name: it.policy.routes for it in active.members if it.policy.role == "proxied"}
    return of_release(active.id, routes, {it: tuple(map(_address, ports[it])) for it in ports})


def _touches(machine: str, key: str) -> str | None:
    ours = machine == release.name or (machine == process.name and family.release_of(key))
    return DEFAULT if ours else None
