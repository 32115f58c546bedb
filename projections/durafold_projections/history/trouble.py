"""Which events are bad news."""

import functools
import re

import msgspec

from durafold.core.notices import InstanceStranded
from durafold.log.entry import Entry

_BAD_WORD = re.compile(
    r"(Fail(ed|ure)|Lost|GaveUp|Unhealthy|TimedOut|Aborted|Refused|Rejected|Crashed|EffectParked)"
    r"(?![a-z])"
)
_BAD_NEWS = {
    ("process", "OutOfMemory"),
    ("instance", "AppEnded"),
    ("instance", "MoveAbandoned"),
    ("owner", "IncumbentKilled"),
}
_STRANDED = InstanceStranded.__stored_name__


def is_crash(entry: Entry) -> bool:
    """Whether it says that an owner ended without a word."""
    return entry.type == "OwnerLost" and entry.machine == "owner"


def is_trouble(entry: Entry) -> bool:
    """By its name, which is all that is known of a user's event."""
    if entry.machine == "process" and entry.type in ("ProcessExited", "HookEnded"):
        data = msgspec.json.decode(entry.data)
        return data.get("kind") in ("error", "signal", "unknown") or bool(data.get("failure"))
    return _sounds_bad(entry.type) or (entry.machine, entry.type) in _BAD_NEWS


@functools.lru_cache(maxsize=1024)
def _sounds_bad(name: str) -> bool:
    return name == _STRANDED or _BAD_WORD.search(name) is not None
