"""Counts what one engine has appended, and how long that took."""

from bisect import bisect_left

from msgspec import Struct

BOUNDS = (0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0)
"""The upper ends of the buckets, in seconds."""


class Meter:
    """Written and read under the view's lock."""

    __slots__ = ("buckets", "commits", "seconds")

    def __init__(self) -> None:
        self.commits = 0
        self.seconds = 0.0
        self.buckets = [0] * (len(BOUNDS) + 1)
        """The appends that took up to each bound and longer than the one before; then the rest."""

    def note(self, commits: int, seconds: float) -> None:
        """One append: a write and an fsync, which any number of commits may share."""
        self.seconds += seconds
        self.buckets[bisect_left(BOUNDS, seconds)] += 1
        self.commits += commits


class CommitStats(Struct, frozen=True):
    """Since the engine opened. An append is a write and an fsync, which commits may share."""

    commits: int
    seconds: float
    """That all appends took together."""
    bounds: tuple[float, ...]
    """The upper ends of the buckets, in seconds."""
    buckets: tuple[int, ...]
    """The appends that took up to each bound and longer than the one before; then the rest."""
