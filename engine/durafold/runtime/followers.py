"""The subscribers that have caught up, by what they want. All of it needs the view's lock."""

import weakref
from collections import deque
from collections.abc import Callable

from durafold.log.entry import Entry

_MOST_UNTAKEN = 64
"""A subscriber that has left more than this is handed nothing more, and reads the log."""

Filter = tuple[str | None, str | None]
"""A machine and a key."""


class Follower:
    def __init__(self, machine: str | None, key: str | None, seq: int) -> None:
        self.name: Filter = (machine, key)
        self.seq = seq
        """It has been given or handed all up to here, and if it `is_attached`, all since."""
        self.entries: deque[Entry] = deque()
        self.is_attached = False
        self.wake: Callable[[], None] = lambda: None


class Followers:
    def __init__(self) -> None:
        # Nobody says when a subscription is over, so they are held weakly.
        self._attached: dict[Filter, list[weakref.ref[Follower]]] = {}
        self._dead: list[Filter] = []
        self._seq = 0
        """All up to here has been handed out. A fold that was interrupted may be further."""

    def attach(self, follower: Follower, seq: int) -> None:
        name, dead = follower.name, self._dead
        while dead:
            self._keep(dead.pop(), lambda it: True)
        if not self._attached:
            self._seq = seq
        follower.is_attached = True
        self._attached.setdefault(name, []).append(
            weakref.ref(follower, lambda _: dead.append(name))
        )

    def _keep(self, name: Filter, stays: Callable[[Follower], bool]) -> None:
        left = [ref for ref in self._attached.get(name, ()) if (it := ref()) and stays(it)]
        if left:
            self._attached[name] = left
        else:
            self._attached.pop(name, None)

    def hand_out(self, entries: list[Entry]) -> None:
        attached, found = self._attached, dict[Filter, list[Entry]]()
        name: Filter
        for entry in entries:
            for name in ((entry.machine, entry.key), (entry.machine, None), (None, entry.key)):
                if name in attached:
                    found.setdefault(name, []).append(entry)
        if (None, None) in attached:
            found[None, None] = entries
        for name, some in found.items():
            self._keep(name, lambda it: _hand(it, some, entries[0].seq - 1))  # noqa: B023
        self._seq = entries[-1].seq

    def pass_over(self, upto: int, may_concern: Callable[[Filter], bool]) -> None:
        """Entries that are not at hand. Those whom they may concern have to read the log."""
        for name in [it for it in self._attached if may_concern(it)]:
            self._keep(name, lambda it: _detach(it, self._seq))
        self._seq = upto

    def __len__(self) -> int:
        return len(self._attached)

    def wake_all(self) -> None:
        for some in self._attached.values():
            for follower in filter(None, (ref() for ref in some)):
                follower.wake()

    def detach_all(self) -> None:
        for name in list(self._attached):
            self._keep(name, lambda it: _detach(it, self._seq))


def _hand(follower: Follower, entries: list[Entry], before: int) -> bool:
    if len(follower.entries) > _MOST_UNTAKEN:
        return _detach(follower, before)
    follower.entries.extend(it for it in entries if it.seq > follower.seq)
    follower.seq = max(follower.seq, entries[-1].seq)
    follower.wake()
    return True


def _detach(follower: Follower, seq: int) -> bool:
    follower.seq, follower.is_attached = max(follower.seq, seq), False
    follower.wake()
    return False
