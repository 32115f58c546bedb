"""Where in the log an instance's events are."""

from collections.abc import Iterator

Spans = list[int]
"""The first and the last `seq` of one stretch of the log after another."""

GAP = 1024
"""Events that are further apart get a span each. Reading this many costs as much as a seek."""


def pairs(spans: Spans) -> Iterator[tuple[int, int]]:
    return zip(spans[::2], spans[1::2], strict=True)


def clip(spans: Spans, after: int, until: int) -> Spans:
    kept = ((max(first, after + 1), min(last, until)) for first, last in pairs(spans))
    return [seq for first, last in kept if first <= last for seq in (first, last)]
