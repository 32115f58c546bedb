"""What a change of code holds up, for `status` and `settle`."""
