from tests.support.postgres import place, pooler, relay

__all__ = ["place", "pooler", "relay"]
