"""The control socket: its requests, and both of its ends."""
