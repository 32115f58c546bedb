"""What a sink is given: `[output] sink = "module:function"` names a function of one `Batch`."""

from durafold.supervisor.output.lines import Batch, Line

__all__ = ["Batch", "Line"]
