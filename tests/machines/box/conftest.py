import pytest

from tests.machines.box.site import Site
from tests.system.boat.loopback import only_loopback, sim

__all__ = ["only_loopback", "sim"]


@pytest.fixture
def site(tmp_path, sim):
    return Site(tmp_path / "data", sim)


@pytest.fixture
def boxes(site):
    with site.open() as opened:
        yield opened
