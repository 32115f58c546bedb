"""Storage that keeps only the promises a real file system makes.

After a power cut, each sector that was written since its file's last fsync holds any one of the
contents it has had, whatever its neighbours hold. The file's size is any that it has had. Each
create, rename or removal since its folder's last fsync has happened or not. A failed fsync loses
the dirty sectors while reads still show them, as on Linux.
"""

import copy
import errno
import os
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

T = TypeVar("T")

SECTOR = 512

Choose = Callable[[int], int]
"""Picks one of that many possibilities. 0 is always the durable one, and the last is the newest."""


def nothing_unsynced(count: int) -> int:
    return 0


def everything(count: int) -> int:
    return count - 1


def os_error(code: int, path: str | None = None) -> OSError:
    return OSError(code, os.strerror(code), path)


class Node:
    def __init__(self, inode: int) -> None:
        self.inode = inode
        self.locks: dict[object, tuple[str, bool]] = {}
        """By open file: who holds the flock, and whether it is shared."""


class File(Node):
    def __init__(self, inode: int) -> None:
        super().__init__(inode)
        self.data = bytearray()
        """What a read sees."""
        self.durable = b""
        self.dirty: dict[int, list[bytes]] = {}
        self._sizes: list[int] = []

    def write(self, data: bytes, offset: int) -> None:
        if offset > len(self.data):
            self.truncate(offset)
        self.data[offset : offset + len(data)] = data
        self._touch(offset, offset + len(data))

    def truncate(self, size: int) -> None:
        old = len(self.data)
        self.data[size:] = b""
        self.data += bytes(size - len(self.data))
        self._touch(min(old, size), max(old, size))

    def _touch(self, start: int, stop: int) -> None:
        if len(self.data) != (self._sizes[-1] if self._sizes else len(self.durable)):
            self._sizes.append(len(self.data))
        for sector in range(start // SECTOR, -(-stop // SECTOR)) if stop > start else ():
            self.dirty.setdefault(sector, []).append(_sector(self.data, sector))

    def flush(self, choose: Choose) -> None:
        """Some version of each dirty sector reaches the platter, and none is dirty any more."""
        sizes = list(dict.fromkeys([len(self.durable), *self._sizes]))
        sizes.sort(key=lambda size: size == len(self.data) != len(self.durable))
        size = len(self.data) if choose is everything else _pick(sizes, choose)
        stored = bytearray(self.durable.ljust(size + SECTOR, b"\0"))
        for sector in sorted(self.dirty):
            if sector * SECTOR < size:
                old, versions = _sector(self.durable, sector), self.dirty[sector]
                others = [v for v in dict.fromkeys(versions) if v not in (old, versions[-1])]
                newest = [] if versions[-1] == old and not others else [versions[-1]]
                picked = _pick([old, *others, *newest], choose)
                stored[sector * SECTOR : (sector + 1) * SECTOR] = picked
        self.durable = bytes(stored[:size])
        self.dirty = {}
        self._sizes = [] if size == len(self.data) else [len(self.data)]


def _sector(data: bytes | bytearray, sector: int) -> bytes:
    return bytes(data[sector * SECTOR : (sector + 1) * SECTOR]).ljust(SECTOR, b"\0")


def _pick(options: list[T], choose: Choose) -> T:
    return options[choose(len(options)) if len(options) > 1 else 0]


class Directory(Node):
    def __init__(self, inode: int) -> None:
        super().__init__(inode)
        self.entries: dict[str, File | Directory] = {}
        self.changes = 0
        self._durable: dict[str, File | Directory] = {}
        self._unsynced: list[dict[str, File | Directory | None]] = []

    def change(self, names: "dict[str, File | Directory | None]") -> None:
        """One atomic step; None removes a name."""
        self.changes += 1
        self._unsynced.append(names)
        _assign(self.entries, names)

    def flush(self, choose: Choose) -> None:
        for names in self._unsynced:
            if choose(2):
                _assign(self._durable, names)
        self._unsynced = []
        self.entries = dict(self._durable)


def _assign(
    entries: dict[str, File | Directory], names: dict[str, File | Directory | None]
) -> None:
    for name, node in names.items():
        if node is None:
            entries.pop(name, None)
        else:
            entries[name] = node


class Drive:
    """One file system, shared by the simulated processes that are attached to it."""

    def __init__(self) -> None:
        self.root = Directory(1)
        self.capacity: int | None = None
        """Bytes. Past it, a file can't grow."""
        self.boot = 0
        """A power cut raises it, which ends every attached process."""
        self._inodes = 1

    def new_inode(self) -> int:
        self._inodes += 1
        return self._inodes

    def find(self, path: str) -> File | Directory:
        node: File | Directory = self.root
        for name in filter(None, path.split("/")):
            if not isinstance(node, Directory):
                raise os_error(errno.ENOTDIR, path)
            if name not in node.entries:
                raise os_error(errno.ENOENT, path)
            node = node.entries[name]
        return node

    def files(self, folder: str = "/") -> Iterator[tuple[str, File]]:
        node = self.find(folder)
        assert isinstance(node, Directory)
        for name, child in sorted(node.entries.items()):
            path = os.path.join(folder, name)
            yield from [(path, child)] if isinstance(child, File) else self.files(path)

    def remains(self) -> Iterator[tuple[str, bytes]]:
        """With its path, each content that a file has, or may have after a power cut."""
        folders = [("", self.root)]
        for path, folder in folders:  # Grows on the way.
            listings: list[Mapping[str, File | Directory | None]]
            listings = [folder.entries, folder._durable, *folder._unsynced]
            for name, node in dict.fromkeys(it for some in listings for it in some.items()):
                if isinstance(node, Directory):
                    folders.append((f"{path}/{name}", node))
                elif node is not None:
                    yield f"{path}/{name}", node.durable
                    if node.data != node.durable:
                        yield f"{path}/{name}", bytes(node.data)

    def used(self) -> int:
        return sum(len(file.data) for _, file in self.files())

    def power_cut(self, choose: Choose) -> None:
        self.boot += 1
        nodes: list[File | Directory] = [self.root]
        for node in nodes:  # Grows on the way.
            node.locks = {}
            node.flush(choose)
            if isinstance(node, Directory):
                nodes += [child for _, child in sorted(node.entries.items()) if child not in nodes]
            else:
                node.data, node._sizes = bytearray(node.durable), []

    def clone(self) -> "Drive":
        """A copy with the same unsynced writes, and no process attached."""
        twin = copy.deepcopy(self)
        nodes: list[File | Directory] = [twin.root]
        for node in nodes:
            node.locks = {}
            nodes += node.entries.values() if isinstance(node, Directory) else ()
        return twin
