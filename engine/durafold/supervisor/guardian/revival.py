"""Brings the owner back."""

import os
import subprocess
import time

from durafold.os import pacing
from durafold.supervisor import presence
from durafold.supervisor.guardian import daemons

_FIRST_DELAY = 0.25
_LONGEST_DELAY = 5.0
_COURTESY = 5.0
"""How long the candidate of a replacement is left to take the vacant place."""


class Revival:
    def __init__(self, argv: list[str]) -> None:
        self.argv = argv
        """Starts an owner, given the data folder as one more argument."""
        self.refused = False
        """The last candidate found the supervisor down."""
        self._candidate: subprocess.Popen[bytes] | None = None
        self._delays = pacing.pauses(_FIRST_DELAY, _LONGEST_DELAY)
        self._not_before = 0.0
        self._vacant_since: float | None = None

    def note_owner(self, argv: list[str]) -> None:
        self.argv, self.refused, self._not_before = argv, False, 0.0
        self._delays = pacing.pauses(_FIRST_DELAY, _LONGEST_DELAY)
        self._vacant_since = None

    def attempt(self) -> None:
        self._vacant_since = self._vacant_since or time.monotonic()
        if time.monotonic() < self._vacant_since + _COURTESY and presence.holder(".", "candidate"):
            return
        if self._candidate is None and self.argv and time.monotonic() >= self._not_before:
            try:
                self._candidate = daemons.launch([*self.argv, os.getcwd()], ".")
            except OSError as error:
                daemons.complain("guardian", f"can't start an owner: {error}")
                self._hold_off()

    def reap(self, pid: int) -> bool:
        """Reaps `pid` if it is our candidate."""
        if self._candidate is None or self._candidate.pid != pid:
            return False
        status, self._candidate = self._candidate.wait(), None
        self.refused = status == daemons.ALREADY_DOWN
        if status > 0:  # It gave up by itself, and its successor may well do the same.
            self._hold_off()
        return True

    def _hold_off(self) -> None:
        self._not_before = time.monotonic() + next(self._delays)
