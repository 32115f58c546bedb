"""Moved to model.py."""

from durafold.supervisor.output.model import *  # noqa: F403
