"""The name of the local time zone, which is the one that cron goes by."""

import contextlib
import os

from durafold import Refused

_LOCALTIME = "/etc/localtime"


def local_zone() -> str:
    """That of `TZ`, or else the host's."""
    import zoneinfo

    given = os.environ.get("TZ", _LOCALTIME).removeprefix(":")
    if not given or (given == _LOCALTIME and not os.path.exists(given)):
        return "UTC"
    is_file = given.startswith("/")
    name = os.path.realpath(given).rpartition("zoneinfo/")[2] if is_file else given
    with contextlib.suppress(KeyError, ValueError, OSError):
        if name != "localtime":
            return zoneinfo.ZoneInfo(name.removeprefix("posix/")).key
    if is_file and (rules := _read(given)):  # A copy of a zone's file, and no link to it.
        for name in ("UTC", *sorted(zoneinfo.available_timezones() - {"localtime"})):
            if any(_read(f"{folder}/{name}") == rules for folder in zoneinfo.TZPATH):
                return name
    what = given if is_file else f"TZ={given[:80]}"
    raise Refused(
        "bad_request",
        f"{what} names no IANA time zone: give the schedule one, "
        'as in { cron = "0 3 * * *", zone = "Europe/Berlin" }',
    )


def _read(path: str) -> bytes | None:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return file.read(1 << 20)
    return None
