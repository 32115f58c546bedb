"""Lets tasks sleep until something is written in a folder, at no cost while nothing is."""

import contextlib
import os
from collections.abc import Awaitable, Callable, Iterator

import trio

from durafold.os import inotify

_GONE = inotify.DELETE_SELF | inotify.MOVE_SELF | inotify.ONESHOT
# Before Linux 6.5 a splice is no MODIFY, but the guardian closes the file after each.
_WRITTEN = inotify.CLOSE_WRITE | _GONE
_FALLBACK_POLL = 1.0


class _Watch:
    def __init__(self) -> None:
        self.fired = trio.Event()
        self.waiters = 0


class Changes:
    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery
        self._notifier: inotify.Inotify | None = None
        self._watches: dict[int, _Watch] = {}

    @contextlib.contextmanager
    def watch(self, folder: str) -> Iterator[Callable[[], Awaitable[None]]]:
        """Gives a wait that ends with the first change since now, or earlier."""
        try:
            notifier, number = self._add(folder)
        except OSError:  # The user's quota of watches is used up.
            notifier = None
        if notifier is None:
            yield lambda: trio.sleep(_FALLBACK_POLL)
            return
        watch = self._watches.setdefault(number, _Watch())
        watch.waiters += 1
        try:
            yield watch.fired.wait
        finally:
            watch.waiters -= 1
            if not watch.waiters and self._watches.get(number) is watch:
                del self._watches[number]
                notifier.remove(number)

    def _add(self, folder: str) -> tuple[inotify.Inotify, int]:
        """On the folder or, until that is made, on the nearest one above it."""
        if self._notifier is None:
            self._notifier = inotify.Inotify()
            self._nursery.start_soon(self._listen, self._notifier)
        path, below, events = folder, None, _WRITTEN
        while path and not os.path.isdir(path):
            path, below, events = os.path.dirname(path), path, inotify.CREATE | _GONE
        number = self._notifier.add(path or ".", events)
        if below and os.path.isdir(below):
            raise FileExistsError(below)  # Made just now, unseen: look again shortly.
        return self._notifier, number

    async def _listen(self, notifier: inotify.Inotify) -> None:
        with contextlib.closing(notifier):
            while True:
                await trio.lowlevel.wait_readable(notifier.descriptor)
                fired = notifier.fired()
                for number in list(self._watches) if inotify.OVERFLOW in fired else fired:
                    if watch := self._watches.pop(number, None):
                        watch.fired.set()
