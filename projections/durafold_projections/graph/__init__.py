"""`graph`: a machine as a diagram."""
