"""The owner's process. `durafold up` and the guardian start it, in the data folder."""

import json
import os
import sys

import msgspec

from durafold import CorruptLog, Error, UnreadableEvent
from durafold.daemon.launching import Orders
from durafold.system import daemons, presence


def _main() -> int:
    first_request = daemons.settle_in()
    if not presence.take(".", "owner"):
        return 0

    # Only the winner pays for importing trio.
    import trio

    from durafold.daemon import owner

    orders = msgspec.convert(json.loads(sys.argv[1]), Orders)
    try:
        trio.run(owner.run, orders, first_request)
    except BaseException as raised:
        error = raised
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if not isinstance(error, (Error, OSError)):
            raise
        if isinstance(error, Error) and error.code == "down":
            return daemons.ALREADY_DOWN
        daemons.complain("owner", str(error))
        os.write(1, str(error).encode(errors="backslashreplace"))
        return 3 if isinstance(error, (CorruptLog, UnreadableEvent)) else 1
    return 0


if __name__ == "__main__":
    sys.exit(_main())
