"""Typed jobs, for a control plane that drives a host.

`connect` sends them to a running supervisor. `Jobs` carries out the file jobs in this process, on
an engine that was opened with `MACHINES` and `HANDLERS`: its methods block if that is a blocking
one, and are awaited otherwise.
"""

import os

from durafold.supervisor.config.file import DEFAULT_DATA_DIR
from durafold.supervisor.control.client import Client
from durafold.supervisor.job.client import Connection
from durafold.supervisor.job.handlers import HANDLERS
from durafold.supervisor.job.job import Entry, Exit, Job, Result, Scope
from durafold.supervisor.job.library import MACHINES, Jobs

__all__ = [
    "HANDLERS",
    "MACHINES",
    "Connection",
    "Entry",
    "Exit",
    "Job",
    "Jobs",
    "Result",
    "Scope",
    "connect",
]


def connect(
    data_dir: str | os.PathLike[str] = DEFAULT_DATA_DIR,
    *,
    socket: str | os.PathLike[str] | None = None,
) -> Connection:
    """To the supervisor of that data folder, or to the control socket at `socket`."""
    return Connection(Client(os.fspath(data_dir), os.path.abspath(socket) if socket else None))
