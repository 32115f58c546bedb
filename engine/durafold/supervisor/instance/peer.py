"""Asks the supervisor at the other end of a move, over its control socket."""

import os
from typing import Any

from durafold import Error, Refused
from durafold.supervisor.control.client import Client
from durafold.supervisor.instance.move_handlers import TargetSilent
from durafold.supervisor.instance.storage import in_thread

_PATIENCE = 150.0
# The target's owner could not decide, or its successor will.
_NO_VERDICT = ("fenced", "going_down", "internal", "storage_error")


async def ask(target: str, command: str, **arguments: Any) -> Any:
    """`target` is a data folder, or a control socket, which ssh may have forwarded."""

    def converse() -> Any:
        client = Client(target) if os.path.isdir(target) else Client(".", target)
        return client.ask_once(command, timeout=_PATIENCE, **arguments)

    try:
        return await in_thread(converse, abandon=True)
    except (Error, OSError) as error:
        if isinstance(error, Refused) and error.code not in _NO_VERDICT:
            raise
        raise TargetSilent(f"{target} does not answer: {error}") from None
