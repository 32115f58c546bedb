"""Releases: which folder serves, and how another takes its place."""
