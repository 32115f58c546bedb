"""Joins the instance machine to the owner: its config, its routes, and going down."""

import dataclasses
import functools
from typing import Any

from durafold import Attempt, Engine, Handler, Refused, Send
from durafold.supervisor.config.plan import Service
from durafold.supervisor.instance import handlers as effects
from durafold.supervisor.instance import move_handlers, peer
from durafold.supervisor.instance import vocabulary as v
from durafold.supervisor.instance.model import instance
from durafold.supervisor.instance.plan import InstancesPlan
from durafold.supervisor.instance.processes import SpecUse
from durafold.supervisor.instance.state import APP_PREFIX, LITESTREAM_PREFIX, Instance, Setup
from durafold.supervisor.instance.subject import Subject
from durafold.supervisor.owner.model import AwaitProcesses
from durafold.supervisor.process import declaring, specs
from durafold.supervisor.process.model import process
from durafold.supervisor.process.vocabulary import Stop
from durafold.supervisor.proxy.program.routes import Answer, Failure, Route
from durafold.supervisor.proxy.traffic import Source, Traffic


class Instances:
    def __init__(self, traffic: Traffic) -> None:
        self.specs = SpecUse()
        self.handlers = [
            *effects.handlers(traffic, self.specs),
            *move_handlers.handlers(peer.ask, self.specs),
        ]
        traffic.add(Source(_hosts, _route, _touches, _wake))

    def digests_in_use(self, engine: Engine) -> set[str | None]:
        used: set[str | None] = {*self.specs.offered.values()}
        for state in engine.states(instance).values():
            holders = (state, state.stint, state.move, *state.withdrawals)
            for setup in (it.setup for it in holders if it and it.setup):
                policy = setup.policy
                used |= {setup.spec, setup.tools, *(hook.command for hook in policy.hooks)}
                used |= {probe.target for probe in (policy.ready, policy.live) if probe}
        return used


def declare(engine: Engine, plan: InstancesPlan) -> list[Send]:
    """What makes the instances those of a config."""
    stored = declaring.store(
        {host: Service(it.spec, it.policy, it.errands) for host, it in plan.hosts.items()}
    )
    tools = specs.store([plan.tools])[0] if plan.tools else None
    gone = (host for host, it in engine.states(instance).items() if it.setup)
    sends = [Send(instance, host, v.Remove()) for host in gone if host not in plan.hosts]
    for host, it in plan.hosts.items():
        if it.spec.has_broken_env_file and engine.state(instance, host).setup:
            continue  # It could not start again, so it stays as it is.
        spec, policy = stored[host].spec, stored[host].policy
        its_tools = tools if it.store else None
        setup = Setup(
            spec, policy, it.idle_timeout, it.store, its_tools, it.staging, it.replica_timeout
        )
        sends.append(Send(instance, host, v.Declare(setup)))
    return sends


def are_changing(engine: Engine) -> bool:
    """Whether one is being woken or parked, and so may soon be done with a spec."""
    return any(it.stint and it.stint.step != "serving" for it in engine.states(instance).values())


def owns(key: str) -> bool:
    """Whether an instance stops this process itself at `down`, in an order that loses no write."""
    return key.startswith((APP_PREFIX, LITESTREAM_PREFIX))


def suspend(engine: Engine) -> list[Send]:
    """For the commit that begins `down`."""
    return [Send(instance, host, v.Suspend()) for host in engine.states(instance)]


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


def parked_first(handlers: list[Handler]) -> list[Handler]:
    """The owner machine's handlers, keeping the guardian until every instance is parked."""

    def wrap(function: Any) -> Any:
        @functools.wraps(function)
        async def wrapped(effect: object, attempt: Attempt, *engine: Engine) -> object:
            for host in engine[0].states(instance) if isinstance(effect, AwaitProcesses) else ():
                await _await_parked(engine[0], host)
            return await function(effect, attempt, *engine)

        return wrapped

    return [dataclasses.replace(it, function=wrap(it.function)) for it in handlers]


async def _await_parked(engine: Engine, host: str) -> None:
    if engine.state(instance, host).stint is None:
        return
    try:
        await Subject(engine, host, "down").until(lambda state: state.stint is None)
    except Refused:  # A cgroup does not close, which `down` reports. The next `up` parks it.
        await engine.send(process, LITESTREAM_PREFIX + host, Stop("removed"), cause="down")


def _hosts(engine: Engine) -> list[str]:
    return list(engine.states(instance))


def _touches(machine: str, key: str) -> str | None:
    return key if machine == instance.name else None


def _route(engine: Engine, host: str) -> Route | None:
    return route(engine.state(instance, host), host)


def route(state: Instance, host: str) -> Route | None:
    """Visitors are told nothing of why a wake failed, or where the instance went."""
    stint, group = state.stint, effects.group_of(host)
    if state.setup is None:
        return None
    if stint and stint.step == "serving":
        return Route((f"unix:{stint.socket}",), group)
    if state.moved_to and not state.expected:
        return Route(group=group, answer=Answer(421, f"{host} has moved to another server"))
    if state.suspended:
        return Route(group=group, answer=Answer(503, "the server is going down"))
    failure = Failure(state.refusals, f"{host} could not be started") if state.refusals else None
    return Route(group=group, wake=not state.wanted, failure=failure)


async def _wake(engine: Engine, host: str) -> None:
    await engine.send(instance, host, v.Wake(), cause=f"a request for {host}")
