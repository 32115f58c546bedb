"""The outside world, as the built-in machines reach it.

The guardian imports from here, so only children.py, link.py and specs.py may go beyond the standard
library.
"""
