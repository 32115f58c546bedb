"""Cron expressions, and the machine that sends a command at each of their times."""
