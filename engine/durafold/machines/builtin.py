"""The machines that every durafold command can read. Only models: nothing here needs trio."""

from durafold.core.machine import AnyMachine
from durafold.machines.cleanup.model import cleanup
from durafold.machines.owner.model import owner
from durafold.machines.process.model import process

MACHINES: list[AnyMachine] = [owner, process, cleanup]
