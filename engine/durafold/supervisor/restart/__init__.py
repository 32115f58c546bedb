"""Rolling restarts."""
