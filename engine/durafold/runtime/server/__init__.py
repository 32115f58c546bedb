"""The engine on a log that a server keeps: it decides without a lock, and follows only its own."""
