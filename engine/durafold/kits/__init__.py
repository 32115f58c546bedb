"""Machines for any program: leases, sessions and boxes."""
