"""Which teller speaks for which machine."""

from durafold.core.machine import AnyMachine
from durafold.machines.box.model import box
from durafold.machines.cleanup.model import cleanup
from durafold.machines.instance.model import instance
from durafold.machines.output.model import output
from durafold.machines.owner.model import owner
from durafold.machines.process.model import process
from durafold.machines.proxy.model import proxy
from durafold.machines.release.model import release
from durafold_projections.views.why.teller import Teller
from durafold_projections.views.why.tellers.box import OfBox
from durafold_projections.views.why.tellers.cleanup import OfCleanup
from durafold_projections.views.why.tellers.instance import OfInstance
from durafold_projections.views.why.tellers.output import OfOutput
from durafold_projections.views.why.tellers.owner import OfOwner
from durafold_projections.views.why.tellers.process import OfProcess
from durafold_projections.views.why.tellers.proxy import OfProxy
from durafold_projections.views.why.tellers.release import OfRelease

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
