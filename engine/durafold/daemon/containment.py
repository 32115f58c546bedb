"""Containment as the owner wires it: the groups, their releaser, and the `preflight` request."""

from durafold import Engine, Handler
from durafold.daemon import containment_report as report
from durafold.daemon.containment_config import Containment
from durafold.daemon.protocol import Status
from durafold.machines.cleanup.effects import HANDLERS
from durafold.machines.cleanup.model import cleanup
from durafold.machines.containment.effects import closer
from durafold.machines.containment.groups import Groups
from durafold.machines.process.model import process
from durafold.system import identity, specs


def wire(settings: Containment) -> tuple[Groups, list[Handler]]:
    realm = identity.realm()
    groups = Groups(lambda: report.survey(settings, "."), realm, settings.default_limits)
    return groups, [closer(realm), *HANDLERS]


def preflight(engine: Engine, settings: Containment, name: str | None) -> Status:
    """Whether the next spawn of each process, or of one, would be strict, and why not."""
    states = engine.states(process)
    declared = {key: it.spec and specs.load(it.spec) for key, it in states.items()}
    found = {key: spec for key, spec in declared.items() if spec}
    return report.describe(settings, ".", found, engine.states(cleanup), states, name)
