"""Joins the release machine to the proxy: the default route leads to the active release."""

import math
import time

import trio

from durafold import Engine, Handler
from durafold.machines.process import family
from durafold.machines.process.model import process
from durafold.machines.proxy.model import PREFIX
from durafold.machines.proxy.traffic import Source, Traffic
from durafold.machines.release import crew, effects
from durafold.machines.release.model import KEY, release
from durafold.system.proxy.fleet import pauses
from durafold.system.proxy.routes import DEFAULT, Route


def wire(traffic: Traffic, probe_errors: dict[str, str | None]) -> list[Handler]:
    traffic.add(Source(lambda engine: [DEFAULT], _route, _touches))
    return effects.handlers(traffic, probe_errors)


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
        backend = _address(run.port)
        while any(await fleet.ask(proxies, "busy", backend=backend, last=_is_last(engine, key))):
            await trio.sleep(next(waits))


def _is_last(engine: Engine, key: str) -> bool:
    """Whether no process is to take the requests whose bodies are still being collected."""
    id = family.release_of(key)
    own = family.of_release(engine.states(process), id).values()
    wanted = any(it.policy.role == "proxied" and it.wanted == "up" for it in own)
    return id == engine.state(release, KEY).active and not wanted


def _address(port: int) -> str:
    return f"localhost:{port}"


def _route(engine: Engine, name: str) -> Route | None:
    state = engine.state(release, KEY)
    active = state.get(state.active) if name == DEFAULT else None
    if active is None or all(it.policy.role != "proxied" for it in active.members):
        return None
    ports = crew.backends(engine.states(process), active.id)
    return Route(tuple(map(_address, ports)), active.id)


def _touches(machine: str, key: str) -> str | None:
    ours = machine == release.name or (machine == process.name and family.release_of(key))
    return DEFAULT if ours else None
