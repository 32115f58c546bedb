"""`status` and the lists of releases and instances, as text."""
