"""Names a process in text that can be stored, and that no other process will ever have."""

import functools
import os

from durafold import Engine, Error
from durafold.os.processes.identity import Identity, is_running, read_stat, realm
from durafold.toolkit import answers_for, this_host


class UnsupportedPlatform(Error):
    code = "unsupported_platform"


@functools.cache
def here() -> str:
    """This boot and this pid namespace: where a pid and a start time mean one process."""
    try:
        return realm("/proc/self/ns/pid")
    except OSError:
        raise UnsupportedPlatform("telling processes apart needs Linux and its /proc") from None


def name_of(pid: int) -> str | None:
    """None if there is no such process."""
    place = here()
    stat = read_stat(pid)
    return None if stat is None else f"{pid}@{stat.start_ticks}@{place}@{this_host()}"


def this_process() -> str:
    """The `holder` of a lease that is to be released if this process dies."""
    name = name_of(os.getpid())
    assert name is not None
    return name


def parse(name: str) -> Identity:
    pid, start_ticks, place = name.split("@")[:3]
    return Identity(place, int(pid), int(start_ticks))


def host_of(name: str) -> str:
    return "".join(name.split("@")[3:4])


def is_alive(name: str) -> bool:
    """False too for a process of another host, so only its own host may conclude that it died."""
    return is_running(parse(name), here())


def is_gone(engine: Engine, name: str) -> bool:
    """Whether it has died, and that engine is one that may conclude so."""
    return not is_alive(name) and answers_for(engine, host_of(name))
