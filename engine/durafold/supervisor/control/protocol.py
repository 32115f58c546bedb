"""What owner and clients agree on. docs/control-socket.md describes it."""

import json
from typing import Any

VERSION = 1
MOST_REQUEST_BYTES = 4 << 20
MOST_CONNECTIONS = 256
IDLE_SECONDS = 60.0
LONGEST_REPLACE_TIMEOUT = 3600.0

Status = dict[str, Any]
"""Of the supervisor or of one process, as JSON."""


def encode(**fields: Any) -> bytes:
    # Not msgspec: a path need not be UTF-8, and only the standard library can escape that.
    return json.dumps({"v": VERSION, **fields}).encode() + b"\n"
