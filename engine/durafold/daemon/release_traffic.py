"""Joins the release machine to the proxy: the default route leads to the active release."""

from collections.abc import Mapping

from durafold import Engine, Handler
from durafold.machines.process import family
from durafold.machines.process.model import process
from durafold.machines.proxy.traffic import Source, Traffic
from durafold.machines.release import crew, effects
from durafold.machines.release.model import KEY, release
from durafold.system.proxy.routes import DEFAULT, Route


def wire(traffic: Traffic, probe_errors: Mapping[str, str | None]) -> list[Handler]:
    traffic.add(Source(lambda engine: [DEFAULT], _route, _touches))
    return effects.handlers(traffic, probe_errors)


def _route(engine: Engine, name: str) -> Route | None:
    state = engine.state(release, KEY)
    active = state.get(state.active) if name == DEFAULT else None
    if active is None or all(it.policy.role != "proxied" for it in active.members):
        return None
    ports = crew.backends(engine.states(process), active.id)
    return Route(tuple(f"127.0.0.1:{port}" for port in ports), active.id)


def _touches(machine: str, key: str) -> str | None:
    ours = machine == release.name or (machine == process.name and family.release_of(key))
    return DEFAULT if ours else None
