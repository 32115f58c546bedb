from tests.support.postgres import place, relay

__all__ = ["place", "relay"]
