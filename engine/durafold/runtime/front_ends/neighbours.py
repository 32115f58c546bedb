"""Says whether an engine may judge what belongs to another host."""

import contextlib
import fcntl
import hashlib
import os
import struct

from durafold.log.file.folder import Folder
from durafold.log.host_id import HOST as HOST
from durafold.log.host_id import HOST_RULE as HOST_RULE
from durafold.log.host_id import this_host as this_host
from durafold.log.location import Address

_FLOCK = struct.Struct("hhqqi4x")


class Neighbours:
    """On a server, another host may be alive whether or not it is heard from. A folder is on one
    machine, so there a host is a container, or a former name, and is gone if it has no engine."""

    def __init__(self, place: Folder | Address) -> None:
        self._place = place
        self._host = this_host()
        self._folder: int | None = None

    def arrive(self) -> None:
        """A shared lock on one byte of the folder itself shows that this host has an engine."""
        if isinstance(self._place, Folder) and hasattr(fcntl, "F_OFD_SETLK"):
            with contextlib.suppress(OSError):  # A simulated disk, or one without such locks.
                self._folder = os.open(self._place.root, os.O_RDONLY | os.O_DIRECTORY)
                _present.add(self)
                fcntl.fcntl(self._folder, fcntl.F_OFD_SETLK, _byte(self._host, fcntl.F_RDLCK))

    def leave(self) -> None:
        folder, self._folder = self._folder, None
        _present.discard(self)
        if folder is not None:
            os.close(folder)

    def answers_for(self, host: str) -> bool:
        """Whether what this engine can't find of that host is gone. "" is no host in particular."""
        if host in ("", self._host):
            return True
        if isinstance(self._place, Address):
            return False
        if self._folder is None:
            return True
        try:
            found = fcntl.fcntl(self._folder, fcntl.F_OFD_GETLK, _byte(host, fcntl.F_WRLCK))
        except OSError:
            return True
        return bool(_FLOCK.unpack(found)[0] == fcntl.F_UNLCK)

    def claim_name(self, pool: str) -> str | None:
        """Under which claims an effect of that pool runs here. None if it is another host's."""
        name, _, host = pool.partition("@")
        if not self.answers_for(host):
            return None
        return pool if isinstance(self._place, Address) else name


_present: set[Neighbours] = set()


def _leave_in_child() -> None:
    """A forked child would hold its parent's lock past the parent's death."""
    for neighbours in list(_present):
        neighbours.leave()


os.register_at_fork(after_in_child=_leave_in_child)


def _byte(host: str, kind: int) -> bytes:
    offset = int.from_bytes(hashlib.sha256(host.encode()).digest()[:7])
    return _FLOCK.pack(kind, os.SEEK_SET, offset, 1, 0)
