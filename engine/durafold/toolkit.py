"""For libraries around a machine, such as durafold's own kits.

portable, portable_method   let one async trio function serve the engine of any front end
AnyEngine, AsyncEngine      the types of any engine, and of the trio and asyncio ones
trio_side, blocking_side    the same engine, for code on its trio loop or in a thread
require_handlers, would_run whether the engine runs a machine's effects, or one effect
this_host, answers_for      this host's id, and whether the engine runs a host's effects
last_state                  a state, even once the engine has closed
describe_failure            what may be stored of an exception, whose text could hold a secret
check_*                     check an argument by the engine's own rules, with its messages
require_own                 refuses a folder that is neither this user's nor root's
Headroom, CommitStats       for a full disk, and what `engine.commit_stats()` returns
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from durafold.core import annotations
from durafold.log.file.headroom import Headroom
from durafold.log.file.ownership import require_own
from durafold.log.host_id import this_host
from durafold.runtime.commit.meter import CommitStats
from durafold.runtime.front_ends.arguments import check_count, check_name, check_seconds

if TYPE_CHECKING:
    from durafold.runtime.front_ends.portable import (
        AnyEngine,
        AsyncEngine,
        answers_for,
        blocking_side,
        describe_failure,
        last_state,
        portable,
        portable_method,
        require_handlers,
        trio_side,
        would_run,
    )
else:

    def __getattr__(name):
        # These need trio, which a read-only command must not import.
        if name in __all__:
            import importlib

            return getattr(importlib.import_module("durafold.runtime.front_ends.portable"), name)
        raise AttributeError(f"module 'durafold.toolkit' has no attribute {name!r}")


__all__ = [
    "AnyEngine",
    "AsyncEngine",
    "CommitStats",
    "Headroom",
    "answers_for",
    "blocking_side",
    "check_count",
    "check_function",
    "check_name",
    "check_seconds",
    "describe_failure",
    "last_state",
    "portable",
    "portable_method",
    "require_handlers",
    "require_own",
    "this_host",
    "trio_side",
    "would_run",
]


def check_function(role: str, function: Callable[..., Any], *shapes: str) -> int:
    """How many arguments to give a function that has one of `shapes`, such as "state, event".

    Raises `DefinitionError`, which names the `role`, if it has none of them.
    """
    return len(annotations.signature(function, role, *shapes)[0])
