"""Captured output: how it lies on disk, is read, and reaches a sink."""
