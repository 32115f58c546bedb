"""Joins the instance machine to the owner: its config, its routes, and going down."""

from durafold import Engine, Handler, Reaction, Reader, Refused, Send
from durafold.supervisor.config.plan import Service
from durafold.supervisor.instance import handlers as effects
from durafold.supervisor.instance import move_handlers, reactions
from durafold.supervisor.instance import vocabulary as v
from durafold.supervisor.instance.model import instance
from durafold.supervisor.instance.plan import InstancesPlan
from durafold.supervisor.instance.state import (
    APP_PREFIX,
    LITESTREAM_PREFIX,
    Instance,
    Setup,
)
from durafold.supervisor.process import declaring, specs
from durafold.supervisor.proxy.program.routes import Answer, Failure, Route
from durafold.supervisor.proxy.traffic import Source, Traffic
from durafold.supervisor.release import model as releases


def wire(traffic: Traffic) -> list[Handler | Reaction]:
    """Gives the proxy the instances' routes, and returns what serves their effects."""
    traffic.add(Source(_hosts, _route, _touches, _wake))
    return [*reactions.REACTIONS, *effects.handlers(traffic), *move_handlers.handlers()]


def store(plan: InstancesPlan) -> dict[str, Setup]:
    """Puts all that may hold a secret into files, and their digests into each host's setup."""
    stored = declaring.store(
        {
            host: Service(planned.spec, planned.policy, planned.errands)
            for host, planned in plan.hosts.items()
        }
    )
    tools = specs.store([plan.tools])[0] if plan.tools else None
    return {
        host: Setup(
            stored[host].spec,
            stored[host].policy,
            planned.idle_timeout,
            planned.store,
            tools if planned.store else None,
            planned.staging,
            planned.replica_timeout,
        )
        for host, planned in plan.hosts.items()
    }


def declare(reader: Reader, plan: InstancesPlan, setups: dict[str, Setup]) -> list[Send]:
    """What makes the instances those of a config. `setups` is from `store`."""
    states = reader.states(instance).items()
    present = [host for host, state in states if state.setup and not state.setup.added]
    sends = [Send(instance, host, v.Remove()) for host in present if host not in plan.hosts]
    for host, setup in setups.items():
        # With a broken env file it could not start again, so it stays as it is.
        if not (plan.hosts[host].spec.has_broken_env_file and reader.state(instance, host).setup):
            sends.append(Send(instance, host, v.Declare(setup)))
    return sends


def owns(key: str) -> bool:
    """Whether an instance stops this process itself at `down`, in an order that loses no write."""
    return key.startswith((APP_PREFIX, LITESTREAM_PREFIX))


def suspend(reader: Reader) -> list[Send]:
    """For the commit that begins `down`."""
    return [Send(instance, host, v.Suspend()) for host in reader.states(instance)]


def require_replicated(engine: Engine) -> None:
    """After `down`, which may be the last thing before the machine is thrown away."""
    for host, state in engine.states(instance).items():
        if state.local and state.confirmed is None and (state.failure or state.stint):
            why = state.failure.message if state.failure else "it has not finished parking"
            raise Refused(
                "not_replicated",
                f"all is stopped, but the last writes of {host} may be only in its local copy, "
                f"which the next `up` replicates if the config gives it a `replica` that works: "
                f"{why}",
            )


def _hosts(engine: Engine) -> list[str]:
    return list(engine.states(instance))


def _touches(machine: str, key: str) -> str | None:
    return key if machine == instance.name else None


def _route(engine: Engine, host: str) -> Route | None:
    return route(engine.state(instance, host), host)


def route(state: Instance, host: str) -> Route | None:
    """Visitors are told nothing of why a wake failed, or where the instance went."""
    cycle, group = state.stint, effects.group_of(host)
    if state.setup is None or state.removing:
        return None
    if cycle and cycle.step == "serving":
        return Route((f"unix:{cycle.socket}",), group)
    if state.moved_to and not state.expected:
        return Route(group=group, answer=Answer(421, f"{host} has moved to another server"))
    if state.suspended:
        return Route(group=group, answer=Answer(503, "the server is going down"))
    failure = Failure(state.refusals, f"{host} could not be started") if state.refusals else None
    return Route(group=group, wake=not state.wanted, failure=failure)


async def _wake(engine: Engine, host: str) -> None:
    if not engine.state(releases.release, releases.KEY).awaiting_first:
        await engine.send(instance, host, v.Wake(), cause=f"a request for {host}")
