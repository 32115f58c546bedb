"""When a process starts again without being told to."""

from durafold.supervisor.process.model import why_up_starts as why_up_starts
