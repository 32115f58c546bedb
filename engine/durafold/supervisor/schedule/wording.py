"""Times and skipped slots, in the words that `status`, `why` and `runs` share."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any
from zoneinfo import ZoneInfo

_SKIPS = {
    "running": "{detail} was still running",
    "down": "the schedule had gone down with the supervisor",
    "missed": "no run could be begun in time",
}


def moment(seconds: float, zone: str | None = None) -> str:
    """In the local zone, if none is given."""
    time = datetime.fromtimestamp(seconds).astimezone(ZoneInfo(zone) if zone else None)
    return f"{time:%Y-%m-%d %H:%M:%S %Z}"


def why_skipped(skip: Mapping[str, Any]) -> str:
    return _SKIPS[skip["reason"]].format_map(skip)


def skipped(skip: Mapping[str, Any], zone: str | None = None) -> str:
    rest = f", and any before {moment(skip['before'], zone)}," if skip["before"] else ""
    return f"the slot of {moment(skip['slot'], zone)}{rest} was skipped: {why_skipped(skip)}"
