"""`status` and the lists of releases, instances and boxes, as text."""
