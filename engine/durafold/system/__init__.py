"""The outside world, as the built-in machines reach it.

The guardian imports from here, and what it imports must keep to the standard library.
"""
