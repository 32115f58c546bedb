"""The supervisor's owner: config, control socket and wiring."""
