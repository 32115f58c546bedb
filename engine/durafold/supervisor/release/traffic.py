"""Joins the release machine to the proxy: the default route leads to the active release."""

import math
import time

import trio

from durafold import Engine, Handler
from durafold.supervisor.process.model import process
from durafold.supervisor.process.rules import family
from durafold.supervisor.proxy.model import PREFIX
from durafold.supervisor.proxy.program.fleet import pauses
from durafold.supervisor.proxy.program.routes import DEFAULT, Route
from durafold.supervisor.proxy.traffic import Source, Traffic
from durafold.supervisor.release import handlers
from durafold.supervisor.release.model import KEY, release
from durafold.supervisor.release.rules import steps


def wire(traffic: Traffic, probe_errors: dict[str, str | None]) -> list[Handler]:
    traffic.add(Source(lambda engine: [DEFAULT], _route, _touches))
    return handlers.handlers(traffic, probe_errors)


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
    ports = steps.backends(engine.states(process), active.id)
    return Route(tuple(map(_address, ports)), active.id)


def _touches(machine: str, key: str) -> str | None:
    ours = machine == release.name or (machine == process.name and family.release_of(key))
    return DEFAULT if ours else None
