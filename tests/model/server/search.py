"""Visits every state of a model, shortest histories first.

A model has `start`, `steps(state)`, which yields a label and a state, and `is_settled(state)`.
"""

from collections import defaultdict, deque

MISHAP = "mishap: "
"""Begins the label of a step that progress may not depend on."""


class Broken(AssertionError):
    pass


def require(holds, guarantee):
    if not holds:
        raise Broken(guarantee)


def put(values, place, value):
    return (*values[:place], value, *values[place + 1 :])


def search(model, progress):
    """The number of states. From each, a settled one must be in reach, or `progress` is broken."""
    origins, queue, before = {model.start: None}, deque([model.start]), defaultdict(list)
    while queue:
        state = queue.popleft()
        try:
            for label, after in model.steps(state):
                if after not in origins:
                    origins[after] = state, label
                    queue.append(after)
                if not label.startswith(MISHAP):
                    before[after].append(state)
        except Broken as error:
            raise Broken(_story(str(error), state, origins)) from None
    hopeful = set(left := [it for it in origins if model.is_settled(it)])
    while left:
        left += (found := set(before[left.pop()]) - hopeful)
        hopeful |= found
    for state in origins:
        if state not in hopeful:
            raise Broken(_story(progress, state, origins))
    return len(origins)


def _story(guarantee, state, origins):
    labels, last = [], state
    while origins[state] is not None:
        state, label = origins[state]
        labels.insert(0, label)
    return "\n  ".join([f"not true that {guarantee}, after", *labels, f"in {last}"])
