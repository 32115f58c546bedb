"""Which teller speaks for which machine."""

from durafold.core.machine import AnyMachine
from durafold.kits.box.model import box
from durafold.kits.cleanup.model import cleanup
from durafold.supervisor.instance.model import instance
from durafold.supervisor.output.model import output
from durafold.supervisor.owner.model import owner
from durafold.supervisor.process.model import process
from durafold.supervisor.proxy.model import proxy
from durafold.supervisor.release.model import release
from durafold_projections.why.teller import Teller
from durafold_projections.why.tellers.box import OfBox
from durafold_projections.why.tellers.cleanup import OfCleanup
from durafold_projections.why.tellers.instance import OfInstance
from durafold_projections.why.tellers.output import OfOutput
from durafold_projections.why.tellers.owner import OfOwner
from durafold_projections.why.tellers.process import OfProcess
from durafold_projections.why.tellers.proxy import OfProxy
from durafold_projections.why.tellers.release import OfRelease

TELLERS: dict[AnyMachine | None, type[Teller]] = {
    box: OfBox,
    cleanup: OfCleanup,
    instance: OfInstance,
    output: OfOutput,
    owner: OfOwner,
    process: OfProcess,
    proxy: OfProxy,
    release: OfRelease,
}


def teller_of(machine: AnyMachine | None) -> Teller:
    return TELLERS.get(machine, Teller)(machine)
