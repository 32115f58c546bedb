"""The former names of `handlers`."""

from durafold.supervisor.release.handlers import answered, handlers

wire = handlers
__all__ = ["answered"]
