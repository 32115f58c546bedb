"""Finds the route that fits a request best, among those that have a host, a path or both.

A route's name is its host and then its path: "example.com/api", "*.example.com/" or "/api".

A host matches in any case, on any port, and with or without a final dot. A path's case counts. The
path is normalised only for the match: the backend gets it as the client wrote it. The requests of a
process that is down are held, and never go to another route.
"""

import re
from collections.abc import Mapping
from typing import Generic, TypeVar
from urllib.parse import unquote_to_bytes

T = TypeVar("T")

_NOT_PLAIN = re.compile(rb"%|/[/.]")
_MOST_REMEMBERED = 2048
_LONGEST_REMEMBERED = 512


def segments(path: bytes) -> list[bytes]:
    """What a path means, however it is spelled. As in RFC 3986, "%2F" separates nothing."""
    found: list[bytes] = []
    for written in path.split(b"/"):
        segment = unquote_to_bytes(written) if b"%" in written else written
        if segment == b"..":
            del found[-1:]
        elif segment not in (b"", b"."):
            found.append(segment)
    return found


class _Node(Generic[T]):
    __slots__ = ("below", "value")

    def __init__(self) -> None:
        self.value: T | None = None
        self.below: dict[bytes, _Node[T]] = {}


class Paths(Generic[T]):
    """A tree of segments for each host, so that more routes don't make a search slower."""

    def __init__(self, values: Mapping[str, T]) -> None:
        self._hosts: dict[str, _Node[T]] = {}
        self._found: dict[tuple[str, bytes], T | None] = {}
        for name, value in values.items():
            host, _, path = name.partition("/")
            node = self._hosts.setdefault(host, _Node())
            for segment in segments(path.encode()):
                node = node.below.setdefault(segment, _Node())
            node.value = value

    def find(self, host: str, line: bytes) -> T | None:
        """`line` is a method and a target. The closest host wins, and then the longest path."""
        key = (host, line := line.partition(b"?")[0])
        if key in self._found:
            return self._found[key]
        found = self._search(host, line.partition(b"/")[2])
        if len(host) + len(line) <= _LONGEST_REMEMBERED:
            if len(self._found) >= _MOST_REMEMBERED:
                self._found.clear()
            self._found[key] = found
        return found

    def _search(self, host: str, path: bytes) -> T | None:
        is_plain = not _NOT_PLAIN.search(b"/" + path)
        parts = path.split(b"/") if is_plain else segments(path)
        for name in (host, "*." + host.partition(".")[2], ""):
            if (node := self._hosts.get(name)) is None:
                continue
            best = node.value
            for segment in parts:
                if (node := node.below.get(segment)) is None:
                    break
                best = node.value or best
            if best:
                return best
        return None
