"""The former names of `rules`."""

from durafold.supervisor.release.model import PROBATION
from durafold.supervisor.release.rules import failure_of, is_proven, needs_staff, staff

__all__ = ["PROBATION", "failure_of", "is_proven", "needs_staff", "staff"]
