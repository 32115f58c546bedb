"""The former home of `terminal_output`."""

from durafold_projections.text.terminal import terminal_output

__all__ = ["terminal_output"]
