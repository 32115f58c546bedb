"""Recognising, measuring and ending processes."""
