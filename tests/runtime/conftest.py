from tests.support.fronts import front, location

__all__ = ["front", "location"]
