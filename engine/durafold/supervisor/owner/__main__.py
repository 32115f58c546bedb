"""The owner's process. `durafold up` and the guardian start it, in the data folder."""

import gc
import json
import os
import sys
import traceback
from typing import Any

import msgspec

from durafold import CorruptLog, Error, UnreadableEvent
from durafold.supervisor import presence
from durafold.supervisor.guardian import daemons
from durafold.supervisor.owner.launching import LATER_LOG, Orders, Superseded, later_argv


def _serve(first: dict[str, Any] | None) -> None:
    is_candidate = first is not None and first.get("candidate", False)
    if not is_candidate and presence.take(".", "owner") is None:
        return

    # Only the winner pays for importing trio. A candidate pays while the incumbent still serves.
    gc.disable()  # Modules are no garbage, and searching them slows the start and the exit.
    import trio

    from durafold.supervisor.owner import inheriting, serving

    gc.collect()
    gc.freeze()
    gc.enable()
    orders = msgspec.convert(json.loads(sys.argv[1]), Orders)
    handed_down = inheriting.find(first, orders.open_files)
    if (inheritance := serving.prepare(orders, first, is_candidate)) is not None:
        inheriting.take_up(handed_down)
        trio.run(serving.run, orders, first, inheritance)


def _main() -> int:
    first = daemons.settle_in()
    try:
        _serve(first)
    except BaseException as raised:
        error = raised
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        # The guardian that brought this owner back may not have heard of an upgrade.
        if first is None and isinstance(error, LATER_LOG) and (later := later_argv(".")):
            error = Superseded(later)
        if isinstance(error, Superseded):
            os.execv(error.argv[0], [*error.argv, os.getcwd()])
        if not isinstance(error, (Error, OSError)):
            # `up` shows the last line, which in the traceback of a group is only a rule.
            daemons.complain("owner", f"{traceback.format_exc()}{type(error).__name__}: {error}")
            return 1
        if isinstance(error, Error) and error.code == "down":
            return daemons.ALREADY_DOWN
        daemons.complain("owner", str(error))
        os.write(1, str(error).encode(errors="backslashreplace"))
        return 3 if isinstance(error, (CorruptLog, UnreadableEvent)) else 1
    return 0


if __name__ == "__main__":
    sys.exit(_main())
