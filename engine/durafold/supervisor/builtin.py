"""The machines that every durafold command can read. Only models: nothing here needs trio."""

from typing import Any

from durafold import Machine
from durafold.kits.box.model import box
from durafold.kits.box.registry import registry
from durafold.kits.cleanup.model import cleanup
from durafold.kits.session.model import session
from durafold.supervisor.instance.model import instance
from durafold.supervisor.job.model import workspace
from durafold.supervisor.output.model import output
from durafold.supervisor.owner.model import owner
from durafold.supervisor.process.model import process
from durafold.supervisor.proxy.model import proxy
from durafold.supervisor.release.model import release
from durafold.supervisor.restart.model import restart
from durafold.supervisor.schedule.model import schedule

MACHINES: list[Machine[Any, Any, Any]] = [
    proxy,
    owner,
    process,
    release,
    schedule,
    restart,
    instance,
    output,
    workspace,
    cleanup,
    session,
    box,
    registry,
]
