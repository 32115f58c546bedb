"""The answer to a health check."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Health:
    """Whether an engine can serve, and otherwise why not. It is true if `ok`."""

    ok: bool
    problem: str = ""

    def __bool__(self) -> bool:
        return self.ok
