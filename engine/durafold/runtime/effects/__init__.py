"""Runs what is pending: handlers, timers, sends and reactions."""
