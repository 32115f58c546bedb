"""What an application may tell the engine about its traces and metrics. It needs no extra."""

from durafold.runtime.telemetry.choices import begins_trace, count_by

__all__ = ["begins_trace", "count_by"]
