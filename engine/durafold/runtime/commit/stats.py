"""What an engine says about its own commits."""

from msgspec import Struct


class CommitStats(Struct, frozen=True):
    """Since the engine opened. An append is a write and an fsync, which commits may share."""

    commits: int
    seconds: float
    """That all appends took together."""
    bounds: tuple[float, ...]
    """The upper ends of the buckets, in seconds."""
    buckets: tuple[int, ...]
    """The appends that took up to each bound and longer than the one before; then the rest."""
