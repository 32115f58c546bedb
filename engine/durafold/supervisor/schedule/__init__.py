"""Tasks that run by cron."""
