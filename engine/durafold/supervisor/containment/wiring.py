"""Containment as the owner wires it: the groups, their releaser, and the `preflight` request."""

import contextlib

import trio

from durafold import Engine, Handler
from durafold import cleanup as leases
from durafold.kits.cleanup.model import cleanup
from durafold.os.processes import identity
from durafold.supervisor.containment import status as report
from durafold.supervisor.containment.config import Containment
from durafold.supervisor.containment.groups import Groups
from durafold.supervisor.containment.handlers import closer
from durafold.supervisor.containment.model import SCOPE_PREFIX
from durafold.supervisor.control.protocol import Status
from durafold.supervisor.instance.model import instance
from durafold.supervisor.instance.state import APP_PREFIX
from durafold.supervisor.process import specs
from durafold.supervisor.process.model import process
from durafold.supervisor.process.rules import family


def wire(settings: Containment) -> tuple[Groups, list[Handler]]:
    realm = identity.realm()
    groups = Groups(lambda: report.survey(settings, "."), realm, settings.default_limits)
    return groups, [closer(realm), *leases.HANDLERS]


async def finish(engine: Engine) -> None:
    """Gives each group that has yet to close one more attempt, before the owner goes."""

    async def try_again(scope: str) -> None:
        with contextlib.suppress(leases.CleanupIncomplete):
            await leases.finish(engine, scope)

    async with trio.open_nursery() as nursery:
        for key, scope in engine.states(cleanup).items():
            if key.startswith(SCOPE_PREFIX) and scope.leftovers:
                nursery.start_soon(try_again, key)


def preflight(engine: Engine, settings: Containment, name: str | None) -> Status:
    """Whether the next spawn of each process, or of one, would be strict, and why not."""
    states = engine.states(process)
    declared = {key: it.spec and specs.load(it.spec) for key, it in states.items()}
    found = {key: spec for key, spec in declared.items() if spec}
    host = report.host_of(name, {family.plain(it) for it in family.replicas(states)})
    hosted = engine.states(instance).get(host or "")
    if hosted and hosted.setup and (configured := specs.load(hosted.setup.spec)):
        name = f"{APP_PREFIX}{host}"
        found[name] = report.next_spec(configured, hosted)
    return report.describe(settings, ".", found, engine.states(cleanup), states, name)
