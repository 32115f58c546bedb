"""The resource limits that a config can ask for. Unlike inherited ones, each is set or refused."""

import errno
import os
import resource
from collections.abc import Mapping, Sequence

from durafold.os.surroundings import LIMITS, is_above

NAMES = {
    "open_files": "nofile",
    "processes": "nproc",
    "core_size": "core",
    "file_size": "fsize",
    "stack_size": "stack",
    "data_size": "data",
    "address_space": "as",
    "locked_memory": "memlock",
    "message_queue_size": "msgqueue",
    "pending_signals": "sigpending",
    "cpu_time": "cpu",
    "realtime_priority": "rtprio",
}
"""As in the config, and as in setrlimit(2)."""

UNLIMITED = -1
ONLY_RAISE = -2
"""In place of a hard limit: the soft one is a minimum, and a higher one is kept."""
Limit = tuple[int | None, int | None]
"""Soft and hard. None leaves that one as it is inherited, as far as the other allows."""


def require(limits: Mapping[str, Sequence[int | None]]) -> None:
    """Sets them on this process. The `strerror` of a failure is fit for the event log."""
    for name, (soft, hard) in limits.items():
        number = LIMITS[NAMES[name]]
        present, ceiling = resource.getrlimit(number)
        if hard == ONLY_RAISE:
            soft, hard = soft if is_above(soft or 0, present) else present, None
        if hard is None:
            hard = soft if soft is not None and is_above(soft, ceiling) else ceiling
        if soft is None:
            soft = hard if is_above(present, hard) else present
        try:
            resource.setrlimit(number, (soft, hard))
        except (ValueError, OSError):
            raise OSError(errno.EPERM, _too_high(name, hard, ceiling)) from None


def out_of_reach(limits: Mapping[str, Limit]) -> str | None:
    """Why a supervisor that this process started could not set them. Only trying tells root."""
    for name, wanted in limits.items() if os.geteuid() != 0 else ():
        ceiling = resource.getrlimit(LIMITS[NAMES[name]])[1]
        for amount in wanted:
            if amount is not None and is_above(amount, ceiling):
                return _too_high(name, amount, ceiling)
    return None


def _too_high(name: str, wanted: int, ceiling: int) -> str:
    who = "not even root may raise here" if os.geteuid() == 0 else "only root can raise"
    shown = "unlimited" if wanted == UNLIMITED else wanted
    return f"{name} = {shown} is above the hard limit of {ceiling}, which {who}"
