"""The count of attempts that the processes of a log share, for each `Rate`.

A start takes one of the rate's places until its window has passed. Those whose windows end at about
the same time are counted together, so a rate has about 200 entries at most, whatever its count.
Times are in microseconds. log/postgres/rates.py has the same rules for a server.
"""

from typing import NamedTuple

_STEPS = 200
_MARGIN, _LONGEST_MARGIN = 25, 10**6
"""A window is longer by that part, since an attempt starts a moment after it is counted."""


class Asking(NamedTuple):
    name: str
    limit: int
    window: int
    wanted: int
    pause: int = 0
    """Nothing is to start for so long."""

    @property
    def step(self) -> int:
        return self.window // _STEPS

    @property
    def span(self) -> int:
        """The longest that a start is counted."""
        return self.window + min(self.window // _MARGIN, _LONGEST_MARGIN) + self.step


class Grant(NamedTuple):
    starts: int
    wait: int
    """Until there may be more, if fewer were granted than were wanted."""
    is_paused: bool = False


class Use(NamedTuple):
    until: int
    span: int
    """It ends at most so long from now, even if the clock has been set back."""
    starts: int
    """0 for a pause."""


def grant(uses: list[Use], asking: Asking, now: int) -> tuple[list[Use], Grant]:
    """Returns what is to be kept, too."""
    uses = [it._replace(until=min(it.until, now + it.span)) for it in uses if it.until > now]
    pauses = [it for it in uses if not it.starts]
    uses = [it for it in uses if it.starts]
    if asking.pause:
        pauses.append(Use(now + asking.pause, asking.pause, 0))
    if pauses:
        return [*uses, max(pauses)], Grant(0, max(pauses).until - now, True)
    starts = max(min(asking.wanted, asking.limit - sum(it.starts for it in uses)), 0)
    if starts:
        until = (now + asking.span) // asking.step * asking.step
        earlier = uses.pop().starts if uses and uses[-1].until == until else 0
        uses.append(Use(until, asking.span, earlier + starts))
    return uses, Grant(starts, min(uses).until - now if starts < asking.wanted else 0)
