from tests.kits.box.boat.loopback import only_loopback, sim

__all__ = ["only_loopback", "sim"]
