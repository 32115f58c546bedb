"""Walks a folder in the order of its paths, lazily, so that a page costs only what it covers."""

import errno
import os
from collections.abc import Generator

from durafold import Refused
from durafold.os import workspace

MOST_VISITED = 200_000
MOST_DEPTH = 64
MOST_UNREADABLE = 1000

_PASSED_OVER = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)


class Walk:
    def __init__(self, recursive: bool, after: str) -> None:
        self._recursive = recursive
        self._after = after
        self._visited = 0
        self.unreadable: list[str] = []
        """The first folders that it was not allowed to enter."""

    def entries(self, folder: int, prefix: str) -> Generator[tuple[str, str], None, None]:
        """The path and the kind of each entry. `prefix` is empty, or ends with a slash."""
        for name, kind in self._sorted(folder):
            path = prefix + name
            if not name.endswith("/"):
                if path > self._after:
                    yield path, kind
            elif path > self._after or self._after.startswith(path):
                yield from self._below(folder, name[:-1], path)

    def _sorted(self, folder: int) -> list[tuple[str, str]]:
        """What is in a subfolder sorts as its name and a slash: `a`, `a.txt`, `a/b`."""
        found = []
        with os.scandir(folder) as entries:
            for entry in entries:
                self._visited += 1
                if self._visited > MOST_VISITED:
                    raise Refused(
                        "file_list_too_large",
                        f"a listing looks at {MOST_VISITED:,} entries at most: "
                        "list a folder further down",
                    )
                if not entry.name.startswith(workspace.RESERVED):
                    found.append((entry.name, kind := _kind(entry)))
                    if self._recursive and kind == "directory":
                        found.append((f"{entry.name}/", kind))
        return sorted(found)

    def _below(self, parent: int, name: str, prefix: str) -> Generator[tuple[str, str], None, None]:
        if prefix.count("/") > MOST_DEPTH:
            raise Refused(
                "file_list_too_large", f"a listing goes {MOST_DEPTH} folders deep at most"
            )
        try:
            folder = workspace.enter(parent, name)
        except PermissionError:
            if len(self.unreadable) < MOST_UNREADABLE:
                self.unreadable.append(prefix.removesuffix("/"))
            return
        except OSError as error:
            if error.errno in _PASSED_OVER:
                return
            raise
        try:
            yield from self.entries(folder, prefix)
        finally:
            os.close(folder)


def _kind(entry: os.DirEntry[str]) -> str:
    if entry.is_symlink():
        return "symlink"
    if entry.is_dir(follow_symlinks=False):
        return "directory"
    return "file" if entry.is_file(follow_symlinks=False) else "other"
