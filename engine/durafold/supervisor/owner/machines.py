"""The machines that an owner loads. It pays for some only if its config or its log has them."""

import os
from typing import TYPE_CHECKING, Any

from durafold import Machine
from durafold.kits.box.model import box
from durafold.kits.box.registry import registry
from durafold.kits.cleanup.model import cleanup
from durafold.kits.session.model import session
from durafold.supervisor import layout
from durafold.supervisor.instance.model import instance
from durafold.supervisor.job.model import workspace
from durafold.supervisor.output.model import output
from durafold.supervisor.owner.model import owner
from durafold.supervisor.process.model import process
from durafold.supervisor.proxy.model import proxy
from durafold.supervisor.release.model import release
from durafold.supervisor.restart.model import restart
from durafold.supervisor.schedule.model import schedule

if TYPE_CHECKING:
    from durafold.supervisor.config.plan import Settings

ALWAYS: list[Machine[Any, Any, Any]] = [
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


def has_alerts(settings: "Settings") -> bool:
    return settings.has_alerts or os.path.exists(layout.ALERTS)


def needed(settings: "Settings") -> list[Machine[Any, Any, Any]]:
    machines = list(ALWAYS)
    if has_alerts(settings):
        from durafold.supervisor.alert.model import alert

        machines.append(alert)
    return machines
