"""The `durafold` command."""
