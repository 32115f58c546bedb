"""Leases: the one way in which machines and programs let go of what they hold."""
