"""The kernel's word that a file has changed.

Not watchfiles: the guardian has only the standard library, and watchfiles wakes on a timer.
"""

import ctypes
import os
import struct

MODIFY, CLOSE_WRITE, CREATE, DELETE_SELF, MOVE_SELF = 0x2, 0x8, 0x100, 0x400, 0x800
ONESHOT = 0x80000000
OVERFLOW = -1
"""In place of a watch: events were lost, so any of them may have fired."""

_EVENT = struct.Struct("iIII")


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


class Inotify:
    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None, use_errno=True)
        self.descriptor = _checked(self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))

    def add(self, path: str, events: int) -> int:
        """The watch's number, which is the same for the same file."""
        name, mask = os.fsencode(path), ctypes.c_uint32(events)
        return _checked(self._libc.inotify_add_watch(self.descriptor, name, mask))

    def remove(self, watch: int) -> None:
        self._libc.inotify_rm_watch(self.descriptor, watch)

    def fired(self) -> set[int]:
        try:
            data = os.read(self.descriptor, 1 << 16)
        except BlockingIOError:
            return set()
        watches, position = set(), 0
        while position < len(data):
            watch, _, _, name_bytes = _EVENT.unpack_from(data, position)
            watches.add(watch)
            position += _EVENT.size + name_bytes
        return watches

    def close(self) -> None:
        os.close(self.descriptor)
