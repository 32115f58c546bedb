"""The former names of `refusals`."""

from durafold.supervisor.release.refusals import explain

__all__ = ["explain"]
