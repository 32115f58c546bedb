"""For how long an instance of a built-in machine outlasts its end."""

from datetime import timedelta

RETAIN = timedelta(days=7)
"""As long as the ids of its commands are remembered, so that a repeat finds what the first did."""

AT_ONCE = timedelta(0)
"""For those that end by being forgotten: they have had their time already."""
