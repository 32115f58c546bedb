"""How an owner is told, at its start, what it is for.

Its arguments hold what it needs to be brought back. Its standard input holds the first request,
which may have secrets, and its standard output takes the reason if it can't start.
"""

import json
import sys

import msgspec

from durafold.daemon.plan import Settings


class Orders(msgspec.Struct, frozen=True):
    settings: Settings
    open_files: int
    """The soft limit that children get: the user's, not the owner's raised one."""


def owner_argv(orders: Orders) -> list[str]:
    """The data folder is to follow, for those who read `ps`."""
    return [sys.executable, "-P", "-m", "durafold.daemon", json.dumps(msgspec.to_builtins(orders))]
