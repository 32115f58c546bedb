"""`list`: a page of one machine's instances."""
