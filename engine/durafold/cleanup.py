"""Leases: record a resource before acquiring it, and it is released whatever is killed when.

Open an engine with `MACHINES` and `HANDLERS`. The functions that take the engine block if it is a
blocking one, and are awaited otherwise.
"""

from durafold.core.machine import AnyMachine
from durafold.kits.cleanup.handlers import HANDLERS, releaser, remove_directory
from durafold.kits.cleanup.model import (
    CleanupFailed,
    Disown,
    Hold,
    Identify,
    Lease,
    Release,
    RequireClear,
    Resource,
    Scope,
    Withdraw,
)
from durafold.kits.cleanup.model import cleanup as machine
from durafold.kits.cleanup.operations import (
    AcquireFailed,
    CleanupIncomplete,
    directory,
    finish,
    hold,
    make_directory,
    process_tree,
    release,
    spawn,
)
from durafold.os.processes.holders import this_process
from durafold.runtime.front_ends.neighbours import this_host

MACHINES: tuple[AnyMachine, ...] = (machine,)

__all__ = [
    "HANDLERS",
    "MACHINES",
    "AcquireFailed",
    "CleanupFailed",
    "CleanupIncomplete",
    "Disown",
    "Hold",
    "Identify",
    "Lease",
    "Release",
    "RequireClear",
    "Resource",
    "Scope",
    "Withdraw",
    "directory",
    "finish",
    "hold",
    "machine",
    "make_directory",
    "process_tree",
    "release",
    "releaser",
    "remove_directory",
    "spawn",
    "this_host",
    "this_process",
]
