"""`doctor` and `reclaim`: what is wrong, and what to do about it."""
