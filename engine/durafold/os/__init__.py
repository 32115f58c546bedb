"""Files, sockets and processes. Nothing here knows a machine."""
