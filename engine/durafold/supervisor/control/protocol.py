"""What owner and clients agree on. docs/control-socket.md describes it."""

from typing import Any

from durafold.os import json_lines

VERSION = 1
MOST_REQUEST_BYTES = 4 << 20
MOST_CONNECTIONS = 256
IDLE_SECONDS = 60.0
LONGEST_REPLACE_TIMEOUT = 3600.0

Status = dict[str, Any]
"""Of the supervisor or of one process, as JSON."""


def encode(**fields: Any) -> bytes:
    return json_lines.encode({"v": VERSION, **fields})
