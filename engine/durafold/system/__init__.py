"""The outside world, as the built-in machines reach it."""
