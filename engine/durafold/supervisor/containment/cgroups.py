"""One group of cgroup v2: making it, looking into it, emptying it and removing it.

A path may have been given to a later group, so a group is known by its inode as well. The kernel
never reuses one of those within a boot.
"""

import contextlib
import errno
import hashlib
import os
from collections.abc import Iterator, Mapping
from typing import NamedTuple
from urllib.parse import quote

from durafold.kits.cleanup.model import Resource, Scope
from durafold.os.processes.identity import Stat, read_stat
from durafold.supervisor.containment.model import KIND

_LONGEST_STEM = 200
# ENODEV comes from a file that was opened before its group was removed.
_GONE = (errno.ENOENT, errno.ENODEV)


def read(group: str, file: str) -> str:
    with open(f"{group}/{file}", errors="surrogateescape") as source:
        return source.read()


def write(group: str, file: str, text: str) -> None:
    descriptor = os.open(f"{group}/{file}", os.O_WRONLY | os.O_TRUNC)
    try:
        os.write(descriptor, text.encode())
    finally:
        os.close(descriptor)


def suffix(realm: str) -> str:
    """Ends the names of one supervisor's groups, since several may share a subtree.

    It also keeps a process called `memory.max` from taking the name of a control file.
    """
    return "-" + hashlib.blake2b(realm.encode(), digest_size=5).hexdigest()


def path_of(subtree: str, slot: str, realm: str) -> str:
    stem = quote(slot, safe="#@:")
    if len(stem) > _LONGEST_STEM:
        stem = f"{stem[:_LONGEST_STEM]}+{hashlib.blake2b(stem.encode(), digest_size=8).hexdigest()}"
    return f"{subtree}/{stem}{suffix(realm)}"


def is_populated(path: str) -> bool:
    """Whether any process lives in the group or below it."""
    with _unless_gone():
        return "populated 1" in read(path, "cgroup.events")
    return False


def create(path: str) -> "Group":
    """An empty leftover makes way, since its limits may be stale. A populated one is an error."""
    remove_if_empty(path)
    os.mkdir(path, 0o755)
    return Group(path, os.stat(path).st_ino)


def set_limits(path: str, limits: Mapping[str, str]) -> dict[str, str]:
    """`limits` maps control files to their content. Returns those that failed, and why."""
    failed = {}
    for file, value in limits.items():
        try:
            write(path, file, value)
        except OSError as error:
            failed[file] = error.strerror or "unknown error"
    return failed


def remove_if_empty(path: str) -> None:
    with _unless_gone():
        Group(path, os.stat(path).st_ino).remove()


class Group(NamedTuple):
    """Once it is gone, each method does nothing, whatever has taken its path."""

    path: str
    inode: int

    def exists(self) -> bool:
        with self._pinned() as here:
            return here is not None

    def members(self) -> list[Stat]:
        stats = [stat for stat in map(read_stat, self._pids()) if stat and not stat.dead]
        # Listed again, since a pid may have passed to a stranger before its stat was read.
        still = self._pids() if stats else set()
        return [stat for stat in stats if stat.pid in still]

    def kill(self) -> None:
        """SIGKILL for all within, whatever their user, and with no gap for a fork."""
        with self._pinned() as here, _unless_gone():
            if here is not None:
                write(here, "cgroup.kill", "1")

    def remove(self) -> bool:
        """Along with any groups that its members made. False while some of them live."""
        with self._pinned() as here:
            if here is None:
                return True
            if is_populated(here):
                return False
            try:
                for path in [*reversed(_nested(here)[1:]), self.path]:
                    with _unless_gone():
                        os.rmdir(path)
            except OSError as error:
                if error.errno != errno.EBUSY:
                    raise
                return False
        return True

    def _pids(self) -> set[int]:
        pids: set[int] = set()
        with self._pinned() as here:
            for path in _nested(here) if here is not None else ():
                # A threaded group can't be read, and its parent lists its processes.
                with contextlib.suppress(OSError):
                    pids.update(map(int, read(path, "cgroup.procs").split()))
        return pids

    @contextlib.contextmanager
    def _pinned(self) -> Iterator[str | None]:
        """A path that can lead to this group only."""
        try:
            descriptor = os.open(self.path, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW)
        except (FileNotFoundError, NotADirectoryError):
            yield None
            return
        try:
            same = os.fstat(descriptor).st_ino == self.inode
            yield f"/proc/self/fd/{descriptor}" if same else None
        finally:
            os.close(descriptor)


def resource_of(group: Group, realm: str) -> Resource:
    return Resource(KIND, group.path, f"{group.inode}@{realm}")


def group_of(resource: Resource, realm: str) -> Group | None:
    """None if it is unidentified, of an earlier boot, or of the original of this data folder."""
    inode, _, its_realm = resource.identity.partition("@")
    ours = resource.kind == KIND and its_realm == realm and inode.isdecimal()
    return Group(resource.name, int(inode)) if ours else None


def leased_group(scope: Scope, generation: str | None, realm: str) -> Group | None:
    lease = None if generation is None else scope.lease(generation)
    return group_of(lease.resources[0], realm) if lease else None


def _nested(path: str) -> list[str]:
    """The group and all below it, parents first."""
    found = [path]
    for parent in found:
        with contextlib.suppress(OSError), os.scandir(parent) as entries:
            found += [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]
    return found


@contextlib.contextmanager
def _unless_gone() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _GONE:
            raise
