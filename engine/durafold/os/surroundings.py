"""What a process hands down to those that it starts: variables, a umask and resource limits.

The guardian imports this too, so it needs only the standard library.
"""

import contextlib
import os
import resource
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

# RLIMIT_LOCKS is left out: it carries the mark of a child's tree.
LIMITS = {
    name.lower(): getattr(resource, f"RLIMIT_{name}")
    for name in (
        *("AS", "CORE", "CPU", "DATA", "FSIZE", "MEMLOCK", "MSGQUEUE", "NICE", "NOFILE"),
        *("NPROC", "RSS", "RTPRIO", "RTTIME", "SIGPENDING", "STACK"),
    )
    if hasattr(resource, f"RLIMIT_{name}")
}
_COERCED_LOCALES = ("C.UTF-8", "C.utf8", "UTF-8")


class Surroundings(NamedTuple):
    variables: dict[str, str]
    umask: int
    limits: dict[str, tuple[int, int]]
    """Soft and hard, by the names in `LIMITS`."""


def own() -> Surroundings:
    limits = {name: resource.getrlimit(number) for name, number in LIMITS.items()}
    os.umask(umask := os.umask(0o077))  # It can only be read by setting it, so to the strictest.
    return Surroundings(own_variables(), umask, limits)


def own_variables() -> dict[str, str]:
    """`os.environ`, less the LC_CTYPE that Python sets when it starts in the C locale (PEP 538)."""
    variables = {name: value for name, value in os.environ.items() if name}
    if variables.get("LC_CTYPE") in _COERCED_LOCALES:
        with contextlib.suppress(OSError):
            given = variables_of("self")
            del variables["LC_CTYPE"]
            if "LC_CTYPE" in given:
                variables["LC_CTYPE"] = given["LC_CTYPE"]
    return variables


def variables_of(pid: int | Literal["self"]) -> dict[str, str]:
    """Those that it was executed with, unless it has put a process title in their place."""
    with open(f"/proc/{pid}/environ", "rb") as file:
        entries = (os.fsdecode(entry).partition("=") for entry in file.read().split(b"\0"))
    return {name: value for name, equals, value in entries if name and equals}


def umask_of(pid: int) -> int:
    return int(status_field(pid, "Umask"), 8)


def status_field(pid: int | Literal["self"], name: str) -> bytes:
    with open(f"/proc/{pid}/status", "rb") as file:
        return file.read().partition(f"\n{name}:".encode())[2].partition(b"\n")[0]


def limits_of(pid: int) -> dict[str, tuple[int, int]]:
    return {name: resource.prlimit(pid, number) for name, number in LIMITS.items()}


def is_above(limit: int, ceiling: int) -> bool:
    unlimited = resource.RLIM_INFINITY
    return ceiling != unlimited and (limit == unlimited or limit > ceiling)


def impose(limits: Mapping[str, Sequence[int]]) -> None:
    """On this process. A hard limit that it may not raise stays, and caps the soft one."""
    for name in limits.keys() & LIMITS.keys():
        soft, hard = limits[name]
        try:
            resource.setrlimit(LIMITS[name], (soft, hard))
        except (ValueError, OSError):
            ceiling = resource.getrlimit(LIMITS[name])[1]
            resource.setrlimit(
                LIMITS[name], (ceiling if is_above(soft, ceiling) else soft, ceiling)
            )


_handed_down: Surroundings | None = None


def hand_down(surroundings: Surroundings) -> None:
    """Makes them those of all later children. Like `os.environ`, it holds for the whole process."""
    global _handed_down
    _handed_down = surroundings
    # One by one, since a sink's thread may be reading them.
    for name in os.environ.keys() - surroundings.variables.keys() - {""}:
        del os.environ[name]
    os.environ.update(surroundings.variables)


def of_children() -> Surroundings:
    return _handed_down or own()
