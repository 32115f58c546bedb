"""Lets the scheduler look only at the effects that have changed, of an instance that has many.

An instance is followed here while this process runs its effects, and all that happens to it is that
this process's commands open, close and fail them. Anything else, such as another process's commit
or a change of code, has the whole instance compared again.

So does a new effect that declares an `identity`, or results for more than 64 such instances in
turn. Comparing costs some microseconds for each effect.
"""

from collections.abc import Mapping

from durafold.core.values import Effect
from durafold.log.entry import Entry
from durafold.log.instances import changed_by
from durafold.runtime.commit.keying import Name

MOST_FOLLOWED = 64
"""Each has all its jobs in memory, however far off they are."""


class Crowd:
    def __init__(self) -> None:
        self.effects: dict[str, Effect] | None = None
        """By idempotency key. None until the whole instance has been compared."""
        self.changed: dict[str, None] = {}


class Crowds(dict[Name, Crowd]):
    """All of it needs the view's lock."""

    def follow(self, name: Name) -> Name | None:
        """When one of its attempts has ended. Returns the instance that makes way for it."""
        self[name] = self.pop(name) if name in self else Crowd()
        if len(self) <= MOST_FOLLOWED:
            return None
        del self[oldest := next(iter(self))]
        return oldest

    def doubt(self, name: Name) -> None:
        if (crowd := self.get(name)) is not None:
            crowd.effects, crowd.changed = None, {}

    def note_key(self, name: Name, id: str) -> None:
        if (crowd := self.get(name)) is not None and crowd.effects is not None:
            crowd.changed[id] = None

    def note_entries(self, entries: list[Entry], own: bool) -> None:
        for entry in entries:
            if (
                crowd := self.get(name := (entry.machine, entry.key))
            ) and crowd.effects is not None:
                if own and (ids := changed_by(entry)) is not None:
                    crowd.changed.update(dict.fromkeys(ids))
                else:
                    self.doubt(name)

    def note_opened(self, name: Name, opened: Mapping[str, Effect] | None) -> None:
        """`opened` is None if a batch has matched all of its effects anew."""
        if opened is None:
            self.doubt(name)
        elif (crowd := self.get(name)) is not None and crowd.effects is not None:
            crowd.effects.update(opened)
            crowd.changed.update(dict.fromkeys(opened))
