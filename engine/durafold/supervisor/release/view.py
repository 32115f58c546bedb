"""The former names of `status`."""

from durafold.supervisor.release.status import state_of, summary

__all__ = ["state_of", "summary"]
