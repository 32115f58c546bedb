"""A model of the places in line: engines keep sending to one key, for ever, and one may die.

A place is taken to last from one try to the next, and to run out only when its engine is dead.
"""

from typing import NamedTuple

from tests.model.server.search import MISHAP, put, require


class Sender(NamedTuple):
    conflicts: int = 0
    """After two, it asks for a place."""
    is_deciding: bool = False
    is_outdated: bool = False
    overtaken: int = 0
    """By others' commits, since its third conflict."""
    is_dead: bool = False


class State(NamedTuple):
    senders: tuple[Sender, ...]
    line: tuple[int, ...] = ()
    has_just_served: bool = False
    """Engine 0, which stands for any."""


class Turns:
    def __init__(self, engines, flaw=None):
        self.start, self.flaw = State((Sender(),) * engines), flaw

    def is_settled(self, state):
        return state.has_just_served

    def steps(self, state):
        senders, line = state.senders, state.line
        for n, it in enumerate(senders):
            others = tuple(one for one in line if one != n)
            if it.is_dead:
                if n in line and self.flaw != "a place never runs out":
                    yield f"the place of {n} runs out", State(senders, others)
                continue
            if n == 1:
                yield f"{MISHAP}{n} dies", State(put(senders, n, Sender(is_dead=True)), line)
            if not it.is_deciding:
                it = it._replace(is_deciding=True, is_outdated=False)
                yield f"{n} reads", State(put(senders, n, it), line)
            elif it.is_outdated or self._must_wait(line, n):
                asks = it.conflicts >= 2 and self.flaw != "no places"
                it = it._replace(is_deciding=False, conflicts=min(it.conflicts + 1, 3))
                if self.flaw == "a conflict loses the place":
                    after = (*others, n) if asks else line
                else:
                    after = (*line, n) if asks and n not in line else line
                yield f"{n} conflicts", State(put(senders, n, it), after)
            else:
                after = tuple(Sender() if one == n else _pass(s) for one, s in enumerate(senders))
                is_fair = all(one.overtaken < len(senders) for one in after)
                require(is_fair, "a contended sender gets through")
                yield f"{n} commits", State(after, others, n == 0)

    def _must_wait(self, line, n):
        if self.flaw == "all in line wait for each other":
            return any(it != n for it in line)
        return bool(line) and line[0] != n


def _pass(sender):
    overtaken = sender.overtaken + (sender.conflicts == 3)
    return sender._replace(is_outdated=sender.is_deciding, overtaken=overtaken)
