"""Names this host. A host is where a pid and a path mean one thing, so each container is one."""

import functools
import hashlib
import os
import re

from durafold.core.errors import UsageError

HOST = re.compile(r"[A-Za-z0-9_.-]{1,64}")
HOST_RULE = "use 1 to 64 letters, digits, '_', '.' or '-'"

_FIRST_PID_NAMESPACE = 0xEFFFFFFC
"""The inode number that Linux gives it in every boot."""


@functools.cache
def this_host() -> str:
    """The `host` of what exists only here. It outlasts a reboot, but not a container's restart."""
    if given := os.environ.get("DURAFOLD_HOST_ID"):
        if not HOST.fullmatch(given):
            raise UsageError(f"DURAFOLD_HOST_ID can't be {given!r}: {HOST_RULE}")
        return given
    try:
        namespace = os.stat("/proc/self/ns/pid").st_ino
    except OSError:
        namespace = 0
    # Containers of one image share a machine id, and on two hosts perhaps all else but the boot.
    lasting = _read("/etc/machine-id") if namespace == _FIRST_PID_NAMESPACE else b""
    name = os.uname().nodename
    signs = (name, namespace, lasting or _read("/proc/sys/kernel/random/boot_id"))
    digest = hashlib.sha256(ascii(signs).encode()).hexdigest()
    return f"{re.sub('[^A-Za-z0-9_.-]', '_', name)[:48]}-{digest[:12]}"


def _read(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read().strip()
    except OSError:
        return b""
