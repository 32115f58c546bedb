"""Untrusted text, JSON and progress, for terminals and pipes."""
