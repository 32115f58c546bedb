"""Ways to look at a durafold log, and the `durafold` command."""
