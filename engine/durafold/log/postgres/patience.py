"""How long to wait for a server that says nothing."""

import time
from collections.abc import Callable

_SLICE_SECONDS = 0.25


class Patience:
    """Two leases for each call. Once its store is closing, one lease for all calls together."""

    def __init__(self, lease: float) -> None:
        self.is_closing = self.has_run_out = False
        self._lease = lease

    @property
    def seconds(self) -> float:
        return self._lease if self.is_closing else 2 * self._lease

    def wait(self, answers: Callable[[float], bool]) -> bool:
        """False if `answers`, which waits for so many seconds, has had its time."""
        began = time.monotonic()
        while not self.has_run_out:
            if (left := began + self.seconds - time.monotonic()) <= 0:
                self.has_run_out = self.is_closing
                break
            if answers(min(left, _SLICE_SECONDS)):
                return True
        return False
