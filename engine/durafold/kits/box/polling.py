"""Paces the looks at something that takes its time."""

import math

import trio

from durafold.os.pacing import pauses


class Polling:
    """For `seconds` from the first look that was in vain."""

    def __init__(self, seconds: float = math.inf) -> None:
        self._seconds = seconds
        self._deadline = math.inf
        self._pace = pauses(0.02, 2.0)

    async def again(self) -> bool:
        """Waits until the next look is due. False if the time is up."""
        self._deadline = min(self._deadline, trio.current_time() + self._seconds)
        if trio.current_time() >= self._deadline:
            return False
        await trio.sleep(next(self._pace))
        return True
