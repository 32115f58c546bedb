"""The copies of durafold that a supervisor runs from."""
