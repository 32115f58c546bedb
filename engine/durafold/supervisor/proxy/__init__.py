"""The listening socket, and the generations of the proxy that serve it."""
