"""The machines that every durafold command can read. Only models: nothing here needs trio."""

from typing import Any

from durafold import Machine
from durafold.supervisor.alert.model import alert
from durafold.supervisor.owner.machines import ALWAYS

MACHINES: list[Machine[Any, Any, Any]] = [*ALWAYS, alert]
