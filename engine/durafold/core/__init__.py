"""Machines and the values they are made of. No I/O, no trio."""
