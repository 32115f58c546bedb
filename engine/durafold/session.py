"""Sessions: one open target at a time, through a provider, with nothing left behind.

Open an engine with `MACHINES` and `HANDLERS`, which include those of `durafold.cleanup`.
"""

from durafold.core.machine import AnyMachine
from durafold.kits.cleanup.model import cleanup as _cleanup
from durafold.kits.session.clients import CancelToken, Saved
from durafold.kits.session.errors import (
    CloseFailed,
    OpenCancelled,
    OpenFailed,
    SaveFailed,
    SessionError,
    StartFailed,
)
from durafold.kits.session.handlers import HANDLERS
from durafold.kits.session.model import Lineage
from durafold.kits.session.model import session as _session
from durafold.kits.session.provider import Provider, Run
from durafold.kits.session.session import Closed, Session, Status
from durafold.kits.session.subprocess_provider import ClientFailed, SubprocessProvider

MACHINES: tuple[AnyMachine, ...] = (_session, _cleanup)

__all__ = [
    "HANDLERS",
    "MACHINES",
    "CancelToken",
    "ClientFailed",
    "CloseFailed",
    "Closed",
    "Lineage",
    "OpenCancelled",
    "OpenFailed",
    "Provider",
    "Run",
    "SaveFailed",
    "Saved",
    "Session",
    "SessionError",
    "StartFailed",
    "Status",
    "SubprocessProvider",
]
