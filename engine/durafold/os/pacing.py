"""The pace of looking again at something that gives no sign when it changes.

What has failed is tried again by a `Retry`, whose attempts are in the log. Looking is not failing,
and leaves no trace. The guardian, which can't import `Retry`, uses this for both.
"""

from collections.abc import Iterator


def pauses(first: float, longest: float, factor: float = 2.0) -> Iterator[float]:
    """Seconds to sleep, without end: short while the answer may be near, then ever longer."""
    pause = first
    while True:
        yield pause
        pause = min(factor * pause, longest)
