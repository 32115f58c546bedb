"""Executes a newer guardian in this process, which so stays the parent of its children.

What is handed over is a promise to every later version: add to it, and never rename.
"""

import os
from typing import Any

from durafold.supervisor.guardian import daemons
from durafold.supervisor.proxy.listeners import Keeper


def execute(
    argv: list[str], revive: list[str], role: int, wards: dict[str, Any], keeper: Keeper
) -> None:
    """Returns only if the program can't be executed. The old code then carries on."""
    # A pipe's bytes last only while it is open, so these are closed once it has been reopened.
    spare = [pipe for ward in wards.values() for pipe in ward["pipes"]]
    watched = [ward[key] for ward in wards.values() for key in ("outcome", "pidfd")]
    sockets = {keeper.address: keeper.listener.fileno()} if keeper.listener else {}
    kept = [role, *spare, *sockets.values(), *(it for it in watched if it is not None)]
    given = {"revive": revive, "role": role, "wards": wards, "spare": spare, "sockets": sockets}
    stdin = os.dup(0)
    try:
        # Python would find its script missing only after there is no way back.
        os.stat(next((it for it in argv[1:] if not it.startswith("-")), argv[0]))
        with daemons.in_memory(given) as file:
            os.dup2(file, 0)
        for descriptor in kept:
            os.set_inheritable(descriptor, True)
        os.execv(argv[0], argv)
    except OSError as error:
        daemons.complain("guardian", f"can't upgrade itself: {error}")
    finally:
        os.dup2(stdin, 0)
        os.close(stdin)
        for descriptor in kept:
            os.set_inheritable(descriptor, False)
