"""The [control] table."""

import grp
import pwd
from collections.abc import Callable

from durafold.supervisor.config import values
from durafold.supervisor.config.values import Mistake, Readers
from durafold.supervisor.control.protocol import LONGEST_REPLACE_TIMEOUT

_NO_ID = 2**32 - 1


def _id_reader(kind: str, look_up: Callable[[str], int]) -> Callable[[object], int]:
    def read(value: object) -> int:
        if isinstance(value, str) and value.isascii() and value.isdecimal() and len(value) < 11:
            value = int(value)
        if type(value) is int and 0 <= value < _NO_ID:
            return value
        if not isinstance(value, str):
            raise Mistake(f'give the name or the number of a {kind}, such as "www-data"')
        try:
            return look_up(value)
        except (KeyError, ValueError):
            raise Mistake(f"there is no {kind} named {value[:64]!r} on this machine") from None

    return read


def _timeout(value: object) -> float:
    if not 1 <= (seconds := values.duration(value)) <= LONGEST_REPLACE_TIMEOUT:
        raise Mistake('give from "1s" to "1h"')
    return seconds


READERS: Readers = {
    "path": values.path,
    "mode": values.socket_mode,
    "owner": _id_reader("user", lambda name: pwd.getpwnam(name).pw_uid),
    "group": _id_reader("group", lambda name: grp.getgrnam(name).gr_gid),
    "replace_timeout": _timeout,
}
