"""Sessions: one open target at a time, and no new client over the leftovers of an old one."""
