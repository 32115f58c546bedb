"""An event-sourced state machine engine for things that live outside a program.

`open_engine` is for trio programs; `durafold.aio` and `durafold.blocking` have the same engine for
asyncio and for plain ones.

PYTEST_DONT_REWRITE: or pytest, which sees our plugin, warns a program that imports this first.
"""

from typing import TYPE_CHECKING

from durafold.core.codec import Upcaster
from durafold.core.errors import (
    AttemptFailed,
    ClaimLost,
    CommandIdReused,
    CorruptLog,
    DefinitionError,
    DiskFull,
    EngineClosed,
    Error,
    HistoryCompacted,
    LimitExceeded,
    LockTimeout,
    LockUnusable,
    LogMissing,
    MachineFault,
    OutcomeUnknown,
    Refused,
    StorageError,
    Stranded,
    Unreachable,
    UnreadableEvent,
    UnstorableEvent,
    UnsupportedFormat,
    UsageError,
    VersionConflict,
    WaitTimeout,
)
from durafold.core.handlers import Handler, Rate, Retry
from durafold.core.health import Health
from durafold.core.machine import Machine
from durafold.core.messages import PendingEffect, Receipt, Record, Send
from durafold.core.notices import Erased, Placeholder
from durafold.core.queries import Page, Range
from durafold.core.reactions import Reaction, Reader
from durafold.core.values import (
    Attempt,
    Command,
    Context,
    Effect,
    Event,
    State,
    Tell,
    Timer,
    replace,
)

if TYPE_CHECKING:
    from durafold.runtime.front_ends.engine import Engine, open_engine
else:

    def __getattr__(name):
        # Importing trio takes longer than a whole read-only command does.
        if name in ("Engine", "open_engine"):
            from durafold.runtime.front_ends import engine

            return getattr(engine, name)
        raise AttributeError(f"module 'durafold' has no attribute {name!r}")


__all__ = [
    "Attempt",
    "AttemptFailed",
    "ClaimLost",
    "Command",
    "CommandIdReused",
    "Context",
    "CorruptLog",
    "DefinitionError",
    "DiskFull",
    "Effect",
    "Engine",
    "EngineClosed",
    "Erased",
    "Error",
    "Event",
    "Handler",
    "Health",
    "HistoryCompacted",
    "LimitExceeded",
    "LockTimeout",
    "LockUnusable",
    "LogMissing",
    "Machine",
    "MachineFault",
    "OutcomeUnknown",
    "Page",
    "PendingEffect",
    "Placeholder",
    "Range",
    "Rate",
    "Reaction",
    "Reader",
    "Receipt",
    "Record",
    "Refused",
    "Retry",
    "Send",
    "State",
    "StorageError",
    "Stranded",
    "Tell",
    "Timer",
    "Unreachable",
    "UnreadableEvent",
    "UnstorableEvent",
    "UnsupportedFormat",
    "Upcaster",
    "UsageError",
    "VersionConflict",
    "WaitTimeout",
    "open_engine",
    "replace",
]
